"""The part of a benchmark that runs in torch: the peers on torch tensors, our torch front end, and host times."""

import functools
import importlib.util
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax

from jax_kernels.bench.case import Case
from jax_kernels.timing import Contender

# Few enough calls that the launch queue never fills, which would make the host wait for the device.
_HOST_CALLS, _HOST_ROUNDS = 50, 51
_MAX_HOST_SECONDS = 2  # Each round waits for the device, so a large call gets fewer rounds.
_op_numbers = itertools.count()


def import_torch(on_gpu: bool) -> Any:
    """The torch module, or None if it is missing or cannot use the device."""
    if not importlib.util.find_spec("torch"):
        return None
    torch = importlib.import_module("torch")
    return torch if not on_gpu or torch.cuda.is_available() else None


def peers(torch: Any, case: Case, requested: Collection[str], on_gpu: bool) -> dict[str, Callable[..., Any]]:
    """The requested peers that take torch tensors: torch itself, and on a GPU the case's installed libraries."""
    calls = {"torch": case.torch_peer, **(case.libraries if on_gpu else {})}
    calls = {
        name: call for name, call in calls.items() if torch and name in requested and importlib.util.find_spec(name)
    }
    return {name: functools.partial(call, importlib.import_module(name)) for name, call in calls.items() if call}


def contender(torch: Any, call: Callable[..., Any], copies: Sequence[Sequence[Any]]) -> Contender:
    """Makes a contender of a torch function, with tensors that share the memory of the JAX arrays in `copies`."""
    tensors = [[torch.from_dlpack(x) for x in inputs] for inputs in copies]
    return Contender(call, tensors, lambda _: torch.cuda.synchronize() if tensors[0][0].is_cuda else None)


def peak_megabytes(torch: Any, caller: Contender) -> float:
    """The peak memory that one call allocates, beside its results."""
    torch.cuda.reset_peak_memory_stats()
    bytes_before = torch.cuda.memory_allocated()
    result_bytes = sum(x.nbytes for x in jax.tree.leaves(caller.call(*caller.copies[0])))
    return float(torch.cuda.max_memory_allocated() - bytes_before - result_bytes) / 1e6


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def run_script_peers(case: Case, requested: Collection[str]) -> Iterator[tuple[str, list[float] | str]]:
    """Runs the requested script peers that are installed.

    It yields each one's name, with its microseconds and megabytes or with the reason why it failed.
    """
    for name, arguments in case.script_peers.items():
        if name in requested and importlib.util.find_spec(name):
            process = subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True, check=False)
            if process.returncode:
                yield name, _last_line(process.stderr)
            else:
                yield name, json.loads(_last_line(process.stdout))


def _host_round(caller: Contender) -> float:
    """The host's microseconds for one call, as the mean over a round in which nothing waits for the device."""
    caller.wait(caller.call(*caller.copies[0]))
    start = time.perf_counter()
    for _ in range(_HOST_CALLS):
        caller.call(*caller.copies[0])
    elapsed = time.perf_counter() - start
    caller.wait(None)
    return elapsed * 1e6 / _HOST_CALLS


def host_microseconds(callers: Mapping[str, Contender]) -> dict[str, float]:
    """The median host time of each caller. They take turns, because a host's speed drifts by more than they differ."""
    rounds: list[dict[str, float]] = []
    end = time.perf_counter() + _MAX_HOST_SECONDS
    while len(rounds) < _HOST_ROUNDS and (not rounds or time.perf_counter() < end):
        rounds.append({name: _host_round(caller) for name, caller in callers.items()})
    return {name: round(statistics.median(times[name] for times in rounds), 1) for name in callers}


def empty_op(torch: Any, ours: Contender) -> Contender:
    """A torch custom op that only allocates results shaped like ours. Its host time is the least that an op costs."""
    results = ours.call(*ours.copies[0])
    is_pair = isinstance(results, tuple)
    shape = tuple((results[0] if is_pair else results).shape)
    operator = torch.library.custom_op(
        f"jax_kernels_bench::allocate_{next(_op_numbers)}",
        (lambda x: (x.new_empty(shape), x.new_empty(shape))) if is_pair else lambda x: x.new_empty(shape),
        mutates_args=(),
        schema=f"(Tensor x) -> {'(Tensor, Tensor)' if is_pair else 'Tensor'}",
    )
    return Contender(lambda x, *_: operator(x), ours.copies, ours.wait)
