"""The scales of a transposed product, which contracts the weights' rows, as the activations' gradient does.

Each position along K then has scales of its own, so the weights are multiplied by them as they are widened, and rounded
once to bfloat16. A stage's table has an entry for each run of columns that share a scale, and each pair of neighbouring
positions along K. The entry's words are pairs too: the two scales, rounded to bfloat16, what that rounding has left of
them, and the two parts of their zero points (scales.py).
"""

from cutlass import Boolean, Int64, Uint32

from jax_kernels.kernels import ptx, widening
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.parts import Tile
from jax_kernels.kernels.quantized import scales
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits
from jax_kernels.runtime import dtypes

_PAIRS = TILE_K // 2


class TransposedScaleSource(scales.ScaleSource):
    def _thread_entries(self, traits: QuantizedTraits) -> list[tuple[Uint32, Boolean]]:
        return scales.shared_entries(traits, traits.transposed_entries, 1)

    def fetch(self, traits: QuantizedTraits, tile: Tile, k: Uint32) -> list[list[Uint32]]:
        """Loads the bits of any global scale, and then for each entry, of two scales and of any two zero points."""
        arrays = (self.scales, traits.b_scales_dtype), (self.zero_points, traits.zero_points_dtype)
        widths = [(array, dtypes.bits(dtype)) for array, dtype in arrays if dtype]
        matrix, fetched = Int64(tile.b_batch) * Int64(self.rows) * Int64(self.columns), []
        for entry, exists in self._thread_entries(traits):
            block = self.block_k.divide(tile.column + entry // _PAIRS * traits.columns_per_scale)[0]
            first, places = matrix + Int64(ptx.smaller(block, self.columns - 1)), []
            for position in (k + entry % _PAIRS * 2 + i for i in (0, 1)):
                row = position if traits.b_has_single_row_blocks else self.block_rows.divide(position)[0]
                element = first + Int64(ptx.smaller(row, self.rows - 1)) * Int64(self.columns)
                places.append((element, exists & (position < tile.k_end)))
            fetched.append(
                [
                    ptx.load("global.nc", array + element * (bits // 8), bits=bits, when=when)
                    for array, bits in widths
                    for element, when in places
                ]
            )
        return [self.fetch_global_scale(traits, tile), *fetched]

    def table_entries(self, traits: QuantizedTraits, fetched: list[list[Uint32]]) -> list[scales.TableEntry]:
        entries = []
        for (entry, exists), bits in zip(self._thread_entries(traits), fetched[1:], strict=True):
            exact = [self.decoded(traits, x, fetched[0]) for x in bits[:2]]
            words = ptx.packed(traits.a_dtype, exact)
            rounded = ptx.unpacked(traits.a_dtype, words)
            words += ptx.packed(traits.a_dtype, [x - y for x, y in zip(exact, rounded, strict=True)])
            if zero_points := [scales.encode_zero_point(traits, x) for x in bits[2:]]:
                words += [
                    ptx.permute_bytes(zero_points[0], zero_points[1], Uint32(selector)) for selector in (0x5410, 0x7632)
                ]
            entries.append(
                scales.TableEntry(entry * 4 * traits.transposed_words, exists, words[: traits.transposed_words])
            )
        return entries


def dequantized(traits: QuantizedTraits, pairs: list[Uint32], stage: Uint32, k: int, strip: int) -> list[Uint32]:
    """Dequantises this thread's widened pairs among the 8 positions from `k` on. They still have their excess."""
    entry = pipeline.first_row(traits, strip) // traits.columns_per_scale * _PAIRS + ptx.lane() % 4
    address, dtype = pipeline.table(traits, stage) + (entry + k // 2) * (4 * traits.transposed_words), traits.a_dtype
    if traits.transposed_words == 1:
        scale = ptx.load("shared", address)
        return [widening.multiply(dtype, widening.without_excess(x, traits.b_dtype, dtype), scale) for x in pairs]
    scale, remainder, *zero_point = ptx.load_vector("shared", address, words=traits.transposed_words)
    if zero_point:
        pairs = [widening.minus(dtype, widening.minus(dtype, x, zero_point[0]), zero_point[1]) for x in pairs]
    else:
        pairs = [widening.without_excess(x, traits.b_dtype, dtype) for x in pairs]
    return [widening.fma(dtype, x, scale, widening.multiply(dtype, x, remainder)) for x in pairs]
