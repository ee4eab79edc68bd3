"""The main loop that moves the tensor cores' sums into a second set of accumulators every few stages.

The tensor cores truncate as they add, and keep only some 14 bits for fp8. Float32 additions round to nearest.
"""

import dataclasses

from cutlass import Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.loops import plain
from jax_kernels.kernels.gemm.loops.plain import PlainLoop
from jax_kernels.kernels.gemm.parts import Accumulators, LoopResult, MainLoop, PipelineState, Tile
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, GemmTraits

# The tensor cores sum this many stages at a time. Only a float32 result of fp8 operands shows their error even then.
_INTERVAL = 4


def _add(total: Accumulators, partial: Accumulators) -> Accumulators:
    return [[a + b for a, b in zip(old, new, strict=True)] for old, new in zip(total, partial, strict=True)]


@dataclasses.dataclass(frozen=True)
class PromotingLoop(MainLoop):
    interval: int  # how many stages the tensor cores sum at a time

    @cute.jit
    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        total, steps = plain.zeros(self.traits), tile.steps
        while steps > 0:
            length = ptx.smaller(steps, Uint32(self.interval))
            start = LoopResult(plain.uninitialized(self.traits), state, [])
            partial = plain.sum_stages(self.traits, tile, start, length, consumer, length == steps)
            total, state = _add(total, partial.accumulators), partial.state
            steps -= length
        return LoopResult(total, state, [])


def loop_for_result(traits: GemmTraits, out_dtype: str, *, peels_first_step: bool = False) -> MainLoop:
    """Picks the fastest main loop whose error does not show in a result of this type.

    With 16-bit operands the error shows only in a float32 result, which is promoted if there are registers for it.
    """
    is_float32 = out_dtype == "float32"
    if ITEM_BYTES[traits.a_dtype] == 1:
        return PromotingLoop(traits, 1 if is_float32 else _INTERVAL)
    if is_float32 and traits.may_promote and traits.has_registers_for(2):
        return PromotingLoop(traits, _INTERVAL)
    return PlainLoop(traits, from_zeros=traits.split_k > 1, peels_first_step=peels_first_step and traits.split_k == 1)
