"""The activations, in float32. None overflows to NaN on a finite input."""

import math

from cutlass import Float32, cute

from jax_kernels.kernels import ptx

_LOG2_E = math.log2(math.e)


def _times_sigmoid(x: Float32, exponent: Float32) -> Float32:
    """x / (1 + 2**exponent). Unlike the hardware's tanh, this keeps its precision in the negative tail."""
    power = ptx.compute("ex2.approx.ftz.f32 $0, $1;", Float32, exponent)
    return x * ptx.compute("rcp.approx.ftz.f32 $0, $1;", Float32, power + 1.0)


def _relu(x: Float32) -> Float32:
    return ptx.compute("max.NaN.f32 $0, $1, 0f00000000;", Float32, x)


def _silu(x: Float32) -> Float32:
    return _times_sigmoid(x, x * -_LOG2_E)


def _gelu_tanh(x: Float32) -> Float32:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    linear = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return _times_sigmoid(x, x * ptx.fma(x * x, Float32(0.044715 * linear), Float32(linear)))


def _gelu_exact(x: Float32) -> Float32:
    half = x * 0.5
    return ptx.fma(half, Float32(cute.math.erf(x * math.sqrt(0.5))), half)


ACTIVATIONS = {None: lambda x: x, "relu": _relu, "silu": _silu, "gelu_tanh": _gelu_tanh, "gelu_exact": _gelu_exact}
