"""Repeats a call's launches without its checks, views and planning, which take the host longer than launching does.

Calls are told apart by their signatures: each tensor's shape, strides, dtype, device and alignment, and every other
argument. The first call with a signature runs as it is written. For the second, the function's plans run on meta
tensors, which tells what they launch on which buffers. If the launches read only the given tensors and each other's
results, and the call returns only such results, then from there on such a call only allocates and launches.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from jax_kernels.runtime import loader
from jax_kernels.runtime.tuning import results as tuning_results
from jax_kernels.torch import launcher, private

Check = TypeVar("Check", bound=Callable[..., Any])


class Float(float):
    """Stands for a float32 tensor of one number. It is no part of a signature: a replay passes it by value."""

    dtype, accepts = torch.float32, (int, float)


class Count(int):
    """The same for an int32."""

    dtype, accepts = torch.int32, (int,)


_TENSORS, _CONSTANTS = (torch.Tensor, torch.nn.Parameter), (type(None), bool, torch.dtype)
sign = loader.extension.Signer(_TENSORS, _CONSTANTS, (Float, Count), torch.Tensor.is_neg).sign
_MOST_SIGNATURES = 4096
_ALIGNMENT = 512  # of each buffer within the scratch, as torch's allocator would give it


@dataclasses.dataclass(frozen=True, slots=True)
class _Replay:
    """Buffers are numbered: the given tensors and numbers, the results, and one scratch for all that lies between."""

    device: torch.device
    launches: loader.extension.Replay
    pack: Callable[[list[torch.Tensor]], Any]

    def run(self, addresses: list[int]) -> Any:
        device = self.device
        is_current = device.index is not None and device.index == private.current_device()
        allocate = private.allocate_here if is_current else functools.partial(private.allocate, device=device)
        return self.pack(self.launches.run(allocate, launcher.current_stream(device), addresses))


# A signature that has been seen once has True, and one that cannot be replayed has False.
_replays: dict[tuple[Any, ...], _Replay | bool] = {}
tuning_results.on_change.append(_replays.clear)


def _stand_in(x: Any) -> Any:
    if isinstance(x, Float | Count):
        return torch.empty((), dtype=x.dtype, device="meta")
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if isinstance(x, torch.Tensor) else x


def _reads_in_place(view: torch.Tensor, source: Any, alignment: int) -> bool:
    is_aligned = isinstance(source, torch.Tensor) and not source.data_ptr() % alignment
    return is_aligned and view.is_contiguous() and not view.storage_offset()


def _replay_of(function: Callable[..., Any], arguments: Sequence[Any]) -> _Replay | None:
    stand_ins, device = list(map(_stand_in, arguments)), arguments[0].device
    token = launcher.recording.set(recording := launcher.Recording(device, []))
    try:
        returned = function(*stand_ins)
    finally:
        launcher.recording.reset(token)
    results = [returned] if isinstance(returned, torch.Tensor) else list(returned)
    given = [pair for pair in zip(arguments, stand_ins, strict=True) if isinstance(pair[1], torch.Tensor)]
    sources = {meta.untyped_storage(): x for x, meta in given}
    made = [x.untyped_storage() for _, _, outputs in recording.launches for x in outputs]
    if not all(x.untyped_storage() in made and x.nbytes == x.untyped_storage().nbytes() for x in results):
        return None
    # Each storage's buffer and its offset there.
    places = {storage: (i, 0) for i, storage in enumerate([*sources, *(x.untyped_storage() for x in results)])}
    steps, scratch = [], 0
    for storage in (storage for storage in made if storage not in places):
        places[storage] = len(given) + len(results), scratch
        scratch += storage.nbytes() + -storage.nbytes() % _ALIGNMENT
    for bound, inputs, outputs in recording.launches:
        kernel, slots, pointers = bound.step
        for number, x in enumerate(inputs):
            source = sources.get(x.untyped_storage(), x)
            if isinstance(source, Float | Count) and number in bound.values:
                pointers = [(bound.values[number], number, 0), *(each for each in pointers if each[1] != number)]
            elif x.untyped_storage() not in places or not _reads_in_place(x, source, bound.alignments[number]):
                return None
        buffers = [places[x.untyped_storage()] for x in (*inputs, *outputs)]
        steps.append((kernel, slots, [(slot, *buffers[buffer]) for slot, buffer, _ in pointers]))
    allocations = [(tuple(x.shape), x.stride(), x.dtype) for x in results]
    allocations += [((scratch,), (1,), torch.uint8)] if scratch else []
    kind, count = type(returned), len(results)
    pack = operator.itemgetter(0) if kind is torch.Tensor else lambda tensors: tuple.__new__(kind, tensors[:count])
    return _Replay(device, loader.extension.Replay(steps, allocations, torch.Tensor), pack)


def _as_written(function: Callable[..., Any], given: Sequence[Any]) -> Any:
    return function(*[given[0].new_full((), x, dtype=x.dtype) if type(x) in (Float, Count) else x for x in given])


def by_value(kind: type[Float | Count], number: Any, like: object) -> Any:
    """An argument that may be a Python number in place of a tensor. `like` is the call's first tensor."""
    if number is None or not (isinstance(number, kind.accepts) and isinstance(like, torch.Tensor)):
        return number
    number = max(0, min(number, 2**31 - 1)) if kind is Count else number
    return like.new_full((), number, dtype=kind.dtype) if torch.compiler.is_compiling() else kind(number)


def _autocast() -> tuple[Any, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))


def repeat(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """`function(*arguments)`, which returns a tensor or a tuple of them. Autograd still sees all that it must."""
    if not (signed := sign(arguments)) or (signed[2] and torch.is_grad_enabled()):
        return _as_written(function, arguments)
    signature = function, private.may_autocast() and _autocast(), signed[0]
    if (replay := _replays.get(signature)) is True:
        replay = _replays[signature] = _replay_of(function, arguments) or False
    if isinstance(replay, _Replay):
        return replay.run(signed[1])
    returned = _as_written(function, arguments)
    if len(_replays) >= _MOST_SIGNATURES:
        _replays.clear()
    _replays.setdefault(signature, True)
    return returned


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, for a public function's whole body: by a replay, if nothing must see its steps."""
    if not private.is_traced():
        return repeat(function, arguments)
    if not private.has_only_default_device():
        return _as_written(function, arguments)
    with private.without_last_mode():
        return call(function, *arguments)


def once(check: Check) -> Check:
    """Runs a check once for each signature that passes, for calls that have no replay. It returns no tensor."""
    passed: dict[bytes, Any] = {}

    def checked(*arguments: Any) -> Any:
        if private.is_traced() or not (signed := sign(arguments)):
            return check(*arguments)
        if (found := passed.get(signed[0], passed)) is passed:
            if len(passed) >= _MOST_SIGNATURES:
                passed.clear()
            found = passed[signed[0]] = check(*arguments)
        return found

    return checked  # type: ignore[return-value]
