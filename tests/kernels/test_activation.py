"""The kernel that only applies a function, and with it each step that an epilogue may have."""

import functools

import numpy as np
import pytest

from jax_kernels.expressions.function import Function
from jax_kernels.expressions.terms import ARITIES, COTANGENT, INPUTS, as_number, step
from jax_kernels.expressions.text import to_text
from jax_kernels.kernels.activation.planning.tunables import ACTIVATION, Options
from jax_kernels.runtime.architectures import ARCHITECTURES
from jax_kernels.runtime.choice import choose
from jax_kernels.runtime.target import parse_target
from jax_kernels.runtime.tunable import Array, Call
from tests.support import direct, expressions
from tests.support.machine_code import instructions, stack_bytes

X, Y = INPUTS
_CONDITIONS = step("lt", X, 1.0), step("le", 0.5, Y)


def _term(name):
    if name in ("and", "or", "not"):
        return as_number(step(name, *_CONDITIONS[: ARITIES[name]]))
    return step(name, _CONDITIONS[0], X, Y) if name == "select" else as_number(step(name, *INPUTS[: ARITIES[name]]))


@pytest.mark.parametrize("name", ARITIES)
def test_a_step_is_within_a_few_roundings_at_any_argument(gpu, name):
    generator = np.random.default_rng(0)
    magnitudes = np.concatenate([np.arange(2048) / 64, 10 ** generator.uniform(-12, 12, 6144)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    y = generator.uniform(-3, 3, x.shape).astype(np.float32)
    y[::5] = np.round(y[::5])
    text = to_text(Function(2, _term(name)))
    (got,) = direct.launch(gpu.target, ACTIVATION, None, [x, y], Options("float32", text, False))
    with np.errstate(all="ignore"):
        wanted, *neighbours = (expressions.value(text, x.astype(float) * (1 + i * 2**-22), y) for i in (0, -1, 1))
        is_real = np.abs(wanted) < 3e38
        np.testing.assert_array_equal(got[~is_real], wanted[~is_real].astype(np.float32))
        # The hardware's exponential is exact at a neighbouring argument, and some activations end in a difference.
        is_exponential = name.startswith(("exp", "logistic", "silu", "gelu"))
        moved = 3 * np.abs(neighbours[0] - neighbours[1]) if is_exponential else 0
        cancelled = 0
        if name in ("gelu_exact_vjp", "gelu_tanh_vjp", "silu_vjp"):
            cancelled = 2**-17 * np.abs(y)
        elif name == "gelu_exact":
            cancelled = 2**-22 * np.abs(x)
        shares = np.abs(got - wanted) / (2**-21 * np.abs(wanted) + moved + cancelled + 1e-35)
        assert shares[is_real].max() <= 1, x[is_real][shares[is_real].argmax()]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_step_compiles_for_every_architecture_without_a_call(compiler, arch, tmp_path):
    total = functools.reduce(functools.partial(step, "add"), map(_term, ARITIES))
    options = Options("bfloat16", to_text(Function(2, total, (step("mul", COTANGENT, total), COTANGENT))), True)
    choice = choose(ACTIVATION, Call((Array((64,), "bfloat16"),) * 3, options), parse_target(arch))
    assert not any("CALL" in line for line in instructions(choice, tmp_path)[0])
    assert stack_bytes(choice, tmp_path) == 0
