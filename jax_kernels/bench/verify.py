"""Checks the kernels against the plain versions on this host's GPU.

One worker process compiles every check and then runs them in turn. A kernel that faults leaves its process unable to
use the GPU, and one that hangs never gives it back. So after either, a new worker takes the checks that are left.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled

from jax_kernels import timing
from jax_kernels.bench import isolation, run
from jax_kernels.bench.case import random_key
from jax_kernels.bench.deviations import Deviation, worst_deviation
from jax_kernels.bench.workload import Workload
from jax_kernels.jax import scope
from jax_kernels.runtime import driver
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.compile.pool import MAX_WORKERS, warm
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.progress import track
from jax_kernels.runtime.target import Target

SUITE = Path(__file__).with_name("verify.toml")
# A check that takes longer counts as hung. One runs in a few seconds, but a later worker must also compile it.
_CHECK_SECONDS = 120
_DRIVER_RELEASE_FILE = Path("/sys/module/nvidia/version")

Host = dict[str, str]  # the card, the target and the versions, by their labels in a report


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one check found.

    Attributes:
      workload: what was checked.
      result: "failed" means that it did not compile, launch or end, and "no kernel" that the target has none for it.
      deviation: the measure of its error that is nearest to its limit, if it ran.
      speed_up: the plain version's time divided by the kernels', if they agree and could be timed.
      default: what `implementation=None` takes: "kernels", "plain", or "both" for different parts of it.
      remark: why it did not pass, or why it was not timed.
    """

    workload: Workload
    result: Literal["ok", "mismatch", "failed", "no kernel", "not run"]
    deviation: Deviation | None = None
    speed_up: float | None = None
    default: str = ""
    remark: str = ""

    @property
    def is_fault(self) -> bool:
        return self.result not in ("ok", "no kernel")


class _XlaPrograms(NamedTuple):
    """The programs of a check that have none of our kernels. `reference` gives what the kernels' results must match."""

    make_inputs: Compiled
    plain: Compiled
    reference: Compiled


def _target() -> Target:
    if not (target := run.running_target()):
        raise KernelError("--verify runs the kernels on a GPU, and JAX finds none; `jax-kernels doctor` says why")
    if target.refusal:
        raise KernelError(f"no kernel can run here, because {target.refusal}")
    return target


def _describe_host(target: Target) -> Host:
    cuda = driver.cuda_version()
    driver_version = f"for CUDA {cuda[0]}.{cuda[1]}" if cuda else "unknown"
    with contextlib.suppress(OSError):  # A container may not have this file.
        driver_version = f"{_DRIVER_RELEASE_FILE.read_text().strip()}, {driver_version}"
    versions = run.library_versions()
    for package in ("jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "GPU": str(jax.local_devices()[0].device_kind),
        "target": f"{target.spelling} ({target.arch}, {target.sms} SMs)",
        "driver": driver_version,
        "host": f"{platform.system()} {platform.machine()}",
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }


def _compile_version(workload: Workload, target: Target, implementation: str) -> Compiled:
    case = workload.case()
    with scope.targeting(target):
        return run.compile_on_inputs(case, run.ours_in_jax(case, implementation))


def _compile_without_kernels(workload: Workload, target: Target) -> _XlaPrograms:
    case = workload.case()
    if workload.op == "quantize":  # It takes no `implementation`, so its peer stands in for the plain version.
        plain = run.compile_on_inputs(case, case.xla_peers["xla"])
    else:
        plain = _compile_version(workload, target, "xla")
    reference = plain
    if workload.op == "sample":  # Its two versions draw different tokens, so its reference gives bounds on them.
        assert case.reference
        reference = run.compile_on_inputs(case, case.reference)
    return _XlaPrograms(run.compile_input_maker(case), plain, reference)


def _kernels(workload: Workload, target: Target) -> list[Choice]:
    """The kernels that a check launches. One whose plan is refused or raises has none, and says why when it is run."""
    try:
        return run.choices([workload], target, "cute")
    except Exception:
        return []


class _Check:
    """A workload with its programs, which are compiled either ahead of time in threads, or when they are needed."""

    def __init__(self, workload: Workload, target: Target) -> None:
        self.workload, self.target = workload, target
        self.compile_plain = functools.partial(_compile_without_kernels, workload, target)
        self.compile_ours = functools.partial(_compile_version, workload, target, "cute")
        self.plain: concurrent.futures.Future[_XlaPrograms] | None = None
        self.ours: concurrent.futures.Future[Compiled] | None = None
        self.compiler_error: str | None = None

    def _default(self) -> str:
        has_kernel = [isinstance(x.outcome, Choice) for x in run.explain(self.workload, self.target, None)]
        if not any(has_kernel):
            return "plain"
        return "kernels" if all(has_kernel) else "both"

    def _compare_and_time(self) -> Outcome:
        if self.compiler_error:
            raise KernelError(self.compiler_error)
        ours = run.result_or_compile(self.ours, self.compile_ours)
        xla = run.result_or_compile(self.plain, self.compile_plain)
        inputs = xla.make_inputs(random_key())
        expected = jax.device_get(jax.tree.leaves(xla.reference(*inputs)))
        deviation = worst_deviation(self.workload, inputs, jax.tree.leaves(ours(*inputs)), expected)
        if not deviation.is_within_limit:
            remark = f"{deviation.what} is {deviation.error:.2g}, and the limit is {deviation.limit:.2g}"
            return Outcome(self.workload, "mismatch", deviation, remark=remark)
        try:
            return Outcome(self.workload, "ok", deviation, _speed_up(ours, xla.plain, inputs))
        except KernelError as error:
            if str(error) != timing.NO_DEVICE_WORK_MESSAGE:
                raise
            return Outcome(self.workload, "ok", deviation, remark=f"it was not timed, because {error}")

    def run(self) -> Outcome:
        default = ""
        try:
            default = self._default()
            if refusals := [x.outcome for x in run.explain(self.workload, self.target, "cute") if x.is_error]:
                return Outcome(self.workload, "no kernel", default=default, remark=str(refusals[0]))
            return dataclasses.replace(self._compare_and_time(), default=default)
        except Exception as error:  # Whatever is wrong with one check, the others are still worth running.
            return Outcome(self.workload, "failed", default=default, remark=f"{type(error).__name__}: {error}")


def _speed_up(ours: Compiled, plain: Compiled, inputs: Sequence[jax.Array]) -> float:
    copies = timing.copies_beyond_l2(inputs)
    rounds = timing.device_rounds([timing.Contender(program, copies) for program in (ours, plain)])
    our_time, plain_time = timing.medians(rounds)
    return plain_time / our_time


def _compile_ahead(checks: Sequence[_Check], target: Target) -> None:
    """Compiles the kernels beside the programs that need none, and then the programs that launch them."""
    threads = concurrent.futures.ThreadPoolExecutor(min(MAX_WORKERS, len(os.sched_getaffinity(0))))
    try:
        kernels = [_kernels(check.workload, target) for check in checks]
        served = [(check, choices) for check, choices in zip(checks, kernels, strict=True) if choices]
        for check, _ in served:
            check.plain = threads.submit(check.compile_plain)
        errors = warm(choice.kernel for choices in kernels for choice in choices)
        for check, choices in served:
            check.compiler_error = next((errors[x.launch.spec] for x in choices if x.launch.spec in errors), None)
            if not check.compiler_error:
                check.ours = threads.submit(check.compile_ours)
        futures: list[concurrent.futures.Future[Any]] = [check.plain for check in checks if check.plain]
        futures += [check.ours for check in checks if check.ours]
        list(track(concurrent.futures.as_completed(futures), len(futures), "compiling with XLA"))
    finally:
        threads.shutdown(cancel_futures=True)


def _device_still_works() -> bool:
    try:
        return bool(jax.device_put(np.int32(1)) + 1 == 2)
    except Exception:
        return False


def work(workloads: Sequence[Workload], compiles_ahead: bool) -> Iterator[Host | Outcome]:
    """Yields the host's description once it is ready to check, and then outcomes for as long as the GPU works."""
    target = _target()
    checks = [_Check(workload, target) for workload in workloads]
    if compiles_ahead:
        _compile_ahead(checks, target)
    yield _describe_host(target)
    for check in checks:
        yield (outcome := check.run())
        if outcome.result == "failed" and not _device_still_works():
            return


def _messages(workloads: Sequence[Workload]) -> Iterator[Host | Outcome]:
    """Yields an outcome for each workload in turn, from as many workers as it takes, and each worker's `Host`.

    Only the first worker compiles ahead, or every fault would have all later checks compiled again.
    """
    done, is_first_worker = 0, True
    while done < len(workloads):
        is_ready = False
        try:
            for message in isolation.in_own_process(work, (workloads[done:], is_first_worker), _CHECK_SECONDS):
                is_ready = True
                done += isinstance(message, Outcome)
                yield message
        except isolation.ProcessLost as error:
            if not is_ready and not is_first_worker:
                raise KernelError(f"the checks could not start, because {error}") from None
            if is_ready and done < len(workloads):
                yield Outcome(workloads[done], "failed", remark=str(error))
                done += 1
        is_first_worker = False


def verify(workloads: Sequence[Workload]) -> tuple[Host, list[Outcome]]:
    """Runs the checks. Raises KernelError if there is no GPU for them, and ValueError if it cannot run the target."""
    messages = _messages(workloads)
    host = next(messages)
    assert not isinstance(host, Outcome)
    outcomes: list[Outcome] = []
    remark = ""
    try:
        for outcome in track((x for x in messages if isinstance(x, Outcome)), len(workloads), "checking"):
            outcomes.append(outcome)
    except (KeyboardInterrupt, KernelError) as error:  # After a fault, a GPU may be lost to new processes too.
        remark = str(error) or "the run was interrupted"
    return host, outcomes + [Outcome(workload, "not run", remark=remark) for workload in workloads[len(outcomes) :]]
