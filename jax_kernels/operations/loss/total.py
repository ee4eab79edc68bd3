"""The weighted sum of the tokens' losses, and its derivative, which takes one product less than theirs."""

from collections.abc import Collection

from jax_kernels.operations.core.arrays import total
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.derivatives import vjp_of_plain
from jax_kernels.operations.core.operation import Names, Results, Step, present
from jax_kernels.operations.core.operation import Options as VjpOptions
from jax_kernels.operations.core.rules import Gradients, Pullback
from jax_kernels.operations.loss.definition import (
    DERIVATIVE,
    LOSS,
    TOTAL_WITH_GRADIENTS,
    Operands,
    Options,
    losses,
    residuals,
    slopes,
    terms_in,
    token_sum,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def plain(xp: Backend, x: Operands, options: Options) -> Results:
    found = terms_in(xp.call(LOSS, x._replace(weights=None), options), options)
    return [token_sum(losses(xp, found, options) * x.weights, options)]


def _asking_for(names: Collection[str], options: Options) -> VjpOptions:
    """The options with which TOTAL_WITH_GRADIENTS gives the gradients of the operands that are named."""
    return DERIVATIVE.vjp.options(*options, wanted=tuple(name for name in DERIVATIVE.differentiable if name in names))


def for_training(xp: Backend, x: Operands, options: Options, wanted: Names | None) -> Results:
    asking = _asking_for(wanted or (), options)
    return xp.call(TOTAL_WITH_GRADIENTS, x, asking)[:1] if asking.wanted else plain(xp, x, options)


def _gradients_in(results: Results, options: VjpOptions) -> dict[str, Tensor]:
    """From the results of TOTAL_WITH_GRADIENTS, gives the total's gradient by each operand that it has one for."""
    _, by_token, *gradients = results
    found = {name: x for name, x in zip(DERIVATIVE.differentiable, gradients, strict=True) if name in options.wanted}
    if "table" in found and options.transpose_table:
        found["table"] = found["table"].mT
    return found | {"weights": by_token}


def jvp(xp: Backend, x: Operands, options: Options, tangents: Operands) -> tuple[Results, Results]:
    """The total's tangent, which is the dot product of its gradients with the operands' tangents.

    Under vmap each member would keep a gradient of the table, so there the tangent goes through the tokens' terms.
    """
    asking, unweighted = _asking_for(present(tangents), options), x._replace(weights=None)
    if asking.wanted and len(x.table.shape) == 2:
        results = xp.call(TOTAL_WITH_GRADIENTS, x, asking)
        gradients = _gradients_in(results, asking)
        shares = ((gradients[name] * xp.cast(tangent, "float32")).sum() for name, tangent in present(tangents).items())
        return results[:1], [total(shares)]
    found, by_token = terms_in(xp.call(LOSS, unweighted, options), options), []
    if asking.wanted:
        of_terms = terms_in(DERIVATIVE.tangents(xp, unweighted, options, residuals(found), tangents), options)
        by_token += [
            slope * getattr(of_terms, name) for name, slope in present(slopes(xp, found, x.weights, options)).items()
        ]
    if tangents.weights is not None:
        by_token.append(losses(xp, found, options) * tangents.weights)
    return [token_sum(losses(xp, found, options) * x.weights, options)], [token_sum(total(by_token), options)]


def vjp(plain_version: Step, xp: Backend, x: Operands, options: VjpOptions, pullback: Pullback) -> Gradients:
    """The VJP of TOTAL_WITH_GRADIENTS scales the gradients that it gave. Only a second derivative needs more."""
    (g, *others), gradients = pullback.cotangents, _gradients_in(pullback.results, options)
    if any(each is not None for each in others) or not gradients.keys() >= set(pullback.wanted):
        return vjp_of_plain(plain_version)(xp, x, options, pullback)

    def gradient(slope: Tensor, like: Tensor) -> Tensor:
        factor = g[(..., *[None] * (len(slope.shape) - len(g.shape)))]
        return xp.times(slope, factor, dtypes.of(like if like.shape == slope.shape else slope))

    return {name: gradient(gradients[name], getattr(x, name)) for name in pullback.wanted}
