"""Division by a number that the host knows, in three instructions. The GPU's own division takes some 150 cycles."""

import dataclasses
from typing import Self

from cutlass import Uint32, Uint64

from jax_kernels.kernels.traced import Traced


@dataclasses.dataclass(frozen=True)
class Divisor(Traced):
    """A divisor for dividends under 2**31, by Granlund and Montgomery's method, like CUTLASS's `FastDivmod`."""

    value: Uint32
    multiplier: Uint32
    shift: Uint32

    @classmethod
    def of(cls, value: Uint32) -> Self:
        """Computes the multiplier and the shift, on the host. A value of zero is treated as one."""
        value += Uint32(value == 0)
        shift = sum((Uint32(value > 1 << bit) for bit in range(31)), Uint32(0))
        excess = (Uint64(1) << Uint64(shift)) - Uint64(value)
        return cls(value, Uint32((excess << Uint64(32)) // Uint64(value)) + 1, shift)

    def divide(self, x: Uint32) -> tuple[Uint32, Uint32]:
        """Gives the quotient and the remainder of x divided by `value`."""
        quotient = (Uint32(Uint64(x) * Uint64(self.multiplier) >> Uint64(32)) + x) >> self.shift
        return quotient, x - quotient * self.value
