"""The entry point of the top-k kernels, which gives the compiler the kernel class for a configuration's method."""

from typing import Any

from jax_kernels.kernels.top_k.chunks import ChunksTopK
from jax_kernels.kernels.top_k.filter import FilterTopK
from jax_kernels.kernels.top_k.lanes import LanesTopK


def top_k(method: str, **static: Any) -> LanesTopK | FilterTopK | ChunksTopK:
    if method == "filter":
        return FilterTopK(**static)
    if method == "lanes":
        return LanesTopK(**static)
    return ChunksTopK(method=method, **static)
