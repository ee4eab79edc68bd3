"""matmul_top_k on torch tensors, and its plain version."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from jax_kernels.operations.matmul_top_k import MATMUL_TOP_K, Operands, Options, in_blocks
from jax_kernels.operations.operation import Results
from jax_kernels.torch import binding, shortcut
from jax_kernels.torch.binding import Torch
from jax_kernels.torch.matmul import bare_product
from jax_kernels.torch.top_k import TopK


def matmul_top_k(
    queries: Tensor, database: Tensor, k: int, *, bias: Tensor | None = None, implementation: str | None = None
) -> TopK:
    """`jk.matmul_top_k` on torch tensors, with int64 indices."""
    return shortcut.call(_matmul_top_k, queries, database, bias, k, implementation)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 changes which neighbours are found. torch has only a switch for the whole process."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def _plain(xp: Torch, x: Operands, options: Options) -> Results:
    def product(start: int, size: int) -> Tensor:
        with _without_tf32():
            return bare_product(xp, x.queries, xp.block(x.database, start, size, -2).mT, "float32")

    return in_blocks(xp, x, options, product)


_SCHEMA = "(Tensor queries, Tensor database, Tensor? bias, SymInt k, str? implementation) -> (Tensor, Tensor)"
binding.Binding(MATMUL_TOP_K, _SCHEMA, _plain)
_matmul_top_k = binding.public(MATMUL_TOP_K, autocast=2, pack=TopK)
