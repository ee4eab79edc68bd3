"""linear_cross_entropy and its gradients as launches, on flat operands.

The forward pass alone is one launch of MASSES, which keeps the logits in registers. For the gradients it also stores
the masses of a block of tokens in 16 bits. A logit's gradient is its mass times a scale for its token, so the two
products that follow take the masses as they are, and no pass over them is needed:

    x's gradient        = scale * (masses @ table)  + factor * table[label]
    the table's gradient = masses.T @ (scale * x)  and then, in each label's row,  + factor * x

The label has no mass. Its gradient is that factor, which stays in float32.
"""

import math
from collections.abc import Callable
from typing import Any

from jax_kernels.kernels.gemm.planning import dense as gemm
from jax_kernels.kernels.loss.planning import tunables as kernels
from jax_kernels.kernels.loss.planning.arguments import HEADROOM
from jax_kernels.kernels.loss.planning.tunables import aligned
from jax_kernels.operations import loss_terms
from jax_kernels.operations.loss_layout import Folding, Found, Operands, Options, Pulled, over_tokens, rows
from jax_kernels.operations.loss_terms import Terms
from jax_kernels.operations.operation import Operation, Plan, Results
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Tensor
from jax_kernels.runtime.tunable import Array, Call

SCRATCH_BYTES = 1_750_000_000
# For each entry of a block's x, in the steps around the kernels. torch stores each of those.
_BYTES_AROUND = 20
_SMALLEST_NORMAL = 2.0**-126  # of float32; a smaller divisor may be flushed to zero


def _block_size(shape: tuple[Extent, Extent], n: int, d: int, options: Options) -> int:
    """All tokens if they fit. Otherwise a power of two, which fills whole tiles."""
    each = 8 * math.ceil(n / kernels.NARROWEST_TILE) + (2 * n + _BYTES_AROUND * d if options.wanted else 2 * d)
    batch, m = shape
    most = max(1, SCRATCH_BYTES // each // (batch if isinstance(batch, int) else 1))
    return m if isinstance(m, int) and m <= most else 1 << (most.bit_length() - 1)


def _in_blocks(
    xp: Backend, x: Any, options: Options, step: Callable[[Any, Tensor], tuple[Results, Tensor]]
) -> tuple[Results, Tensor]:
    return over_tokens(xp, x, _block_size(x.labels.shape, rows(x, options), x.x.shape[2], options), step)


def _stays_transposed(x: Any, options: Options) -> bool:
    """TMA reads only rows that are whole multiples of 16 bytes."""
    return options.transpose_table and rows(x, options) % kernels.ALIGNMENT == 0


def _for_kernels(xp: Backend, x: Any, options: Options) -> tuple[Any, Options]:
    is_transposed, lacking = _stays_transposed(x, options), -x.x.shape[2] % kernels.ALIGNMENT
    tokens, table = x.x, x.table if is_transposed == options.transpose_table else x.table.mT
    if lacking:
        tokens, table = xp.pad(tokens, 0, lacking), xp.pad(table, *((lacking, 0) if is_transposed else (0, lacking)))
    return x._replace(x=tokens, table=xp.dense(table)), options._replace(transpose_table=is_transposed)


def _kernel_options(options: Options) -> kernels.Options:
    cap = options.soft_cap
    return kernels.Options(options.transpose_table, bool(options.wanted), bool(cap), cap or 0.0)


def _has_references(x: Any, options: Options) -> bool:
    """float16 has no range to spare, so there each token's masses are shifted by their own maximum."""
    return bool(options.wanted) and dtypes.of(x.x) == "bfloat16"


def _masses(xp: Backend, x: Any, options: Options, references: Results = ()) -> tuple[Terms, Tensor, Results]:
    """The terms, the total of the masses, and the masses if they are stored."""
    inputs = [x.x, x.table, x.labels, *references]
    shift, total, picked, *masses = xp.launch(kernels.EXP_LOGITS, inputs, _kernel_options(options))
    return loss_terms.of_masses(xp, x.labels, shift * math.log(2), total, picked), total, masses


def forward(xp: Backend, x: Operands, options: Options) -> Found:
    x, options = _for_kernels(xp, x, options)
    return Terms(*_in_blocks(xp, x, options, lambda x, _: (list(_masses(xp, x, options)[0]), None))[0])._asdict()


def _label_rows(xp: Backend, x: Any, options: Options) -> Tensor:
    """In float32. A token without a label gets any row."""
    labels = xp.cast(x.labels.clip(0, rows(x, options) - 1), "int64")
    if not options.transpose_table:
        return xp.cast(xp.take(x.table, labels[..., None], 1), "float32")
    # With a position for each entry, XLA reads along the table's rows.
    positions = xp.broadcast(labels[:, None], (labels.shape[0], x.table.shape[1], labels.shape[1]))
    return xp.cast(xp.stored(xp.take(x.table, positions, 2)).mT, "float32")


def _references(xp: Backend, x: Operands | Pulled, label_rows: Tensor, options: Options) -> Results:
    """Before the forward pass has run, the label's logit is the one that is cheap to know."""
    if not _has_references(x, options):
        return []
    if isinstance(x, Pulled):
        return [x.others]
    return [loss_terms.capped(xp, (xp.cast(x.x, "float32") * label_rows).sum(2), options)]


def _with_block(xp: Backend, of_table: Tensor, masses: Tensor, scaled: Tensor) -> Tensor:
    """The table's gradient with `masses.T @ scaled` added."""
    dtype, factors = dtypes.of(masses), []
    if dtype == "float16":
        factors = [(xp.magnitude(scaled, (1, 2))[:, 0] * 2.0 ** -HEADROOM[dtype]).clip(_SMALLEST_NORMAL)]
        scaled = scaled / factors[0][:, None]
    inputs = [masses, xp.cast(scaled, dtype), *factors]
    options = gemm.Options("float32", transpose_a=True, extras=("a_scale",) * len(factors))
    if of_table is None:
        return xp.launch(gemm.GEMM, inputs, options)[0]
    return xp.launch(kernels.ACCUMULATING, [*inputs, of_table], options)[0]


def _with_labels(xp: Backend, of_table: Tensor, x: Any, factors: Tensor, n: int) -> Tensor:
    batch, height, d = of_table.shape
    own = xp.where((x.labels >= 0) & (x.labels < n), x.labels + xp.arange(batch)[:, None] * height, -1).reshape(-1)
    order = xp.argsort(own)
    maps = xp.take(own, order, 0), xp.cast(order, "int32")
    inputs = [of_table, x.x.reshape(-1, d), factors.reshape(-1), *maps]
    return xp.launch(kernels.LABEL_ROWS, inputs, None)[0]


def gradients(xp: Backend, x: Operands | Pulled, options: Options) -> Found:
    d, n, wanted = x.x.shape[2], rows(x, options), options.wanted.split()
    x, options = _for_kernels(xp, x, options)

    def step(x: Operands | Pulled, of_table: Tensor) -> tuple[Results, Tensor]:
        x, label_rows = x._replace(x=loss_terms.without_ignored(xp, x.labels, x.x)), _label_rows(xp, x, options)
        terms, total, (masses,) = _masses(xp, x, options, _references(xp, x, label_rows, options))
        g = loss_terms.cotangents(xp, x, terms, options)
        scales = xp.where(total == 0, 0, g.others / total)[..., None]
        factors = xp.where(x.labels < n, loss_terms.through_cap(terms.picked, g.picked, options), 0)
        found = [factors, *terms]
        if "x" in wanted:
            (sums,) = xp.launch(gemm.GEMM, [masses, x.table], gemm.Options("float32", False, options.transpose_table))
            found.append((scales * sums + factors[..., None] * label_rows)[..., :d])
        if "table" in wanted:
            of_table = _with_block(xp, of_table, masses, scales * xp.cast(x.x, "float32"))
        return found, of_table

    (factors, *others), of_table = _in_blocks(xp, x, options, step)
    found = dict(zip((*Terms._fields, "x"), others, strict=False))
    return found | ({"table": _with_labels(xp, of_table, x, factors, n)[:, :n, :d]} if "table" in wanted else {})


def _refusal(types: Any, folding: Folding, options: Options) -> str | None:
    given, n, (batch, m) = (types.x.dtype, types.table.dtype), rows(types, options), folding.shape
    if given[0] != given[1] or given[0] not in HEADROOM:
        return "the kernels take x and table both in bfloat16 or both in float16, and these are " + " and ".join(given)
    if not all(isinstance(size, int) for size in types.table.shape[-2:]):
        return "a size of the table is symbolic"
    if any(isinstance(count, int) and count >= 2**31 for count in (batch * m, batch * aligned(n))):
        return "there are 2**31 or more tokens, or rows in all tables together"
    return None


def plan(operation: Operation, run: Callable[[Backend, Any], Results], types: Any, options: Options) -> Plan | str:
    folding = Folding.of(operation, types, options)
    if reason := _refusal(types, folding, options):
        return reason
    n, d, (batch, m), dtype = rows(types, options), aligned(types.x.shape[-1]), folding.shape, types.x.dtype
    own = options._replace(transpose_table=_stays_transposed(types, options))
    block = batch, (m - 1) % _block_size(folding.shape, n, d, options) + 1
    table = Array((folding.members(types.table), *((d, n) if own.transpose_table else (n, d))), dtype)
    inputs = [Array((*block, d), dtype), table, Array(block, "int32"), Array(block, "float32")]
    copies = [f"{name} (padded)" for name in ("x", "table") if d != types.x.shape[-1]]
    copies += ["table (transposed)"] * (own != options)
    call = Call(tuple(inputs[: 3 + _has_references(types, options)]), _kernel_options(own))
    return Plan(kernels.EXP_LOGITS, call, run, copies)
