"""The part of a benchmark that runs in torch: the peer, our torch front end, and host times."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from jax_kernels.ops.timing import Contender

# Few enough calls that the launch queue never fills, which would make the host wait for the device.
_HOST_CALLS, _HOST_ROUNDS = 50, 9


def load(on_gpu: bool) -> Any:
    """The torch module, or None if it is missing or cannot use the device."""
    if not importlib.util.find_spec("torch"):
        return None
    torch = importlib.import_module("torch")
    return torch if not on_gpu or torch.cuda.is_available() else None


def contender(torch: Any, call: Callable[..., Any], copies: Sequence[Sequence[Any]]) -> Contender:
    tensors = [[torch.from_dlpack(x) for x in inputs] for inputs in copies]
    return Contender(call, tensors, lambda _: torch.cuda.synchronize() if tensors[0][0].is_cuda else None)


def host_microseconds(timed: Contender) -> float:
    rounds = []
    for _ in range(_HOST_ROUNDS):
        timed.wait(timed.call(*timed.copies[0]))
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            timed.call(*timed.copies[0])
        rounds.append((time.perf_counter() - start) * 1e6 / _HOST_CALLS)
    timed.wait(None)
    return statistics.median(rounds)


@functools.cache
def _allocating_op(torch: Any) -> Any:
    def allocate(x: Any, shape: Sequence[int], count: int) -> Any:
        return [x.new_empty(shape) for _ in range(count)]

    schema = "(Tensor x, int[] shape, int count) -> Tensor[]"
    return torch.library.custom_op("jax_kernels_bench::allocate", allocate, mutates_args=(), schema=schema)


def allocating(torch: Any, like: Contender) -> Contender:
    """A custom op that only allocates results like this contender's: what the dispatcher costs at the least."""
    results = like.call(*like.copies[0])
    results = results if isinstance(results, tuple) else (results,)
    shape, count, operator = list(results[0].shape), len(results), _allocating_op(torch)
    return Contender(lambda x, *_: operator(x, shape, count), like.copies, like.wait)
