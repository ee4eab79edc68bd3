"""What the harness needs to know about an operation (`Benchmark`), and to run one of its workloads (`Case`)."""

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

DTYPE_HELP = "such as float32, bf16, fp16 or e4m3"
DISTRIBUTIONS = ("normal", "sorted", "constant", "clustered", "masked")
# XLA may multiply float32 in TF32, and this is two units in the last place of that.
_TF32_TOLERANCE = 2e-3
# Whole layers and their gradients round to 16 bits several times, and each peer does so in other places.
_NORM_TOLERANCE = 0.02


class WorkloadView(Protocol):
    """The part of `workload.Workload` that a case is built from: its settings by name, and its saved data."""

    def __getitem__(self, key: str) -> Any: ...
    def saved_array(self) -> np.ndarray | None: ...


@dataclasses.dataclass(frozen=True)
class Case:
    """The functions that run one workload. A peer is another implementation, which ours is timed against.

    Attributes:
      make_inputs: makes the inputs from a random key.
      ours: calls our operation. It takes a front end (`jax_kernels` or `jax_kernels.torch`), the inputs, and the
        keyword `implementation`.
      xla_peers: the peers in plain JAX, by their names in `table.PEERS`. Each takes the inputs.
      torch_peer: the peer in plain torch, if there is one. It takes the torch module and the inputs.
      agrees: whether our results are right. It takes all of ours, followed by all of the reference's.
      flops: the floating-point operations of one call, scaled to as many 16-bit ones as would take the same time.
      unread_bytes: the bytes of the inputs that a call need not read.
      peak_bytes: the memory that a peer needs beside the inputs and results.
      libraries: peers from other libraries, by module name, which are timed where they are installed. Each takes its
        module, and the inputs as torch tensors.
      script_peers: peers from libraries that need a process of their own, by module name. Each is a Python script and
        its arguments. The script's last line of output is its microseconds and megabytes, as a JSON list.
      reference: computes the results that ours are checked against. By default the first of `xla_peers` does.
      unquantized: for a quantised product, the same in 16 bits, whose XLA peer is timed on inputs of its own.
    """

    make_inputs: Callable[[jax.Array], list[jax.Array]]
    ours: Callable[..., Any]
    xla_peers: dict[str, Callable[..., Any]]
    torch_peer: Callable[..., Any] | None
    agrees: Callable[..., Any]
    flops: float = 0
    unread_bytes: int = 0
    peak_bytes: int = 0
    libraries: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    script_peers: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    reference: Callable[..., Any] | None = None
    unquantized: "Case | None" = None

    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(jax.eval_shape(self.make_inputs, jax.eval_shape(random_key)))

    def moved_bytes(self) -> int:
        """The total size of the inputs and the results."""
        inputs = self.inputs()
        results = jax.tree.leaves(jax.eval_shape(self.reference or next(iter(self.xla_peers.values())), *inputs))
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in (*inputs, *results))

    def floor_microseconds(self, target: Target) -> float:
        """The roofline: the time to read each input and write each result once, or to do the arithmetic if longer."""
        moved, rates = self.moved_bytes() - self.unread_bytes, target.rates
        return max(moved / rates.bytes, self.flops / rates.operations)


class Setting(NamedTuple):
    """One setting of a workload. It is both a key in a suite's rows and a flag on the command line.

    Attributes:
      value: the default. A size has no default, so for a size it is the largest that is timed on a host without a GPU.
      help: what the setting means, for the command line's help.
      choices: the words that it accepts besides its default. In a suite, `true` stands for the first of them.
    """

    value: int | float | bool | str
    help: str
    choices: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """The settings that an operation's workloads have, and how to run one.

    Attributes:
      sizes: the settings that every workload must give.
      options: the settings that have defaults.
      case: builds the functions that run a workload.
      k_at_most: the name of the size that k may not exceed, if there is one.
      takes_integers: whether `dtype` may be an integer type.
      reports_memory: whether peak memory is measured as well as time.
    """

    sizes: Mapping[str, Setting]
    options: Mapping[str, Setting]
    case: Callable[[WorkloadView], Case]
    k_at_most: str | None = None
    takes_integers: bool = False
    reports_memory: bool = False

    @property
    def batch_size_name(self) -> str:
        """The name of the first size, which counts the rows or tokens."""
        return next(iter(self.sizes))

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: option.value for name, option in self.options.items()}


def random_key() -> jax.Array:
    return jax.random.key(0, impl="rbg")


def normals(key: jax.Array, shapes: Sequence[Sequence[int]], dtype: Any) -> list[jax.Array]:
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(subkey, shape).astype(dtype) for subkey, shape in zip(keys, shapes, strict=True)]


def is_near(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """Whether each row's error, by its norm, is within a few roundings of the result's dtype or of TF32."""
    tolerance = max(2 * float(jnp.finfo(actual.dtype).eps), _TF32_TOLERANCE)
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    row_norms = jnp.linalg.norm(expected, axis=-1)
    return jnp.all(jnp.linalg.norm(actual - expected, axis=-1) <= tolerance * jnp.maximum(row_norms, row_norms.mean()))


def agree_by_norm(*results: jax.Array) -> jax.Array:
    """Whether each result is within 2% of the reference's, by norm. It takes all of ours, then all the reference's."""
    flat, half = [x.astype(jnp.float32).reshape(-1) for x in results], len(results) // 2
    pairs = zip(flat[:half], flat[half:], strict=True)
    norm = jnp.linalg.norm
    return jnp.array([norm(actual - expected) <= _NORM_TOLERANCE * norm(expected) for actual, expected in pairs]).all()


def forward_and_backward(layer: Callable[..., Any], inputs: Sequence[Any], cotangent: Any = None) -> Any:
    """Runs a function in JAX or torch, and gives its result. With a cotangent it also gives the inputs' gradients."""
    if cotangent is None:
        return layer(*inputs)
    if isinstance(cotangent, jax.Array):
        out, vjp_function = jax.vjp(layer, *inputs)
        return out, *vjp_function(cotangent)
    leaves = [x.detach().requires_grad_() for x in inputs]
    (out := layer(*leaves)).backward(cotangent.to(out.dtype))
    return out.detach(), *(x.grad for x in leaves)


def with_unstable_top_k(xla: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The XLA peers for a function that calls `lax.top_k`: itself, and where possible one with `is_stable=False`.

    That keyword exists from jax 0.11 on. It selects a faster form, which gives up the order of ties.
    """
    if "is_stable" not in inspect.signature(lax.top_k).parameters:
        return {"xla": xla}
    return {"xla": xla, "unstable": functools.partial(xla, is_stable=False)}
