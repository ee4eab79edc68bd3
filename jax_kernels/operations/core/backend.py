"""What an operation's definition and rules may ask of a front end.

Besides these steps, they may use what JAX arrays and torch tensors share: operators, slicing, `shape`, `mT`, `reshape`,
`squeeze`, `sum`, `cumsum` and `clip`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from jax_kernels.expressions.function import Arithmetic
from jax_kernels.kernels.top_k.planning.order import NanOrder
from jax_kernels.runtime.shapes import Extent, Shape, Tensor
from jax_kernels.runtime.tunable import Tunable


class Conventions(NamedTuple):
    """The conventions in which the two frameworks differ.

    Attributes:
      index_dtype: the type of the indices that an operation gives.
      nan_order: where a selection ranks NaN.
      axis_keyword: what the keyword that names an axis is called.
      selects_in_scalars: whether a scalar counts as a row of one entry.
      selects_in_fp8: whether `top_k` takes floats of 8 bits.
      has_symbolic_ints: whether a Python integer, such as a search's k, may become symbolic while it is traced.
      fuses_steps: whether elementwise steps are fused, so that widening their operands costs no memory.
    """

    index_dtype: str
    nan_order: NanOrder
    axis_keyword: str
    selects_in_scalars: bool
    selects_in_fp8: bool
    has_symbolic_ints: bool
    fuses_steps: bool


class Backend(Protocol):
    conventions: ClassVar[Conventions]

    def call(self, operation: Any, operands: Any, options: Any) -> Sequence[Tensor]:
        """An operation's results, which can be differentiated."""
        raise TypeError("a plan launches kernels, and may call no operation")

    def launch(self, tunable: Tunable[Any], inputs: Sequence[Tensor], options: Any) -> Sequence[Tensor]:
        """A kernel's results."""
        raise TypeError("only a plan may launch a kernel")

    def has_kernels(self, operation: Any, types: Any, options: Any) -> bool:
        """Whether kernels would serve a call on operands of these types, which are aligned already."""
        raise TypeError("only a plain version may ask how another call would be served")

    def implementation_here(self) -> str | None:
        """The `implementation` that `call` passes on, or "xla" where it is known that no kernel will serve."""
        return "xla"

    def is_on_accelerator(self) -> bool:
        """Whether the steps are known not to run on a CPU, which widens narrow operands and prefers small blocks."""
        return False

    def holds(self, condition: Any) -> bool:
        """Whether a condition on sizes holds. One that depends on the data counts as true until `recheck`."""

    def is_symbolic(self, value: object) -> bool: ...
    def smaller(self, a: Extent, b: Extent) -> Extent: ...
    def cast(self, x: Tensor, dtype: str) -> Tensor: ...
    def bitcast(self, x: Tensor, dtype: str) -> Tensor: ...
    def broadcast(self, x: Tensor, shape: Shape) -> Tensor: ...
    def moveaxis(self, x: Tensor, source: Sequence[int], destination: Sequence[int]) -> Tensor: ...
    def concatenate(self, arrays: Sequence[Tensor], axis: int) -> Tensor: ...
    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor: ...
    def zeros(self, shape: Shape, dtype: str) -> Tensor: ...
    def arange(self, size: Extent) -> Tensor: ...
    def exp(self, x: Tensor) -> Tensor: ...
    def log(self, x: Tensor) -> Tensor: ...
    def tanh(self, x: Tensor) -> Tensor: ...
    def softplus(self, x: Tensor) -> Tensor: ...

    def exponentials(self, x: Tensor, lowest: float) -> tuple[Tensor, Tensor, Tensor]:
        """Gives a shift, `exp(x - shift)`, and the sums of that along the last axis. It may overwrite x.

        The shift is each row's maximum, or `lowest` if that is greater.
        """

    def sum_of_squares(self, x: Tensor) -> Tensor:
        """The sum of the squares along the last axis."""
        return (x * x).sum(-1)

    def times(self, x: Tensor, factor: Tensor, dtype: str) -> Tensor:
        """The product, rounded to a dtype with no wider array in between."""

    def vjp(self, function: Callable[[Any], Sequence[Tensor]], x: Any, cotangents: Sequence[Tensor]) -> Any:
        """The gradients of a function of a dictionary of arrays. A cotangent that is None stands for zeros."""
        raise TypeError("JAX differentiates a fusion by its tangent")

    def argsort(self, x: Tensor) -> Tensor:
        """The positions that put a vector in ascending order, by a stable sort."""

    def count_up_to(self, ascending: Tensor, limits: Tensor) -> Tensor:
        """For each limit, how many entries of a sorted vector are no greater."""

    def argmax(self, x: Tensor) -> Tensor:
        """The position of the first largest entry along the last axis, in int32."""

    def added(self, x: Tensor, term: Tensor) -> Tensor:
        """The sum of x and a term that broadcasts to it. It may overwrite x."""
        return x + term

    def largest(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The maximum along axes, which stay with size 1."""

    def magnitude(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The power of two at or below the largest finite |x| along axes, which stay with size 1; or 1 for zeros."""

    def arithmetic(self, like: Tensor) -> Arithmetic[Tensor]:
        """The steps of an expression, with constants of an array's dtype."""

    def fresh(self, x: Tensor, dtype: str) -> Tensor:
        """The same values in a dtype, in memory that x does not share, as an operation's results must be."""

    def counts(self, x: Tensor) -> Tensor:
        """Integers as int32, clamped where they would wrap."""

    def dense(self, x: Tensor) -> Tensor:
        """The same values, where a kernel can read them in place."""

    def span(self, x: Tensor) -> Tensor:
        """The memory from the first entry to the last of an operand that has a pitch, as a vector."""
        raise TypeError("only a torch tensor has a pitch")

    def stored(self, x: Tensor) -> Tensor:
        """The same values, computed once and as they are laid out, and not again within each step that uses them."""

    def named(self, x: Tensor, name: str) -> Tensor:
        """The same values, with a name by which a policy of `jax.checkpoint` can save them."""
        return x

    def is_transposed(self, x: Tensor) -> bool:
        """Whether it is a view that swaps the last two axes. Its gradient is best made as such a view too."""

    def pad(self, x: Tensor, rows: int, columns: int) -> Tensor:
        """Appends zeros along the last two axes."""

    def take(self, x: Tensor, positions: Tensor, axis: int) -> Tensor:
        """As NumPy's `take_along_axis`. The positions are in bounds."""

    def put(self, x: Tensor, positions: Tensor, values: Tensor, axis: int) -> Tensor:
        """As NumPy's `put_along_axis`, but it gives the result. The positions are distinct. It may overwrite x."""

    def put_in_rows(self, x: Tensor, columns: Tensor, values: Tensor | float) -> Tensor:
        """Sets one entry in each row of x [..., n], unless its column [...] is out of bounds. It may overwrite x."""

    def scatter(self, terms: Tensor, positions: Tensor, axis: int, size: Extent) -> Tensor:
        """The transpose of `take`: it adds the terms into zeros that have `size` entries along the axis.

        Terms that share a position are added in any order, so use it only where that cannot change their sum.
        """

    def add_rows(self, terms: Tensor, positions: Tensor, n: Extent) -> Tensor:
        """Adds terms [..., m, d] into zeros [..., n, d], at positions [..., m], in the same order on every run."""

    def block(self, x: Tensor, start: Tensor, size: Extent, axis: int) -> Tensor:
        """`size` entries along an axis. A block that would pass the end is moved back to fit."""

    def window(self, x: Tensor, blocks: Mapping[int, tuple[Tensor, Extent]]) -> Tensor:
        """Slices along several axes at once, each with its start and its size. Nothing larger is copied."""

    def with_block(self, x: Tensor, block: Tensor, start: Tensor, axis: int) -> Tensor:
        """Writes a block from `start` on along an axis, moved back to fit if need be. It may overwrite x."""

    def loop(self, first: int, stop: Extent, step: Callable[[Tensor, Any], Any], state: Any) -> Any:
        """Runs `state = step(i, state)` for each i from `first` up to `stop`, as `lax.fori_loop` does."""

    def repeat(self, count: Tensor, most: Extent, step: Callable[[Tensor, Any], Any], state: Any) -> Any:
        """A loop whose number of steps is in an array, so that the host waits for the device. It has no derivative.

        Where the host cannot read that number it takes `most` steps, so those past `count` must change nothing.
        """


class Shard(Protocol):
    """One device's part of a call on a mesh. A label is one of the operation's axes."""

    def count(self, label: str) -> int:
        """Over how many devices the axis is split."""

    def index(self, label: str) -> Tensor: ...
    def sum(self, x: Tensor, *labels: str) -> Tensor: ...

    def gather(self, x: Tensor, label: str) -> Tensor:
        """All those devices' arrays, joined along the last axis."""
