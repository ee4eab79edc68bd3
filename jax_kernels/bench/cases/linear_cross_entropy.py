"""The benchmark of `linear_cross_entropy`, a language model's last product and its loss: inputs and peers."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, normals

_TABLE_SCALE = 0.02


def _with_xla(workload: WorkloadView, dtype: str, x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    """The loss in plain JAX. The logits are stored in `dtype`, and summed in float32."""
    matrix = table if workload["transpose_table"] else table.T
    logits = jnp.matmul(x, matrix, preferred_element_type=dtype).astype(jnp.float32)
    logits = workload["soft_cap"] * jnp.tanh(logits / workload["soft_cap"]) if workload["soft_cap"] else logits
    lse = jax.nn.logsumexp(logits, 1)
    losses = lse - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
    losses = losses + workload["z_loss"] * lse**2 if workload["z_loss"] else losses
    return losses if workload["reduction"] == "none" else getattr(losses, workload["reduction"])()


def _with_torch(workload: WorkloadView, torch: Any, x: Any, table: Any, labels: Any) -> Any:
    logits = x @ (table if workload["transpose_table"] else table.T)
    logits = workload["soft_cap"] * torch.tanh(logits / workload["soft_cap"]) if workload["soft_cap"] else logits
    return torch.nn.functional.cross_entropy(logits, labels.long(), reduction=workload["reduction"])


def _with_quack(workload: WorkloadView, quack: Any, x: Any, table: Any, labels: Any) -> Any:
    """The loss in quack. Its chunked form is the faster, but takes only a sum or a mean."""
    module = importlib.import_module(f"{quack.__name__}.linear_cross_entropy")
    if workload["reduction"] != "none":
        chunk = 8192 if workload["d"] == 4096 else 4096  # Its default is 4096, and it refuses a chunk of d tokens.
        return module.chunked_linear_cross_entropy(x, table, labels, chunk, reduction=workload["reduction"])
    return module.linear_cross_entropy_func(x, table, None, labels, reduction=workload["reduction"])


def _case(workload: WorkloadView) -> Case:
    m, n, d = workload["m"], workload["n"], workload["d"]

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        x, table = normals(key, [(m, d), (d, n) if workload["transpose_table"] else (n, d)], workload["dtype"])
        labels = jax.random.randint(key, (m,), 0, n)
        cotangent = jax.random.uniform(key, (m,) if workload["reduction"] == "none" else (), minval=0.5)
        inputs = [x, table * _TABLE_SCALE, labels]
        return [*inputs, cotangent] if workload["backward"] else inputs

    def run_loss(loss: Callable[..., Any], x: Any, table: Any, labels: Any, *cotangent: Any) -> Any:
        return case.forward_and_backward(lambda x, table: loss(x, table, labels), [x, table], *cotangent)

    def ours(frontend: Any, *inputs: Any, implementation: str | None) -> Any:
        options = {name: workload[name] for name in ("reduction", "z_loss", "transpose_table")}
        options |= {"soft_cap": workload["soft_cap"] or None, "implementation": implementation}
        return run_loss(functools.partial(frontend.linear_cross_entropy, **options), *inputs)

    def peer(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda module, *inputs: run_loss(functools.partial(function, workload, module), *inputs)

    logit_dtypes = {"xla": "float32"} | ({} if workload["dtype"] == "float32" else {"narrow": workload["dtype"]})
    suits_quack = not (workload["z_loss"] or workload["soft_cap"] or workload["transpose_table"] or n % 8)
    return Case(
        make_inputs,
        ours,
        xla_peers={name: functools.partial(peer(_with_xla), dtype) for name, dtype in logit_dtypes.items()},
        torch_peer=None if workload["z_loss"] else peer(_with_torch),
        agrees=case.agree_by_norm,
        flops=2 * m * n * d * (3 if workload["backward"] else 1),
        peak_bytes=(12 if workload["backward"] else 4) * m * n,
        libraries={"quack": peer(_with_quack)} if suits_quack else {},
    )


BENCHMARK = Benchmark(
    sizes={"m": Setting(64, "tokens"), "d": Setting(128, "their width"), "n": Setting(2048, "the vocabulary")},
    options={
        "dtype": Setting("bfloat16", case.DTYPE_HELP),
        "backward": Setting(False, "time both gradients too"),
        "reduction": Setting("mean", "of the tokens' losses", ("none", "sum")),
        "soft_cap": Setting(0.0, "of the logits, or 0 for none"),
        "z_loss": Setting(0.0, "the factor of the squared log-sum-exp"),
        "transpose_table": Setting(False, "the table is [d, n]"),
    },
    case=_case,
    reports_memory=True,
)
