"""The exponentials that the forward pass keeps, so that the backward pass need not compute their logits again.

They are those of the first tokens that count (compaction.py). Their array has `kept` entries for each token, so that it
is split as the tokens are, but it holds whole rows for a share of them. That layout holds only for the tokens that one
device had in one call, and XLA may split the two passes differently. So each token also has a stamp, which is its
number plus the number of tokens. Unless all stamps are right, the backward pass computes everything again.
"""

import math
from typing import NamedTuple, Self

from jax_kernels.kernels.loss.planning import tunables
from jax_kernels.kernels.loss.planning.arguments import HEADROOM
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Options
from jax_kernels.operations.loss import compaction, flat
from jax_kernels.operations.loss.definition import KEPT_TERMS, table_rows
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.choice import INVARIANT
from jax_kernels.runtime.shapes import Tensor

# The kept exponentials take at most this much, which leaves the backward pass room for its blocks (launches.py).
KEPT_BYTES = 1_600_000_000
# The share of the tokens is a number of eighths. Under a half, it would not make up for the smaller blocks of the rest.
_EIGHTHS = (8, 7, 6, 5, 4)
_MAX_TOKENS = 1 << 23  # A stamp is exact in float32.


def training_options(xp: Backend, x: Operands, options: Options) -> Options:
    """The options of a forward pass whose gradients will be taken.

    An entropy's gradient needs other factors in the exponentials. And keeping them changes a sum's last bits.
    """
    shape, n = x.labels.shape, table_rows(x, options)
    if options.entropy or xp.implementation_here() in ("xla", INVARIANT) or isinstance(x.table, QuantizedLeaves):
        return options
    if not dtypes.of(x.x) == dtypes.of(x.table) in HEADROOM or not all(isinstance(size, int) for size in (*shape, n)):
        return options
    m, widths = math.prod(shape), (tunables.aligned(n) // 8 * eighths for eighths in _EIGHTHS)
    fitting = (width for width in widths if m >= compaction.MIN_TOKENS and 2 * m * width <= KEPT_BYTES)
    return options._replace(kept=next(fitting, 0))


def token_count(x: Operands, options: Options) -> int:
    """For how many of a flat call's tokens the exponentials are kept."""
    m, n = x.labels.shape[1], tunables.aligned(table_rows(x, options))
    if not (options.kept and compaction.applies(x) and isinstance(m, int) and m < _MAX_TOKENS):
        return 0
    entries = m * options.kept
    return entries // n if entries % n == 0 and 2 * entries <= KEPT_BYTES else 0


def _stamps(xp: Backend, m: int) -> Tensor:
    return xp.cast(xp.arange(m) + m, "float32")[None]


class Split(NamedTuple):
    """A flat call's tokens, as those whose exponentials are kept and the rest."""

    block: compaction.Block  # the tokens whose exponentials are kept
    rest: Operands  # the call in which those tokens are ignored
    is_kept: Tensor  # [1, m]
    places: Tensor  # [m]: each token's place in the block, which is arbitrary if the token is not there

    @classmethod
    def of(cls, xp: Backend, x: Operands, count: int, terms: Tensor = None) -> Self:
        """Splits off the first `count` tokens that count. Given the kept `terms`, it checks their stamps first."""
        places = compaction.positions(xp, x)
        is_kept = (places[None] < count) & (x.labels >= 0)
        if terms is not None:
            is_kept = is_kept & ((terms[..., 0] != _stamps(xp, x.labels.shape[1])).sum() == 0)
        only_kept, rest = (x._replace(labels=xp.where(each, x.labels, -1)) for each in (is_kept, ~is_kept))
        block = compaction.block_of(xp, only_kept, compaction.inverse(xp, places)[:count])
        return cls(block, rest, is_kept, places.clip(0, count - 1))

    def by_token(self, xp: Backend, of_block: Tensor, of_rest: Tensor | float) -> Tensor:
        is_kept = self.is_kept[(..., *[None] * (len(of_block.shape) - 2))]
        return xp.where(is_kept, compaction.take_tokens(xp, of_block, self.places), of_rest)

    def residuals(self, xp: Backend, launched: flat.Named) -> flat.Named:
        """What to keep of the results of EXP_LOGITS on the block."""
        terms = [_stamps(xp, self.places.shape[0]), *(self.by_token(xp, launched[name], 0) for name in KEPT_TERMS[1:])]
        return {
            "kept_exp_logits": launched["exp_logits"],
            "kept_terms": xp.concatenate([x[..., None] for x in terms], 2),
        }

    def launched(self, exp_logits: Tensor) -> flat.Named:
        """The results of EXP_LOGITS on the block, from what was kept."""
        terms = self.block.x.kept_terms
        named = {name: terms[..., i] for i, name in enumerate(KEPT_TERMS)}
        return named | {"exp_logits": exp_logits.reshape(1, terms.shape[1], -1)}
