"""The benchmark of `ragged_dot`: its inputs, and how we and the peers compute it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_kernels
from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, normals
from jax_kernels.bench.cases import quantized

# XLA's product copies the rows for every group. If those copies and the matrices take more bytes than this, XLA's
# autotuner runs out of memory on an H100.
_MAX_XLA_BYTES = 20e9


def _case(workload: WorkloadView) -> Case:
    m, n, k, groups = workload["m"], workload["n"], workload["k"], workload["groups"]
    probabilities = 1 / np.arange(1, groups + 1) if workload["skewed"] else np.ones(groups)
    if workload["hot"]:
        probabilities = np.where(np.arange(groups) == groups // 2, probabilities, 0)
    sizes = np.random.default_rng(0).multinomial(m, probabilities / probabilities.sum()).astype(np.int32)
    local_groups = -(-groups // workload["shards"])
    local_sizes = sizes[-local_groups:]
    group_of_row = np.repeat(np.arange(groups), sizes)

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        rhs_shape = (local_groups, n, k) if workload["weights"] else (local_groups, k, n)
        lhs, rhs, bias, cotangent = normals(key, [(m, k), rhs_shape, (local_groups, n), (m, n)], workload["dtype"])
        inputs = [jnp.asarray(sizes), lhs, rhs]
        if workload["bias"]:
            inputs.append(bias)
        if workload["backward"]:
            inputs.append(cotangent)
        return inputs

    def forward_or_gradients(forward: Callable[..., Any], *inputs: Any) -> Any:
        if not workload["backward"]:
            return forward(*inputs)
        if not isinstance(inputs[0], jax.Array):
            raise ValueError("the backward pass is timed only through JAX")
        return jax.vjp(forward, *inputs[:-1])[1](inputs[-1])

    def ours(frontend: Any, sizes: Any, *inputs: Any, **options: Any) -> Any:
        if local_groups < groups:
            options["group_offset"] = groups - local_groups
        options["transpose_rhs"] = bool(workload["weights"])
        return forward_or_gradients(
            lambda lhs, rhs, bias=None: frontend.ragged_dot(lhs, rhs, group_sizes=sizes, bias=bias, **options), *inputs
        )

    def xla(sizes: jax.Array, *inputs: jax.Array) -> Any:
        def forward(lhs: jax.Array, rhs: jax.Array, *bias: jax.Array) -> jax.Array:
            out = lax.ragged_dot(lhs, rhs, sizes)
            return out + bias[0].astype(jnp.float32)[group_of_row].astype(out.dtype) if bias else out

        return forward_or_gradients(forward, *inputs)

    @functools.cache
    def offsets_and_groups(torch: Any, device: Any) -> tuple[Any, Any]:
        return torch.tensor(np.cumsum(sizes, dtype=np.int32), device=device), torch.tensor(group_of_row, device=device)

    def with_torch(torch: Any, _: Any, lhs: Any, rhs: Any, *bias_and_cotangent: Any) -> Any:
        offsets, row_groups = offsets_and_groups(torch, lhs.device)
        grouped = functools.partial(torch._grouped_mm, offs=offsets)
        if not workload["backward"]:
            return grouped(lhs, rhs) + bias_and_cotangent[0][row_groups] if bias_and_cotangent else grouped(lhs, rhs)
        *biases, cotangent = bias_and_cotangent
        bias_gradients = [torch.zeros_like(bias).index_add_(0, row_groups, cotangent) for bias in biases]
        return grouped(cotangent, rhs.mT), grouped(lhs.T, cotangent), *bias_gradients

    def agrees(*results: jax.Array) -> jax.Array:
        half = len(results) // 2
        return jnp.array([case.is_near(*pair) for pair in zip(results[:half], results[half:], strict=True)]).all()

    flops = 2 * int(local_sizes.sum()) * n * k * (2 if workload["backward"] else 1)
    unread_bytes = int(np.sum(local_sizes == 0) * n + m - local_sizes.sum()) * k * jnp.dtype(workload["dtype"]).itemsize
    if workload["weights"]:
        unquantized = Case(make_inputs, ours, {}, None, agrees, flops, unread_bytes)
        return quantized.quantize_case(workload, unquantized, weights=[2])
    if local_groups < groups or 2 * groups * k * (m + n) > _MAX_XLA_BYTES:
        reference = functools.partial(ours, jax_kernels, implementation="xla")
        torch_peer = with_torch if local_groups == groups else None
        return Case(make_inputs, ours, {}, torch_peer, agrees, flops, unread_bytes, reference=reference)
    return Case(make_inputs, ours, {"xla": xla}, with_torch, agrees, flops, unread_bytes, 2 * groups * m * (n + k))


BENCHMARK = Benchmark(
    sizes={
        "m": Setting(128, "rows"),
        "n": Setting(2048, "columns"),
        "k": Setting(512, "depth"),
        "groups": Setting(8, "groups"),
    },
    options={
        "dtype": Setting("bfloat16", case.DTYPE_HELP),
        "skewed": Setting(False, "the group sizes follow Zipf's law"),
        "hot": Setting(False, "one group has all the rows"),
        "bias": Setting(False, "add a bias for each group"),
        "shards": Setting(1, "rhs holds only the last of this many shares of the groups, through group_offset"),
        "backward": Setting(False, "time the gradients"),
        **quantized.OPTIONS,
    },
    case=_case,
)
