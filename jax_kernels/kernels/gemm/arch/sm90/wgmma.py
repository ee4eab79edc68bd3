"""The `Mma` interface (gemm/hardware.py) on wgmma, which multiplies a strip of 64 rows asynchronously."""

from cutlass import Boolean, Float32, Uint32, Uint64

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.parts import Accumulators
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, STRIP_BYTES, GemmTraits
from jax_kernels.kernels.ptx import sm90

# One wgmma covers this many bytes along K.
_K_BYTES = 32


def _descriptor(tile: Uint32, k_major: bool, index: int) -> Uint64:
    """The shared memory descriptor of a tile's entries for its `index`-th wgmma along K."""
    offset, between_boxes = (_K_BYTES * index, 16) if k_major else (16 * ROW_BYTES * index, STRIP_BYTES)
    low = ((tile & 0x3FFFF) >> 4) + ((offset >> 4) | (between_boxes >> 4 << 16))
    high = (8 * ROW_BYTES >> 4) | 1 << 30  # the distance between groups of 8 rows, and the 128-byte swizzle
    return ptx.compute("mov.b64 $0, {$1, $2};", Uint64, low, high)


def start_stage(
    traits: GemmTraits,
    accumulators: Accumulators,
    stage: Uint32,
    strips: list[Uint32],
    accumulate: Boolean | bool,
    first_column: int = 0,
) -> Accumulators:
    roles = ("b", "a") if traits.swapped else ("a", "b")
    dtypes = [traits.a_dtype if role == "a" else traits.b_dtype for role in roles]
    k_major = [traits.is_k_major(role) for role in roles]

    def start(sums: list[Float32], strip: Uint32, index: int) -> list[Float32]:
        left, right = (pipeline.tile_of(traits, role, stage) for role in roles)
        tiles = left + strip * STRIP_BYTES, right + first_column * ROW_BYTES
        a, b = (_descriptor(tile, is_k_major, index) for tile, is_k_major in zip(tiles, k_major, strict=True))
        return sm90.wgmma(sums, a, b, Boolean(True) if index else Boolean(accumulate), dtypes, k_major)

    sm90.wgmma_fence()
    for index in range(ROW_BYTES // _K_BYTES):
        accumulators = [start(sums, strip, index) for sums, strip in zip(accumulators, strips, strict=True)]
    sm90.wgmma_commit()
    return accumulators


def start_from_registers(
    traits: GemmTraits,
    accumulators: Accumulators,
    fragments: list[list[Uint32]],
    stage: Uint32,
    first_k: int,
    accumulate: bool,
) -> Accumulators:
    sm90.wgmma_fence()
    for i in range(len(fragments[0]) // 4):
        k = first_k + 16 * i
        b = _descriptor(pipeline.a_tile(traits, stage) + k // 64 * traits.tile_m * ROW_BYTES, True, k % 64 // 16)
        accumulators = [
            sm90.wgmma_from_registers(sums, words[4 * i : 4 * i + 4], b, accumulate or i > 0, traits.a_dtype)
            for sums, words in zip(accumulators, fragments, strict=True)
        ]
    sm90.wgmma_commit()
    return accumulators


def wait(pending: int) -> None:
    sm90.wgmma_wait(pending)


def uninitialized(count: int) -> list[Float32]:
    return ptx.asm("", [Float32] * count)
