"""The loss of a token, and its derivatives, from two numbers.

`picked` is the label's logit, and `others` the log-sum-exp of the rest. The loss is `softplus(others - picked)`.
Nothing cancels there or in its derivatives, so a label with a probability of 1 - 1e-30 still has a precise gradient.
Both numbers are 0 for a token that is ignored.
"""

from typing import NamedTuple

from jax_kernels.kernels.loss.planning.arguments import LOWEST
from jax_kernels.operations.loss_layout import Operands, Options, Pulled
from jax_kernels.runtime.backend import Backend, Tensor


class Terms(NamedTuple):
    others: Tensor
    picked: Tensor


def of_masses(xp: Backend, labels: Tensor, shift: Tensor, total: Tensor, picked: Tensor) -> Terms:
    """`total` is the sum of `exp(logit - shift)` over the other logits. It may be zero."""
    others = xp.where(total == 0, LOWEST, shift + xp.log(nonzero(xp, total)))
    return Terms(*(xp.where(labels < 0, 0, each) for each in (others, picked)))


def nonzero(xp: Backend, divisor: Tensor) -> Tensor:
    return xp.where(divisor == 0, 1, divisor)


def without_ignored(xp: Backend, labels: Tensor, x: Tensor) -> Tensor:
    """An ignored token may hold NaN, which a factor of zero would not keep from the gradients."""
    return None if x is None else xp.where(labels[..., None] < 0, 0, x)


def losses(xp: Backend, terms: Terms, options: Options) -> Tensor:
    found = xp.softplus(terms.others - terms.picked)
    return found + options.z_loss * (terms.picked + found) ** 2 if options.z_loss else found


def slopes(xp: Backend, terms: Terms, weights: Tensor, options: Options) -> Terms:
    """The derivatives of the weighted losses."""
    gap = terms.others - terms.picked
    missed = xp.exp(-xp.softplus(-gap))
    if not options.z_loss:
        return Terms(weights * missed, -weights * missed)
    pull = 2 * options.z_loss * (terms.picked + xp.softplus(gap))
    return Terms(weights * missed * (1 + pull), weights * (pull * xp.exp(-xp.softplus(gap)) - missed))


def cotangents(xp: Backend, x: Operands | Pulled, terms: Terms, options: Options) -> Terms:
    """They are either given, or those of the weighted sum of the losses."""
    found = Terms(x.of_others, x.of_picked) if isinstance(x, Pulled) else slopes(xp, terms, x.weights, options)
    if isinstance(x, Pulled) and options.is_part:
        found = found._replace(others=found.others * xp.exp(terms.others - x.others))
    return Terms(*(xp.where(x.labels < 0, 0, each) for each in found))


def capped(xp: Backend, logits: Tensor, options: Options) -> Tensor:
    return options.soft_cap * xp.tanh(logits / options.soft_cap) if options.soft_cap else logits


def through_cap(logits: Tensor, factor: Tensor, options: Options) -> Tensor:
    """`factor` times the cap's derivative, from logits that are capped already."""
    return factor * (1 - (logits / options.soft_cap) ** 2) if options.soft_cap else factor
