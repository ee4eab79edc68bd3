"""Rules for dtypes, which are given by their NumPy names. The checks use only strings, so Dynamo can trace them."""

import ml_dtypes
import numpy as np

from jax_kernels.runtime.shapes import Tensor
from jax_kernels.runtime.tunable import dtype_name

# The common dtypes are looked up, because parsing a name adds measurably to the host time of a torch call.
_USUAL_BITS = {"float32": 32, "bfloat16": 16, "float16": 16}


def of(x: Tensor) -> str:
    """The name of an array's dtype."""
    return dtype_name(x.dtype)


def bits(dtype: str) -> int:
    """The width of a dtype, which is the first number in its name. A bool takes 8 bits."""
    return _USUAL_BITS.get(dtype) or int(dtype.partition("_")[0].lstrip("abcdefghijklmnopqrstuvwxyz") or 8)


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat"))


def is_inexact(dtype: str) -> bool:
    return is_float(dtype) or is_complex(dtype)


def is_fp8(dtype: str) -> bool:
    """Whether it is a floating type of 8 bits or fewer, so float6 and float4 count too."""
    return dtype.startswith(("float8", "float6_", "float4_"))


def common(a: str, b: str) -> str:
    """The dtype that holds the values of both, as JAX and torch promote them. fp8 counts as 16 bits."""
    if a == b and not is_fp8(a):
        return a
    if is_fp8(a) or is_fp8(b):
        return next((x for x in (a, b) if is_inexact(x) and not is_fp8(x)), "bfloat16")
    if is_inexact(a) != is_inexact(b) or "bool" in (a, b):
        return a if is_inexact(a) or b == "bool" else b
    if is_inexact(a):
        width = max(32, *(bits(x) // 2 if is_complex(x) else bits(x) for x in (a, b)))
        return f"complex{2 * width}" if is_complex(a) or is_complex(b) else f"float{width}"
    if a[0] == b[0]:  # Both are signed integers, or both are unsigned.
        return a if bits(a) > bits(b) else b
    signed_bits = [2 * bits(x) if x.startswith("u") else bits(x) for x in (a, b)]
    return f"int{min(64, max(signed_bits))}"


def product(a: str, b: str) -> str:
    """The dtype of a matrix product's result, where the caller names none."""
    return "bfloat16" if is_fp8(a) or is_fp8(b) else common(a, b)


def accumulator(a: str, b: str, out: str) -> str:
    """The dtype in which a product is summed: float32, or int32 if all three are integers, unless one needs more."""
    if is_inexact(common(a, b)) or is_inexact(out):
        return common(common(common(a, b), "float32"), out)
    return out if bits(out) >= 32 else "int32"


def last_value(dtype: str, largest: bool) -> float:
    """The value that ranks last in a top-k, apart from NaN. It fills the slots that a short row leaves empty."""
    if dtype == "bool":
        return not largest
    if is_integer(dtype):
        return int(np.iinfo(dtype).min if largest else np.iinfo(dtype).max)
    if np.isinf(np.array(np.inf).astype(dtype)):
        return -np.inf if largest else np.inf
    return float(ml_dtypes.finfo(dtype).min if largest else ml_dtypes.finfo(dtype).max)
