"""The FallbackWarning, for a call on an NVIDIA GPU that the kernels refuse."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Callable, Iterator

from jax_kernels.operations import OPERATIONS
from jax_kernels.operations.operation import Operands, Operation, present
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.errors import FallbackWarning

Refusal = Callable[[Operands], str | None]  # why the kernels would refuse operands of some types

_is_inside_plain = contextvars.ContextVar("is_inside_plain", default=False)


@contextlib.contextmanager
def only_once(operation: Operation, types: Operands) -> Iterator[None]:
    """For a plain version: the operations that it calls add no warnings to its own."""
    token = _is_inside_plain.set(_is_inside_plain.get() or operation.outruns_plain(types))
    try:
        yield
    finally:
        _is_inside_plain.reset(token)


def _public_name(operation: Operation) -> str:
    own = operation.name.removeprefix("quantized_")
    return max((name for name in OPERATIONS if own.startswith(name)), key=len, default=own)


def _cast_that_helps(types: Operands, refusal: Refusal) -> str:
    for dtype in ("float32", "bfloat16", "float16"):
        floats = {name: x for name, x in present(types).items() if dtypes.is_float(x.dtype) and x.dtype != dtype}
        cast = {name: x for name, x in floats.items() if dtypes.bits(x.dtype) >= dtypes.bits(dtype)}
        if not refusal(types._replace(**{name: dataclasses.replace(x, dtype=dtype) for name, x in cast.items()})):
            return f"Cast its operands to {dtype}, and the kernels will serve it. "
    return ""


def warn(operation: Operation, types: Operands, refusal: Refusal, warned: set[str]) -> None:
    """`warned` has the operations that have warned already. The text has no shapes, so Python shows it once."""
    name = _public_name(operation)
    if _is_inside_plain.get() or name in warned or not operation.outruns_plain(types) or not (reason := refusal(types)):
        return
    warned.add(name)
    remedy = _cast_that_helps(types, refusal) + "To accept the plain version, pass implementation='xla'."
    message = f"{name} runs without its kernels, and can take several times as long: {reason}. {remedy}"
    warnings.warn(message, FallbackWarning, stacklevel=1)
