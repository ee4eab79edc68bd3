"""The activations and their derivatives, in float32. No activation overflows to NaN on a finite input."""

import math

from cutlass import Float32, cute

from jax_kernels.kernels import ptx

_LOG2_E = math.log2(math.e)
# gelu_tanh is x * sigmoid(linear * x + cubic * x**3), because (1 + tanh(u)) / 2 is sigmoid(2u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _sigmoid(exponent: Float32) -> Float32:
    """Gives 1 / (1 + 2**exponent). Unlike the hardware's tanh, this keeps its precision in the negative tail."""
    return ptx.compute("rcp.approx.ftz.f32 $0, $1;", Float32, ptx.exp2(exponent) + 1.0)


def _relu(x: Float32, cotangent: Float32) -> tuple[Float32, Float32]:
    return ptx.compute("max.NaN.f32 $0, $1, 0f00000000;", Float32, x), ptx.select(x > 0.0, cotangent, Float32(0))


def _silu(x: Float32, cotangent: Float32) -> tuple[Float32, Float32]:
    sigmoid = _sigmoid(x * -_LOG2_E)
    value = x * sigmoid
    return value, cotangent * ptx.fma(value, 1.0 - sigmoid, sigmoid)


def _gelu_tanh(x: Float32, cotangent: Float32) -> tuple[Float32, Float32]:
    sigmoid = _sigmoid(x * ptx.fma(x * x, Float32(-_LOG2_E * _CUBIC), Float32(-_LOG2_E * _LINEAR)))
    value, inner_derivative = x * sigmoid, ptx.fma(x * x, Float32(3 * _CUBIC), Float32(_LINEAR))
    return value, cotangent * ptx.fma(value * (1.0 - sigmoid), inner_derivative, sigmoid)


def _gelu_exact(x: Float32, cotangent: Float32) -> tuple[Float32, Float32]:
    half, erf = x * 0.5, Float32(cute.math.erf(x * math.sqrt(0.5)))
    density = ptx.exp2(x * x * (-0.5 * _LOG2_E)) * (1 / math.sqrt(2 * math.pi))
    return ptx.fma(half, erf, half), cotangent * ptx.fma(x, density, erf * 0.5 + 0.5)


# For each activation f, a function of x and a cotangent that gives f(x) and cotangent * f'(x). The compiler drops
# whichever of the two is not used.
VALUE_AND_VJP = {
    None: lambda x, cotangent: (x, cotangent),
    "relu": _relu,
    "silu": _silu,
    "gelu_tanh": _gelu_tanh,
    "gelu_exact": _gelu_exact,
}


def activate(name: str | None, x: Float32) -> Float32:
    return VALUE_AND_VJP[name](x, x)[0]
