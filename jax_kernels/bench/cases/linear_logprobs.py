"""The benchmark of `linear_logprobs`: a policy's logprobs and entropies, which are added as in its objective."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView
from jax_kernels.bench.cases import heads

# With this factor, the two terms of the objective and their gradients are of like size, and do not cancel.
_ENTROPY_FACTOR = -1.0


def _with_xla(
    workload: WorkloadView, dtype: str, labels: jax.Array, x: jax.Array, table: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
    logprobs = jax.nn.log_softmax(heads.xla_logits(workload, dtype, x, table, bias))
    objective = jnp.take_along_axis(logprobs, labels[:, None], 1, mode="clip")[:, 0]
    if workload["entropy"]:
        objective -= _ENTROPY_FACTOR * (jnp.exp(logprobs) * logprobs).sum(1)
    return jnp.where(labels >= 0, objective, 0)


def _with_torch(workload: WorkloadView, torch: Any, labels: Any, x: Any, table: Any, bias: Any = None) -> Any:
    logprobs = heads.logits(workload, torch.tanh, x @ heads.matrix(workload, table), bias).log_softmax(1)
    objective = logprobs.gather(1, labels.long().clamp(min=0)[:, None])[:, 0]
    if workload["entropy"]:
        objective = objective - _ENTROPY_FACTOR * (logprobs.exp() * logprobs).sum(1)
    return torch.where(labels >= 0, objective, 0)


def _case(workload: WorkloadView) -> Case:
    options = heads.our_options(workload, "entropy")

    def ours(frontend: Any, *inputs: Any, implementation: str | None) -> Any:
        def objective(labels: Any, x: Any, table: Any, bias: Any = None) -> Any:
            found = frontend.linear_logprobs(x, table, labels, bias=bias, implementation=implementation, **options)
            return found.logprobs + _ENTROPY_FACTOR * found.entropy if workload["entropy"] else found.logprobs

        return heads.run(workload, objective, *inputs)

    return Case(
        functools.partial(heads.make_inputs, workload, (workload["m"],)),
        ours,
        xla_peers=heads.xla_peers(workload, _with_xla),
        torch_peer=heads.torch_peer(workload, _with_torch),
        agrees=case.agree_by_norm,
        flops=heads.flops(workload),
        peak_bytes=(16 if workload["backward"] else 8) * workload["m"] * workload["n"],
    )


BENCHMARK = Benchmark(
    sizes=heads.SIZES,
    options={**heads.OPTIONS, "entropy": Setting(False, "give each token's entropy too")},
    case=_case,
    reports_memory=True,
)
