"""matmul_top_k on torch tensors."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jax_kernels.kernels.gemm import checks, plan
from jax_kernels.kernels.gemm.layout import lay_out
from jax_kernels.kernels.search import plan as search_plan
from jax_kernels.kernels.top_k import checks as top_k_checks
from jax_kernels.runtime.choice import check_implementation, refused
from jax_kernels.runtime.tunable import Call
from jax_kernels.torch import dispatch, launcher, product
from jax_kernels.torch.matmul import autocast
from jax_kernels.torch.top_k import TopK, top_k


@launcher.remembered
def _plan(types: Any, is_dense: bool, device: torch.device, k: int, implementation: str | None) -> Any:
    """The operands' steps, the method and the queries in a block; or None if the kernels do not serve."""
    operands = [launcher.array((1, *shape)[-2:], dtype) for shape, dtype in types]
    steps = lay_out(operands, plan.Options("float32", transpose_b=True, extras=("bias",) * (len(types) - 2))).steps
    if reason := search_plan.refusal(k, operands[1], steps[1], is_dense):
        if implementation == "cute":
            raise refused("matmul_top_k", reason)
        return None
    (_, m, d), n = steps[0].shape, steps[1].shape[1]
    method = search_plan.method_for(1, n, d, k, len(types) > 2)
    block = search_plan.block_size(m, method.queries)
    inputs = (dataclasses.replace(steps[0].array, shape=(1, block, d)), *(x.array for x in steps[1:]))
    bound = launcher.bind(method.product, Call(inputs, method.options), device, implementation)
    return (steps, method, block) if bound else None


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 changes which neighbours are found. torch has only a switch for the whole process."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def _plain(queries: Tensor, database: Tensor, bias: Tensor | None, k: int, implementation: str | None) -> TopK:
    size, best = search_plan.database_block(len(queries), database.shape[0], database.shape[1], k), None
    among = None if implementation == "cute" else implementation
    for start in range(0, len(database), size):
        with _without_tf32(), product.without_autocast(queries):
            scores = product.plain_sums(queries, database[start : start + size].mT).float()
        scores = scores if bias is None else scores + bias[start : start + size].float()
        values, indices = top_k(scores, min(k, scores.shape[1]), implementation=among)
        if best:
            values, places = top_k(torch.cat([best.values, values], 1), k, implementation=among)
            indices = torch.cat([best.indices, indices + start], 1).gather(1, places)
        best = TopK(values, indices)
    return best or TopK(*_fake(queries, database, bias, k))


def _search(
    queries: Tensor, database: Tensor, bias: Tensor | None, k: int, implementation: str | None
) -> tuple[Tensor, Tensor]:
    """Of queries [m, d]."""
    operands = [x for x in (queries, database, bias) if x is not None]
    types, is_dense = tuple((x.shape, x.dtype) for x in operands), launcher.is_dense(database, 16)
    planned = _plan(types, is_dense, queries.device, k, implementation) if k and queries.numel() else None
    if not planned:
        return tuple(_plain(queries, database, bias, k, implementation))
    steps, method, block = planned
    queries, *others = (
        product.prepare(x, how).reshape(how.shape).contiguous() for x, how in zip(operands, steps, strict=True)
    )

    def search(some: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = search_plan.search(launcher.run, method, [some, *others], k, wide_indices=True)
        return values[0].detach(), indices[0].detach()  # Autograd lets nobody write to a result that is a view.

    m = queries.shape[1]
    if block == m:
        return search(queries)
    # The last block is moved back to fit, so that every block takes the same kernels.
    values, indices = _fake(queries[0], database, bias, k)
    for start in range(0, m, block):
        rows = slice(min(start, m - block), start + block)
        values[rows], indices[rows] = search(queries[:, rows])
    return values, indices


def _fake(queries: Tensor, database: Tensor, bias: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (queries.shape[0], k)
    return queries.new_empty(shape, dtype=torch.float32), queries.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])


def _backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    queries, database, bias, indices = ctx.saved_tensors

    def scattered(terms: Tensor, like: Tensor) -> Tensor:
        return terms.new_zeros(like.shape).index_add(0, indices.flatten(), terms.flatten(0, 1)).to(like.dtype)

    needs = ctx.needs_input_grad
    return (
        (gradient[..., None] * database[indices]).sum(1).to(queries.dtype) if needs[0] else None,
        scattered(gradient[..., None] * queries[:, None], database) if needs[1] else None,
        scattered(gradient, bias) if needs[2] else None,
        None,
        None,
    )


_operator = dispatch.define("matmul_top_k", _search, _fake, _save, _backward)


@dispatch.once
def _check(queries: Tensor, database: Tensor, bias: Tensor | None, k: int, implementation: str | None) -> int:
    launcher.check_tensors({"queries": queries, "database": database}, bias=bias)
    checks.check_search(queries.shape, database.shape, bias)
    k = k if isinstance(k, torch.SymInt) else top_k_checks.integer(k, "k")
    top_k_checks.check_k(k, database.shape[0])
    check_implementation(implementation)
    return k


def _matmul_top_k(queries: Tensor, database: Tensor, bias: Tensor | None, k: int, implementation: str | None) -> TopK:
    k = _check(queries, database, bias, k, implementation)
    queries, database = autocast(queries, database)
    if queries.ndim == 2:  # The views below take microseconds each.
        return TopK(*_operator(queries, database, bias, k, implementation))
    values, indices = _operator(queries[None].flatten(0, -2), database, bias, k, implementation)
    return TopK(values.view(*queries.shape[:-1], k), indices.view(*queries.shape[:-1], k))


def matmul_top_k(
    queries: Tensor, database: Tensor, k: int, *, bias: Tensor | None = None, implementation: str | None = None
) -> TopK:
    """`jk.matmul_top_k` on torch tensors, with int64 indices."""
    return dispatch.call(_matmul_top_k, queries, database, bias, k, implementation)
