"""Launches a kernel directly on torch's current stream. torch allocates every buffer."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad

from jax_kernels.runtime import loader
from jax_kernels.runtime.choice import Choice, choose, no_kernel_error
from jax_kernels.runtime.decisions import Decision, format_types
from jax_kernels.runtime.launch import Pointer, Value
from jax_kernels.runtime.shapes import is_empty
from jax_kernels.runtime.target import Target, device_target
from jax_kernels.runtime.tunable import Call, Tunable, call_of
from jax_kernels.runtime.tuning import results as tuning_results
from jax_kernels.torch import private

Planner = TypeVar("Planner", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class BoundKernel:
    """A loaded kernel, with all its arguments but the pointers. Calling it does no planning.

    Attributes:
      step: the kernel and its argument slots, as the extension takes them.
      device: the GPU that the kernel is loaded on.
      input_alignments: the alignment in bytes that the kernel assumes of each input.
      value_slots: for each input that may be passed by value, the argument slot that takes the value.
      output_types: the shape and dtype of each result, and then of each scratch buffer.
      result_count: how many of those outputs are results.
      updates: the index of the input that the kernel updates in place as its first result, if there is one.
    """

    step: loader.Step
    device: torch.device
    input_alignments: tuple[int, ...]
    value_slots: Mapping[int, int]
    output_types: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    result_count: int
    updates: int | None

    @functools.cached_property
    def _launches(self) -> loader.extension.Launches:
        return loader.extension.Launches([self.step])

    def allocate(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Allocates the results and the scratch buffers. An input that the kernel updates is the first result."""
        updated = [] if self.updates is None else [inputs[self.updates]]
        new_types, device = self.output_types[len(updated) :], inputs[0].device
        return updated + [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in new_types]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        # Copies and scratch may be freed at once: torch reuses memory only in the order of this stream.
        dense_inputs = list(map(dense, inputs, self.input_alignments))
        outputs = self.allocate(dense_inputs)
        self._launches.run(current_stream(self.device), [x.data_ptr() for x in dense_inputs + outputs])
        return outputs[: self.result_count]


class DryRun(NamedTuple):
    """Collects how a function's calls would be served on a target. During a dry run no kernel is compiled or loaded.

    Attributes:
      target: the GPU, or the reason why there is none.
      decisions: the decisions so far.
      read_in_place: the storages that the launches of the current call read without a copy.
    """

    target: Target | str
    decisions: list[Decision]
    read_in_place: set[torch.UntypedStorage]

    def launch(self, tunable: Tunable[Any], call: Call, inputs: Sequence[torch.Tensor], is_invariant: bool) -> None:
        """Notes a launch. It adds no decision for a plan's first launch, which the operation's decision names."""
        outcome = choice_for(tunable, call, self.target, is_invariant)
        last_call = next((x for x in reversed(self.decisions) if not x.is_further_launch), None)
        if not (last_call and last_call.outcome == outcome and last_call.results):
            is_error, is_ours = isinstance(outcome, str), tunable.entry.startswith("jax_kernels.")
            decision = Decision(tunable.name, format_types(call.inputs), outcome, is_error)
            self.decisions.append(dataclasses.replace(decision, is_further_launch=is_ours and not is_error))
        if isinstance(outcome, Choice):
            pairs = zip(inputs, _input_alignments(outcome), strict=True)
            self.read_in_place.update(x.untyped_storage() for x, alignment in pairs if is_dense(x, alignment))


class Recording(NamedTuple):
    """While one is set, launches are listed and not made, and meta tensors stand for real ones.

    Attributes:
      device: the device that the meta tensors are taken to be on.
      launches: each launch so far, with its inputs and its outputs. A dry run leaves this empty.
      dry_run: the dry run, if the recording is made for `explain` and not for a replay.
    """

    device: torch.device
    launches: list[tuple[BoundKernel, Sequence[torch.Tensor], Sequence[torch.Tensor]]]
    dry_run: DryRun | None = None


recording: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("recording", default=None)


def dry_run() -> DryRun | None:
    return active.dry_run if (active := recording.get()) else None


def device_of(x: torch.Tensor) -> torch.device:
    """A tensor's device, or during a recording the device that a meta tensor stands for."""
    return active.device if x.is_meta and (active := recording.get()) else x.device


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


def cached_until_tuning_changes(planner: Planner) -> Planner:
    """Caches a function's results until any tuning result changes."""
    cached = functools.lru_cache(maxsize=4096, typed=True)(planner)
    tuning_results.on_change.append(cached.cache_clear)
    return cached  # type: ignore[return-value]


def choice_for(tunable: Tunable[Any], call: Call, target: Target | str, is_invariant: bool = False) -> Choice | str:
    """Chooses a call's configuration, or gives the reason why the kernel cannot serve it."""
    if isinstance(target, str):
        return target
    return choose(tunable, call, target.batch_invariant() if is_invariant else target)


def _has_empty_results(tunable: Tunable[Any], call: Call) -> bool:
    return all(is_empty(x.shape) for x in tunable.results(call))


@cached_until_tuning_changes
def _bind_call(tunable: Tunable[Any], call: Call, device: torch.device, is_invariant: bool) -> BoundKernel | None:
    """Chooses and loads the kernel for a call, or raises if it is refused. It gives None if all results are empty."""
    if _has_empty_results(tunable, call):
        return None
    if isinstance(choice := choice_for(tunable, call, target_of(device), is_invariant), str):
        raise no_kernel_error(tunable.name, choice)
    return bind_choice(choice, device)


def _input_alignments(choice: Choice) -> tuple[int, ...]:
    """The alignment that the kernel assumes of each input."""
    pointers = [x for x in choice.launch.arguments if isinstance(x, Pointer)]
    return tuple(max((x.align for x in pointers if x.buffer == i), default=1) for i in range(len(choice.call.inputs)))


def bind_choice(choice: Choice, device: torch.device) -> BoundKernel:
    """Loads a choice's kernel on a device, and resolves its arguments for the shapes of the choice's call."""
    tunable, call = choice.tunable, choice.call
    launch, outputs = choice.launch, [*tunable.results(call), *tunable.scratch(call, choice.config)]
    return BoundKernel(
        step=loader.prepare_launch(
            launch, choice.target, device.index or 0, [x.shape for x in (*call.inputs, *outputs)]
        ),
        device=device,
        input_alignments=_input_alignments(choice),
        value_slots={x.buffer: slot for slot, x in enumerate(launch.arguments) if isinstance(x, Value)},
        output_types=tuple((x.shape, getattr(torch, x.dtype)) for x in outputs),
        result_count=len(tunable.results(call)),
        updates=tunable.updates,
    )


def run(
    tunable: Tunable[Any], inputs: Sequence[torch.Tensor], options: Any, is_invariant: bool = False
) -> list[torch.Tensor]:
    """Launches a kernel, or raises with the reason why it cannot. It may overwrite an input that it updates."""
    call, device = call_of(inputs, options), device_of(inputs[0])
    if (active_dry_run := dry_run()) and not _has_empty_results(tunable, call):
        active_dry_run.launch(tunable, call, inputs, is_invariant)
    if active_dry_run or not (bound := _bind_call(tunable, call, device, is_invariant)):
        return [inputs[0].new_zeros(x.shape, dtype=getattr(torch, x.dtype)) for x in tunable.results(call)]
    if not (active := recording.get()):
        return bound(*inputs)
    outputs = bound.allocate(inputs)
    active.launches.append((bound, inputs, outputs))
    return outputs[: bound.result_count]


def check_tensors(arguments: Mapping[str, object]) -> None:
    """Raises unless all the named arguments are tensors, on the device of the first."""
    first: Any = next(iter(arguments.values()))
    for name, x in arguments.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {'None' if x is None else type(x).__name__}")
        if x.device != first.device:
            raise ValueError(f"{name} must be on the device of {next(iter(arguments))}, {first.device}, got {x.device}")


def has_tangents(values: Sequence[object]) -> bool:
    tensors = (x for x in values if isinstance(x, torch.Tensor))
    return private.may_have_tangents() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
