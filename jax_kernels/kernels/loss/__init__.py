"""The kernels of the loss and the logprobs. operations/loss/launches.py shows how they work together."""
