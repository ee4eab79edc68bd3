"""The checks on a product's arguments that both front ends make."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

ACTIVATIONS = ("relu", "silu", "gelu_tanh", "gelu_exact")
Shape = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Shapes:
    """A product's sizes, with a vector counted as a matrix of one row or column."""

    batch: Shape
    m: Any
    n: Any
    result: Shape  # without the row or column that a vector lacks


def check_activation(activation: Any) -> None:
    if isinstance(activation, str) and activation == "gelu":
        raise ValueError(
            "activation 'gelu' is ambiguous: say 'gelu_tanh' (JAX's default) or 'gelu_exact' (torch's default)"
        )
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, got {activation!r}")


def broadcast(shapes: Sequence[Shape]) -> Shape | None:
    """As NumPy's, for symbolic sizes too. None if the shapes do not broadcast."""
    sizes = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        size = next((size for size in column if size != 1), 1)
        if any(other != 1 and other != size for other in column):
            return None
        sizes.append(size)
    return tuple(reversed(sizes))


def check_product(a: Shape, b: Shape, transpose_a: bool, transpose_b: bool, names: Sequence[str] = "ab") -> Shapes:
    for name, shape in zip(names, (a, b), strict=True):
        if len(shape) == 0:
            raise ValueError(f"{name} must have at least one dimension, got a scalar")
    m, k = (1, *a) if len(a) == 1 else a[:-3:-1] if transpose_a else a[-2:]
    depth, n = (*b, 1) if len(b) == 1 else b[:-3:-1] if transpose_b else b[-2:]
    both = f"{names[0]} of shape {tuple(a)} and {names[1]} of shape {tuple(b)}"
    if k != depth:
        raise ValueError(f"{both} must agree in the contracted dimension, got {k} and {depth}")
    batch = broadcast([a[:-2], b[:-2]])
    if batch is None:
        raise ValueError(f"the batch dimensions of {both} do not broadcast")
    return Shapes(batch, m, n, (*batch, *[m] * (len(a) > 1), *[n] * (len(b) > 1)))


def check_vector(name: str, shape: Shape, product: Shapes) -> None:
    shape = tuple(shape)
    if name == "bias":
        fits, wanted = shape == (product.n,), f"[n] = ({product.n},)"
    elif name == "b_scale":
        fits, wanted = shape in ((), (1, product.n)), f"a scalar or [1, n] = (1, {product.n})"
    else:
        fits = len(shape) == 0 or (
            shape[-2:] == (product.m, 1) and broadcast([shape[:-2], product.batch]) == product.batch
        )
        wanted = f"a scalar or [..., m, 1] = {(*product.batch, product.m, 1)}"
    if not fits:
        raise ValueError(f"{name} must be {wanted}, got shape {shape}")


def check_ragged(lhs: Shape, rhs: Shape, sizes: Any, is_integer: bool, transpose_rhs: bool) -> None:
    for name, shape, wanted in (
        ("lhs", lhs, "m, k"),
        ("rhs", rhs, "groups, n, k" if transpose_rhs else "groups, k, n"),
    ):
        if len(shape) != wanted.count(",") + 1:
            raise ValueError(f"{name} must be [{wanted}], got shape {tuple(shape)}")
    check_product(lhs, rhs, False, transpose_rhs, ("lhs", "rhs"))
    if not is_integer:
        raise TypeError(f"group_sizes must hold integers, got {sizes.dtype}")
    if tuple(sizes.shape) != (rhs[0],):
        raise ValueError(f"group_sizes must be [groups] = ({rhs[0]},), got shape {tuple(sizes.shape)}")


def check_search(queries: Shape, database: Shape, bias: Any) -> None:
    if len(database) != 2:
        raise ValueError(f"database must be [n, d], got shape {tuple(database)}")
    shapes = check_product(queries, database, False, True, ("queries", "database"))
    if bias is not None:
        check_vector("bias", bias.shape, shapes)


def check_weights(gate: Any, up: Any) -> None:
    if len(gate.shape) != 2:
        raise ValueError(f"w_gate must be a matrix, got shape {tuple(gate.shape)}")
    if tuple(up.shape) != tuple(gate.shape):
        raise ValueError(f"w_up must have the shape of w_gate, {tuple(gate.shape)}, got {tuple(up.shape)}")
    if up.dtype != gate.dtype:
        raise TypeError(f"w_up must have the dtype of w_gate, {gate.dtype}, got {up.dtype}")
