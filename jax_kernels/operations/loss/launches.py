"""The kernel launches that compute the loss and its gradients, on operands with one batch axis (flat.py).

The forward pass alone is one launch of EXP_LOGITS, which keeps the logits in registers. For the gradients it also
stores the shifted exponentials of a block of tokens' logits, in 16 bits. A logit's gradient is its exponential times a
scale for its token, so the two products that follow take the exponentials as they are, with no pass over them:

    x's gradient         = scale * (exp_logits @ table)  + factor * table[label]
    the table's gradient = exp_logits.T @ (scale * x)  and then, in each label's row,  + factor * x

The label's exponential is stored as zero. Its gradient is that factor, which stays in float32.
"""

import math

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.loss.planning import tunables
from jax_kernels.kernels.loss.planning.arguments import HEADROOM
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import (
    Operands,
    Operation,
    Options,
    Results,
)
from jax_kernels.operations.core.rules import (
    Plan,
    Planner,
)
from jax_kernels.operations.loss import flat, terms
from jax_kernels.operations.loss.definition import table_rows
from jax_kernels.operations.loss.terms import Terms
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor

# Tokens are processed in blocks, so that the temporary arrays take no more than this.
SCRATCH_BYTES = 1_750_000_000
# The elementwise steps between the kernels take this much for each entry of a block's x, as torch stores each result.
_TEMPORARY_BYTES_PER_ENTRY = 20
_SMALLEST_NORMAL = 2.0**-126  # the smallest normal float32; a smaller divisor may be flushed to zero


def _block_size(x: Operands, options: Options) -> int:
    """The number of tokens in a block: all if they fit, and otherwise a power of two, which fills whole tiles."""
    (batch, m, d), n = x.x.shape, table_rows(x, options)
    bytes_per_token = 8 * math.ceil(n / tunables.NARROWEST_TILE)
    bytes_per_token += 2 * n + _TEMPORARY_BYTES_PER_ENTRY * d if flat.wanted_gradients(options) else 2 * d
    max_tokens = max(1, SCRATCH_BYTES // bytes_per_token // (batch if isinstance(batch, int) else 1))
    return m if isinstance(m, int) and m <= max_tokens else 1 << (max_tokens.bit_length() - 1)


def _stays_transposed(x: Operands, options: Options) -> bool:
    """Whether the kernels can read a transposed table as it is, which needs rows that are multiples of 16 bytes."""
    return options.transpose_table and table_rows(x, options) % tunables.ALIGNMENT == 0


def _for_kernels(xp: Backend, x: Operands, options: Options) -> tuple[Operands, Options]:
    """The operands and options with d padded, and the table in a layout that the kernels read."""
    is_transposed, padding = _stays_transposed(x, options), -x.x.shape[2] % tunables.ALIGNMENT
    tokens, table = x.x, x.table if is_transposed == options.transpose_table else x.table.mT
    if padding:
        tokens = xp.pad(tokens, 0, padding)
        table = xp.pad(table, padding, 0) if is_transposed else xp.pad(table, 0, padding)
    return x._replace(x=tokens, table=xp.dense(table)), options._replace(transpose_table=is_transposed)


def _exp_logits(xp: Backend, x: Operands, options: Options, references: Results = ()) -> tuple[Terms, Tensor, Results]:
    """Gives each token's `Terms`, its sum of exponentials, and the exponentials if gradients are wanted."""
    cap, stores = options.soft_cap, bool(flat.wanted_gradients(options))
    kernel_options = tunables.Options(options.transpose_table, stores, bool(cap), cap or 0.0)
    inputs = [x.x, x.table, x.labels, *references]
    shift, exp_sum, label_logit, *stored = xp.launch(tunables.EXP_LOGITS, inputs, kernel_options)
    return terms.from_exp_sum(xp, x.labels, shift * math.log(2), exp_sum, label_logit), exp_sum, stored


def forward(xp: Backend, x: Operands, options: Options) -> dict[str, Tensor]:
    """Gives each token's two `Terms` by name, block by block."""
    x, options = _for_kernels(xp, x, options)

    def step(block: Operands, carried: None) -> tuple[Results, None]:
        return list(_exp_logits(xp, block, options)[0]), None

    return Terms(*flat.over_tokens(xp, x, _block_size(x, options), step)[0])._asdict()


def _label_rows(xp: Backend, x: Operands, options: Options) -> Tensor:
    """Gathers the table's row for each token's label, in float32. A token without a label gets an arbitrary row."""
    labels = xp.cast(x.labels.clip(0, table_rows(x, options) - 1), "int64")
    if not options.transpose_table:
        return xp.cast(xp.take(x.table, labels[..., None], 1), "float32")
    # Given an index for each entry that it gathers, XLA reads along the transposed table's contiguous axis.
    positions = xp.broadcast(labels[:, None], (labels.shape[0], x.table.shape[1], labels.shape[1]))
    return xp.cast(xp.stored(xp.take(x.table, positions, 2)).mT, "float32")


def _references(xp: Backend, x: Operands, label_rows: Tensor, options: Options) -> Results:
    """The logit that each token's exponentials are shifted by (kernels/loss/exp_logits.py), if there is one.

    float16 has no range to spare, so there they are shifted by their own maximum. Before the forward pass has run, the
    label's logit is the one that is cheap to know.
    """
    if dtypes.of(x.x) != "bfloat16":
        return []
    if flat.has_cotangents(x):
        return [x.lse_without_label]
    return [terms.capped(xp, (xp.cast(x.x, "float32") * label_rows).sum(2), options.soft_cap)]


def _add_block_gradient(xp: Backend, table_gradient: Tensor, exp_logits: Tensor, scaled: Tensor) -> Tensor:
    """Adds `exp_logits.T @ scaled` to the table's gradient, which may still be None."""
    dtype, factors = dtypes.of(exp_logits), []
    if dtype == "float16":
        factors = [(xp.magnitude(scaled, (1, 2))[:, 0] * 2.0 ** -HEADROOM[dtype]).clip(_SMALLEST_NORMAL)]
        scaled = scaled / factors[0][:, None]
    inputs = [exp_logits, xp.cast(scaled, dtype), *factors]
    options = dense_gemm.Options("float32", transpose_a=True, extras=("a_scale",) if factors else ())
    if table_gradient is None:
        return xp.launch(dense_gemm.GEMM, inputs, options)[0]
    return xp.launch(tunables.ACCUMULATING_GEMM, [*inputs, table_gradient], options)[0]


def _add_label_gradients(xp: Backend, table_gradient: Tensor, x: Operands, factors: Tensor, n: int) -> Tensor:
    """Adds each token's x, times its factor, to its label's row of the table's gradient."""
    batch, height, d = table_gradient.shape
    rows = xp.where((x.labels >= 0) & (x.labels < n), x.labels + xp.arange(batch)[:, None] * height, -1).reshape(-1)
    order = xp.argsort(rows)
    inputs = [table_gradient, x.x.reshape(-1, d), factors.reshape(-1), xp.take(rows, order, 0), xp.cast(order, "int32")]
    return xp.launch(tunables.LABEL_ROWS, inputs, None)[0]


def gradients(xp: Backend, x: Operands, options: Options) -> dict[str, Tensor]:
    """Gives both `Terms` and the wanted gradients, for the VJP and for a total loss that comes with its gradients."""
    d, n, wanted = x.x.shape[2], table_rows(x, options), options.wanted
    x, options = _for_kernels(xp, x, options)

    def step(x: Operands, table_gradient: Tensor) -> tuple[Results, Tensor]:
        x, label_rows = x._replace(x=terms.without_ignored(xp, x.labels, x.x)), _label_rows(xp, x, options)
        block_terms, exp_sum, (exp_logits,) = _exp_logits(xp, x, options, _references(xp, x, label_rows, options))
        cotangents = flat.term_cotangents(xp, x, block_terms, options)
        scales = xp.where(exp_sum == 0, 0, cotangents.lse_without_label / exp_sum)[..., None]
        factors = xp.where(
            x.labels < n, terms.through_cap(block_terms.label_logit, cotangents.label_logit, options.soft_cap), 0
        )
        block_results = [factors, *block_terms]
        if "x" in wanted:
            product_options = dense_gemm.Options("float32", transpose_b=options.transpose_table)
            (sums,) = xp.launch(dense_gemm.GEMM, [exp_logits, x.table], product_options)
            block_results.append((scales * sums + factors[..., None] * label_rows)[..., :d])
        if "table" in wanted:
            table_gradient = _add_block_gradient(xp, table_gradient, exp_logits, scales * xp.cast(x.x, "float32"))
        return block_results, table_gradient

    (factors, *per_token), table_gradient = flat.over_tokens(xp, x, _block_size(x, options), step)
    results = dict(zip((*Terms._fields, "x_gradient"), per_token, strict=False))
    if "table" in wanted:
        results["table_gradient"] = _add_label_gradients(xp, table_gradient, x, factors, n)[:, :n, :d]
    return results


def _refusal(operation: Operation, types: Operands, options: Options) -> str | None:
    names, (batch, m) = (types.x.dtype, types.table.dtype), flat.Flattening.of(operation, types, options).shape
    if names[0] != names[1] or names[0] not in HEADROOM:
        return "the kernels take x and table both in bfloat16 or both in float16, and these are " + " and ".join(names)
    if not all(isinstance(size, int) for size in types.table.shape[-2:]):
        return "a size of the table is symbolic"
    counts = batch * m, batch * tunables.aligned(table_rows(types, options))
    if any(isinstance(count, int) and count >= 2**31 for count in counts):
        return "there are 2**31 or more tokens, or rows in all tables together"
    return None


def planner(operation: Operation, launch: flat.FlatFunction) -> Planner:
    """The planner of an operation, given the function that launches its kernels on flattened operands."""

    def plan(types: Operands, options: Options, devices: int) -> Plan | str:
        if reason := _refusal(operation, types, options):
            return reason
        copies = ["x (padded)", "table (padded)"] if types.x.shape[-1] % tunables.ALIGNMENT else []
        if _stays_transposed(types, options) != options.transpose_table:
            copies.append("table (transposed)")
        return Plan(lambda xp, x: flat.on_flat_call(operation, launch)(xp, x, options), copies)

    return plan
