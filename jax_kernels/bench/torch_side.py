"""The part of a benchmark that runs in torch: the peer, our torch front end, and host times."""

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
_serials = itertools.count()


def load(on_gpu: bool) -> Any:
    """The torch module, or None if it is missing or cannot use the device."""
    if not importlib.util.find_spec("torch"):
        return None
    torch = importlib.import_module("torch")
    return torch if not on_gpu or torch.cuda.is_available() else None


def peers(torch: Any, case: Case, wanted: Collection[str], on_gpu: bool) -> dict[str, Callable[..., Any]]:
    """torch itself, and on a GPU the case's libraries that are installed."""
    calls = {"torch": case.torch, **(case.libraries if on_gpu else {})}
    calls = {name: call for name, call in calls.items() if torch and name in wanted and importlib.util.find_spec(name)}
    return {name: functools.partial(call, importlib.import_module(name)) for name, call in calls.items() if call}


def contender(torch: Any, call: Callable[..., Any], copies: Sequence[Sequence[Any]]) -> Contender:
    tensors = [[torch.from_dlpack(x) for x in inputs] for inputs in copies]
    return Contender(call, tensors, lambda _: torch.cuda.synchronize() if tensors[0][0].is_cuda else None)


def peak_megabytes(torch: Any, timed: Contender) -> float:
    """That a call allocates beside its results."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() + sum(x.nbytes for x in jax.tree.leaves(timed.call(*timed.copies[0])))
    return float(torch.cuda.max_memory_allocated() - held) / 1e6


def apart(case: Case, wanted: Collection[str]) -> Iterator[tuple[str, list[float] | str]]:
    """Runs the case's programs that are installed. Each gives its microseconds and megabytes, or why it failed."""
    for name, arguments in case.programs.items():
        if name in wanted and importlib.util.find_spec(name):
            done = subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True, check=False)
            last = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
            yield name, last if done.returncode else json.loads(last)


def _host_round(timed: Contender) -> float:
    timed.wait(timed.call(*timed.copies[0]))
    start = time.perf_counter()
    for _ in range(_HOST_CALLS):
        timed.call(*timed.copies[0])
    elapsed = time.perf_counter() - start
    timed.wait(None)
    return elapsed * 1e6 / _HOST_CALLS


def host_microseconds(callers: Mapping[str, Contender]) -> dict[str, float]:
    """They take turns, because a host's speed drifts by more than they differ."""
    rounds = [{name: _host_round(caller) for name, caller in callers.items()} for _ in range(_HOST_ROUNDS)]
    return {name: round(statistics.median(times[name] for times in rounds), 1) for name in callers}


def allocating(torch: Any, like: Contender) -> Contender:
    """A custom op of one argument that only allocates results like this contender's: the least that one can cost."""
    results = like.call(*like.copies[0])
    is_pair = isinstance(results, tuple)
    shape = tuple((results[0] if is_pair else results).shape)
    operator = torch.library.custom_op(
        f"jax_kernels_bench::allocate_{next(_serials)}",
        (lambda x: (x.new_empty(shape), x.new_empty(shape))) if is_pair else lambda x: x.new_empty(shape),
        mutates_args=(),
        schema=f"(Tensor x) -> {'(Tensor, Tensor)' if is_pair else 'Tensor'}",
    )
    return Contender(lambda x, *_: operator(x), like.copies, like.wait)
