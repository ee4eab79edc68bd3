"""The sampler's kernel, and its plan."""
