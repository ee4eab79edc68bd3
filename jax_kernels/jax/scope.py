"""The settings that a call is traced under.

They are JAX user contexts, so they are part of jit's cache key, and per thread. A call reads them while it
is traced and binds them to its primitive; read at lowering, a `with` inside a jitted function would be lost.
"""

import contextlib
import dataclasses
from typing import Any

import jax

from jax_kernels import invariance
from jax_kernels.runtime.choice import check_implementation
from jax_kernels.runtime.decisions import Collective, Decision
from jax_kernels.runtime.target import Target, device_target, environment_target, parse_target
from jax_kernels.runtime.tuning import results as tuning_results


class Recorder(list[Decision]):
    """Collects decisions. While one is set, lowering compiles no kernel, and the lowered program cannot run."""

    # This is None while a program is only lowered. It is a dictionary while the program is compiled too, and then each
    # call that XLA partitions adds the decisions and the collectives for a device's part. The keys are the calls'
    # `pending_call`, and the inner dictionaries serve as ordered sets.
    per_device: dict[str, dict[tuple[tuple[Decision, ...], tuple[Collective, ...]], None]] | None = None

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


_target = jax.make_user_context(None)
_generation = jax.make_user_context(0)
recording = jax.make_user_context(None)

tuning_results.on_change.append(lambda: _generation.set_global(_generation.get_global() + 1))


@dataclasses.dataclass(frozen=True)
class Scope:
    """The settings of one call, which its primitive holds as a parameter.

    Attributes:
      implementation: None, "cute" or "xla", as the caller gave it, or INVARIANT.
      target: the GPU that `jk.target` or the environment names, if any.
      generation: how often the tuning results have changed. A change makes jit trace and lower the call again.
      recorder: collects the call's decisions, if they are being listed.
    """

    implementation: str | None
    target: Target | None
    generation: int
    recorder: Recorder | None = dataclasses.field(repr=False)

    def using(self, implementation: str | None) -> "Scope":
        return dataclasses.replace(self, implementation=implementation)


def current(implementation: str | None) -> Scope:
    check_implementation(implementation)
    implementation = invariance.applied_to(implementation)
    return Scope(implementation, _target.value or environment_target(), _generation.value, recording.value)


def target(name: str) -> contextlib.AbstractContextManager[Any]:
    """Lowers the calls traced inside the `with` for this GPU, whether or not one is present.

    Args:
      name: a GPU (a100, a10, l4, l40s, rtx3090, rtx4090, rtx5090, rtxpro6000, h100, h200, gh200, b200, gb200, gb300,
        gb10) or an architecture (sm_80, sm_90a, ...). A number of SMs and the host's machine type may follow, as in
        "h100-114sm" or "sm_90a-aarch64". "a100@h100" is an H100 that runs an A100's kernels.

    >>> with jk.target("h100"):
    ...     traced = jax.jit(lambda x: jk.top_k(x, 8)).trace(jnp.zeros((4, 256)))
    """
    return targeting(parse_target(name))


def targeting(chosen: Target | None) -> contextlib.AbstractContextManager[Any]:
    """A context in which calls are traced for a target. None leaves the current target as it is."""
    return _target(chosen) if chosen else contextlib.nullcontext()


def local_gpu() -> Any:
    """This process's first NVIDIA GPU, or None. Starts JAX's backends."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def local_target() -> Target | None:
    if not (gpu := local_gpu()):
        return None
    major, minor = gpu.compute_capability.split(".")[:2]
    return device_target(gpu.device_kind, (int(major), int(minor.rstrip("af"))), gpu.core_count)
