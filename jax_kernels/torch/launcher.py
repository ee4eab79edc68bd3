"""A plan as a direct launch on torch's current stream. torch allocates every buffer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from jax_kernels.runtime import loader, winners
from jax_kernels.runtime.choice import check_implementation, choose, refused
from jax_kernels.runtime.launch import Pointer, resolve
from jax_kernels.runtime.target import Target, device_target
from jax_kernels.runtime.tunable import Array, Call, Tunable, dtype_name

Planner = TypeVar("Planner", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Bound:
    """A loaded kernel, with all its arguments but the pointers. Calling it does no planning."""

    kernel: Any
    device: torch.device
    slots: list[int]
    pointers: tuple[tuple[int, int], ...]  # a slot, and the buffer whose address goes there
    alignments: tuple[int, ...]  # of the inputs
    buffers: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the results, then scratch
    results: int

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """An input may have any shape with the planned number of elements."""
        held = [
            x if x.is_contiguous() and not x.data_ptr() % align else x.clone(memory_format=torch.contiguous_format)
            for x, align in zip(inputs, self.alignments, strict=True)
        ]
        # Scratch may be freed at once: torch reuses memory only in the order of this stream.
        outputs = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in self.buffers]
        held += outputs
        slots = self.slots.copy()
        for slot, buffer in self.pointers:
            slots[slot] = held[buffer].data_ptr()
        self.kernel.launch(current_stream(self.device), slots)
        return outputs[: self.results]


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
    winners.on_change.append(cached.cache_clear)
    return cached  # type: ignore[return-value]


def array(shape: Sequence[int], dtype: torch.dtype) -> Array:
    return Array(tuple(shape), dtype_name(dtype))


def bind(
    tunable: Tunable[Any], call: Call, device: torch.device, implementation: str | None, result_shape: Any = None
) -> Bound | None:
    """The launch for a call, or None where torch is to serve it. `result_shape` replaces the first result's."""
    check_implementation(implementation)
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
    pointers = [(slot, x) for slot, x in enumerate(launch.arguments) if isinstance(x, Pointer)]
    shapes = [outputs[0].shape if result_shape is None else result_shape, *(x.shape for x in outputs[1:])]
    return Bound(
        kernel=loader.load(launch.spec, choice.target, device.index or 0),
        device=device,
        slots=resolve(launch.arguments, [x.shape for x in (*call.inputs, *outputs)]),
        pointers=tuple((slot, x.buffer) for slot, x in pointers),
        alignments=tuple(
            max((x.align for _, x in pointers if x.buffer == i), default=1) for i in range(len(call.inputs))
        ),
        buffers=tuple((shape, getattr(torch, x.dtype)) for shape, x in zip(shapes, outputs, strict=True)),
        results=len(results),
    )


@remembered
def _demand(tunable: Tunable[Any], call: Call, device: torch.device) -> Bound | None:
    return bind(tunable, call, device, "cute")


def run(tunable: Tunable[Any], inputs: Sequence[torch.Tensor], options: Any) -> list[torch.Tensor]:
    """Launches a kernel on these very tensors, or raises with the reason why it cannot."""
    call, device = Call(tuple(array(x.shape, x.dtype) for x in inputs), options), inputs[0].device
    if bound := _demand(tunable, call, device):
        return bound(*inputs)
    return [torch.zeros(x.shape, dtype=getattr(torch, x.dtype), device=device) for x in tunable.results(call)]


def holds_integers(x: torch.Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def narrow_counts(counts: torch.Tensor) -> torch.Tensor:
    return counts if counts.dtype == torch.int32 else counts.long().clamp(0, 2**31 - 1).int()


def required(x: Any, name: str) -> Any:
    if x is None:
        raise TypeError(f"{name} must be a torch tensor, got None")
    return x


def check_tensors(**tensors: Any) -> None:
    """The first must be a tensor; the others must be on its device, or None."""
    (first_name, first), *_ = tensors.items()
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor) and (x is not None or name == first_name):
            raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
        if x is not None and x.device != first.device:
            raise ValueError(f"{name} must be on the device of {first_name}, {first.device}, got {x.device}")


def is_plain(*tensors: Any) -> bool:
    """Whether nothing traces, transforms or differentiates a call on these, so that it may skip the dispatcher."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
    ):
        return False
    if (
        torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return False
    for x in tensors:
        if x is None:
            continue
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or not x.is_cuda or x.is_neg():
            return False
        if x.requires_grad and torch.is_grad_enabled():
            return False
    return True
