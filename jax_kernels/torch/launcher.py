"""A plan as a direct launch on torch's current stream. torch allocates every buffer."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from jax_kernels.runtime import loader, tuning_results
from jax_kernels.runtime.choice import choose, refused
from jax_kernels.runtime.launch import Pointer
from jax_kernels.runtime.target import Target, device_target
from jax_kernels.runtime.tunable import Array, Call, Tunable, call_of, dtype_name

Planner = TypeVar("Planner", bound=Callable[..., Any])
Noted = tuple["Bound", list[Any]]  # a launch, and the identities of its buffers

# While this holds a list, the thread's launches are added to it.
notes: contextvars.ContextVar[list[Noted] | None] = contextvars.ContextVar("notes", default=None)


@dataclasses.dataclass(frozen=True)
class Bound:
    """A loaded kernel, with all its arguments but the pointers. Calling it does no planning."""

    step: loader.Step
    device: torch.device
    alignments: tuple[int, ...]  # of the inputs
    buffers: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the results, then scratch
    results: int

    @functools.cached_property
    def _launches(self) -> loader.extension.Launches:
        return loader.extension.Launches([self.step])

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """An input may have any shape with the planned number of elements."""
        held = [
            x if is_dense(x, align) else x.clone(memory_format=torch.contiguous_format)
            for x, align in zip(inputs, self.alignments, strict=True)
        ]
        # Scratch may be freed at once: torch reuses memory only in the order of this stream.
        outputs = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in self.buffers]
        held += outputs
        self._launches.run(current_stream(self.device), [x.data_ptr() for x in held])
        if (noted := notes.get()) is not None:
            noted.append((self, list(map(identify, held))))
        return outputs[: self.results]


def is_dense(x: torch.Tensor, alignment: int) -> bool:
    return bool(x.is_contiguous() and not x.data_ptr() % alignment)


def identify(x: torch.Tensor) -> Any:
    """The same for views that start at one place. It keeps no memory alive, yet no later tensor can have it."""
    return StorageWeakRef(x.untyped_storage()), x.data_ptr()


def current_stream(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index))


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


def array(shape: Sequence[int], dtype: torch.dtype) -> Array:
    return Array(tuple(shape), dtype_name(dtype))


def bind(
    tunable: Tunable[Any], call: Call, device: torch.device, implementation: str | None, result_shape: Any = None
) -> Bound | None:
    """The launch for a call, or None where torch is to serve it. `result_shape` replaces the first result's."""
    results = tunable.results(call)
    if implementation == "xla" or any(0 in x.shape for x in (*call.inputs, *results)):
        return None
    target = target_of(device)
    choice = target if isinstance(target, str) else choose(tunable, call, target, implementation)
    if isinstance(choice, str):
        if implementation:
            raise refused(tunable.name, choice)
        return None
    launch, outputs = choice.launch, [*results, *tunable.scratch(call, choice.config)]
    pointers = [x for x in launch.arguments if isinstance(x, Pointer)]
    shapes = [outputs[0].shape if result_shape is None else result_shape, *(x.shape for x in outputs[1:])]
    return Bound(
        step=loader.step_of(launch, choice.target, device.index or 0, [x.shape for x in (*call.inputs, *outputs)]),
        device=device,
        alignments=tuple(max((x.align for x in pointers if x.buffer == i), default=1) for i in range(len(call.inputs))),
        buffers=tuple((shape, getattr(torch, x.dtype)) for shape, x in zip(shapes, outputs, strict=True)),
        results=len(results),
    )


@remembered
def _demand(tunable: Tunable[Any], call: Call, device: torch.device) -> Bound | None:
    return bind(tunable, call, device, "cute")


def run(tunable: Tunable[Any], inputs: Sequence[torch.Tensor], options: Any) -> list[torch.Tensor]:
    """Launches a kernel on these very tensors, or raises with the reason why it cannot."""
    call, device = call_of(inputs, options), inputs[0].device
    if bound := _demand(tunable, call, device):
        return bound(*inputs)
    return [torch.zeros(x.shape, dtype=getattr(torch, x.dtype), device=device) for x in tunable.results(call)]


def holds_integers(x: torch.Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def narrow_counts(counts: torch.Tensor) -> torch.Tensor:
    return counts if counts.dtype == torch.int32 else counts.long().clamp(0, 2**31 - 1).int()


def check_tensors(required: dict[str, Any], **optional: Any) -> None:
    """All must be tensors on the device of the first, but the optional ones may be None."""
    given = required | {name: x for name, x in optional.items() if x is not None}
    (first_name, first), *_ = given.items()
    for name, x in given.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {'None' if x is None else type(x).__name__}")
        if x.device != first.device:
            raise ValueError(f"{name} must be on the device of {first_name}, {first.device}, got {x.device}")
