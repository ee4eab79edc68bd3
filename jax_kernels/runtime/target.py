"""The GPU that a plan is made for, and the type of host that will launch its kernels."""

import dataclasses
import os
import platform
import re

from jax_kernels.runtime import driver
from jax_kernels.runtime.architectures import ARCHITECTURES, Arch
from jax_kernels.runtime.cards import CARDS, Rates, typical_card

MACHINES = ("x86_64", "aarch64")
THIS_MACHINE = platform.machine()

_GPU_NAME = re.compile(
    r"(?:(\w+)-(?=sm_))?"  # a model that is not in CARDS, which stands before its architecture
    r"(\w+)"  # a model in CARDS, or an architecture
    r"(?:-([1-9]\d{0,3})sms?)?"  # the number of SMs
    rf"(?:-({'|'.join(MACHINES)}))?"  # the host's machine type
)


@dataclasses.dataclass(frozen=True)
class Target:
    """A GPU model in a host.

    Attributes:
      name: the model.
      arch: the architecture that kernels are compiled for, or None if we have no kernels for it.
      sms: its number of streaming multiprocessors.
      machine: the host's instruction set, which the launch code in an object file is compiled for.
      driver_refusal: why the host's driver cannot run kernels, if it cannot.
      emulates: another GPU, whose kernels this one runs. They are planned and written for that GPU's architecture, and
        are fitted to this one's SMs and rates.
      is_batch_invariant: whether all configurations of a kernel must sum in the same order, whatever the sizes are.
    """

    name: str
    arch: str | None
    sms: int = 0
    machine: str = THIS_MACHINE
    driver_refusal: str | None = None
    emulates: "Target | None" = None
    is_batch_invariant: bool = False

    @property
    def features(self) -> Arch | None:
        """The features that kernels are planned for on this GPU, or None for a card that has no kernels."""
        return ARCHITECTURES.get((self.emulates or self).arch or "")

    @property
    def kernel_arch(self) -> str:
        """What tells this target's kernels from others': their architecture, or two as in "sm_80@sm_90a"."""
        return f"{self.emulates.arch}@{self.arch}" if self.emulates else str(self.arch)

    @property
    def has_fp8(self) -> bool:
        """Whether its tensor cores multiply fp8."""
        return bool(self.features and self.features.has_fp8)

    @property
    def has_wgmma(self) -> bool:
        return bool(self.features and self.features.mma == "wgmma")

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
        """The card's throughput. A card that has no kernels is given an H100's."""
        card = CARDS.get(self.name) or typical_card(self.arch or "sm_90a")
        return card.rates(self.sms or card.sms)

    @property
    def refusal(self) -> str | None:
        """Why no kernel can run on this target, or None if kernels can."""
        return self.driver_refusal if self.arch else f"{self.name} is a GPU that jax-kernels does not know"

    @property
    def _sms_suffix(self) -> str:
        """A suffix such as "-114sm" if the number of SMs is not the usual one, and otherwise ""."""
        return f"-{self.sms}sm" if self.arch and self.sms != _usual_sms(self.name, self.arch) else ""

    @property
    def _is_listed(self) -> bool:
        return self.name in CARDS or self.name in ARCHITECTURES

    @property
    def _emulated_prefix(self) -> str:
        return f"{self.emulates.card}@" if self.emulates else ""

    @property
    def card(self) -> str:
        """The name that tuning results are stored under. It tells an H100 PCIe or a MIG slice from the SXM card."""
        name = self._emulated_prefix + self.name + (self._sms_suffix if self._is_listed else "")
        return f"{name}-invariant" if self.is_batch_invariant else name

    def is_card(self, stored: str) -> bool:
        """Whether a tuning result's GPU is this one. A result may hold the name that the card's driver gives it."""
        is_drivers_name = stored != stored.lower() and not (self.emulates or self.is_batch_invariant)
        return stored == self.card or (is_drivers_name and _model_name(stored) == self.name)

    @property
    def spelling(self) -> str:
        """A name for which `parse_target` gives this target's plans, kernels and tuning results, on any host."""
        name = self.name if self._is_listed or not self.arch else f"{self.name}-{self.arch}"
        has_usual_machine = self.machine == THIS_MACHINE == _usual_machine(name, "x86_64")
        return f"{self._emulated_prefix}{name}{self._sms_suffix}" + ("" if has_usual_machine else f"-{self.machine}")

    def emulating(self, other: "Target") -> "Target":
        """This GPU as it runs another's kernels. Raises ValueError if it cannot."""
        if not (self.features and other.features and self.features.can_emulate(other.features)):
            raise ValueError(f"{self.name} cannot run the kernels of {other.name}: it lacks what they are written for")
        return dataclasses.replace(self, emulates=other)

    def batch_invariant(self) -> "Target":
        return dataclasses.replace(self, is_batch_invariant=True)

    def on_this_host(self) -> "Target":
        """This GPU with this host's machine type and driver, for a program that will run here.

        A host with no driver can only be lowering for another host, so there the target stays as it is.
        """
        if not driver.cuda_version():
            return self
        return dataclasses.replace(self, machine=THIS_MACHINE, driver_refusal=driver.refusal())


def _known_architecture(name: str) -> str | None:
    return next((arch for arch in ARCHITECTURES if name in (arch, arch.removesuffix("a"))), None)


def _usual_sms(model: str, arch: str) -> int:
    return CARDS[model].sms if model in CARDS else ARCHITECTURES[arch].usual_sms


def _usual_machine(model: str, otherwise: str) -> str:
    card = CARDS.get(model)
    return card.machine if card and card.machine else otherwise


def _model_name(driver_name: str) -> str:
    """Turns the driver's name for a card into its name in a target, such as "h100", "rtx4090" or "rtx_a6000"."""
    words = [word for word in re.findall(r"[a-z0-9]+", driver_name.lower()) if word != "nvidia"]
    runs = ("".join(words[start : start + length]) for length in (1, 2, 3) for start in range(len(words)))
    return next((run for run in runs if run in CARDS), "_".join(words))


def _parse_gpu(text: str) -> Target | None:
    if not (parts := _GPU_NAME.fullmatch(text)):
        return None
    unlisted_model, model_or_arch, sms, machine = parts.groups()
    if model_or_arch in CARDS:
        model, arch = model_or_arch, CARDS[model_or_arch].arch
    elif known := _known_architecture(model_or_arch):
        model, arch = unlisted_model or known, known
    else:
        return Target(model_or_arch, None) if re.fullmatch(r"sm_\d+[af]?", model_or_arch) else None
    return Target(model, arch, int(sms or _usual_sms(model, arch)), machine or _usual_machine(model, THIS_MACHINE))


def parse_target(name: str, argument: str = "target") -> Target:
    """Parses a GPU or an architecture, which a number of SMs and a machine type may follow: "h100-114sm-aarch64".

    A GPU model that is not in `CARDS` stands before its architecture, as in "h800-sm_90a". "a100@h100" is an H100 that
    runs an A100's kernels. Errors call the text `argument`.
    """
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a string such as 'h100' or 'sm_90a', got {name!r}")
    match [_parse_gpu(text) for text in name.strip().lower().split("@")]:
        case [Target() as gpu]:
            return gpu
        case [Target() as emulated, Target() as gpu]:
            return gpu.emulating(emulated)
    raise ValueError(
        f"{argument} must be one of {', '.join([*CARDS, *ARCHITECTURES])}, which a number of SMs and a machine type "
        f"may follow (h100-114sm, sm_90a-aarch64), or one GPU's kernels on another (a100@h100), got {name!r}"
    )


def device_target(model: str, capability: tuple[int, int], sms: int) -> Target:
    """The target of one of this host's cards, from what its driver reports.

    If JAX_KERNELS_TARGET names one GPU's kernels on another, the card runs those kernels.
    """
    arch, named = _known_architecture(f"sm_{capability[0]}{capability[1]}"), environment_target()
    target = Target(_model_name(model) if arch else model, arch, sms).on_this_host()
    if not (named and named.emulates):
        return target
    if named.arch != arch:
        raise ValueError(f"JAX_KERNELS_TARGET is {named.spelling}, but the GPU here is {target.spelling}")
    return target.emulating(named.emulates)


def environment_target() -> Target | None:
    name = os.environ.get("JAX_KERNELS_TARGET")
    return parse_target(name, "JAX_KERNELS_TARGET") if name else None
