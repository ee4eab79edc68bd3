"""The GPU that a plan is made for."""

import dataclasses
import os
import re


@dataclasses.dataclass(frozen=True)
class Target:
    """A GPU model. `arch` is None for one that we have no kernels for."""

    name: str
    arch: str | None
    sms: int = 0

    @property
    def has_clusters(self) -> bool:
        return self.arch in ("sm_90a", "sm_100a", "sm_103a")

    @property
    def has_fast_float64(self) -> bool:
        return self.arch in ("sm_80", "sm_90a", "sm_100a")

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may have."""
        return 1024 * (227 if self.has_clusters else 163 if self.arch == "sm_80" else 99)

    @property
    def refusal(self) -> str | None:
        return None if self.arch else f"{self.name} is a GPU that jax-kernels does not know"


# With the SM count of a common card, for when only the architecture is named.
_ARCHITECTURES = {
    "sm_80": 108,
    "sm_86": 84,
    "sm_89": 142,
    "sm_90a": 132,
    "sm_100a": 148,
    "sm_103a": 152,
    "sm_120a": 188,
    "sm_121a": 48,
}
_MODELS = {
    "a100": "sm_80",
    "l40s": "sm_89",
    "h100": "sm_90a",
    "h200": "sm_90a",
    "b200": "sm_100a",
    "gb300": "sm_103a",
}
ARCHITECTURES = tuple(_ARCHITECTURES)


def _known_architecture(name: str) -> str | None:
    return next((arch for arch in _ARCHITECTURES if name in (arch, arch.removesuffix("a"))), None)


def parse_target(name: str, argument: str = "target") -> Target:
    """The target that a GPU's name or an architecture stands for."""
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a string such as 'h100' or 'sm_90a', got {name!r}")
    word = name.strip().lower()
    if arch := _MODELS.get(word) or _known_architecture(word):
        return Target(word if word in _MODELS else arch, arch, _ARCHITECTURES[arch])
    if re.fullmatch(r"sm_\d+[af]?", word):
        return Target(word, None)
    raise ValueError(f"{argument} must be one of {', '.join([*_MODELS, *_ARCHITECTURES])}, got {name!r}")


def device_target(model: str, capability: tuple[int, int], sms: int) -> Target:
    """The target of a card, from what its driver reports."""
    arch = _known_architecture(f"sm_{capability[0]}{capability[1]}")
    words = re.split(r"[^a-z0-9]+", model.lower())
    return Target(next((word for word in words if word in _MODELS), model), arch, sms)


def environment_target() -> Target | None:
    name = os.environ.get("JAX_KERNELS_TARGET")
    return parse_target(name, "JAX_KERNELS_TARGET") if name else None
