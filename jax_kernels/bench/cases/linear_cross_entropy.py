"""The benchmark of `linear_cross_entropy`, a language model's last product and its loss: inputs and peers."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView
from jax_kernels.bench.cases import heads


def _with_xla(
    workload: WorkloadView, dtype: str, labels: jax.Array, x: jax.Array, table: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
    logits = heads.xla_logits(workload, dtype, x, table, bias)
    lse, target = jax.nn.logsumexp(logits, 1), jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")[:, 0]
    if smoothing := workload["label_smoothing"]:
        target = (1 - smoothing) * target + smoothing * logits.mean(1)
    losses = lse - target + workload["z_loss"] * lse**2 if workload["z_loss"] else lse - target
    counts = labels >= 0 if workload["ignored"] else None
    if workload["reduction"] == "none":
        return losses if counts is None else jnp.where(counts, losses, 0)
    return getattr(losses, workload["reduction"])(where=counts)


def _with_torch(workload: WorkloadView, torch: Any, labels: Any, x: Any, table: Any, bias: Any = None) -> Any:
    logits = heads.logits(workload, torch.tanh, x @ heads.matrix(workload, table), bias)
    options = {name: workload[name] for name in ("reduction", "label_smoothing")}
    return torch.nn.functional.cross_entropy(logits, labels.long(), **options)


def _with_quack(workload: WorkloadView, quack: Any, labels: Any, x: Any, table: Any) -> Any:
    """The loss in quack. Its chunked form is the faster, but takes only a sum or a mean."""
    module = importlib.import_module(f"{quack.__name__}.linear_cross_entropy")
    if workload["reduction"] != "none":
        chunk = 8192 if workload["d"] == 4096 else 4096  # Its default is 4096, and it refuses a chunk of d tokens.
        return module.chunked_linear_cross_entropy(x, table, labels, chunk, reduction=workload["reduction"])
    return module.linear_cross_entropy_func(x, table, None, labels, reduction=workload["reduction"])


def _suits_quack(workload: WorkloadView) -> bool:
    lacking = "z_loss", "soft_cap", "transpose_table", "bias", "label_smoothing"
    return not any(workload[name] for name in lacking) and workload["temperature"] == 1 and workload["n"] % 8 == 0


def _case(workload: WorkloadView) -> Case:
    m, n = workload["m"], workload["n"]
    options = heads.our_options(workload, "reduction", "z_loss", "label_smoothing")

    def ours(frontend: Any, *inputs: Any, implementation: str | None) -> Any:
        def loss(labels: Any, x: Any, table: Any, bias: Any = None) -> Any:
            return frontend.linear_cross_entropy(x, table, labels, bias=bias, implementation=implementation, **options)

        return heads.run(workload, loss, *inputs)

    return Case(
        functools.partial(heads.make_inputs, workload, (m,) if workload["reduction"] == "none" else ()),
        ours,
        xla_peers=heads.xla_peers(workload, _with_xla),
        torch_peer=None if workload["z_loss"] else heads.torch_peer(workload, _with_torch),
        agrees=case.agree_by_norm,
        flops=heads.flops(workload),
        peak_bytes=(12 if workload["backward"] else 4) * m * n,
        libraries={"quack": heads.torch_peer(workload, _with_quack)} if _suits_quack(workload) else {},
    )


BENCHMARK = Benchmark(
    sizes=heads.SIZES,
    options={
        **heads.OPTIONS,
        "reduction": Setting("mean", "of the tokens' losses", ("none", "sum")),
        "z_loss": Setting(0.0, "the factor of the squared log-sum-exp"),
        "label_smoothing": Setting(0.0, "the share of the target that is spread over all logits"),
    },
    case=_case,
    reports_memory=True,
)
