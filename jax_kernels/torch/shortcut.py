"""Repeats a call's launches without its checks, views and planning, which take the host longer than launching does.

The first call with a signature (each tensor's shape, strides, dtype, device and alignment, and every other
argument) runs as it is written, and its launches are noted. If those read only the given tensors and each other's
results, and the call returns only such results, then later calls allocate and launch, and do nothing else. So a
function that comes here must never write to a launch's buffers with torch.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from jax_kernels.runtime import loader, tuning_results
from jax_kernels.torch import launcher

sign = loader.extension.Signer(
    (torch.Tensor, torch.nn.Parameter), (type(None), bool, torch.dtype), torch.Tensor.is_neg
).sign
MOST_SIGNATURES = 4096
_ALIGNMENT = 512  # of each buffer within the scratch, as torch's allocator would give it
# How compiled programs allocate on the current GPU, in half the time of torch.empty_strided.
_allocate_here = torch._C._dynamo.guards._empty_strided_cuda


@dataclasses.dataclass(frozen=True, slots=True)
class _Replay:
    """Buffers are numbered: the given tensors, the results, and then one scratch for all that lies between."""

    device: torch.device
    launches: loader.extension.Replay
    pack: Callable[[list[torch.Tensor]], Any]

    def _allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def run(self, addresses: list[int]) -> Any:
        index = self.device.index
        allocate = _allocate_here if index is not None and index == torch._C._cuda_getDevice() else self._allocate
        return self.pack(self.launches.run(allocate, launcher.current_stream(self.device), addresses))


_replays: dict[tuple[Any, ...], _Replay | None] = {}
tuning_results.on_change.append(_replays.clear)


def _packer(returned: Any) -> Callable[[list[torch.Tensor]], Any]:
    if isinstance(returned, torch.Tensor):
        return lambda outputs: outputs[0]
    kind, count = type(returned), len(returned)
    return lambda outputs: tuple.__new__(kind, outputs[:count])


def _replay_of(given: list[Any], noted: list[launcher.Noted], returned: Any) -> _Replay | None:
    results = [returned] if isinstance(returned, torch.Tensor) else returned
    places = {identity: (i, 0) for i, identity in enumerate(given)}
    wanted = {launcher.identify(x): (len(given) + i, x.nbytes) for i, x in enumerate(results)}
    steps, scratch = [], 0
    for bound, identities in noted:
        count = len(bound.alignments)
        if not all(identity in places for identity in identities[:count]):
            return None
        for identity, (shape, dtype) in zip(identities[count:], bound.buffers, strict=True):
            size = torch.Size(shape).numel() * dtype.itemsize
            if identity in wanted and wanted[identity][1] == size:
                places[identity] = wanted.pop(identity)[0], 0
            else:
                places[identity] = len(given) + len(results), scratch
                scratch += size + -size % _ALIGNMENT
        kernel, slots, pointers = bound.step
        steps.append((kernel, slots, [(slot, *places[identities[buffer]]) for slot, buffer, _ in pointers]))
    if wanted or not all(x.is_contiguous() for x in results):
        return None
    allocations = [(tuple(x.shape), x.stride(), x.dtype) for x in results]
    allocations += [((scratch,), (1,), torch.uint8)] if scratch else []
    return _Replay(results[0].device, loader.extension.Replay(steps, allocations, torch.Tensor), _packer(returned))


def _first_call(function: Callable[..., Any], arguments: tuple[Any, ...], signature: tuple[Any, ...]) -> Any:
    given = [launcher.identify(x) for x in arguments if isinstance(x, torch.Tensor)]
    noted: list[launcher.Noted] = []
    token = launcher.notes.set(noted)
    try:
        returned = function(*arguments)
    finally:
        launcher.notes.reset(token)
    if len(set(given)) == len(given):  # Otherwise the notes cannot tell which argument a launch read.
        if len(_replays) >= MOST_SIGNATURES:
            _replays.clear()
        _replays[signature] = _replay_of(given, noted, returned)
    return returned


def _autocast() -> tuple[Any, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))


def repeat(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """`function(*arguments)`, which returns a tensor or a tuple of them. Autograd still sees all that it must."""
    # The first call of a function that calls this one must see the launches.
    if launcher.notes.get() is not None or not (signed := sign(arguments)) or (signed[2] and torch.is_grad_enabled()):
        return function(*arguments)
    signature = function, torch._C._is_any_autocast_enabled() and _autocast(), signed[0]
    if replay := _replays.get(signature):
        return replay.run(signed[1])
    return function(*arguments) if signature in _replays else _first_call(function, arguments, signature)
