"""Declares, runs, compiles and tunes a kernel, whether ours or a user's. docs/writing-a-kernel.md builds one."""

import sys
from collections.abc import Iterable
from typing import Any

from jax_kernels.jax import custom
from jax_kernels.jax.tune import tune_choices, tuning_target
from jax_kernels.runtime.choice import Choice, choose, compile_choices, no_kernel_error, precompile_choices
from jax_kernels.runtime.compile.pool import Compiled
from jax_kernels.runtime.launch import Argument, Pointer, Scalar, Size
from jax_kernels.runtime.target import Target, parse_target
from jax_kernels.runtime.tunable import Array, Call, Tunable, call_of
from jax_kernels.runtime.tuning.tuner import DEFAULT_BUDGET, Tuned, check_settings

__all__ = [
    "Argument",
    "Array",
    "Call",
    "Pointer",
    "Scalar",
    "Size",
    "Target",
    "Tunable",
    "compile_many",
    "precompile_many",
    "run_tunable",
    "tune",
]


def _choose_or_raise(tunable: Tunable[Any], call: Call, target: Target) -> Choice:
    choice = choose(tunable, call, target)
    if isinstance(choice, str):
        raise no_kernel_error(tunable.name, choice)
    return choice


def run_tunable(tunable: Tunable[Any], *inputs: Any, options: Any = None) -> Any:
    """Runs the kernel on JAX arrays, under jit or not, or on torch tensors, in its tuned or default configuration.

    Returns the result, or a tuple if there are several. There is no fallback: a refused call raises.
    """
    if not inputs:
        raise ValueError(f"{tunable.name} must be given at least one input")
    if "torch" in sys.modules and isinstance(inputs[0], sys.modules["torch"].Tensor):
        from jax_kernels.torch.custom import run

        results = run(tunable, inputs, options)
    else:
        results = custom.run(tunable, inputs, options)
    return results[0] if len(results) == 1 else tuple(results)


def compile_many(
    tunable: Tunable[Any], configs: Iterable[Any], *inputs: Any, options: Any = None, target: str = "h100", **pool: Any
) -> Compiled:
    """Compiles these configurations for one call, in parallel. Failures are reported in the result, not raised.

    Args:
      inputs: anything with a shape and a dtype.
      pool: `workers`, how many to compile at a time, and `timeout`, seconds for each.
    """
    call, gpu = call_of(inputs, options), parse_target(target)
    return compile_choices([Choice(tunable, call, gpu, config) for config in configs], **pool)


def precompile_many(
    tunable: Tunable[Any],
    calls: Iterable[Iterable[Any]],
    *,
    options: Any = None,
    target: str = "h100",
    candidates: bool = False,
    **pool: Any,
) -> Compiled:
    """Fills the cache with what each call needs, and with `candidates` all that `tune` may try. Raises on a failure.

    Args:
      calls: for each call, its inputs.
    """
    choices = [_choose_or_raise(tunable, call_of(inputs, options), parse_target(target)) for inputs in calls]
    return precompile_choices(choices, candidates, **pool)


def tune(
    tunable: Tunable[Any], *inputs: Any, options: Any = None, search: str = "descent", budget: float = DEFAULT_BUDGET
) -> Tuned:
    """Tunes one call on this GPU, as `jk.autotune` does. `inputs` are anything with a shape and a dtype."""
    check_settings(search, budget)
    return tune_choices([_choose_or_raise(tunable, call_of(inputs, options), tuning_target())], search, budget)[0]
