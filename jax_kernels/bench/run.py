"""Runs workloads: compiles them all, then checks and times one at a time."""

import concurrent.futures
import contextlib
import dataclasses
import datetime
import functools
import importlib
import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from unittest import mock

import jax
from jax.stages import Compiled

import jax_kernels
from jax_kernels import timing
from jax_kernels.bench import torch_side
from jax_kernels.bench.case import Case, random_key
from jax_kernels.bench.cases import BENCHMARKS
from jax_kernels.bench.record import Record, Row
from jax_kernels.bench.table import PEERS
from jax_kernels.bench.workload import Workload
from jax_kernels.jax import scope
from jax_kernels.jax.explain import list_decisions
from jax_kernels.runtime.architectures import ARCHITECTURES
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.cache.folder import cache_folder
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.compile.pool import warm
from jax_kernels.runtime.decisions import Explanation
from jax_kernels.runtime.progress import track
from jax_kernels.runtime.target import Target, environment_target

Program = TypeVar("Program")

MAX_INPUT_BYTES = 10**12  # No card holds as much.
_NEED_TORCH = {"torch", "flashlib", "quack", "humming"}  # the front end and the peers that take torch tensors here


@dataclasses.dataclass(frozen=True)
class Settings:
    implementation: str | None = None
    frontend: str = "jax"
    peers: tuple[str, ...] = tuple(PEERS)


@dataclasses.dataclass(frozen=True)
class _Programs:
    """The programs of one workload, as XLA compiled them.

    Attributes:
      make_inputs: makes the inputs from a random key.
      agrees: compares our results with the reference's.
      timed: ours and the XLA peers that were asked for, by name.
      reference: computes the results that ours are checked against.
      unquantized: for a quantised product, what makes its 16-bit inputs, and XLA's program on those.
    """

    make_inputs: Compiled
    agrees: Compiled
    timed: dict[str, Compiled]
    reference: Compiled
    unquantized: tuple[Compiled, Compiled] | None = None


def ours_in_jax(case: Case, implementation: str | None) -> Callable[..., Any]:
    return functools.partial(case.ours, jax_kernels, implementation=implementation)


def explain(workload: Workload, target: Target | None, implementation: str | None) -> Explanation:
    case = workload.case()
    inputs = case.inputs()
    if (size := sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(inputs))) > MAX_INPUT_BYTES:
        raise ValueError(f"the inputs of {workload.shape} take {size / 1e12:,.1f} TB, and the limit for a row is 1 TB")
    return list_decisions(ours_in_jax(case, implementation), inputs, target)


def choices(workloads: Sequence[Workload], target: Target, implementation: str | None = None) -> list[Choice]:
    return [choice for workload in workloads for choice in explain(workload, target, implementation).choices()]


def shrunk_for_cpu(workload: Workload) -> Workload:
    """The workload with its sizes capped, so that a CPU times it in a moment. It drops the GPU's speed thresholds."""
    small = workload.with_settings(
        **{name: min(workload[name], size.value) for name, size in BENCHMARKS[workload.op].sizes.items()}
    )
    if small == workload:
        name = workload.name
    elif workload.name == workload.default_name:
        name = small.default_name
    else:
        name = f"{workload.name} (shrunk)"
    return dataclasses.replace(small, name=name, must=None, most=None)


def running_target() -> Target | None:
    """The target whose kernels run here, or None without a GPU. It is JAX_KERNELS_TARGET's, or else the GPU's own.

    Raises ValueError if the variable names a target whose kernels this GPU cannot run.
    """
    local, named = scope.local_target(), environment_target()
    if not (local and named):
        return local
    if named.arch != local.arch:
        raise ValueError(
            f"JAX_KERNELS_TARGET is {named.spelling}, whose kernels the {local.spelling} here cannot run; unset it, or "
            "name another card's kernels on this one, as in a100@h100"
        )
    return named.on_this_host()


def device_name() -> str:
    """The device's model, followed by the target if kernels are planned for another than the device's own."""
    model, target = str(jax.local_devices()[0].device_kind), running_target()
    if not target or (target == scope.local_target() and target.features == ARCHITECTURES.get(target.arch or "")):
        return model
    return f"{model} as {target.spelling}"


def compile_on_inputs(case: Case, function: Callable[..., Any]) -> Compiled:
    """Compiles a function for the types of a case's inputs."""
    return jax.jit(function).lower(*case.inputs()).compile()


def compile_input_maker(case: Case) -> Compiled:
    """Compiles the program that makes a case's inputs from a random key."""
    return jax.jit(case.make_inputs).lower(random_key()).compile()


def _compile(workload: Workload, settings: Settings) -> _Programs | str:
    """Compiles a workload's programs, or returns why it is skipped."""
    case = workload.case()
    needed = case.moved_bytes() + case.peak_bytes
    available = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if available and needed > available:
        return f"skipped: it needs about {needed / 1e9:.0f} GB, and JAX has {available / 1e9:.0f} GB of this card"
    functions = {"ours": ours_in_jax(case, settings.implementation)}
    if case.reference:
        reference = "reference"
        functions[reference] = case.reference
    else:
        reference = next(iter(case.xla_peers))
    functions |= {name: peer for name, peer in case.xla_peers.items() if name in (reference, *settings.peers)}
    programs = {name: compile_on_inputs(case, function) for name, function in functions.items()}
    results = jax.tree.leaves(programs[reference].out_info)
    agrees = jax.jit(case.agrees).lower(*results, *results).compile()
    timed = {name: program for name, program in programs.items() if name in ("ours", *settings.peers)}
    compiled = _Programs(compile_input_maker(case), agrees, timed, programs[reference])
    if (unquantized := case.unquantized) and "narrow" in settings.peers:
        program = compile_on_inputs(unquantized, unquantized.xla_peers["xla"])
        return dataclasses.replace(compiled, unquantized=(compile_input_maker(unquantized), program))
    return compiled


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)


def _megabytes(contenders: Mapping[str, timing.Contender], torch: Any) -> dict[str, float]:
    def peak(contender: timing.Contender) -> float:
        if isinstance(contender.call, Compiled):
            memory: Any = contender.call.memory_analysis()
            return memory.temp_size_in_bytes / 1e6
        return torch_side.peak_megabytes(torch, contender)

    return {name: round(peak(contender), 2) for name, contender in contenders.items()}


def _measure(workload: Workload, programs: _Programs, settings: Settings, torch: Any) -> Row:
    case, target, on_gpu = workload.case(), running_target(), bool(scope.local_gpu())
    inputs = programs.make_inputs(random_key())
    copies = timing.copies_beyond_l2(inputs) if on_gpu else [inputs]
    contenders = {name: timing.Contender(program, copies) for name, program in programs.timed.items()}
    if settings.frontend == "torch":
        frontend = importlib.import_module("jax_kernels.torch")
        ours = functools.partial(case.ours, frontend, implementation=settings.implementation)
        contenders["ours"] = torch_side.contender(torch, ours, copies)
    actual = jax.tree.leaves(contenders["ours"].call(*contenders["ours"].copies[0]))
    expected = jax.tree.leaves(programs.reference(*inputs))
    if settings.frontend == "torch":
        actual = [jax.dlpack.from_dlpack(x).astype(like.dtype) for x, like in zip(actual, expected, strict=True)]
    if not programs.agrees(*actual, *expected):
        return Row(workload, error="the result differs from XLA's")
    del actual, expected

    if programs.unquantized:
        make_inputs, program = programs.unquantized
        own_inputs = make_inputs(random_key())
        own_copies = timing.copies_beyond_l2(own_inputs) if on_gpu else [own_inputs]
        contenders["narrow"] = timing.Contender(program, own_copies)
    notes = []
    for name, call in torch_side.peers(torch, case, settings.peers, on_gpu).items():
        # A library other than torch may raise any exception, for instance from its own compiler.
        expected_errors = (RuntimeError, ValueError) if name == "torch" else Exception
        try:
            peer = torch_side.contender(torch, call, copies)
            with mock.patch("sys.argv", sys.argv[:1]):  # CuTeDSL in a peer would parse our flag -d as its own.
                for arguments in peer.copies:  # A peer may repack each copy's weights on its first call.
                    peer.call(*arguments)
            contenders[name] = peer
        except expected_errors as error:
            notes.append(f"{PEERS[name]} cannot run it: {_first_line(error)}")
    rounds = (timing.device_rounds if on_gpu else timing.wall_rounds)(list(contenders.values()))
    times = {name: round(time, 2) for name, time in zip(contenders, timing.medians(rounds), strict=True)}
    host_times: dict[str, float] = {}
    if settings.frontend == "torch":
        callers: dict[str, timing.Contender] = {
            name: contenders[name] for name in ("ours", "torch") if name in contenders
        }
        callers["empty op"] = torch_side.empty_op(torch, contenders["ours"])
        host_times = torch_side.host_microseconds(callers)
    memory = _megabytes(contenders, torch) if on_gpu and BENCHMARKS[workload.op].reports_memory else {}
    if "torch" in contenders and on_gpu:
        torch.cuda.empty_cache()
    for name, result in torch_side.run_script_peers(case, settings.peers if on_gpu else ()):
        if isinstance(result, str):
            notes.append(f"{PEERS[name]} cannot run it: {result}")
        else:
            times[name], memory[name] = (round(x, 2) for x in result)
    served_by = "; ".join(decision.served_by for decision in explain(workload, None, settings.implementation))
    floor = round(case.floor_microseconds(target), 2) if target else 0
    return Row(workload, times, floor, served_by, host_times, tuple(notes), megabytes=memory)


def _is_out_of_memory(error: BaseException | None) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def result_or_compile(ahead: concurrent.futures.Future[Program] | None, compile_now: Callable[[], Program]) -> Program:
    """Gives what was compiled ahead of time, or compiles it now if it was not or if that ran out of memory.

    XLA tunes on the card as it compiles, so a program that fits alone may run out of memory beside others.
    """
    if ahead is None or _is_out_of_memory(ahead.exception()):
        return compile_now()
    return ahead.result()


def _run_row(
    workload: Workload, compiled: concurrent.futures.Future[_Programs | str], settings: Settings, torch: Any
) -> Row:
    try:
        programs = result_or_compile(compiled, lambda: _compile(workload, settings))
        if isinstance(programs, str):
            return Row(workload, notes=(programs,))
        return _measure(workload, programs, settings, torch)
    except (RuntimeError, ValueError, OSError) as error:
        if _is_out_of_memory(error):
            return Row(workload, notes=(f"skipped: {_first_line(error)}",))
        return Row(workload, error=_first_line(error))


def library_versions(torch: Any = None) -> dict[str, str]:
    versions = {"python": platform.python_version(), "jax": jax.__version__, "jax-kernels": jax_kernels.__version__}
    versions |= {
        "nvidia-cutlass-dsl": next(kernel_cache.compilers(cache_folder()), ""),
        "torch": torch.__version__ if torch else "",
    }
    return {name: version for name, version in versions.items() if version}


def run(workloads: Sequence[Workload], settings: Settings) -> Record:
    target = running_target()
    needs_torch = _NEED_TORCH & {settings.frontend, *settings.peers}
    torch = torch_side.import_torch(bool(target)) if needs_torch else None
    if settings.frontend == "torch" and not torch:
        raise ValueError("--frontend torch needs a torch that can use this device; install the torch extra")
    if target:
        warm(choice.kernel for choice in choices(workloads, target, settings.implementation))
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = [pool.submit(_compile, workload, settings) for workload in workloads]
        try:
            list(track(concurrent.futures.as_completed(compiled), len(compiled), "compiling with XLA"))
        finally:
            pool.shutdown(cancel_futures=True)
    rows: list[Row] = []
    with contextlib.suppress(KeyboardInterrupt):  # The rows that are done are worth keeping.
        for workload, future in track(zip(workloads, compiled, strict=True), len(workloads), "timing"):
            rows.append(_run_row(workload, future, settings, torch))
    rows += [Row(workload, error="interrupted") for workload in workloads[len(rows) :]]
    clock, today = "device" if target else "wall", datetime.date.today().isoformat()
    return Record(device_name(), clock, settings.frontend, today, library_versions(torch), tuple(rows))
