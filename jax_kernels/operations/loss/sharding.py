"""The loss's operations on a device's part of the tokens and of the table's rows."""

from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import sum_over_devices
from jax_kernels.operations.loss import flat, terms
from jax_kernels.operations.loss.definition import (
    DERIVATIVE,
    KEPT,
    LOSS,
    TOTAL,
    TOTAL_WITH_GRADIENTS,
    by_name,
    losses,
    residuals,
    slopes,
    table_rows,
    terms_in,
    token_labels,
    token_sum,
)
from jax_kernels.operations.loss.terms import Best, Terms
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def _with_local_labels(xp: Backend, shard: Shard, part: Operands, options: Options) -> Operands:
    """Numbers the labels from this device's first row of the table."""
    n = table_rows(part, options)
    local = part.labels - shard.index("n") * n
    return part._replace(labels=xp.where(part.labels < 0, -1, xp.where((local >= 0) & (local < n), local, n)))


def _merged_terms(xp: Backend, shard: Shard, local: Terms) -> Terms:
    parts = shard.gather(local.lse_without_label[..., None], "n")
    shift = xp.largest(parts, [-1])
    log_sum = xp.log(xp.exp(parts - shift).sum(-1))
    merged = Terms(shift[..., 0] + log_sum, shard.sum(local.label_logit, "n"))
    if local.entropy_without_label is not None:
        log_shares = parts - shift - log_sum[..., None]
        entropies = shard.gather(local.entropy_without_label[..., None], "n")
        merged = merged._replace(entropy_without_label=(xp.exp(log_shares) * (entropies - log_shares)).sum(-1))
    if local.mean_logit is not None:
        merged = merged._replace(mean_logit=shard.sum(local.mean_logit, "n") / shard.count("n"))
    return merged


def _merged_best(xp: Backend, shard: Shard, local: Best, n: int) -> Best:
    """Of devices whose best logits are equal, the first has the first column."""
    logits, columns = (shard.gather(each[..., None], "n") for each in local)
    device = xp.argmax(logits)[..., None]
    return Best(xp.take(logits, device, -1)[..., 0], xp.take(columns, device, -1)[..., 0] + device[..., 0] * n)


def merge_terms(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """A device that has some of the table's rows finds the terms over those. Only the terms travel."""
    if shard.count("n") == 1:
        return xp.call(LOSS, part, options)
    own = _with_local_labels(xp, shard, part, options)
    local = by_name(xp.call(LOSS, own, options._replace(kept=0)), options)
    merged = present(terms.zero_if_ignored(xp, part.labels, _merged_terms(xp, shard, Terms.among(local))))
    if options.argmax:
        best = Best(local["best_logit"], local["best_column"])
        merged |= present(_merged_best(xp, shard, best, table_rows(part, options)))
    types = zip(LOSS.results, LOSS.result_types(part, options), strict=True)
    return [merged[name] if name in merged else xp.zeros(like.shape, like.dtype) for name, like in types]


def _sum_with_gradients(
    operation: Operation, xp: Backend, shard: Shard, part: Operands, options: Options, shares: Results
) -> Results:
    """Sums shares that end with the gradients. One that will end as bfloat16 travels as that."""
    narrow = {f"{name}_gradient" for name, x in present(part).items() if dtypes.of(x) == "bfloat16"}
    named = zip(operation.results, shares, strict=True)
    shares = [xp.cast(share, "bfloat16") if name in narrow else share for name, share in named]
    return [xp.cast(x, "float32") for x in sum_over_devices(operation, shard, part, options, shares)]


def merge_gradients(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Each device gives what its tokens and its rows of the table add to the gradients."""
    if shard.count("n") > 1:
        part, options = _with_local_labels(xp, shard, part, options), options._replace(is_table_split=True)
        part = part._replace(**dict.fromkeys(KEPT))
        if part.mean_logit_cotangent is not None:
            part = part._replace(mean_logit_cotangent=part.mean_logit_cotangent / shard.count("n"))
    return _sum_with_gradients(DERIVATIVE.vjp, xp, shard, part, options, xp.call(DERIVATIVE.vjp, part, options))


def _sum_over_tokens(shard: Shard, share: Tensor, options: Options) -> Tensor:
    return shard.sum(share, *(label for label in token_labels(options) if shard.count(label) > 1))


def merge_total(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """With the table's rows split, no device knows a token's softmax before the others have sent their terms."""
    if shard.count("n") == 1:
        (share,) = xp.call(TOTAL, part, options)
    else:
        found = terms_in(merge_terms(xp, shard, part._replace(weights=None), options), options)
        share = token_sum(losses(xp, found, options) * part.weights, options)
    return [_sum_over_tokens(shard, share, options)]


def merge_total_with_gradients(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """With the table's rows split, the terms must travel first, so the gradients take the VJP's further product."""
    if shard.count("n") == 1:
        shares = xp.call(TOTAL_WITH_GRADIENTS, part, options)
        return _sum_with_gradients(TOTAL_WITH_GRADIENTS, xp, shard, part, options, shares)
    unweighted = part._replace(weights=None)
    found = terms_in(merge_terms(xp, shard, unweighted, DERIVATIVE.primal_options(options)), options)
    operands = DERIVATIVE.vjp.operands(*unweighted, *residuals(found), *slopes(xp, found, part.weights, options))
    gradients = merge_gradients(xp, shard, operands, options)
    sums = flat.sum_of_losses(xp, found, part.weights, options)
    return [_sum_over_tokens(shard, sums["total"], options), sums["losses"], *gradients]
