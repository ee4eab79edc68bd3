"""The loss's operations on a device's part of the tokens and of the table's rows."""

from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import (
    Operands,
    Operation,
    Options,
    Results,
)
from jax_kernels.operations.core.rules import (
    sum_over_devices,
)
from jax_kernels.operations.loss import flat, terms
from jax_kernels.operations.loss.definition import (
    DERIVATIVE,
    LOSS,
    TOTAL,
    TOTAL_WITH_GRADIENTS,
    table_rows,
    token_labels,
    token_sum,
    weighted_losses,
)
from jax_kernels.operations.loss.terms import Terms
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def _with_local_labels(xp: Backend, shard: Shard, part: Operands, options: Options) -> Operands:
    """Numbers the labels from this device's first row of the table."""
    n = table_rows(part, options)
    local = part.labels - shard.index("n") * n
    return part._replace(labels=xp.where(part.labels < 0, -1, xp.where((local >= 0) & (local < n), local, n)))


def merge_terms(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """A device that has some of the table's rows finds both terms over those. Only the terms travel."""
    if shard.count("n") == 1:
        return xp.call(LOSS, part, options)
    local = Terms(*xp.call(LOSS, _with_local_labels(xp, shard, part, options), options))
    parts = shard.gather(local.lse_without_label[..., None], "n")
    shift = xp.largest(parts, [-1])
    lse_without_label = shift[..., 0] + xp.log(xp.exp(parts - shift).sum(-1))
    return [xp.where(part.labels < 0, 0, lse_without_label), shard.sum(local.label_logit, "n")]


def _sum_with_gradients(
    operation: Operation, xp: Backend, shard: Shard, part: Operands, options: Options, shares: Results
) -> Results:
    """Sums shares of which the last two are the gradients. One that will end as bfloat16 travels as that."""
    gradients = zip(shares[-2:], (part.x, part.table), strict=True)
    narrow = [xp.cast(share, "bfloat16") if dtypes.of(like) == "bfloat16" else share for share, like in gradients]
    return [xp.cast(x, "float32") for x in sum_over_devices(operation, shard, part, options, [*shares[:-2], *narrow])]


def merge_gradients(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Each device gives what its tokens and its rows of the table add to the gradients."""
    if shard.count("n") > 1:
        part, options = _with_local_labels(xp, shard, part, options), options._replace(is_table_split=True)
    return _sum_with_gradients(DERIVATIVE.vjp, xp, shard, part, options, xp.call(DERIVATIVE.vjp, part, options))


def _sum_over_tokens(shard: Shard, share: Tensor, options: Options) -> Tensor:
    return shard.sum(share, *(label for label in token_labels(options) if shard.count(label) > 1))


def merge_total(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """With the table's rows split, no device knows a token's softmax before the others have sent their terms."""
    if shard.count("n") == 1:
        (share,) = xp.call(TOTAL, part, options)
    else:
        both_terms = merge_terms(xp, shard, part._replace(weights=None), options)
        share = token_sum(weighted_losses(xp, both_terms, part.weights, options), options)
    return [_sum_over_tokens(shard, share, options)]


def merge_total_with_gradients(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """With the table's rows split, the terms must travel first, so the gradients take the VJP's further product."""
    if shard.count("n") == 1:
        shares = xp.call(TOTAL_WITH_GRADIENTS, part, options)
        return _sum_with_gradients(TOTAL_WITH_GRADIENTS, xp, shard, part, options, shares)
    unweighted = part._replace(weights=None)
    both_terms = Terms(*merge_terms(xp, shard, unweighted, DERIVATIVE.primal_options(options)))
    cotangents = terms.slopes(xp, both_terms, part.weights, options.z_loss)
    operands = DERIVATIVE.vjp.operands(*unweighted, both_terms.lse_without_label, *cotangents)
    gradients, sums = (
        merge_gradients(xp, shard, operands, options),
        flat.sum_of_losses(xp, both_terms, part.weights, options),
    )
    return [_sum_over_tokens(shard, sums["total"], options), sums["losses"], *gradients]
