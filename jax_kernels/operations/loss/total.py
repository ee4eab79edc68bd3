"""The weighted sum of the tokens' losses, and its derivative, which takes one product less than theirs."""

from collections.abc import Collection

from jax_kernels.operations.core.arrays import (
    total,
)
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.derivatives import vjp_of_plain
from jax_kernels.operations.core.operation import Names, Results, Step, present
from jax_kernels.operations.core.operation import Options as VjpOptions
from jax_kernels.operations.core.rules import (
    Gradients,
    Pullback,
)
from jax_kernels.operations.loss import terms
from jax_kernels.operations.loss.definition import (
    DERIVATIVE,
    LOSS,
    TOTAL_WITH_GRADIENTS,
    Operands,
    Options,
    token_sum,
    weighted_losses,
)
from jax_kernels.operations.loss.terms import Terms
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def plain(xp: Backend, x: Operands, options: Options) -> Results:
    both_terms = xp.call(LOSS, x._replace(weights=None), options)
    return [token_sum(weighted_losses(xp, both_terms, x.weights, options), options)]


def _asking_for(names: Collection[str], options: Options) -> VjpOptions:
    """The options with which TOTAL_WITH_GRADIENTS gives the gradients of those of x and the table that are named."""
    return DERIVATIVE.vjp.options(*options, wanted=tuple(name for name in DERIVATIVE.differentiable if name in names))


def for_training(xp: Backend, x: Operands, options: Options, wanted: Names | None) -> Results:
    asking = _asking_for(wanted or (), options)
    return xp.call(TOTAL_WITH_GRADIENTS, x, asking)[:1] if asking.wanted else plain(xp, x, options)


def _slopes(results: Results, options: VjpOptions) -> dict[str, Tensor]:
    """From the results of TOTAL_WITH_GRADIENTS, gives the total's gradient by each operand that it has one for."""
    _, losses, of_x, of_table = results
    found = {"weights": losses}
    if "x" in options.wanted:
        found["x"] = of_x
    if "table" in options.wanted:
        found["table"] = of_table.mT if options.transpose_table else of_table
    return found


def jvp(xp: Backend, x: Operands, options: Options, tangents: Operands) -> tuple[Results, Results]:
    """Under vmap each member has a cotangent of its own, and would keep its own gradient of the table until then."""
    asking, unweighted = _asking_for(present(tangents), options), x._replace(weights=None)
    if asking.wanted and len(x.table.shape) == 2:
        slopes = _slopes(results := xp.call(TOTAL_WITH_GRADIENTS, x, asking), asking)
        shares = ((slopes[name] * xp.cast(tangent, "float32")).sum() for name, tangent in present(tangents).items())
        return results[:1], [total(shares)]
    both_terms, by_token = Terms(*xp.call(LOSS, unweighted, options)), []
    if asking.wanted:
        of_terms = DERIVATIVE.tangents(xp, unweighted, options, both_terms[:1], tangents)
        pairs = zip(terms.slopes(xp, both_terms, x.weights, options.z_loss), of_terms, strict=True)
        by_token += [slope * tangent for slope, tangent in pairs]
    if tangents.weights is not None:
        by_token.append(weighted_losses(xp, both_terms, tangents.weights, options))
    out = token_sum(weighted_losses(xp, both_terms, x.weights, options), options)
    return [out], [token_sum(total(by_token), options)]


def vjp(plain_version: Step, xp: Backend, x: Operands, options: VjpOptions, pullback: Pullback) -> Gradients:
    """The VJP of TOTAL_WITH_GRADIENTS scales the gradients that it gave. Only a second derivative needs more."""
    (g, *others), slopes = pullback.cotangents, _slopes(pullback.results, options)
    if any(each is not None for each in others) or not slopes.keys() >= set(pullback.wanted):
        return vjp_of_plain(plain_version)(xp, x, options, pullback)

    def gradient(slope: Tensor, like: Tensor) -> Tensor:
        factor = g[(..., *[None] * (len(slope.shape) - len(g.shape)))]
        return xp.times(slope, factor, dtypes.of(like if like.shape == slope.shape else slope))

    return {name: gradient(slopes[name], getattr(x, name)) for name in pullback.wanted}
