"""What the compiler builds for a top-k spec."""

from typing import Any

from jax_kernels.kernels.top_k.chunks import Chunks
from jax_kernels.kernels.top_k.filter import Filter
from jax_kernels.kernels.top_k.lanes import Lanes


def top_k(method: str, **static: Any) -> Lanes | Filter | Chunks:
    if method == "filter":
        return Filter(**static)
    return Lanes(**static) if method == "lanes" else Chunks(method=method, **static)
