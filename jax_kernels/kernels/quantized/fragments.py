"""Loads a warp's 16 rows of narrow weights from a stage, and widens them in registers to the MMA's fragments.

The widened values are exact, but for NF4's, which are rounded once. So is their product with a power of two, which is
all of a scale that they are ever multiplied by (dequantizing_loop.py). Only in a gradient's product, where each
position along K has a scale of its own, are they multiplied by whole scales, and rounded once.
"""

from cutlass import Float32, Uint32

from jax_kernels.kernels import ptx, widening
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES
from jax_kernels.kernels.gemm.swizzle import swizzled, swizzled_64
from jax_kernels.kernels.ptx import sm80
from jax_kernels.kernels.quantized import scales, transposed_scales
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits

# For each strip, a chunk's words in the order that the MMA takes them. For every 8 entries along K, there is a pair of
# 16-bit numbers from each of the thread's two rows.
Fragments = list[list[Uint32]]

_SIGN_AND_EXPONENT, _ONE = 0xFF800000, 0x3F800000


def _strip(traits: QuantizedTraits, index: int) -> Uint32:
    """The number within the tile of this consumer's `index`-th strip."""
    return pipeline.strip_in_tile(traits, pipeline.consumer_warp() // 4, index)


def _strip_address(traits: QuantizedTraits, stage: Uint32, index: int) -> Uint32:
    """The address of the weights for this consumer's `index`-th strip."""
    return pipeline.b_tile(traits, stage) + _strip(traits, index) * (64 * traits.b_row_bytes)


def _weights_row(traits: QuantizedTraits, stage: Uint32, strip: int, warp_row: Uint32) -> tuple[Uint32, Uint32]:
    """Finds one of this warp's 16 rows in a strip, as the address of some swizzled rows and its number among them."""
    if traits.is_interleaved:
        return pipeline.b_tile(traits, stage), scales.interleaved_row(traits, strip, warp_row)
    return _strip_address(traits, stage, strip), pipeline.consumer_warp() % 4 * 16 + warp_row


def _from_nibbles(traits: QuantizedTraits, stage: Uint32, strip: int, first: int) -> list[Uint32]:
    """A word serves 32 entries along K, so a chunk of 16 takes half of its pairs."""
    lane, dtypes = ptx.lane(), (traits.b_dtype, traits.a_dtype)
    address = swizzled_64(*_weights_row(traits, stage, strip, lane % 16), first // 32 * 16 + lane // 16 * 16)
    words = sm80.ldmatrix(address, max(2, traits.chunk_k // 16))
    upper, lower = ([x for word in words[half::2] for x in widening.from_nibbles(word, *dtypes)] for half in (0, 1))
    return [x for pair in zip(upper, lower, strict=True) for x in pair][first % 32 // 4 :][: traits.chunk_k // 4]


def _from_bytes(traits: QuantizedTraits, stage: Uint32, strip: int, first: int) -> list[Uint32]:
    lane = ptx.lane()
    row, below = _weights_row(traits, stage, strip, lane // 4), (16 if traits.is_interleaved else 8) * ROW_BYTES
    starts = (swizzled(*row, k + lane % 4 * 2) for k in range(first, first + traits.chunk_k, 16))
    addresses = [start + k + half * below for start in starts for k in (0, 8) for half in (0, 1)]
    words = [ptx.load("shared", address, bits=16) for address in addresses]
    return [widening.from_bytes(word, traits.b_dtype, traits.a_dtype) for word in words]


def _transposed_words(traits: QuantizedTraits, box: Uint32, offset: Uint32, first: int) -> list[Uint32]:
    """For every 8 of a chunk's rows of 64 bytes, a word with the same two bytes of two neighbouring rows."""
    starts = (swizzled_64(box + 64 * k, ptx.lane(), offset) for k in range(first, first + traits.chunk_k, 32))
    return [word for start in starts for word in sm80.ldmatrix(start, 4, transposed=True)]


def _from_transposed_nibbles(traits: QuantizedTraits, stage: Uint32, strip: int, first: int) -> list[Uint32]:
    """A row holds two strips. Of its 16 bytes that two warps share, the even ones are the first warp's."""
    number, warp = _strip(traits, strip), pipeline.consumer_warp() % 4
    box = pipeline.b_tile(traits, stage) + number // 2 * (64 * TILE_K)
    words = _transposed_words(traits, box, number % 2 * 32 + warp // 2 * 16, first)
    own = (ptx.permute_bytes(words[i], words[i + 1], 0x6240 + warp % 2 * 0x1111) for i in range(0, len(words), 2))
    return [x for word in own for x in widening.from_nibbles(word, traits.b_dtype, traits.a_dtype)]


def _from_transposed_bytes(traits: QuantizedTraits, stage: Uint32, strip: int, first: int) -> list[Uint32]:
    words = _transposed_words(traits, _strip_address(traits, stage, strip), pipeline.consumer_warp() % 4 * 16, first)
    return [widening.from_bytes(word, traits.b_dtype, traits.a_dtype, x) for word in words for x in ((0, 2), (1, 3))]


def _load_pairs(traits: QuantizedTraits, stage: Uint32, strip: int, first: int) -> list[Uint32]:
    """Loads and widens a chunk of this warp's rows, which begins `first` entries into the stage.

    The numbers are still too large by `widening.excess`.
    """
    if traits.has_nibbles:
        return (_from_nibbles if traits.b_k_major else _from_transposed_nibbles)(traits, stage, strip, first)
    return (_from_bytes if traits.b_k_major else _from_transposed_bytes)(traits, stage, strip, first)


def mantissa(scale: Float32) -> Float32:
    """What is left of a scale once the weights are multiplied by its sign and its power of two. It lies in [1, 2)."""
    return ptx.bitcast(ptx.bitcast(scale, Uint32) & ~Uint32(_SIGN_AND_EXPONENT) | _ONE, Float32)


def _power_of_two(traits: QuantizedTraits, scale: Float32) -> Uint32:
    """A scale's sign and power of two, as bfloat16 in both halves of a word. It is NaN unless the scale is finite."""
    if traits.rescales:
        power = ptx.bitcast(ptx.bitcast(scale, Uint32) & Uint32(_SIGN_AND_EXPONENT), Float32)
        scale = ptx.fma(scale, Float32(0), power)
    return widening.high_half_twice(ptx.bitcast(scale, Uint32))


def _finish_group(traits: QuantizedTraits, pairs: list[Uint32], stage: Uint32, group: int, strip: int) -> list[Uint32]:
    """Takes the excess and any zero points from pairs that share their scales, and scales them if the tiling does."""
    narrow, wide, powers = traits.b_dtype, traits.a_dtype, []
    if traits.scales_weights:
        powers = [_power_of_two(traits, x) for x in scales.load_weight_scales(traits, stage, group, strip)]
    if traits.zero_points_dtype:
        zero_points = scales.load_weight_scales(traits, stage, group, strip, word=1)
        for selector in (0x1010, 0x3232):
            terms = [widening.permuted(word, selector) for word in zero_points]
            pairs = [widening.minus(wide, x, terms[i % 2]) for i, x in enumerate(pairs)]
        return [widening.multiply(wide, x, powers[i % 2]) for i, x in enumerate(pairs)] if powers else pairs
    if powers:
        return [widening.scaled_without_excess(x, powers[i % 2], narrow, wide) for i, x in enumerate(pairs)]
    return [widening.without_excess(x, narrow, wide) for x in pairs]


def widen_chunk(traits: QuantizedTraits, stage: Uint32, first: int) -> Fragments:
    """The fragments of the chunk that begins `first` entries into a stage."""
    fragments, group_length = [], TILE_K // traits.groups_per_stage
    for strip in range(traits.strips):
        loaded, pairs = _load_pairs(traits, stage, strip, first), []
        if traits.is_transposed:
            for k in range(0, traits.chunk_k, 8):
                pairs += transposed_scales.dequantized(traits, loaded[k // 4 :][:2], stage, first + k, strip)
        else:
            for k in range(0, traits.chunk_k, group_length):
                of_group = loaded[k // 4 :][: group_length // 4]
                pairs += _finish_group(traits, of_group, stage, (first + k) // group_length, strip)
        fragments.append(ptx.opaque(pairs) if traits.uses_wgmma else pairs)
    return fragments
