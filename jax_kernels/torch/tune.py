"""jkt.autotune: checks and times each call's candidates through torch, without JAX's GPU backend."""

import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from jax_kernels import timing
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.decisions import FrameworkComparison
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.tunable import Array
from jax_kernels.runtime.tuning import tuner
from jax_kernels.runtime.tuning.tuner import DEFAULT_BUDGET, Tuning
from jax_kernels.torch import host_arrays, launcher
from jax_kernels.torch.explain import list_decisions, local_target


def _random(array: Array, generator: torch.Generator) -> Tensor:
    dtype, options = getattr(torch, array.dtype), {"generator": generator, "device": generator.device}
    if dtype.is_floating_point:
        return torch.randn(array.shape, **options).to(dtype)
    return torch.randint(256, (*array.shape, dtype.itemsize), dtype=torch.uint8, **options).view(dtype)[..., 0]


def _agree(got: Tensor, expected: Tensor, is_exact: bool) -> bool:
    if is_exact or not got.is_floating_point():
        return torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (got, expected)))
    tolerance, got, expected = tuner.tolerance(torch.finfo(got.dtype).eps), got.float(), expected.float()
    typical = float(expected.abs().nan_to_num(0, 0).mean())
    return torch.allclose(got, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def _inputs(types: Sequence[Array], examples: Mapping[int, np.ndarray], device: torch.device) -> list[Tensor]:
    """Tensors of some types, which are random unless they have an example."""
    generator = torch.Generator(device).manual_seed(0)
    inputs = [_random(x, generator) for x in types]
    for i, x in examples.items():
        inputs[i] = host_arrays.from_numpy(x.astype(types[i].dtype)).to(device)
    return inputs


def _copies_beyond_l2(inputs: list[Tensor]) -> list[list[Tensor]]:
    return [[x.clone() for x in inputs] for _ in range(timing.copy_count_beyond_l2(inputs))]


def _device_rounds(call: Callable[..., Any], copies: list[list[Tensor]]) -> list[float]:
    """The microseconds for a call in each round, measured as in jax_kernels/timing.py but with torch's profiler."""
    contender = timing.Contender(call, copies, lambda _: torch.cuda.synchronize())
    (calls, rest_seconds), input_cycle, rounds = timing.calls_and_rest(contender), itertools.cycle(copies), []
    for _ in range(timing.ROUNDS):
        time.sleep(rest_seconds)
        contender.wait(contender.call(*next(input_cycle)))
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:
            contender.wait([contender.call(*next(input_cycle)) for _ in range(calls)])
        spans = [x.time_range for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
        if not spans:
            raise KernelError(timing.NO_DEVICE_WORK_MESSAGE)
        rounds.append(timing.union_length((span.start, span.end) for span in spans) / calls)
    return rounds


class DeviceBench:
    """Checks and times a call's configurations on the GPU, on inputs that it generates."""

    def __init__(self, device: torch.device, default: Choice) -> None:
        self.device, self.default = device, default

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        call = self.default.call
        return _inputs(call.inputs, self.default.tunable.examples(call), self.device)

    @functools.cached_property
    def copies(self) -> list[list[Tensor]]:
        """Enough copies of the inputs that a timed launch does not find its own in the L2 cache."""
        return _copies_beyond_l2(self.inputs)

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        """The results of the default configuration."""
        return self._results(self.default)

    def _results(self, choice: Choice) -> list[Tensor]:
        """Runs a configuration on copies of the inputs, since a kernel may update an input in place."""
        return launcher.bind_choice(choice, self.device)(*(x.clone() for x in self.inputs))

    def agrees(self, choice: Choice) -> bool:
        pairs = zip(self._results(choice), self.expected, strict=True)
        return all(_agree(*pair, choice.tunable.exact) for pair in pairs)

    def time(self, choice: Choice) -> list[float]:
        return _device_rounds(launcher.bind_choice(choice, self.device), self.copies)


def _time_kernel_and_torch(device: torch.device, comparison: FrameworkComparison) -> list[list[float]]:
    """Times a call with `implementation="cute"` and with "xla", on random inputs."""
    copies = _copies_beyond_l2(_inputs(comparison.operands, comparison.examples(), device))
    return [_device_rounds(functools.partial(comparison.call, each), copies) for each in ("cute", "xla")]


def autotune(
    fn: Callable[..., Any], *args: Any, search: str = "descent", budget: float = DEFAULT_BUDGET, **kwargs: Any
) -> Tuning:
    """Tunes each kernel that `fn(*args, **kwargs)` needs on torch's current GPU, and remembers the winners.

    Later processes and the JAX front end use them too. `fn` runs only on meta tensors, as for `explain`: each kernel is
    checked and timed on inputs of its own.

    Args:
      search: "descent" changes one setting at a time from the default; "all" tries every candidate.
      budget: seconds for each call, after which no further candidate is compiled.
    """
    tuner.check_settings(search, budget)
    if isinstance(target := local_target(), str):
        raise KernelError("tuning times kernels on an NVIDIA GPU, and torch finds none")
    device, explained = torch.device("cuda", torch.cuda.current_device()), list_decisions(fn, args, kwargs, target)
    bench, compare = functools.partial(DeviceBench, device), functools.partial(_time_kernel_and_torch, device)
    return tuner.tune_calls(
        explained.choices(include_slower=True), bench, search, budget, explained.comparisons(compare)
    )
