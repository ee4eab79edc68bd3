"""Measures a call's device time: the sum of its kernels, copies and fills, from CUPTI through JAX's profiler.

Kernels that overlap count once, from the first one's start to the last one's end.
The profiler sees every kernel of the process, torch's too, and leaves out the host's time.
"""

import dataclasses
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.runtime.errors import KernelError

ROUNDS = 3
NO_DEVICE_WORK_MESSAGE = "the profiler saw no device work; CUPTI may be missing, or in use by another profiler"
# Inputs are copied until they are several times the L2 cache, so that no call finds them there.
_L2_OVERFLOW_BYTES, _MAX_COPIES = 200 << 20, 32
# A round is a short burst, after a rest: under steady load the clock drops, which slows whatever is timed last.
_BURST_SECONDS, _MIN_CALLS, _MAX_CALLS = 0.004, 2, 16
# The rest is a multiple of the burst's time on the device, up to a limit.
_REST_PER_BUSY_SECOND, _MAX_REST_SECONDS = 4, 0.02
# About this much of a call's wall-clock time is the host's, during which the GPU is idle.
_HOST_SECONDS = 1e-4


@dataclasses.dataclass(frozen=True)
class Contender:
    """A function to be timed, with its inputs.

    Attributes:
      call: the function.
      copies: copies of its argument list, which successive calls take in turn.
      wait: takes the function's result, and returns when the device has finished computing it.
    """

    call: Callable[..., Any]
    copies: Sequence[Sequence[Any]]
    wait: Callable[[Any], Any] = jax.block_until_ready


def copy_count_beyond_l2(arrays: Sequence[Any]) -> int:
    """How many copies of these inputs it takes to overflow the L2 cache, up to a limit."""
    return min(_MAX_COPIES, -(-_L2_OVERFLOW_BYTES // max(1, sum(x.nbytes for x in arrays))))


def copies_beyond_l2(arrays: Sequence[jax.Array]) -> list[list[jax.Array]]:
    """The inputs, and enough copies of them to overflow the L2 cache."""
    return [list(arrays), *([x.copy() for x in arrays] for _ in range(copy_count_beyond_l2(arrays) - 1))]


@functools.cache
def _marker_launcher() -> Callable[[], Any]:
    """A function that runs the marker kernel, which separates the timed parts of a profile.

    The marker is a population count. It is recognised by its name, and nothing that is timed here launches one.
    """
    count_bits, word = jax.jit(jax.lax.population_count), jnp.zeros(1, jnp.uint32)
    return lambda: count_bits(word).block_until_ready()


def union_length(intervals: Iterable[tuple[float, float]]) -> float:
    """The total length of the union of these (start, end) intervals."""
    length, busy_until = 0.0, 0.0
    for start, end in sorted(intervals):
        length, busy_until = length + max(0, end - max(start, busy_until)), max(busy_until, end)
    return length


def _microseconds_between_markers(profile: Path) -> list[float]:
    """The device time between the first and second markers in a profile, between the third and fourth, and so on."""
    planes = [plane for plane in jax.profiler.ProfileData.from_file(str(profile)).planes if "GPU" in plane.name]
    lines = [line for plane in planes for line in plane.lines if line.name.startswith("Stream")]
    spans: list[list[tuple[float, float]]] = [[]]
    for start, name, duration in sorted((e.start_ns, e.name, e.duration_ns) for line in lines for e in line.events):
        if "popcnt" in name:
            spans.append([])
        else:
            spans[-1].append((start, start + duration))
    return [union_length(span) / 1e3 for span in spans[1::2]]


def _wall_seconds(contender: Contender) -> float:
    contender.wait(contender.call(*contender.copies[0]))
    start = time.perf_counter()
    contender.wait(contender.call(*contender.copies[-1]))
    return time.perf_counter() - start


def calls_and_rest(contender: Contender) -> tuple[int, float]:
    """How many calls to time in one round, and for how many seconds to let the GPU rest before it."""
    seconds = _wall_seconds(contender)
    calls = max(_MIN_CALLS, min(_MAX_CALLS, int(_BURST_SECONDS / seconds)))
    busy_seconds = calls * max(0, seconds - _HOST_SECONDS)
    return calls, min(_MAX_REST_SECONDS, _REST_PER_BUSY_SECOND * busy_seconds)


def device_rounds(contenders: Sequence[Contender]) -> list[list[float]]:
    """For each contender, the device microseconds of one call in each round. Their order rotates between rounds."""
    calls, rest_seconds = zip(*map(calls_and_rest, contenders), strict=True)
    order = [(i + round_number) % len(contenders) for round_number in range(ROUNDS) for i in range(len(contenders))]
    call_numbers, mark = itertools.count(), _marker_launcher()
    mark()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for i in order:
                contender = contenders[i]
                time.sleep(rest_seconds[i])
                for count in (1, calls[i]):  # The first call brings the clock up, and is not counted.
                    for _ in range(count):
                        result = contender.call(*contender.copies[next(call_numbers) % len(contender.copies)])
                    contender.wait(result)
                    mark()
        spans = _microseconds_between_markers(next(Path(folder).glob("**/*.xplane.pb")))
    if len(spans) != len(order) or not all(spans):
        raise KernelError(NO_DEVICE_WORK_MESSAGE)
    return [[span / calls[i] for span, j in zip(spans, order, strict=True) if j == i] for i in range(len(contenders))]


def wall_rounds(contenders: Sequence[Contender]) -> list[list[float]]:
    """For each contender, the wall-clock microseconds of one call in each round. It is for a host without a GPU."""
    return [[_wall_seconds(contender) * 1e6 for _ in range(ROUNDS)] for contender in contenders]


def medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.median(times) for times in rounds]
