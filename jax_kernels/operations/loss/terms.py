"""The loss of a token, and its derivatives, from two terms.

The terms are the label's logit, and the log-sum-exp of all the other logits. The loss is the softplus of the second
less the first. Nothing cancels there or in its derivatives, so a label with a probability of 1 - 1e-30 still has a
precise gradient. Both terms are 0 for a token that is ignored.
"""

from typing import NamedTuple

from jax_kernels.kernels.loss.planning.arguments import LOWEST
from jax_kernels.operations.core.backend import Backend
from jax_kernels.runtime.shapes import Tensor


class Terms(NamedTuple):
    lse_without_label: Tensor
    label_logit: Tensor


def nonzero(xp: Backend, divisor: Tensor) -> Tensor:
    """Puts 1 in place of 0, in a divisor whose dividend is then 0 too."""
    return xp.where(divisor == 0, 1, divisor)


def zero_if_ignored(xp: Backend, labels: Tensor, terms: Terms) -> Terms:
    return Terms(*(xp.where(labels < 0, 0, each) for each in terms))


def from_exp_sum(xp: Backend, labels: Tensor, shift: Tensor, exp_sum: Tensor, label_logit: Tensor) -> Terms:
    """`exp_sum` is the sum of `exp(logit - shift)` over the logits other than the label's. It may be zero."""
    lse_without_label = xp.where(exp_sum == 0, LOWEST, shift + xp.log(nonzero(xp, exp_sum)))
    return zero_if_ignored(xp, labels, Terms(lse_without_label, label_logit))


def without_ignored(xp: Backend, labels: Tensor, x: Tensor) -> Tensor:
    """Zeroes the vectors of ignored tokens. One may hold NaN, which a factor of zero would not keep from a gradient."""
    return None if x is None else xp.where(labels[..., None] < 0, 0, x)


def losses(xp: Backend, terms: Terms, z_loss: float) -> Tensor:
    found = xp.softplus(terms.lse_without_label - terms.label_logit)
    return found + z_loss * (terms.label_logit + found) ** 2 if z_loss else found


def slopes(xp: Backend, terms: Terms, weights: Tensor, z_loss: float) -> Terms:
    """The derivatives of the weighted losses by the two terms."""
    gap = terms.lse_without_label - terms.label_logit
    missed = xp.exp(-xp.softplus(-gap))  # the probability of all but the label
    if not z_loss:
        return Terms(weights * missed, -weights * missed)
    of_lse = 2 * z_loss * (terms.label_logit + xp.softplus(gap))
    return Terms(weights * missed * (1 + of_lse), weights * (of_lse * xp.exp(-xp.softplus(gap)) - missed))


def capped(xp: Backend, logits: Tensor, soft_cap: float | None) -> Tensor:
    return soft_cap * xp.tanh(logits / soft_cap) if soft_cap else logits


def through_cap(logits: Tensor, factor: Tensor, soft_cap: float | None) -> Tensor:
    """Multiplies a factor by the cap's derivative, at logits that are capped already."""
    return factor * (1 - (logits / soft_cap) ** 2) if soft_cap else factor
