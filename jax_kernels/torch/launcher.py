"""A kernel as a direct launch on torch's current stream. torch allocates every buffer."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad

from jax_kernels.runtime import loader
from jax_kernels.runtime.choice import Choice, choose, refused
from jax_kernels.runtime.decisions import Decision, listed
from jax_kernels.runtime.launch import Pointer, Value
from jax_kernels.runtime.shapes import is_empty
from jax_kernels.runtime.target import Target, device_target
from jax_kernels.runtime.tunable import Call, Tunable, call_of
from jax_kernels.runtime.tuning import results as tuning_results
from jax_kernels.torch import private

Planner = TypeVar("Planner", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Bound:
    """A loaded kernel, with all its arguments but the pointers. Calling it does no planning."""

    step: loader.Step
    device: torch.device
    alignments: tuple[int, ...]  # of the inputs
    values: Mapping[int, int]  # for each input that may be passed by value, the slot that takes it
    buffers: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the results, then scratch
    results: int
    updates: int | None  # as in Tunable

    @functools.cached_property
    def _launches(self) -> loader.extension.Launches:
        return loader.extension.Launches([self.step])

    def allocate(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        found, device = [] if self.updates is None else [inputs[self.updates]], inputs[0].device
        return found + [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.buffers[len(found) :]]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        # Copies and scratch may be freed at once: torch reuses memory only in the order of this stream.
        held = list(map(dense, inputs, self.alignments))
        outputs = self.allocate(held)
        self._launches.run(current_stream(self.device), [x.data_ptr() for x in held + outputs])
        return outputs[: self.results]


class DryRun(NamedTuple):
    """How the calls of a function would be served on a target. While one is made, no kernel is compiled or loaded."""

    target: Target | str  # or why there is none
    decisions: list[Decision]
    read_in_place: set[torch.UntypedStorage]  # by the launches of the call that is being planned

    def launch(self, tunable: Tunable[Any], call: Call, inputs: Sequence[torch.Tensor]) -> None:
        """A plan's first launch has been listed already, as its operation's."""
        outcome = choice_for(tunable, call, self.target)
        if not (self.decisions and self.decisions[-1].outcome == outcome and self.decisions[-1].results):
            self.decisions.append(Decision(tunable.name, listed(call.inputs), outcome, isinstance(outcome, str)))
        if isinstance(outcome, Choice):
            pairs = zip(inputs, _alignments(outcome), strict=True)
            self.read_in_place.update(x.untyped_storage() for x, alignment in pairs if is_dense(x, alignment))


class Recording(NamedTuple):
    """While one is set, meta tensors stand for those of a device, and launches on them are listed and not made."""

    device: torch.device
    launches: list[tuple[Bound, Sequence[torch.Tensor], Sequence[torch.Tensor]]]  # each with its inputs and outputs
    dry_run: DryRun | None = None


recording: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("recording", default=None)


def dry_run() -> DryRun | None:
    return noted.dry_run if (noted := recording.get()) else None


def device_of(x: torch.Tensor) -> torch.device:
    return noted.device if x.is_meta and (noted := recording.get()) else x.device


def is_dense(x: torch.Tensor, alignment: int) -> bool:
    return bool(x.is_contiguous() and not x.data_ptr() % alignment)


def dense(x: torch.Tensor, alignment: int) -> torch.Tensor:
    return x if is_dense(x, alignment) else x.clone(memory_format=torch.contiguous_format)


def current_stream(device: torch.device) -> int:
    return private.raw_stream(device.index)


@functools.cache
def target_of(device: torch.device) -> Target | str:
    """The device's target, or why it has none."""
    if device.type != "cuda" or torch.version.hip:
        return f"the kernels run on NVIDIA GPUs, and the tensors are on {device}"
    card = torch.cuda.get_device_properties(device)
    return device_target(card.name, (card.major, card.minor), card.multi_processor_count)


def remembered(planner: Planner) -> Planner:
    """Keeps a function's plans until a tuning result changes."""
    cached = functools.lru_cache(maxsize=4096, typed=True)(planner)
    tuning_results.on_change.append(cached.cache_clear)
    return cached  # type: ignore[return-value]


def choice_for(tunable: Tunable[Any], call: Call, target: Target | str) -> Choice | str:
    return target if isinstance(target, str) else choose(tunable, call, target)


def _is_empty(tunable: Tunable[Any], call: Call) -> bool:
    return all(is_empty(x.shape) for x in tunable.results(call))


@remembered
def _bind(tunable: Tunable[Any], call: Call, device: torch.device) -> Bound | None:
    """None for a call whose results are all empty."""
    if _is_empty(tunable, call):
        return None
    if isinstance(choice := choice_for(tunable, call, target_of(device)), str):
        raise refused(tunable.name, choice)
    return bound_to(choice, device)


def _alignments(choice: Choice) -> tuple[int, ...]:
    """The alignment that the kernel assumes of each input."""
    pointers = [x for x in choice.launch.arguments if isinstance(x, Pointer)]
    return tuple(max((x.align for x in pointers if x.buffer == i), default=1) for i in range(len(choice.call.inputs)))


def bound_to(choice: Choice, device: torch.device) -> Bound:
    tunable, call = choice.tunable, choice.call
    launch, outputs = choice.launch, [*tunable.results(call), *tunable.scratch(call, choice.config)]
    return Bound(
        step=loader.step_of(launch, choice.target, device.index or 0, [x.shape for x in (*call.inputs, *outputs)]),
        device=device,
        alignments=_alignments(choice),
        values={x.buffer: slot for slot, x in enumerate(launch.arguments) if isinstance(x, Value)},
        buffers=tuple((x.shape, getattr(torch, x.dtype)) for x in outputs),
        results=len(tunable.results(call)),
        updates=tunable.updates,
    )


def run(tunable: Tunable[Any], inputs: Sequence[torch.Tensor], options: Any) -> list[torch.Tensor]:
    """Launches a kernel on these very tensors, or raises with the reason why it cannot."""
    call, device = call_of(inputs, options), device_of(inputs[0])
    if (explaining := dry_run()) and not _is_empty(tunable, call):
        explaining.launch(tunable, call, inputs)
    if explaining or not (bound := _bind(tunable, call, device)):
        return [inputs[0].new_zeros(x.shape, dtype=getattr(torch, x.dtype)) for x in tunable.results(call)]
    if not (noted := recording.get()):
        return bound(*inputs)
    outputs = bound.allocate(inputs)
    noted.launches.append((bound, inputs, outputs))
    return outputs[: bound.results]


def check_tensors(given: Mapping[str, object]) -> None:
    """All must be tensors on the device of the first."""
    first: Any = next(iter(given.values()))
    for name, x in given.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {'None' if x is None else type(x).__name__}")
        if x.device != first.device:
            raise ValueError(f"{name} must be on the device of {next(iter(given))}, {first.device}, got {x.device}")


def has_tangents(values: Sequence[object]) -> bool:
    tensors = (x for x in values if isinstance(x, torch.Tensor))
    return private.may_have_tangents() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
