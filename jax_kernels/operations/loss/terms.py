"""What is known of a token's softmax, and the derivatives of that, from a few terms.

The two main terms are the label's logit, and the log-sum-exp of all the other logits. The loss is the softplus of the
second less the first. Nothing cancels there or in its derivatives, so a label with a probability of 1 - 1e-30 still has
a precise gradient. The entropy is likewise a sum of parts that are never negative. All terms are 0 for a token that is
ignored.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

from jax_kernels.kernels.loss.planning.arguments import LOWEST
from jax_kernels.operations.core.backend import Backend
from jax_kernels.runtime.shapes import Tensor

# Where the two main terms are this far apart, the smaller one's probability is zero in float32.
_WIDEST_GAP = 200.0


class Terms(NamedTuple):
    """A token's terms, or their tangents or cotangents. One that a call does not need is None."""

    lse_without_label: Tensor
    label_logit: Tensor
    entropy_without_label: Tensor = None  # that of the softmax of the other logits
    mean_logit: Tensor = None  # over all logits, for label smoothing

    @classmethod
    def among(cls, named: Mapping[str, Tensor], suffix: str = "") -> Self:
        """Picks the terms from arrays that have their names, perhaps with a suffix."""
        return cls(*(named.get(name + suffix) for name in cls._fields))


class Best(NamedTuple):
    """A token's largest logit, and the first column that has it."""

    best_logit: Tensor
    best_column: Tensor


def nonzero(xp: Backend, divisor: Tensor) -> Tensor:
    """Puts 1 in place of 0, in a divisor whose dividend is then 0 too."""
    return xp.where(divisor == 0, 1, divisor)


def zero_if_ignored(xp: Backend, labels: Tensor, terms: Terms) -> Terms:
    return Terms(*(None if each is None else xp.where(labels < 0, 0, each) for each in terms))


def lse_from_exp_sum(xp: Backend, shift: Tensor, exp_sum: Tensor) -> Tensor:
    """The log-sum-exp of some logits, from their sum of `exp(logit - shift)`, which may be zero."""
    return xp.where(exp_sum == 0, LOWEST, shift + xp.log(nonzero(xp, exp_sum)))


def entropy_from_exp_sum(xp: Backend, exp_sum: Tensor, exponent_sum: Tensor) -> Tensor:
    """The entropy of a softmax, from the sum of its exponentials, and the sum of each times its own logarithm."""
    divisor = nonzero(xp, exp_sum)
    return xp.log(divisor) - exponent_sum / divisor


def without_ignored(xp: Backend, labels: Tensor, x: Tensor) -> Tensor:
    """Zeroes the vectors of ignored tokens. One may hold NaN, which a factor of zero would not keep from a gradient."""
    return None if x is None else xp.where(labels[..., None] < 0, 0, x)


def logprobs(xp: Backend, terms: Terms) -> Tensor:
    return -xp.softplus(terms.lse_without_label - terms.label_logit)


def logsumexp(xp: Backend, terms: Terms) -> Tensor:
    gap = terms.lse_without_label - terms.label_logit
    larger = xp.where(gap > 0, terms.lse_without_label, terms.label_logit)
    return larger + xp.softplus(xp.where(gap > 0, -gap, gap))


def entropy(xp: Backend, terms: Terms) -> Tensor:
    """The entropy of the choice between the label and the others, plus the others' entropy times their probability."""
    gap = (terms.lse_without_label - terms.label_logit).clip(-_WIDEST_GAP, _WIDEST_GAP)
    of_label, of_others = xp.softplus(gap), xp.softplus(-gap)  # the negated logarithms of their probabilities
    return xp.exp(-of_label) * of_label + xp.exp(-of_others) * (of_others + terms.entropy_without_label)


def losses(xp: Backend, terms: Terms, z_loss: float, label_smoothing: float) -> Tensor:
    found = xp.softplus(terms.lse_without_label - terms.label_logit)
    if z_loss:
        found = found + z_loss * (terms.label_logit + found) ** 2
    return found + label_smoothing * (terms.label_logit - terms.mean_logit) if label_smoothing else found


def slopes(xp: Backend, terms: Terms, weights: Tensor, z_loss: float, label_smoothing: float) -> Terms:
    """The derivatives of the weighted losses by the terms."""
    gap = terms.lse_without_label - terms.label_logit
    missed = xp.exp(-xp.softplus(-gap))  # the probability of all but the label
    of_others, of_label = missed, -missed
    if z_loss:
        of_lse = 2 * z_loss * (terms.label_logit + xp.softplus(gap))
        of_others, of_label = missed * (1 + of_lse), of_lse * xp.exp(-xp.softplus(gap)) - missed
    if not label_smoothing:
        return Terms(weights * of_others, weights * of_label)
    return Terms(weights * of_others, weights * (of_label + label_smoothing), mean_logit=-label_smoothing * weights)


def capped(xp: Backend, logits: Tensor, soft_cap: float | None) -> Tensor:
    return soft_cap * xp.tanh(logits / soft_cap) if soft_cap else logits


def through_cap(logits: Tensor, factor: Tensor, soft_cap: float | None) -> Tensor:
    """Multiplies a factor by the cap's derivative, at logits that are capped already."""
    return factor * (1 - (logits / soft_cap) ** 2) if soft_cap else factor
