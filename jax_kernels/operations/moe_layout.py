"""What moe and the operations of its derivative share: their axes, and how a call becomes one flat layer.

All leading axes of the tokens become one. Where the matrices vary along batch axes, each member of the batch gets
experts of its own, so that a batch is still one layer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_kernels.kernels.moe import plan as kernels
from jax_kernels.kernels.moe.plan import Form, Layer
from jax_kernels.kernels.moe.planning import routing
from jax_kernels.operations.operation import Operation, Plan, Results, present, row_labels, varying
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Tensor, is_one
from jax_kernels.runtime.tunable import Array

MATRICES = ("w_in", "w_out", "up")
_NARROW = ("bfloat16", "float16")


class Options(NamedTuple):
    out_dtype: str
    activation: str | None = "silu"
    transpose_in: bool = False
    transpose_out: bool = False
    precision: Any = None  # JAX's
    # The rest are for the gradients.
    wanted: str = ""  # the operands' names, with spaces between
    summed: int = 0  # how many further axes of tokens there are
    flips_in: bool = False  # whether the gradient has the last two axes that a transposed matrix has
    flips_out: bool = False

    @property
    def form(self) -> Form:
        return Form(self.activation, self.transpose_in, self.transpose_out)


def labels(x: Any, options: Options) -> dict[str, str]:
    """Of each kind of array. A width that lies in one matrix beside its twin has other labels, and is never split."""
    tokens = row_labels(options.summed)
    inner, width = ("f", "h") if x.up is None else ("n", "n")
    by_token = {"x": f"{tokens} d", "experts": f"{tokens} k", "weights": f"{tokens} k", "pre": f"{tokens} k {width}"}
    return by_token | {"w_in": f"e d {inner}", "up": f"e d {inner}", "w_out": f"e {width} d"}


def axes(x: Any, options: Options, others: Mapping[str, str], results: Sequence[str]) -> str:
    """`others` gives the kind of each operand beyond the layer's. A result is a kind, or its own labels."""
    own, kinds = labels(x, options), {**{name: name for name in Layer._fields}, **others}
    operands = ", ".join(f"{name}: {own[kind]}" for name, kind in kinds.items())
    return f"{operands} -> {', '.join(own.get(kind, kind) for kind in results)}"


def split(options: Options) -> str:
    return f"... {row_labels(options.summed)} e n"


def work(x: Any, sizes: Mapping[str, Extent]) -> Extent:
    """Of the forward pass."""
    tokens = math.prod(size for label, size in sizes.items() if label[0] in "sm")
    return 3 * tokens * sizes["k"] * sizes["d"] * sizes["h" if x.up is None else "n"]


def matrices(x: Any) -> dict[str, Tensor]:
    """Those among the operands, with their tangents."""
    return {name: each for name, each in present(x).items() if name.removesuffix("_dot") in MATRICES}


class Folding(NamedTuple):
    tokens: tuple[Extent, ...]  # their shape
    members: tuple[Extent, ...]  # the batch axes along which there are other experts, and then ones

    @classmethod
    def of(cls, operation: Operation, x: Any, options: Options) -> "Folding":
        found = operation.labels(x, options)
        tokens, rank = tuple(found.sizes[label] for label in found.operands["x"][:-1]), len(found.batch)
        kept = rank if any(name in MATRICES for name in options.wanted.split()) else varying(matrices(x).values(), rank)
        return cls(tokens, (*tokens[:kept], *[1] * (rank - kept)))

    def _flat(self, xp: Backend, name: str, x: Tensor) -> Tensor:
        leading = self.members if name.removesuffix("_dot") in MATRICES else self.tokens
        rest = tuple(x.shape[len(leading) :])
        whole = x if tuple(x.shape) == (*leading, *rest) else xp.broadcast(x, (*leading, *rest))
        if name in ("x", "x_dot", "cotangent", "experts", "weights", "weights_dot"):
            return whole.reshape(math.prod(leading), *rest)
        return whole.reshape(math.prod(leading) * rest[0], *rest[1:])

    def flat(self, xp: Backend, x: Any) -> Any:
        """The operands with one axis of tokens, of entries or of experts."""
        if not all(map(is_one, self.members)):
            each, ones = x.w_out.shape[-3], [1] * (len(self.tokens) + 1 - len(self.members))
            first = xp.arange(math.prod(self.members)).reshape(*self.members, *ones) * each
            x = x._replace(experts=xp.where((x.experts >= 0) & (x.experts < each), x.experts + first, -1))
        return x._replace(**{name: self._flat(xp, name, each) for name, each in present(x).items()})


def layer_of(x: Any) -> Layer:
    return Layer(*(getattr(x, name) for name in Layer._fields))


def on_flat_layer(
    operation: Operation, compute: Callable[[Backend, Any, Options], Results], xp: Backend, x: Any, options: Options
) -> Results:
    """An operation's results, from a function of flat operands. That gives None for any result that is empty."""
    x = operation.aligned(xp, x, options)
    results = operation.results(x, options)
    is_empty = any(size == 0 for each in present(x).values() for size in each.shape)
    found = [None] * len(results) if is_empty else compute(xp, Folding.of(operation, x, options).flat(xp, x), options)
    return [
        xp.zeros(like.shape, like.dtype) if out is None else xp.cast(out, like.dtype).reshape(like.shape)
        for out, like in zip(found, results, strict=True)
    ]


def halves(x: Tensor, transposed: bool = False) -> tuple[Tensor, Tensor]:
    """The gate's columns and up's."""
    n = x.shape[-1 - transposed] // 2
    return (x[..., :n, :], x[..., n:, :]) if transposed else (x[..., :n], x[..., n:])


def padded(xp: Backend, x: Tensor) -> Tensor:
    """Rows of whole vectors, and for a stack of matrices as many rows as they would have if they were transposed."""
    rows, columns = (-size % kernels.ALIGNMENT if i or len(x.shape) > 2 else 0 for i, size in enumerate(x.shape[-2:]))
    return xp.pad(x, rows, columns) if rows or columns else x


def readable(xp: Backend, weights: Tensor) -> Tensor:
    return weights if dtypes.of(weights) in _NARROW else xp.cast(weights, "float32")


def for_kernels(xp: Backend, x: Any, options: Options) -> Layer:
    """A flat layer in the sizes and dtypes that the kernels take. Zeros in the matrices change no result."""
    first = [x.w_in] if x.up is None else [x.w_in, x.up]
    if x.up is None and x.w_out.shape[1 + options.transpose_out] % kernels.ALIGNMENT:
        first = list(halves(x.w_in, options.transpose_in))
    tokens, w_out, w_in, *up = (padded(xp, each) for each in (x.x, x.w_out, *first))
    return Layer(*(xp.dense(each) for each in (tokens, w_in, w_out, x.experts, readable(xp, x.weights), *up)))


def _refusal(types: Any, groups: Extent, entries: Extent) -> str | None:
    given = [dtypes.of(each) for each in (types.x, types.w_in, types.w_out)]
    if len(set(given)) > 1 or given[0] not in _NARROW:
        return "the kernels take x, w_in and w_out all in bfloat16 or all in float16, and these are " + ", ".join(given)
    if not all(isinstance(size, int) for size in (groups, types.experts.shape[-1], *types.w_out.shape[-2:])):
        return "a size other than the number of tokens is symbolic"
    if groups > routing.MAX_EXPERTS:
        return f"the kernels serve up to {routing.MAX_EXPERTS} experts in all members of a batch, and here are {groups}"
    if isinstance(entries, int) and (
        entries >= kernels.MAX_ENTRIES or entries * types.x.shape[-1] >= kernels.MAX_ELEMENTS
    ):
        return f"tokens * k must be under 2**30 and tokens * k * d under 2**35, and tokens * k is {entries}"
    return None


def plan(
    operation: Operation, launch: Callable[[Backend, Any, Options], Results], types: Any, options: Options
) -> Plan | str:
    """`launch` takes flat operands."""
    folding = Folding.of(operation, types, options)
    groups, entries = (
        math.prod(folding.members) * types.w_out.shape[-3],
        math.prod(folding.tokens) * types.experts.shape[-1],
    )
    if reason := _refusal(types, groups, entries):
        return reason
    is_padded = any(size % kernels.ALIGNMENT for size in types.w_out.shape[-2:])
    own = matrices(types)
    copies = [f"{name} (padded)" for name in own if is_padded]
    copies += [f"{name} (broadcast)" for name, each in own.items() if each.shape[:-3] != folding.members]
    call = kernels.first_call(Array((entries,), types.experts.dtype), groups, is_backward=bool(options.wanted))
    return Plan(routing.ROUTE, call, lambda xp, x: on_flat_layer(operation, launch, xp, x, options), copies)
