"""The kernels in transformers' models. Importing this registers `experts_implementation="jax_kernels"`."""

from jax_kernels.transformers.loading import from_pretrained
from jax_kernels.transformers.patching import Report, patch

__all__ = ["Report", "from_pretrained", "patch"]
