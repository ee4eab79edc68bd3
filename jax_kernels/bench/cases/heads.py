"""What the benchmarks of `linear_cross_entropy` and `linear_logprobs` share: settings, inputs and plain logits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Setting, WorkloadView, normals

_TABLE_SCALE = 0.02  # the standard deviation with which language models initialise their tables
_SEQUENCE = 2048  # Each run of this many tokens begins with its share of those that are ignored, as a prompt does.
IGNORED_LABEL = -100

SIZES = {"m": Setting(64, "tokens"), "d": Setting(128, "their width"), "n": Setting(2048, "the vocabulary")}
OPTIONS = {
    "dtype": Setting("bfloat16", case.DTYPE_HELP),
    "backward": Setting(False, "time the gradients too"),
    "soft_cap": Setting(0.0, "of the logits, or 0 for none"),
    "transpose_table": Setting(False, "the table is [d, n]"),
    "temperature": Setting(1.0, "by which the logits are divided"),
    "bias": Setting(False, "add a bias"),
    "ignored": Setting(0.0, "the share of the tokens that have no label"),
}


def make_inputs(workload: WorkloadView, cotangent_shape: tuple[int, ...], key: jax.Array) -> list[jax.Array]:
    """The labels, x, the table, any bias, and a cotangent if gradients are timed."""
    m, n, d = workload["m"], workload["n"], workload["d"]
    x, table = normals(key, [(m, d), (d, n) if workload["transpose_table"] else (n, d)], workload["dtype"])
    is_ignored = jnp.arange(m) % _SEQUENCE < workload["ignored"] * min(m, _SEQUENCE)
    inputs = [jnp.where(is_ignored, IGNORED_LABEL, jax.random.randint(key, (m,), 0, n)), x, table * _TABLE_SCALE]
    if workload["bias"]:
        inputs += normals(key, [(n,)], workload["dtype"])
    return [*inputs, jax.random.uniform(key, cotangent_shape, minval=0.5)] if workload["backward"] else inputs


def run(workload: WorkloadView, head: Callable[..., Any], labels: Any, *others: Any) -> Any:
    """Runs a function of the labels, x, the table and any bias, with its gradients if they are timed."""
    count = 3 if workload["bias"] else 2
    return case.forward_and_backward(lambda *floats: head(labels, *floats), others[:count], *others[count:])


def our_options(workload: WorkloadView, *further_names: str) -> dict[str, Any]:
    """The keywords that both of our functions take from a workload, and any further settings by name."""
    options = {name: workload[name] for name in ("transpose_table", "temperature", *further_names)}
    return options | {"soft_cap": workload["soft_cap"] or None}


def matrix(workload: WorkloadView, table: Any) -> Any:
    return table if workload["transpose_table"] else table.T


def logits(workload: WorkloadView, tanh: Callable[[Any], Any], product: Any, bias: Any) -> Any:
    """Applies the bias, the soft cap and the temperature to a product, in either framework."""
    z = product if bias is None else product + bias
    if cap := workload["soft_cap"]:
        z = cap * tanh(z / cap)
    return z if workload["temperature"] == 1 else z / workload["temperature"]


def xla_logits(workload: WorkloadView, dtype: str, x: jax.Array, table: jax.Array, bias: jax.Array | None) -> jax.Array:
    """The logits in plain JAX. Their product is stored in `dtype`, and the rest is in float32."""
    product = jnp.matmul(x, matrix(workload, table), preferred_element_type=dtype).astype(jnp.float32)
    return logits(workload, jnp.tanh, product, bias)


def xla_peers(workload: WorkloadView, head: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The XLA peers that run `head(workload, dtype, *inputs)`, where `dtype` is the one that stores the logits."""
    logit_dtypes = {"xla": "float32"}
    if workload["dtype"] != "float32":
        logit_dtypes["narrow"] = workload["dtype"]
    return {
        name: functools.partial(run, workload, functools.partial(head, workload, dtype))
        for name, dtype in logit_dtypes.items()
    }


def torch_peer(workload: WorkloadView, head: Callable[..., Any]) -> Callable[..., Any]:
    """The peer that runs `head(workload, module, *inputs)` on tensors, where `module` is torch or a library on it."""
    return lambda module, *inputs: run(workload, functools.partial(head, workload, module), *inputs)


def flops(workload: WorkloadView) -> float:
    counted = workload["m"] * (1 - workload["ignored"])
    return 2 * counted * workload["n"] * workload["d"] * (3 if workload["backward"] else 1)
