"""The weighted sum of the tokens' losses, TOTAL. It is an operation so that its derivative can take one product less.

The cotangent of a sum is one number, and can be applied last. So where the sum will be differentiated, SAVING stands in
for it, and also gives each token's loss and both gradients, in three products. The gradients stay in float32 until they
meet that cotangent, so that loss scaling works for float16.
"""

import functools

from jax_kernels.operations import loss_launches, loss_layout, loss_plain, loss_terms, loss_tokens
from jax_kernels.operations.loss_layout import Found, Operands, Options, Pulled, token_sum, tokens
from jax_kernels.operations.loss_terms import Terms
from jax_kernels.operations.loss_tokens import DIFFERENTIABLE, GRADIENTS, TERMS, TRANSPOSES
from jax_kernels.operations.operation import Gradients, Operation, Pullback, Results, present, total
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Shard, Tensor


def weighted(xp: Backend, terms: Results, weights: Tensor, options: Options) -> Tensor:
    return loss_terms.losses(xp, Terms(*terms), options) * weights


def summed(xp: Backend, x: Operands, options: Options) -> Results:
    terms = xp.call(TERMS, x._replace(weights=None), options)
    return [token_sum(weighted(xp, terms, x.weights, options), options)]


def _over_devices(shard: Shard, share: Tensor, options: Options) -> Tensor:
    return shard.sum(share, *(label for label in tokens(options) if shard.count(label) > 1))


def _merge_total(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """With the table's rows split, no device knows a token's softmax before the others have sent their terms."""
    if shard.count("n") == 1:
        (share,) = xp.call(TOTAL, part, options)
    else:
        terms = loss_tokens.merge_terms(xp, shard, part._replace(weights=None), options)
        share = token_sum(weighted(xp, terms, part.weights, options), options)
    return [_over_devices(shard, share, options)]


def _total_tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    """Under vmap each member has a cotangent of its own, and SAVING would keep a gradient of the table for each."""
    is_moving = dots.x is not None or dots.table is not None
    if is_moving and len(x.table.shape) == 2:
        return _tangent_by_saving(xp, x, options, dots)
    unweighted = x._replace(weights=None)
    terms, moved = (
        loss_tokens.tangent(xp, unweighted, options, dots) if is_moving else (xp.call(TERMS, unweighted, options), [])
    )
    slopes = loss_terms.slopes(xp, Terms(*terms), x.weights, options)
    shares = [slope * dot for slope, dot in zip(slopes, moved, strict=False)]
    shares += [] if dots.weights is None else [weighted(xp, terms, dots.weights, options)]
    return [token_sum(weighted(xp, terms, x.weights, options), options)], [token_sum(total(shares), options)]


def _with_total(xp: Backend, x: Operands, options: Options, found: Found) -> Found:
    losses = loss_terms.losses(xp, Terms(found["others"], found["picked"]), options)
    return found | {"losses": losses, "total": token_sum(losses * x.weights, options)}


def _slopes_of_total(saved: Results, options: Options) -> Found:
    """From SAVING's results, the gradient of each operand that it has one for."""
    found = dict(zip(("weights", *DIFFERENTIABLE), saved[1:], strict=True))
    return loss_tokens.as_stored({name: found[name] for name in ("weights", *options.wanted.split())}, options)


def _tangent_by_saving(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    """For operands without batch axes."""
    options = options._replace(wanted=" ".join(name for name in DIFFERENTIABLE if name in present(dots)))
    slopes = _slopes_of_total(saved := xp.call(SAVING, x, options), options)
    return saved[:1], [total((slopes[name] * xp.cast(dot, "float32")).sum() for name, dot in present(dots).items())]


def _saving_backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    (g, *others), slopes = pullback.cotangents, _slopes_of_total(pullback.results, options)
    if any(each is not None for each in others) or not slopes.keys() >= set(pullback.wanted):
        return loss_tokens.backward_of_unfused(SAVING, xp, x, options, pullback)

    def gradient(slope: Tensor, like: Tensor) -> Tensor:
        factor = g[(..., *[None] * (len(slope.shape) - len(g.shape)))]
        return xp.times(slope, factor, dtypes.of(like if like.shape == slope.shape else slope))

    return {name: gradient(slopes[name], getattr(x, name)) for name in pullback.wanted}


def _merge_saving(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    if shard.count("n") == 1:
        return loss_tokens.added_up(SAVING, xp, shard, part, options, xp.call(SAVING, part, options))
    terms = Terms(*loss_tokens.merge_terms(xp, shard, part._replace(weights=None), options._replace(wanted="")))
    pulled = Pulled(*part[:3], terms.others, *loss_terms.slopes(xp, terms, part.weights, options))
    shares, own = (
        loss_tokens.gradient_shares(xp, shard, pulled, options),
        _with_total(xp, part, options, terms._asdict()),
    )
    gradients = loss_tokens.added_up(GRADIENTS, xp, shard, pulled, options, shares)
    return [_over_devices(shard, own["total"], options), own["losses"], *gradients]


TOTAL: Operation = Operation(
    name="linear_cross_entropy_total",
    operands=Operands,
    options=Options,
    check=lambda xp, x, options: options,
    axes=lambda x, options: loss_layout.axes(x, options, ["total"]),
    transposes=TRANSPOSES,
    dtypes=lambda x, options: ["float32"],
    plan=lambda types, options, devices: "it is a sum over the results of linear_cross_entropy",
    split=TERMS.split,
    merge=_merge_total,
    outruns_plain=lambda x: False,
    work=functools.partial(loss_tokens.work, 1),
    unfused=summed,
    tangent=_total_tangent,
    backward=None,
    saves=(),
)
SAVING: Operation = loss_tokens.defined(
    "linear_cross_entropy_saving",
    ("total", "losses", *DIFFERENTIABLE),
    loss_plain.gradients,
    loss_launches.gradients,
    _with_total,
    operands=Operands,
    merge=_merge_saving,
    backward=_saving_backward,
    saves=(*Operands._fields, 1, 2, 3),
)
