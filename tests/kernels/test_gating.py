"""The three products of a gated layer in training, in each kind of configuration, against float64."""

import pytest

from jax_kernels.kernels.gating.planning.tunables import GATE_BACKWARD, GATED_FORWARD, SUM
from jax_kernels.kernels.gemm.planning.dense import GEMM, Options
from jax_kernels.runtime.tunable import call_of
from tests.kernels.test_gemm import CONFIGS, operands
from tests.support import data, direct, oracle
from tests.support.tilings import ported

SHAPES = [(1, 8, 8), (17, 72, 136), (300, 520, 200), (1100, 4200, 72), (70, 264, 2056)]


@pytest.mark.parametrize("name", ["shared rows", "two strips", "three consumers", "split"])
def test_forward_with_pre_activations(gpu, name):
    options = Options("bfloat16", activation="silu", extras=("up",))
    for m, n, k in SHAPES:
        (a, b), up = operands(m, n, k, batches=(2, 1)), data.normal((1, k, n), "bfloat16", seed=2)
        wanted = oracle.matmul(a, b, up=up, activation="silu"), oracle.matmul(a, b), oracle.matmul(a, up)
        for pair in zip(
            direct.launch(gpu.target, GATED_FORWARD, CONFIGS[name], [a, b, up], options), wanted, strict=True
        ):
            oracle.assert_rounded_once(*pair, 1e-5)


def check_gate_gradients(gpu, name, m, n, k, dtype="bfloat16", activation="silu"):
    pair = operands(m, n, k, dtype, batches=(2, 1), transpose_b=True)
    gate, up = (data.normal((2, m, n), dtype, seed) for seed in (2, 3))
    gate[0, 0, :3] = [-1e4, 1e4, 0]
    up[0, 0, :2] = 0
    pair[0] /= 64
    inputs, options = [*pair, gate, up], Options(dtype, transpose_b=True, activation=activation)
    config = ported(CONFIGS[name], GATE_BACKWARD, call_of(inputs, options), gpu.target)  # Both sum in its order.
    (g,) = direct.launch(gpu.target, GEMM, config, pair, Options(dtype, transpose_b=True))
    got = direct.launch(gpu.target, GATE_BACKWARD, config, inputs, options)
    for both in zip(got, oracle.gate_gradients(g, gate, up, activation), strict=True):
        oracle.assert_rounded_once(*both)


@pytest.mark.parametrize("name", ["shared rows", "two strips", "three consumers", "ping-pong", "few rows", "split"])
def test_gate_gradients(gpu, name):
    for shape in SHAPES:
        check_gate_gradients(gpu, name, *shape)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_each_activations_derivative(gpu, activation):
    check_gate_gradients(gpu, "few rows", 40, 136, 64, "float16", activation)


@pytest.mark.parametrize(
    ("name", "transpose_b"), [("shared rows", True), ("two strips", False), ("ping-pong", True), ("split", False)]
)
def test_sum(gpu, name, transpose_b):
    for m, n, k in SHAPES:
        first = operands(m, n, k, batches=(2, 1), transpose_b=transpose_b)
        second = [data.normal(x.shape, "bfloat16", seed=5) for x in first]
        (got,) = direct.launch(gpu.target, SUM, CONFIGS[name], first + second, Options("bfloat16", False, transpose_b))
        oracle.assert_rounded_once(got, sum(oracle.matmul(*x, transpose_b=transpose_b) for x in (first, second)), 1e-5)
