"""sample on torch tensors, and its plain version."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jax_kernels.operations.core import checks
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.sample import RULES, plain
from jax_kernels.operations.sample.definition import SAMPLE, Operands, Options, check_number, check_shape, shared_shape
from jax_kernels.torch import binding, dtensor, launcher, replay
from jax_kernels.torch.custom_op import TorchBackend

# The increment and the multipliers of SplitMix64, as signed numbers. They are from Steele, Lea and Flood, "Fast
# splittable pseudorandom number generators" (2014).
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


class Sample(NamedTuple):
    tokens: Tensor
    logprobs: Tensor


def sample(
    logits: Tensor,
    *,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    generator: torch.Generator | None = None,
    seeds: Tensor | int | None = None,
    offsets: Tensor | int | None = None,
    implementation: str | None = None,
) -> Sample:
    """Draws a token from each row of logits, after exact filters that apply in transformers' order.

    Each of the four parameters is a scalar or has a value for each row, and changing its value compiles nothing. The
    kernel and the plain version draw different tokens from the same distribution.

    Args:
      logits: `[..., n]` floats. NaN counts as -inf, and is never drawn. A row that has +inf takes the first, and one
        with nothing above -inf gives token 0.
      temperature: a float or `[...]`. It divides the logits. 0 or less takes the first largest logit.
      top_k: an integer or `[...]`. It keeps the k largest, with the lower index first among equals. 0 or less keeps
        all.
      top_p: a float or `[...]`. Of those, it keeps the fewest whose share of the probability reaches it, and at least
        one. 1 keeps all.
      min_p: a float or `[...]`. It drops the tokens whose probability is under `min_p` times the largest.
      generator: the source of randomness. By default it is torch's own for the device.
      seeds: an integer or `[...]`, in place of a generator. With one for each row, a token depends only on its own
        row's seed, offset, logits and parameters. From a single seed, each row gets its own, by its number.
      offsets: an integer or `[...]` that tells one seed's draws apart, such as a request's position.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      A named tuple of int64 `tokens` and float32 `logprobs`, both `[...]`. A logprob is the token's
      `log_softmax(logits / temperature)` before any filter, at temperature 1 for a greedy row. It passes no gradient.

    >>> jkt.sample(torch.tensor([[0.1, 0.6, 0.3], [0.5, 0.3, 0.2]]).log(), top_p=0.4).tokens
    tensor([1, 0])
    """
    launcher.check_tensors({"logits": logits})
    if seeds is None and offsets is not None:
        raise ValueError("offsets tell the draws of a seed apart, so they need seeds")
    if seeds is not None and generator is not None:
        raise ValueError("give seeds or a generator, not both")
    parameters = (
        _as_argument(replay.Float, temperature, "temperature", logits),
        _as_argument(replay.Count, top_k, "top_k", logits),
        _as_argument(replay.Float, top_p, "top_p", logits),
        _as_argument(replay.Float, min_p, "min_p", logits),
        _as_argument(replay.Count, offsets, "offsets", logits),
    )
    with dtensor.plain_tensors_allowed(logits):
        return replay.call(_sample, logits, _seeds(logits, generator, seeds), *parameters, implementation)


def _as_argument(kind: type[replay.Float | replay.Count], value: Any, name: str, logits: Tensor) -> Any:
    """Checks a parameter that may be a number in place of a tensor, and wraps a number to be passed by value."""
    if value is None or isinstance(value, Tensor):
        return value
    check_number(value, name)
    value = value.item() if isinstance(value, np.generic) else value
    if name == "offsets" and isinstance(value, int) and not 0 <= value < 2**31:  # A Count would clamp it.
        return _as_int64(value, logits)
    return replay.by_value(kind, value, logits)


def _as_int64(number: int, logits: Tensor) -> Tensor:
    """A Python integer modulo 2**64, as an int64 tensor on the device of the logits."""
    return torch.full((), (number + 2**63) % 2**64 - 2**63, device=logits.device)


def _seeds(logits: Tensor, generator: torch.Generator | None, seeds: Any) -> Tensor:
    """Gives an int64 seed for each row, as [..., 1]. Rows that share one of the caller's seeds get distinct ones."""
    rows, device = logits.shape[:-1], logits.device
    if seeds is None:
        source = {} if generator is None else {"generator": generator}
        return torch.randint(2**63 - 1, (*rows, 1), device=device, **source)
    if not isinstance(seeds, Tensor):
        seeds = _as_int64(checks.integer(seeds, "seeds"), logits)
    launcher.check_tensors({"logits": logits, "seeds": seeds})
    checks.integers(seeds, "seeds")
    check_shape(seeds.shape, "seeds", logits)
    if seeds.shape != rows:
        shared = shared_shape(seeds.shape, rows)
        seeds = seeds.long() + torch.arange(math.prod(shared), device=device).reshape(shared) * _GOLDEN_GAMMA
    return seeds.long().unsqueeze(-1)


def _logical_shift_right(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _splitmix64(x: Tensor) -> Tensor:
    """The mixing function of SplitMix64, which scrambles each int64."""
    x = (x ^ _logical_shift_right(x, 30)) * _MULTIPLIERS[0]
    x = (x ^ _logical_shift_right(x, 27)) * _MULTIPLIERS[1]
    return x ^ _logical_shift_right(x, 31)


def _ranked_count(xp: TorchBackend, x: Operands) -> int | None:
    """How many of each row's largest logits hold all that can be drawn, or None if the rows need no order.

    Only on a CPU can the parameters be read without waiting for a device.
    """
    n = x.logits.shape[-1]
    if xp.is_on_accelerator() or launcher.dry_run():
        return n if plain.needs_order(x) else None
    is_drawn = x.temperature.float() > 0
    top_k = xp.zeros((), "int32") if x.top_k is None else xp.counts(x.top_k)
    has_top_k = (top_k > 0) & (top_k < n)
    has_top_p = False if x.top_p is None else x.top_p.float() < 1
    count = int(torch.where(is_drawn, torch.where(has_top_k, top_k, n), 1).max())
    return count if count < n or (is_drawn & (has_top_k | has_top_p)).any() else None


def _log_exp_sums(xp: TorchBackend, x: Operands, logits: Tensor, top: Tensor) -> Tensor:
    """Each row's log-sum-exp of its scaled logits, or 0 if the largest is infinite. It overwrites the logits."""
    scaled = logits.sub_(top[..., None]) / plain.divisor(xp, x)
    # An infinite temperature makes NaN of a logit of -inf.
    return torch.where(top.isfinite(), scaled.exp_().nansum(-1).log(), 0)


def _draw(xp: TorchBackend, x: Operands) -> Results:
    """Applies top_p and min_p to the tokens that top_k keeps, and draws by inverting the cumulative distribution.

    The exponentials of the logits are summed as fixed-point integers. So the order of summing does not matter, and a
    token whose exponential rounds to zero is never drawn.
    """
    logits, n = x.logits.float().nan_to_num(-math.inf, math.inf, -math.inf), x.logits.shape[-1]
    row = plain.ranked(xp, x, logits, count := _ranked_count(xp, x))
    kept = (row.scaled.exp() * 2.0 ** (62 - n.bit_length())).round().long() * row.is_candidate
    if x.top_p is not None and count is not None:
        top_p, cumulative = x.top_p.float().double()[..., None], kept.cumsum(-1)
        threshold = (top_p * plain.TOP_P_SLACK * cumulative[..., -1:]).clamp(min=0)
        kept = kept * ~((cumulative - kept > threshold) & (top_p < 1))
    if x.min_p is not None:
        kept = kept * ~(row.scaled < x.min_p.float().clamp(max=1).log()[..., None])
    # The draw sums in the order of the tokens, so that a row draws the same however much of it was ranked.
    if count is None:
        by_token = row.tokens
    elif count == n:
        by_token = xp.scatter(torch.arange(n, device=xp.device).expand_as(row.tokens), row.tokens, -1, n)
    else:
        by_token = row.tokens.argsort()
    cumulative = (kept if count is None else xp.take(kept, by_token, -1)).cumsum(-1)
    offsets = 0 if x.offsets is None else x.offsets.long()[..., None] * _GOLDEN_GAMMA
    total = cumulative[..., -1:]
    # The top 53 bits of the hash make a float64 that is uniform in [0, 1).
    fraction = _logical_shift_right(_splitmix64(_splitmix64(x.seeds + _GOLDEN_GAMMA) + offsets), 11).double() * 2**-53
    passed = (cumulative <= (fraction * total).long().minimum(total - 1)).sum(-1, keepdim=True)
    tokens, scaled = (xp.take(each, xp.take(by_token, passed, -1), -1)[..., 0] for each in (row.tokens, row.scaled))
    return tokens, torch.where(row.top == -math.inf, -math.inf, scaled - _log_exp_sums(xp, x, logits, row.top))


def _plain(xp: TorchBackend, x: Operands, options: Options) -> Results:
    return plain.in_blocks(xp, x, options, functools.partial(_draw, xp))


binding.bind(RULES, _plain)
_sample = binding.public_body(SAMPLE, pack=Sample)
