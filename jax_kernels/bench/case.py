"""What the harness needs to know of an operation, and to run one of its workloads."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.runtime.target import Target

DTYPES = "such as float32, bf16, fp16 or e4m3"
DISTRIBUTIONS = ("normal", "sorted", "constant", "clustered", "masked")


class Row(Protocol):
    """A workload, as a case sees it."""

    def __getitem__(self, key: str) -> Any: ...
    def saved_array(self) -> np.ndarray | None: ...


@dataclasses.dataclass(frozen=True)
class Case:
    make: Callable[[jax.Array], list[jax.Array]]  # the inputs, from a random key
    ours: Callable[..., Any]  # of a front end (jax_kernels or its torch module), the inputs, and `implementation`
    xla: dict[str, Callable[..., Any]]  # the peers in JAX; the first is the reference, unless there is another
    torch: Callable[..., Any] | None  # of the torch module and the inputs
    agrees: Callable[..., Any]  # of our results, then the reference's
    operations: float = 0  # at the 16-bit rate
    unread_bytes: int = 0
    peak_bytes: int = 0  # that a peer needs beside the inputs and results
    # Peers on torch tensors that are timed where they are installed. Each takes its module, and the inputs.
    libraries: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    # Such peers that need a process of their own: a script and its arguments. It prints microseconds and megabytes.
    programs: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    reference: Callable[..., Any] | None = None

    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(jax.eval_shape(self.make, jax.eval_shape(random_key)))

    def moved_bytes(self) -> int:
        inputs = self.inputs()
        results = jax.tree.leaves(jax.eval_shape(self.reference or next(iter(self.xla.values())), *inputs))
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in (*inputs, *results))

    def floor(self, target: Target) -> float:
        """Microseconds to read each input and write each result once, or to do the arithmetic."""
        moved, rates = self.moved_bytes() - self.unread_bytes, target.rates
        return max(moved / rates.bytes, self.operations / rates.operations)


class Key(NamedTuple):
    """A setting of a row, which is also a flag of the command line."""

    value: int | float | bool | str  # its default; for a size, which has none, the most that a CPU times in a moment
    meaning: str
    choices: tuple[str, ...] = ()  # the words that it takes besides its default; `true` stands for the first


@dataclasses.dataclass(frozen=True)
class Benchmark:
    sizes: Mapping[str, Key]  # which every row must have
    keys: Mapping[str, Key]
    case: Callable[[Row], Case]
    k_among: str | None = None  # the size that k may not exceed
    takes_integers: bool = False
    reports_memory: bool = False

    @property
    def batch(self) -> str:
        """The first size, which counts the rows or tokens."""
        return next(iter(self.sizes))

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: key.value for name, key in self.keys.items()}


def random_key() -> jax.Array:
    return jax.random.key(0, impl="rbg")


def normals(key: jax.Array, shapes: Sequence[Sequence[int]], dtype: Any) -> list[jax.Array]:
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(each, shape).astype(dtype) for each, shape in zip(keys, shapes, strict=True)]


def is_near(got: jax.Array, wanted: jax.Array) -> jax.Array:
    """In every row, within a few roundings of the result's dtype, or of TF32."""
    tolerance = max(2 * float(jnp.finfo(got.dtype).eps), 2e-3)
    got, wanted = got.astype(jnp.float32), wanted.astype(jnp.float32)
    sizes = jnp.linalg.norm(wanted, axis=-1)
    return jnp.all(jnp.linalg.norm(got - wanted, axis=-1) <= tolerance * jnp.maximum(sizes, sizes.mean()))


def agree_by_norm(*results: jax.Array) -> jax.Array:
    """Of our results, then the reference's."""
    flat, half = [x.astype(jnp.float32).reshape(-1) for x in results], len(results) // 2
    pairs = zip(flat[:half], flat[half:], strict=True)
    return jnp.array([jnp.linalg.norm(got - wanted) <= 0.02 * jnp.linalg.norm(wanted) for got, wanted in pairs]).all()


def passes(layer: Callable[..., Any], inputs: Sequence[Any], cotangent: Any = None) -> Any:
    """In JAX or torch, the result and, if there is a cotangent, the gradients."""
    if cotangent is None:
        return layer(*inputs)
    if isinstance(cotangent, jax.Array):
        out, pull_back = jax.vjp(layer, *inputs)
        return out, *pull_back(cotangent)
    leaves = [x.detach().requires_grad_() for x in inputs]
    (out := layer(*leaves)).backward(cotangent.to(out.dtype))
    return out.detach(), *(x.grad for x in leaves)


def with_unstable(xla: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """From jax 0.11 on, `lax.top_k` has a faster form that gives up the order of ties."""
    has_it = "is_stable" in inspect.signature(lax.top_k).parameters
    return {"xla": xla} | ({"unstable": functools.partial(xla, is_stable=False)} if has_it else {})


def torch_activation(torch: Any, x: Any, name: str | None) -> Any:
    if name and name.startswith("gelu"):
        return torch.nn.functional.gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")
    return getattr(torch.nn.functional, name)(x) if name else x
