"""The GPU models that a target may name, with the rates by which plans are made for them."""

from typing import NamedTuple


class Rates(NamedTuple):
    """A card's throughput in one microsecond."""

    bytes: float  # bytes moved to or from device memory
    operations: float  # floating-point operations in products of 16-bit matrices that are summed in float32
    mma_sync: float  # how many of those the instruction mma.sync reaches
    cycles: float  # the cycles of each SM


class Card(NamedTuple):
    """A GPU model.

    Attributes:
      arch: the name of its architecture.
      sms: its number of streaming multiprocessors.
      gigahertz: their boost clock.
      terabytes: its memory's bandwidth, in TB/s.
      teraflops: its rate in products of 16-bit matrices that are summed in float32, in TFLOP/s.
      mma_sync_teraflops: the rate of mma.sync, where only a newer instruction reaches the card's full rate.
      machine: the instruction set of its host, if it comes with one.
    """

    arch: str
    sms: int
    gigahertz: float
    terabytes: float
    teraflops: float
    mma_sync_teraflops: float | None = None
    machine: str | None = None

    def rates(self, sms: int) -> Rates:
        """The throughput of this model, or of a slice or a variant of it that has another number of SMs."""
        return Rates(
            bytes=1e6 * self.terabytes * sms / self.sms,
            operations=1e6 * self.teraflops * sms / self.sms,
            mma_sync=1e6 * (self.mma_sync_teraflops or self.teraflops) * sms / self.sms,
            cycles=1e3 * self.gigahertz,
        )


# The H100's rates are the best that kernels reach on it, and mma.sync's is fitted to our kernels' times. The H200 has
# the same SMs, and its memory is scaled by NVIDIA's figures, 4.8 to 3.35 TB/s. All others are published rates. Tuning
# results are stored under these names. The first card of an architecture stands for its cards that are not here.
CARDS = {
    "a100": Card("sm_80", 108, 1.41, 2.04, 312),
    "a10": Card("sm_86", 72, 1.7, 0.6, 125),
    "rtx3090": Card("sm_86", 82, 1.7, 0.936, 71),
    "l40s": Card("sm_89", 142, 2.52, 0.864, 362),
    "l4": Card("sm_89", 58, 2.04, 0.3, 121),
    "rtx4090": Card("sm_89", 128, 2.52, 1.01, 165),
    "h100": Card("sm_90a", 132, 1.98, 3.1, 825, 620),
    "h200": Card("sm_90a", 132, 1.98, 4.4, 825, 620),
    "gh200": Card("sm_90a", 132, 1.98, 3.1, 825, 620, machine="aarch64"),
    "b200": Card("sm_100a", 148, 1.97, 8.0, 2250, 383),
    "gb200": Card("sm_100a", 148, 1.97, 8.0, 2250, 383, machine="aarch64"),
    "gb300": Card("sm_103a", 152, 1.97, 8.0, 2250, 383, machine="aarch64"),
    "rtxpro6000": Card("sm_120a", 188, 2.62, 1.79, 504),
    "rtx5090": Card("sm_120a", 170, 2.41, 1.79, 210),
    "gb10": Card("sm_121a", 48, 2.42, 0.273, 125, machine="aarch64"),
}


def typical_card(arch: str) -> Card:
    """The card whose rates are assumed for an unlisted card of an architecture."""
    return next(card for card in CARDS.values() if card.arch == arch)
