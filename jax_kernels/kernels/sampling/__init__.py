"""The kernel that samples a token from each row of logits. top_k/__init__.py defines key, rank, vector and list."""
