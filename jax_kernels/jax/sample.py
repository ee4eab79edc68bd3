"""jk.sample, and its plain version, which is also its specification."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_kernels.jax import binding
from jax_kernels.jax.lowering import LoweringBackend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.sample import RULES, plain
from jax_kernels.operations.sample.definition import SAMPLE, Operands, Options, check_number, check_shape, shared_shape

_THREEFRY = "threefry2x32"
# Up to this many rows, their indices are a constant of the program, which saves launching an iota kernel.
_MAX_CONSTANT_ROWS = 1 << 12


class Sample(NamedTuple):
    tokens: jax.Array
    logprobs: jax.Array


# Exported programs hold this name.
jax.export.register_namedtuple_serialization(Sample, serialized_name="jax_kernels.Sample")


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: str | None = None,
) -> Sample:
    """Draws a token from each row of logits, after exact filters that apply in transformers' order.

    Each of the four parameters is a scalar or has a value for each row, and changing its value compiles nothing. The
    kernel and the plain version draw different tokens from the same distribution.

    Args:
      key: one key, or `[...]` with one for each row. In that case a token depends only on its own row's key, logits and
        parameters.
      logits: `[..., n]` floats. NaN counts as -inf, and is never drawn. A row that has +inf takes the first, and one
        with nothing above -inf gives token 0.
      temperature: a float or `[...]`. It divides the logits. 0 or less takes the first largest logit.
      top_k: an integer or `[...]`. It keeps the k largest, with the lower index first among equals. 0 or less keeps
        all.
      top_p: a float or `[...]`. Of those, it keeps the fewest whose share of the probability reaches it, and at least
        one. 1 keeps all.
      min_p: a float or `[...]`. It drops the tokens whose probability is under `min_p` times the largest.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      A named tuple of int32 `tokens` and float32 `logprobs`, both `[...]`. A logprob is the token's
      `log_softmax(logits / temperature)` before any filter, at temperature 1 for a greedy row. It passes no gradient.

    >>> logits = jnp.log(jnp.array([[0.1, 0.6, 0.3], [0.5, 0.3, 0.2]]))
    >>> jk.sample(jax.random.key(0), logits, top_p=0.4).tokens.tolist()
    [1, 0]
    """
    logits, seeds = binding.as_array(logits, "logits"), _seeds(key)
    parameters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    for name, value in parameters.items():
        check_number(value, name)
    if top_k is not None:
        parameters["top_k"] = binding.as_array(top_k, "top_k", saturates=True)
    offsets = None
    if seeds.shape[:-1] != logits.shape[:-1]:
        check_shape(seeds.shape[:-1], "key", logits)
        offsets = _row_numbers(shared_shape(seeds.shape[:-1], logits.shape[:-1]))
    checked = binding.check_arguments(SAMPLE, (logits, seeds, *parameters.values(), offsets))
    return Sample(*binding.run(SAMPLE, *checked, implementation))


def _row_numbers(shape: tuple[int, ...]) -> ArrayLike:
    rows = math.prod(shape)
    if isinstance(rows, int) and rows <= _MAX_CONSTANT_ROWS:
        return np.arange(rows, dtype="int32").reshape(shape)
    return jnp.arange(rows, dtype="int32").reshape(shape)


@functools.partial(jnp.vectorize, signature="(w)->(2)")
def _hash_to_two_words(words: jax.Array) -> jax.Array:
    return jax.random.key_data(functools.reduce(jax.random.fold_in, words, jax.random.key(0, impl=_THREEFRY)))


def _seeds(key: ArrayLike) -> jax.Array:
    """Gives a seed of two uint32 words for each PRNG key.

    Longer keys are hashed. `random.bits` would not do for them, because under vmap rbg reads only the first key.
    """
    words = binding.as_array(key, "key")
    if jax.dtypes.issubdtype(words.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(words)
    elif words.dtype != jnp.uint32 or words.shape[-1:] not in ((2,), (4,)):
        raise TypeError(f"key must come from jax.random.key or PRNGKey, got {words.dtype} of shape {words.shape}")
    return words if words.shape[-1] == 2 else _hash_to_two_words(words)


def _draw(xp: LoweringBackend, x: Operands) -> Results:
    """Applies top_p and min_p to the tokens that top_k keeps, and draws by the Gumbel-max trick."""
    n = x.logits.shape[-1]
    row = plain.ranked(xp, x, plain.real_logits(xp, x), n if plain.needs_order(x) else None)
    exp_logits, is_kept = jnp.exp(row.scaled), row.is_candidate
    if x.top_p is not None:
        top_p, kept_exp_logits = x.top_p.astype(jnp.float32)[..., None], jnp.where(is_kept, exp_logits, 0)
        cumulative = kept_exp_logits.cumsum(-1)
        is_reached = jnp.roll(cumulative, 1, -1) >= top_p * plain.TOP_P_SLACK * cumulative[..., -1:]
        is_kept &= ~(is_reached & (top_p < 1)).at[..., 0].set(False)
    if x.min_p is not None:
        is_kept &= ~(row.scaled < jnp.log(x.min_p.astype(jnp.float32).clip(max=1))[..., None])

    @functools.partial(jnp.vectorize, signature="(2),()->(n)")
    def noise(seed: jax.Array, offset: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl=_THREEFRY), offset)
        return jax.random.gumbel(key, (n,), jnp.float32, mode="high")

    offsets = jnp.zeros(x.seeds.shape[:-1], jnp.int32) if x.offsets is None else x.offsets
    # The noise is indexed by token, so that a row draws the same whether or not it was sorted.
    perturbed = row.scaled + xp.take(noise(x.seeds, offsets), row.tokens, -1)
    position = jnp.where(is_kept, perturbed, -jnp.inf).argmax(-1, keepdims=True)
    tokens, scaled = (xp.take(values, position, -1)[..., 0] for values in (row.tokens, row.scaled))
    return tokens, jnp.where(row.top == -jnp.inf, -jnp.inf, scaled - jnp.log(exp_logits.sum(-1)))


def _plain(xp: LoweringBackend, x: Operands, options: Options) -> Results:
    if xp.devices > 1:  # XLA would gather the rows to cut them into blocks.
        return _draw(xp, x)
    return plain.in_blocks(xp, x, options, functools.partial(_draw, xp))


binding.bind(RULES, _plain)
