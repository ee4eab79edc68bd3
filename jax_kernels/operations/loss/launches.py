"""The kernel launches that compute the loss and its gradients, on operands with one batch axis (flat.py).

The forward pass alone is one launch of EXP_LOGITS, which keeps the logits in registers. For the gradients it also
stores the shifted exponentials of a block of tokens' logits, in 16 bits. A logit's gradient is its exponential times a
scale for its token, so the two products that follow take the exponentials as they are, with no pass over them:

    x's gradient         = scale * (exp_logits @ table)  + factor * table[label]
    the table's gradient = exp_logits.T @ (scale * x)  and then, in each label's row,  + factor * x

The label's exponential is stored as zero. Its gradient is that factor, which stays in float32. The bias's gradient is
that of a further column of the table, which every token multiplies by 1.

The kernels skip ignored tokens (compaction.py), and the exponentials may be those of the forward pass (kept.py).

Label smoothing needs the mean logit. Without a cap that is the logit of the table's mean row, so its gradients are
those of one row, and need no exponentials.
"""

import functools
import math

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.loss.planning import tunables
from jax_kernels.kernels.loss.planning.arguments import HEADROOM
from jax_kernels.operations.core.arrays import total
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Operation, Options, present
from jax_kernels.operations.core.preparation import vector_dtype
from jax_kernels.operations.core.rules import Plan, Planner
from jax_kernels.operations.loss import compaction, flat, kept, terms
from jax_kernels.operations.loss.compaction import Block
from jax_kernels.operations.loss.definition import KEPT, table_rows
from jax_kernels.operations.loss.terms import Best, Terms
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor

# Tokens are processed in blocks, so that the temporary arrays take no more than this.
SCRATCH_BYTES = 1_750_000_000
# Those arrays and any kept exponentials together take no more than this.
_TOTAL_BYTES = 1_980_000_000
# The elementwise steps between the kernels take this much for each entry of a block's x, as torch stores each result.
_TEMPORARY_BYTES_PER_ENTRY = 20
_SMALLEST_NORMAL = 2.0**-126  # the smallest normal float32; a smaller divisor may be flushed to zero


def _block_size(x: Operands, options: Options, kept_bytes: int = 0) -> int:
    """The number of tokens in a block: all if they fit, and otherwise a power of two, which fills whole tiles."""
    (batch, m, d), n = x.x.shape, table_rows(x, options)
    # For each tile, EXP_LOGITS has scratch for a shift and a sum, and perhaps for a record of four more words.
    bytes_per_tile = 24 if options.entropy or options.argmax else 8
    bytes_per_token = bytes_per_tile * math.ceil(n / tunables.NARROWEST_TILE)
    if flat.wanted_gradients(options):
        bytes_per_token += 2 * n + _TEMPORARY_BYTES_PER_ENTRY * d
    else:
        bytes_per_token += 2 * d
    if options.label_smoothing:
        bytes_per_token += 8 * d
    budget = min(SCRATCH_BYTES, _TOTAL_BYTES - kept_bytes)
    max_tokens = max(1, budget // bytes_per_token // (batch if isinstance(batch, int) else 1))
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
    bias = None if x.bias is None else xp.cast(x.bias, vector_dtype(dtypes.of(x.bias)))
    return x._replace(x=tokens, table=xp.dense(table), bias=bias), options._replace(transpose_table=is_transposed)


def _tempered(x: Operands, by_token: Tensor) -> Tensor:
    return by_token if x.temperature is None else by_token / x.temperature


def _exp_logits(xp: Backend, block: Block, options: Options, *, stores: bool, **token_inputs: Tensor) -> flat.Named:
    """Launches EXP_LOGITS, and gives its results by name."""
    x, cap, is_forward = block.x, options.soft_cap, not flat.wanted_gradients(options)
    if x.temperature is not None:
        token_inputs["inverse_temperatures"] = 1 / x.temperature
    kernel_options = tunables.Options(
        options.transpose_table,
        stores,
        bool(cap),
        cap or 0.0,
        has_bias=x.bias is not None,
        token_inputs=tuple(token_inputs),
        gives_entropy=options.entropy and is_forward,
        gives_best=options.argmax and is_forward,
        is_counted=block.count is not None,
    )
    inputs = [
        each for each in (x.x, x.table, x.bias, x.labels, *token_inputs.values(), block.count) if each is not None
    ]
    results = xp.launch(tunables.EXP_LOGITS, inputs, kernel_options)
    return dict(zip(tunables.result_names(kernel_options), results, strict=True))


def _times_table(xp: Backend, by_logit: Tensor, x: Operands, options: Options, count: Tensor = None) -> Tensor:
    product_options = dense_gemm.Options("float32", transpose_b=options.transpose_table)
    if count is not None:
        return xp.launch(tunables.TOKENS_GRADIENT, [by_logit, x.table, count], product_options)[0][:1]
    return xp.launch(dense_gemm.GEMM, [by_logit, x.table], product_options)[0]


def _mean_row(xp: Backend, x: Operands, options: Options) -> Tensor:
    """The mean of the table's rows, [batch or 1, 1, d], or None if there is no label smoothing."""
    if not options.label_smoothing:
        return None
    n = table_rows(x, options)
    ones = xp.pad(xp.zeros((1, 1, n), dtypes.of(x.table)) + 1, 0, -n % tunables.ALIGNMENT)
    return _times_table(xp, ones, x, options) / n


def _terms(xp: Backend, x: Operands, launched: flat.Named, mean_row: Tensor) -> Terms:
    """A block's terms, from the results of EXP_LOGITS."""
    lse = terms.lse_from_exp_sum(xp, launched["shifts"] * math.log(2), launched["exp_sums"])
    found = Terms(lse, _tempered(x, launched["label_logits"]))
    if "exponent_sums" in launched:
        entropy = terms.entropy_from_exp_sum(xp, launched["exp_sums"], launched["exponent_sums"] * math.log(2))
        found = found._replace(entropy_without_label=entropy.clip(0))
    if mean_row is not None:
        mean = (xp.cast(x.x, "float32") * mean_row).sum(2)
        if x.bias is not None:
            mean = mean + xp.cast(x.bias, "float32").sum(1)[:, None] / x.bias.shape[1]
        found = found._replace(mean_logit=_tempered(x, mean))
    return terms.zero_if_ignored(xp, x.labels, found)


def _best(xp: Backend, x: Operands, launched: flat.Named, options: Options) -> Best:
    """Chooses between the label and the best of the other logits."""
    label_logit, logit, column = launched["label_logits"], launched["best_logits"], launched["best_columns"]
    label_wins = (label_logit > logit) | ((label_logit == logit) & (x.labels < column))
    label_wins = label_wins & (x.labels >= 0) & (x.labels < table_rows(x, options))
    best = _tempered(x, xp.where(label_wins, label_logit, logit)), xp.where(label_wins, x.labels, column)
    return Best(*(xp.where(x.labels < 0, 0, each) for each in best))


def forward(xp: Backend, x: Operands, options: Options) -> flat.Named:
    """Gives the results of LOSS, block by block."""
    x, options = _for_kernels(xp, x, options)

    def results_of(block: Operands, launched: flat.Named) -> flat.Named:
        found = present(_terms(xp, block, launched, _mean_row(xp, block, options)))
        return found | present(_best(xp, block, launched, options)) if options.argmax else found

    def step(block: Block, sums: flat.Named) -> tuple[flat.Named, flat.Named]:
        return results_of(block.x, _exp_logits(xp, block, options, stores=False)), sums

    if not (count := kept.token_count(x, options)):
        found = compaction.over_tokens(xp, x, _block_size(x, options), step, {})
        # If XLA fused the terms with their uses, it would round them differently where gradients are taken.
        return {name: xp.stored(each) for name, each in found.items()}
    split = kept.Split.of(xp, x, count)
    block = _without_ignored(xp, split.block)
    references = _references(xp, block.x, _label_rows(xp, block.x, options), options)
    launched = _exp_logits(xp, block, options, stores=True, **references)
    is_all = count == x.labels.shape[1]
    rest = {} if is_all else compaction.over_tokens(xp, split.rest, _block_size(x, options), step, {})
    found = {name: split.by_token(xp, each, rest.get(name, 0)) for name, each in results_of(block.x, launched).items()}
    return found | split.residuals(xp, launched)


def _without_ignored(xp: Backend, block: Block) -> Block:
    return block._replace(x=block.x._replace(x=terms.without_ignored(xp, block.x.labels, block.x.x)))


def _label_rows(xp: Backend, x: Operands, options: Options) -> Tensor:
    """Gathers the table's row for each token's label, in float32. A token without a label gets an arbitrary row."""
    labels = xp.cast(x.labels.clip(0, table_rows(x, options) - 1), "int64")
    if not options.transpose_table:
        return xp.cast(xp.take(x.table, labels[..., None], 1), "float32")
    # Given an index for each entry that it gathers, XLA reads along the transposed table's contiguous axis.
    positions = xp.broadcast(labels[:, None], (labels.shape[0], x.table.shape[1], labels.shape[1]))
    return xp.cast(xp.stored(xp.take(x.table, positions, 2)).mT, "float32")


def _references(xp: Backend, x: Operands, label_rows: Tensor, options: Options) -> flat.Named:
    """The logit that each token's exponentials are shifted by (kernels/loss/exp_logits.py), if there is one.

    float16 has no range to spare, so there they are shifted by their own maximum. But beside the slopes of an entropy,
    only a bound on the probabilities keeps them in range. Before the forward pass has run, the label's logit is the one
    that is cheap to know.
    """
    if dtypes.of(x.x) == "float16":
        spare = (HEADROOM["float16"] - 1) * math.log(2)
        return {"references": x.lse_without_label - spare} if options.entropy else {}
    if flat.has_cotangents(x):
        return {"references": x.lse_without_label}
    label_logit = (xp.cast(x.x, "float32") * label_rows).sum(2)
    if x.bias is not None:
        labels = xp.cast(x.labels.clip(0, x.bias.shape[1] - 1), "int64")
        label_logit = label_logit + xp.cast(xp.take(x.bias, labels, 1), "float32")
    return {"references": _tempered(x, terms.capped(xp, label_logit, options.soft_cap))}


def _with_entropy_in_factors(xp: Backend, x: Operands) -> tuple[Operands, flat.Named]:
    """Turns the cotangents of the log-sum-exp and of the entropy into one of the former, and the kernel's factors.

    A logit's gradient is its probability times `of_lse + of_entropy * (lse - entropy - logit)`. That factor is divided
    by a number which keeps the product from passing 1, and which becomes the cotangent.
    """
    of_lse = xp.where(x.labels < 0, 0, x.lse_without_label_cotangent)
    of_entropy = xp.where(x.labels < 0, 0, x.entropy_without_label_cotangent)
    entropy = x.entropy_without_label
    scale = (abs(of_lse) + abs(of_entropy) * (1 + entropy)).clip(_SMALLEST_NORMAL)
    slopes = -of_entropy / scale
    factors = {"intercepts": of_lse / scale - slopes * (x.lse_without_label - entropy), "slopes": slopes}
    return x._replace(lse_without_label_cotangent=scale, entropy_without_label_cotangent=None), factors


def _add_block_gradient(
    xp: Backend, table_gradient: Tensor, exp_logits: Tensor, scaled: Tensor, count: Tensor
) -> Tensor:
    """Adds `exp_logits.T @ scaled` to the table's gradient, which may still be None."""
    dtype, factors = dtypes.of(exp_logits), []
    if dtype == "float16":
        factors = [(xp.magnitude(scaled, (1, 2))[:, 0] * 2.0 ** -HEADROOM[dtype]).clip(_SMALLEST_NORMAL)]
        scaled = scaled / factors[0][:, None]
    inputs = [exp_logits, xp.cast(scaled, dtype), *factors]
    options = dense_gemm.Options("float32", transpose_a=True, extras=("a_scale",) if factors else ())
    if table_gradient is not None:
        count = xp.zeros((1,), "int32") + exp_logits.shape[1] if count is None else count
        return xp.launch(tunables.ACCUMULATING_GEMM, [*inputs, xp.cast(count, "int32"), table_gradient], options)[0]
    if count is None:
        return xp.launch(dense_gemm.GEMM, inputs, options)[0]
    return xp.launch(tunables.TABLE_GRADIENT, [*inputs, count], options)[0]


def _add_label_gradients(
    xp: Backend, table_gradient: Tensor, x: Tensor, labels: Tensor, factors: Tensor, n: int
) -> Tensor:
    """Adds each token's x, times its factor, to its label's row of the table's gradient."""
    batch, height, d = table_gradient.shape
    rows = xp.where((labels >= 0) & (labels < n), labels + xp.arange(batch)[:, None] * height, -1).reshape(-1)
    order = xp.argsort(rows)
    inputs = [table_gradient, x.reshape(-1, d), factors.reshape(-1), xp.take(rows, order, 0), xp.cast(order, "int32")]
    return xp.launch(tunables.LABEL_ROWS, inputs, None)[0]


def _multipliers(xp: Backend, x: Operands, options: Options) -> flat.Named:
    """For each wanted gradient of the table or of the bias, the vectors that the tokens multiply its rows by."""
    found = {"table": x.x} if "table" in options.wanted else {}
    if "bias" in options.wanted:
        found["bias"] = xp.zeros((*x.labels.shape, tunables.ALIGNMENT), dtypes.of(x.x)) + 1
    return found


def _block_gradients(
    xp: Backend, options: Options, block: Block, sums: flat.Named, launched: flat.Named | None = None
) -> tuple[flat.Named, flat.Named]:
    """Gives a block's terms, its labels' factors and x's gradient, and adds to the sums of the other gradients.

    `launched` has the results of EXP_LOGITS, if the forward pass has kept them.
    """
    (x, count), label_rows = _without_ignored(xp, block), _label_rows(xp, block.x, options)
    x, entropy_factors = _with_entropy_in_factors(xp, x) if options.entropy else (x, {})
    if launched is None:
        references = _references(xp, x, label_rows, options)
        launched = _exp_logits(xp, Block(x, count), options, stores=True, **references, **entropy_factors)
    exp_logits, exp_sum, n, sums = launched["exp_logits"], launched["exp_sums"], table_rows(x, options), dict(sums)
    mean_row = _mean_row(xp, x, options)
    found = _terms(xp, x, launched, mean_row)
    g = flat.term_cotangents(xp, x, found, options)
    scales = _tempered(x, xp.where((exp_sum == 0) | (x.labels < 0), 0, g.lse_without_label / exp_sum))[..., None]
    factors = terms.through_cap(launched["label_logits"], _tempered(x, g.label_logit), options.soft_cap)
    factors = xp.where((x.labels >= 0) & (x.labels < n), factors, 0)
    of_mean_row = None if mean_row is None else _tempered(x, g.mean_logit)[..., None]
    by_token = present(found) | {"factors": factors}
    if "x" in options.wanted:
        of_others = terms.without_ignored(xp, x.labels, _times_table(xp, exp_logits, x, options, count))
        of_x = scales * of_others + factors[..., None] * label_rows
        by_token["x_gradient"] = of_x if mean_row is None else of_x + of_mean_row * mean_row
    for name, vectors in _multipliers(xp, x, options).items():
        sums[name] = _add_block_gradient(xp, sums.get(name), exp_logits, scales * xp.cast(vectors, "float32"), count)
        if mean_row is not None:
            share = (of_mean_row * xp.cast(vectors, "float32")).sum(1)[:, None] / n
            sums[f"each_row_of_{name}"] = total([sums.get(f"each_row_of_{name}"), share])
    return by_token, sums


def _over_blocks(xp: Backend, x: Operands, options: Options) -> flat.Named:
    step = functools.partial(_block_gradients, xp, options)
    bare = x._replace(**dict.fromkeys(KEPT)) if flat.has_cotangents(x) else x
    if not flat.has_cotangents(x) or x.kept_terms is None or not (count := kept.token_count(x, options)):
        return compaction.over_tokens(xp, bare, _block_size(x, options), step, {})
    split = kept.Split.of(xp, x._replace(kept_exp_logits=None), count, x.kept_terms)
    by_token, sums = step(split.block, {}, split.launched(x.kept_exp_logits))
    size = _block_size(x, options, 2 * math.prod(x.kept_exp_logits.shape))
    rest = compaction.over_tokens(xp, split.rest._replace(kept_terms=None), size, step, sums)
    return rest | {name: split.by_token(xp, each, rest[name]) for name, each in by_token.items()}


def gradients(xp: Backend, x: Operands, options: Options) -> flat.Named:
    """Gives the terms and the wanted gradients, for the VJP and for a total loss that comes with its gradients."""
    d, n = x.x.shape[2], table_rows(x, options)
    x, options = _for_kernels(xp, x, options)
    found = _over_blocks(xp, x, options)
    if "x" in options.wanted:
        found["x_gradient"] = found["x_gradient"][..., :d]
    for name, vectors in _multipliers(xp, x, options).items():
        gradient = _add_label_gradients(xp, found[name], vectors, x.labels, found["factors"], n)
        gradient = xp.added(gradient, found[f"each_row_of_{name}"]) if options.label_smoothing else gradient
        found[f"{name}_gradient"] = gradient[:, :n, :d] if name == "table" else gradient[:, :n, 0]
    return found


def _refusal(operation: Operation, types: Operands, options: Options) -> str | None:
    names, (batch, m) = (types.x.dtype, types.table.dtype), flat.Flattening.of(operation, types, options).shape
    if names[0] != names[1] or names[0] not in HEADROOM:
        return "the kernels take x and table both in bfloat16 or both in float16, and these are " + " and ".join(names)
    if options.soft_cap and options.label_smoothing:
        return "the kernels take label_smoothing or soft_cap, and not both"
    if "temperature" in flat.wanted_gradients(options):
        return "the kernels give no gradient for the temperature"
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
        varies = "the framework sums the mean logit for label_smoothing" if options.label_smoothing else ""
        return Plan(
            lambda xp, x: flat.on_flat_call(operation, launch)(xp, x, options), copies, varies_with_batch=varies
        )

    return plan
