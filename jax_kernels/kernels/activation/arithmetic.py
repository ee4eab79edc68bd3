"""Evaluates an expression (jax_kernels/expressions) on float32 registers.

Each step is within a few roundings of its true value at a neighbouring argument, and none overflows to NaN at an
argument below 1e19. Products are never fused with sums: a derivative may subtract a product from a value computed
from it, and only with both rounded alike is that exact at large arguments. No step calls a subroutine, as IEEE division
would, since that stalls the asynchronous tensor cores.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from cutlass import Boolean, Float32, cute

from jax_kernels.expressions.function import Arithmetic
from jax_kernels.expressions.text import from_text
from jax_kernels.kernels import ptx

_LOG2_E = math.log2(math.e)
# gelu_tanh is x * sigmoid(linear * x + cubic * x**3), because (1 + tanh(u)) / 2 is sigmoid(2u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
# The hardware's tanh loses its precision near 0, and its logarithm near 1. The compiler's own functions branch there,
# which keeps a thread from working on several entries at once. So minimax fits, good to a relative 2**-23, serve there.
# This is the fit of (tanh(x) - x) / x**3 in x**2, and the |x| up to which it holds.
_TANH, _TANH_LIMIT = (-0.33332622, 0.13313521, -0.052231107, 0.01564048), 0.6
# This is the fit of (expm1(x) - x) / x**2 in x, and the |x| up to which it holds.
_EXPM1, _EXPM1_LIMIT = (0.5000003, 0.16666646, 0.04166173, 0.008334292, 0.0014098192, 0.00019855324), 0.7
# This is the fit of 2 * (artanh(x) - x) / x**3 in x**2. It holds up to |x| = 1/3, which gives log(1/2) to log(2).
_ARTANH = (0.6666641, 0.400217, 0.27999142, 0.2802446)


def _sigmoid(exponent: Float32) -> Float32:
    """Gives 1 / (1 + 2**exponent). Unlike the hardware's tanh, this keeps its precision in the negative tail."""
    return _instruction("rcp.approx.ftz", ptx.exp2(exponent) + 1.0)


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


def _polynomial(x: Float32, coefficients: Sequence[float]) -> Float32:
    """Evaluates a polynomial whose constant coefficient comes first."""
    *lower, total = map(Float32, coefficients)
    for coefficient in reversed(lower):
        total = ptx.fma(total, x, coefficient)
    return total


def _tanh(x: Float32) -> Float32:
    magnitude, square = ptx.magnitude(x), x * x
    far = ptx.fma(_sigmoid(magnitude * (2 * _LOG2_E)), Float32(-2), Float32(1))
    near = ptx.fma(magnitude * square, _polynomial(square, _TANH), magnitude)
    return _instruction("copysign", x, ptx.select(magnitude < _TANH_LIMIT, near, far))


def _expm1(x: Float32) -> Float32:
    near = ptx.fma(x * x, _polynomial(x, _EXPM1), x)
    return ptx.select(ptx.magnitude(x) < _EXPM1_LIMIT, near, ptx.exp2(x * _LOG2_E) - 1.0)


def _logarithm(x: Float32, excess: Float32) -> Float32:
    """The logarithm of x, which is 1 plus the excess. Near 1 it is twice the inverse tanh of a small ratio."""
    ratio = excess * _instruction("rcp.approx.ftz", excess + 2.0)
    near = ratio * ptx.fma(ratio * ratio, _polynomial(ratio * ratio, _ARTANH), Float32(2))
    is_near = ptx.magnitude(excess - 0.25) < 0.75  # That is, x lies between 1/2 and 2.
    return ptx.select(is_near, near, _instruction("lg2.approx", x) * math.log(2))


def _activation_steps(name: str, both: Callable[..., tuple[Float32, Float32]]) -> dict[str, Callable[..., Float32]]:
    """The two steps of an activation, given a function of x and a cotangent that computes both.

    The compiler drops what a step does not use, and computes once what the two share.
    """
    return {name: lambda x: both(x, x)[0], f"{name}_vjp": lambda x, cotangent: both(x, cotangent)[1]}


def _instruction(opcode: str, *operands: Float32) -> Float32:
    registers = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return ptx.compute(f"{opcode}.f32 {registers};", Float32, *operands)


def _library_function(name: str, *operands: Float32) -> Float32:
    return Float32(getattr(cute.math, name)(*operands))


_OPCODES = {
    **{"neg": "neg", "abs": "abs", "floor": "cvt.rmi.f32", "ceil": "cvt.rpi.f32", "round": "cvt.rni.f32"},
    **{"add": "add.rn", "sub": "sub.rn", "mul": "mul.rn", "div": "div.full", "min": "min.NaN", "max": "max.NaN"},
    **{"sqrt": "sqrt.approx", "rsqrt": "rsqrt.approx"},
}
_LIBRARY_FUNCTIONS = ("erf", "erfc", "pow")
_REGISTERS = Arithmetic(
    steps={
        **{name: functools.partial(_instruction, opcode) for name, opcode in _OPCODES.items()},
        **{name: functools.partial(_library_function, name) for name in _LIBRARY_FUNCTIONS},
        **{"lt": operator.lt, "le": operator.le, "eq": operator.eq, "and": operator.and_, "or": operator.or_},
        "not": lambda condition: condition ^ Boolean(True),
        "select": ptx.select,
        "exp": lambda x: ptx.exp2(x * _LOG2_E),
        "expm1": _expm1,
        "log": lambda x: _logarithm(x, _instruction("sub.rn", x, Float32(1))),
        "log1p": lambda x: _logarithm(x + 1.0, x),
        "tanh": _tanh,
        "logistic": lambda x: _sigmoid(x * -_LOG2_E),
        **_activation_steps("relu", _relu),
        **_activation_steps("silu", _silu),
        **_activation_steps("gelu_tanh", _gelu_tanh),
        **_activation_steps("gelu_exact", _gelu_exact),
    },
    constant=Float32,
)


def value(text: str, inputs: Sequence[Float32]) -> Float32:
    """The value of the function that has this text."""
    return _REGISTERS.evaluate([from_text(text).value], inputs)[0]


def value_and_gradients(text: str, inputs: Sequence[Float32], cotangent: Float32) -> tuple[Float32, list[Float32]]:
    """The value of the function that has this text, and the gradient of each input."""
    function = from_text(text)
    result, *gradients = _REGISTERS.evaluate([function.value, *function.gradients], inputs, cotangent)
    return result, gradients
