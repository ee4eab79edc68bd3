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

from jax_kernels import invariance
from jax_kernels.runtime import loader
from jax_kernels.runtime.tuning import results as tuning_results
from jax_kernels.torch import launcher, private

Check = TypeVar("Check", bound=Callable[..., Any])


class Float(float):
    """A Python number that stands for a float32 tensor of one element.

    Its value is no part of a call's signature, because a replay passes it to the kernel by value.
    """

    dtype, accepts = torch.float32, (int, float)


class Count(int):
    """A Python integer that stands for an int32 tensor of one element.

    Its value is no part of a call's signature, because a replay passes it to the kernel by value.
    """

    dtype, accepts = torch.int32, (int,)


_TENSORS, _CONSTANTS = (torch.Tensor, torch.nn.Parameter), (type(None), bool, torch.dtype)
# `sign(arguments)` gives the signature, the tensors' addresses and whether any tensor requires a gradient, or None for
# arguments that have no signature. The value of a Float or a Count stands among the addresses. See ffi/signature.cc.
sign = loader.extension.Signer(_TENSORS, _CONSTANTS, (Float, Count), torch.Tensor.is_neg).sign
_MAX_SIGNATURES = 4096
_MISSING = object()
_SCRATCH_ALIGNMENT = 512  # Each buffer within the scratch is aligned as torch's allocator would align it.


@dataclasses.dataclass(frozen=True, slots=True)
class _Replay:
    """The recorded launches of a call.

    They refer to buffers by number: first the arguments that are tensors, Floats or Counts, then the results, and last
    one scratch buffer that holds all intermediate arrays.

    Attributes:
      device: the device that the call runs on.
      launches: allocates the results and the scratch, and makes the launches.
      pack: makes the function's return value from those allocated tensors.
    """

    device: torch.device
    launches: loader.extension.Replay
    pack: Callable[[list[torch.Tensor]], Any]

    def run(self, addresses: list[int]) -> Any:
        device = self.device
        is_current = device.index is not None and device.index == private.current_device()
        allocate = (
            private.allocate_on_current_device if is_current else functools.partial(private.allocate, device=device)
        )
        return self.pack(self.launches.run(allocate, launcher.current_stream(device), addresses))


# The replay for each function, state of autocast and of batch_invariant, and signature. In its place, True marks a call
# that has been seen only once, and False one that cannot be replayed.
_replays: dict[tuple[Any, ...], _Replay | bool] = {}
tuning_results.on_change.append(_replays.clear)


def _meta_stand_in(x: Any) -> Any:
    if isinstance(x, Float | Count):
        return torch.empty((), dtype=x.dtype, device="meta")
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if isinstance(x, torch.Tensor) else x


def _reads_in_place(view: torch.Tensor, source: Any, alignment: int) -> bool:
    """Whether a kernel that is given this meta view can read it from the start of `source`, with no copy."""
    is_aligned = isinstance(source, torch.Tensor) and not source.data_ptr() % alignment
    return is_aligned and view.is_contiguous() and not view.storage_offset()


def _record_replay(function: Callable[..., Any], arguments: Sequence[Any]) -> _Replay | None:
    """Runs a function on meta tensors to record its launches. It gives None if the call does more than launch.

    Another step is noticed only by the new tensor that it makes. So a plan must not have, as its only other step, one
    that writes to a launch's buffer in place.
    """
    stand_ins, device = list(map(_meta_stand_in, arguments)), arguments[0].device
    token = launcher.recording.set(recording := launcher.Recording(device, []))
    try:
        returned = function(*stand_ins)
    finally:
        launcher.recording.reset(token)
    results = [returned] if isinstance(returned, torch.Tensor) else list(returned)
    inputs_and_metas = [pair for pair in zip(arguments, stand_ins, strict=True) if isinstance(pair[1], torch.Tensor)]
    sources = {meta.untyped_storage(): x for x, meta in inputs_and_metas}
    launch_outputs = [x.untyped_storage() for _, _, outputs in recording.launches for x in outputs]
    if not all(x.untyped_storage() in launch_outputs and x.nbytes == x.untyped_storage().nbytes() for x in results):
        return None
    # For each storage, the number of the buffer that holds it, and its offset in that buffer.
    locations = {storage: (i, 0) for i, storage in enumerate([*sources, *(x.untyped_storage() for x in results)])}
    steps, scratch_bytes = [], 0
    for storage in (storage for storage in launch_outputs if storage not in locations):
        locations[storage] = len(inputs_and_metas) + len(results), scratch_bytes
        scratch_bytes += storage.nbytes() + -storage.nbytes() % _SCRATCH_ALIGNMENT
    for bound, inputs, outputs in recording.launches:
        kernel, slots, pointers = bound.step
        for number, x in enumerate(inputs):
            source = sources.get(x.untyped_storage(), x)
            if isinstance(source, Float | Count) and number in bound.value_slots:
                # The number goes into the slot for its value, and the slot for its pointer is left unset.
                pointers = [
                    (bound.value_slots[number], number, 0),
                    *(pointer for pointer in pointers if pointer[1] != number),
                ]
            elif x.untyped_storage() not in locations or not _reads_in_place(x, source, bound.input_alignments[number]):
                return None
        buffers = [locations[x.untyped_storage()] for x in (*inputs, *outputs)]
        steps.append((kernel, slots, [(slot, *buffers[buffer]) for slot, buffer, _ in pointers]))
    allocations = [(tuple(x.shape), x.stride(), x.dtype) for x in results]
    if scratch_bytes:
        allocations.append(((scratch_bytes,), (1,), torch.uint8))
    return_type, count = type(returned), len(results)

    def as_tuple(tensors: list[torch.Tensor]) -> Any:
        return tuple.__new__(return_type, tensors[:count])

    pack: Callable[[list[torch.Tensor]], Any] = operator.itemgetter(0) if return_type is torch.Tensor else as_tuple
    return _Replay(device, loader.extension.Replay(steps, allocations, torch.Tensor), pack)


def _call_directly(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Calls a function without a replay, with a tensor in place of each Float and Count."""
    return function(
        *[arguments[0].new_full((), x, dtype=x.dtype) if type(x) in (Float, Count) else x for x in arguments]
    )


def by_value(kind: type[Float | Count], number: Any, like: object) -> Any:
    """Wraps a Python number that is given in place of a tensor as a Float or a Count, and leaves all else as it is.

    A Count is clamped to the range from 0 to 2**31 - 1. Under torch.compile the number becomes a tensor instead, on the
    device of `like`, which is the call's first tensor.
    """
    if number is None or not (isinstance(number, kind.accepts) and isinstance(like, torch.Tensor)):
        return number
    number = max(0, min(number, 2**31 - 1)) if kind is Count else number
    return like.new_full((), number, dtype=kind.dtype) if torch.compiler.is_compiling() else kind(number)


def _autocast_state() -> tuple[Any, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))


def replay_or_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Gives `function(*arguments)`, which is a tensor or a tuple of them, by a replay if there is one.

    A call that autograd must record is never replayed.
    """
    if not (signed := sign(arguments)):
        return _call_directly(function, arguments)
    signature, addresses, requires_grad = signed
    if requires_grad and torch.is_grad_enabled():
        return _call_directly(function, arguments)
    key = function, private.may_autocast() and _autocast_state(), invariance.setting.is_on, signature
    if (replay := _replays.get(key)) is True:
        replay = _replays[key] = _record_replay(function, arguments) or False
    if isinstance(replay, _Replay):
        return replay.run(addresses)
    returned = _call_directly(function, arguments)
    if len(_replays) >= _MAX_SIGNATURES:
        _replays.clear()
    _replays.setdefault(key, True)
    return returned


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Gives `function(*arguments)` for a public function's whole body, by a replay unless something traces the call."""
    if not private.is_traced():
        return replay_or_call(function, arguments)
    if not private.has_only_default_device():
        return _call_directly(function, arguments)
    with private.without_last_mode():
        return call(function, *arguments)


def once_per_signature(check: Check) -> Check:
    """Caches a check's result for each signature that passes it, which saves time on calls that have no replay.

    The check must return no tensor.
    """
    passed: dict[bytes, Any] = {}

    def checked(*arguments: Any) -> Any:
        if private.is_traced() or not (signed := sign(arguments)):
            return check(*arguments)
        signature = signed[0]
        if (result := passed.get(signature, _MISSING)) is _MISSING:
            if len(passed) >= _MAX_SIGNATURES:
                passed.clear()
            result = passed[signature] = check(*arguments)
        return result

    return checked  # type: ignore[return-value]
