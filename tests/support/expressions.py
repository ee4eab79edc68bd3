"""The steps of an expression in NumPy's float64, for the models of the kernels."""

import functools

import numpy as np
import scipy.special

from jax_kernels.expressions.function import Arithmetic
from jax_kernels.expressions.text import from_text
from tests.support import oracle

_SAME_NAME = ("abs", "floor", "ceil", "round", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "add")
_WHOLE = ("relu", "silu", "gelu_tanh", "gelu_exact")


def _silu_slope(x):
    return scipy.special.expit(x) * (1 + x * scipy.special.expit(-x))


def _gelu_tanh_slope(x):
    inner, inner_slope = (2 * np.sqrt(2 / np.pi) * y for y in (x + 0.044715 * x**3, 1 + 3 * 0.044715 * x**2))
    return scipy.special.expit(inner) * (1 + x * scipy.special.expit(-inner) * inner_slope)


_SLOPES = {
    "relu": lambda x: x > 0,
    "silu": _silu_slope,
    "gelu_tanh": _gelu_tanh_slope,
    "gelu_exact": lambda x: scipy.special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
}


def _times_slope(name, x, cotangent):
    return cotangent * _SLOPES[name](x)


_FLOAT64 = Arithmetic(
    {
        **{name: getattr(np, name) for name in _SAME_NAME},
        **{"neg": np.negative, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power},
        **{"min": np.minimum, "max": np.maximum, "lt": np.less, "le": np.less_equal, "eq": np.equal},
        **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "select": np.where},
        **{"erf": scipy.special.erf, "erfc": scipy.special.erfc, "logistic": scipy.special.expit},
        "rsqrt": lambda x: 1 / np.sqrt(x),
        **{name: oracle.ACTIVATIONS[name] for name in _WHOLE},
        "gelu_tanh": lambda x: x * scipy.special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)),  # for its tail
        **{f"{name}_vjp": functools.partial(_times_slope, name) for name in _WHOLE},
    },
    np.float64,
)


@np.errstate(all="ignore")
def _evaluate(terms, inputs, cotangent=None):
    inputs = list(map(oracle.wide, inputs))
    return np.broadcast_arrays(*_FLOAT64.evaluate(terms, inputs, cotangent), *inputs)[: len(terms)]


def value(text, *inputs):
    function = from_text(text)
    assert len(inputs) == function.arity
    return _evaluate([function.value], inputs)[0]


def gradients(text, cotangent, *inputs):
    function = from_text(text)
    assert len(inputs) == len(function.gradients)
    return _evaluate(function.gradients, inputs, oracle.wide(cotangent))
