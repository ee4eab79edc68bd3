"""The GPU that a plan is made for, and the type of host that will launch its kernels."""

import dataclasses
import os
import platform
import re
from typing import NamedTuple

from jax_kernels.runtime import driver
from jax_kernels.runtime.architectures import ARCHITECTURES, Arch

MACHINES = ("x86_64", "aarch64")
THIS_MACHINE = platform.machine()

# Tuning results are stored under these names. Any other card goes by all the words of its driver's name for it.
_MODELS = {
    "a100": "sm_80",
    "l40s": "sm_89",
    "h100": "sm_90a",
    "h200": "sm_90a",
    "b200": "sm_100a",
    "gb300": "sm_103a",
}
# These come with a Grace CPU, so their hosts are aarch64.
_SUPERCHIPS = {"gh200": "sm_90a", "gb200": "sm_100a", "gb300": "sm_103a"}
_KNOWN_MODELS = _MODELS | _SUPERCHIPS


class Rates(NamedTuple):
    """A card's throughput in one microsecond, at the best rates that kernels reach."""

    bytes: float  # bytes moved to or from device memory
    operations: float  # floating-point operations in products of 16-bit matrices


# The H100 SXM was measured. The H200 has the same SMs, and its memory is scaled by NVIDIA's figures, 4.8 to 3.35 TB/s.
_H100_RATES = Rates(3.1e6, 825e6)
_RATES = {"h200": Rates(4.4e6, 825e6)}


@dataclasses.dataclass(frozen=True)
class Target:
    """A GPU model in a host.

    Attributes:
      name: the model.
      arch: the architecture that kernels are compiled for, or None if we have no kernels for it.
      sms: its number of streaming multiprocessors.
      machine: the host's instruction set, which the launch code in an object file is compiled for.
      driver_refusal: why the host's driver cannot run kernels, if it cannot.
      planned_for: the architecture that kernels are planned and written for, if that is not `arch`.
    """

    name: str
    arch: str | None
    sms: int = 0
    machine: str = THIS_MACHINE
    driver_refusal: str | None = None
    planned_for: Arch | None = None

    @property
    def features(self) -> Arch | None:
        """The features that kernels are planned for on this GPU, or None for a card that has no kernels."""
        return self.planned_for or ARCHITECTURES.get(self.arch or "")

    @property
    def has_clusters(self) -> bool:
        return bool(self.features and self.features.has_clusters)

    @property
    def has_fast_float64(self) -> bool:
        return bool(self.features and self.features.has_fast_float64)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one thread block may have."""
        return self.features.shared_bytes if self.features else 0

    @property
    def rates(self) -> Rates:
        """The card's throughput, scaled by its number of SMs. A model that has no figures here gets an H100's."""
        return Rates(*(rate * (self.sms or 132) / 132 for rate in _RATES.get(self.name, _H100_RATES)))

    @property
    def refusal(self) -> str | None:
        """Why no kernel can run on this target, or None if kernels can."""
        return self.driver_refusal if self.arch else f"{self.name} is a GPU that jax-kernels does not know"

    @property
    def _sms_suffix(self) -> str:
        """A suffix such as "-114sm" if the number of SMs is not the architecture's usual one, and otherwise ""."""
        return f"-{self.sms}sm" if self.arch and self.sms != ARCHITECTURES[self.arch].usual_sms else ""

    @property
    def card(self) -> str:
        """The name that tuning results are stored under. It tells an H100 PCIe or a MIG slice from the SXM card."""
        if self.name in _KNOWN_MODELS or self.name in ARCHITECTURES:
            return self.name + self._sms_suffix
        return self.name

    def is_card(self, stored: str) -> bool:
        """Whether a tuning result's GPU is this one. A result may hold the name that the card's driver gives it."""
        return stored == self.card or (stored != stored.lower() and _model_name(stored) == self.name)

    @property
    def spelling(self) -> str:
        """A name for which `parse_target` gives this target's plans, kernels and tuning results, on any host."""
        is_known = self.name in _KNOWN_MODELS or self.name in ARCHITECTURES or not self.arch
        name = self.name if is_known else f"{self.name}-{self.arch}"
        usual_machine = "aarch64" if name in _SUPERCHIPS else "x86_64"
        if self.machine == usual_machine and self.machine == THIS_MACHINE:
            return f"{name}{self._sms_suffix}"
        return f"{name}{self._sms_suffix}-{self.machine}"

    def on_this_host(self) -> "Target":
        """This GPU with this host's machine type and driver, for a program that will run here.

        A host with no driver can only be lowering for another host, so there the target stays as it is.
        """
        if not driver.cuda_version():
            return self
        return dataclasses.replace(self, machine=THIS_MACHINE, driver_refusal=driver.refusal())


def _known_architecture(name: str) -> str | None:
    return next((arch for arch in ARCHITECTURES if name in (arch, arch.removesuffix("a"))), None)


def _model_name(driver_name: str) -> str:
    """Turns the driver's name for a card into its name in a target, such as "h100" or "geforce_rtx_4090"."""
    words = [word for word in re.findall(r"[a-z0-9]+", driver_name.lower()) if word != "nvidia"]
    return next((word for word in words if word in _KNOWN_MODELS), "_".join(words))


def parse_target(name: str, argument: str = "target") -> Target:
    """Parses a GPU or an architecture, which a number of SMs and a machine type may follow: "h100-114sm-aarch64".

    A GPU model that this module does not know stands before its architecture, as in "h800-sm_90a". Errors call the text
    `argument`.
    """
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a string such as 'h100' or 'sm_90a', got {name!r}")
    pattern = rf"(?:(\w+)-(?=sm_))?(\w+)(?:-([1-9]\d{{0,3}})sms?)?(?:-({'|'.join(MACHINES)}))?"
    if parts := re.fullmatch(pattern, name.strip().lower()):
        other_model, model_or_arch, sms, machine = parts.groups()
        machine = machine or ("aarch64" if model_or_arch in _SUPERCHIPS else THIS_MACHINE)
        if arch := _KNOWN_MODELS.get(model_or_arch) or _known_architecture(model_or_arch):
            model = other_model or (model_or_arch if model_or_arch in _KNOWN_MODELS else arch)
            return Target(model, arch, int(sms or ARCHITECTURES[arch].usual_sms), machine)
        if re.fullmatch(r"sm_\d+[af]?", model_or_arch):
            return Target(model_or_arch, None)
    raise ValueError(
        f"{argument} must be one of {', '.join([*_KNOWN_MODELS, *ARCHITECTURES])}, which a number of SMs and a machine "
        f"type may follow (h100-114sm, sm_90a-aarch64), got {name!r}"
    )


def device_target(model: str, capability: tuple[int, int], sms: int) -> Target:
    """The target of one of this host's cards, from what its driver reports."""
    arch = _known_architecture(f"sm_{capability[0]}{capability[1]}")
    return Target(_model_name(model) if arch else model, arch, sms).on_this_host()


def environment_target() -> Target | None:
    name = os.environ.get("JAX_KERNELS_TARGET")
    return parse_target(name, "JAX_KERNELS_TARGET") if name else None
