"""What each GPU architecture offers a kernel. Kernels import this file, so an edit here changes their cache keys."""

import contextvars
import dataclasses
from typing import Literal

_KB = 1024
# CUDA reserves this many bytes of an SM's shared memory for each resident block.
RESERVED_SHARED_BYTES = 1024


@dataclasses.dataclass(frozen=True)
class Arch:
    """The features that kernels are planned and written for.

    Attributes:
      name: the compiler's name for the architecture.
      shared_bytes: the most shared memory that one thread block may have.
      usual_sms: the number of SMs in a common card, for a target that names only the architecture.
      mma: the instruction with which our kernels multiply on its tensor cores.
      has_clusters: whether our kernels may group thread blocks in clusters.
      has_fp8: whether its tensor cores multiply fp8.
      has_fast_float64: whether float64 arithmetic runs at about half the rate of float32.
    """

    name: str
    shared_bytes: int
    usual_sms: int
    mma: Literal["wgmma", "mma.sync"] = "mma.sync"
    has_clusters: bool = False
    has_fp8: bool = True
    has_fast_float64: bool = False

    @property
    def capability(self) -> int:
        """The compute capability as one number, such as 86."""
        return int(self.name.removeprefix("sm_").removesuffix("a"))

    def can_emulate(self, other: "Arch") -> bool:
        """Whether the kernels that are written for another architecture can be compiled for this one, and fit it.

        Apart from wgmma, they use no instruction that later architectures lack, and none that came after Hopper.
        """
        has_instructions = self.capability >= min(other.capability, 90) and other.mma in ("mma.sync", self.mma)
        return has_instructions and self.shared_bytes >= other.shared_bytes


HOPPER = Arch("sm_90a", 227 * _KB, 132, mma="wgmma", has_clusters=True, has_fast_float64=True)
ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Arch("sm_80", 163 * _KB, 108, has_fp8=False, has_fast_float64=True),
        Arch("sm_86", 99 * _KB, 84, has_fp8=False),
        Arch("sm_89", 99 * _KB, 142),
        HOPPER,
        Arch("sm_100a", 227 * _KB, 148, has_clusters=True, has_fast_float64=True),
        Arch("sm_103a", 227 * _KB, 152, has_clusters=True),
        Arch("sm_120a", 99 * _KB, 188),
        Arch("sm_121a", 99 * _KB, 48),
    )
}
# While a kernel is compiled, this is the architecture whose instructions it may use.
written_for: contextvars.ContextVar[Arch] = contextvars.ContextVar("written_for")
