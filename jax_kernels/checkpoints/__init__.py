"""Reads Hugging Face checkpoints into NumPy, for either front end's `load_checkpoint`."""
