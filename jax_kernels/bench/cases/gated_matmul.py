"""The benchmark of `gated_matmul`: its inputs, and how we and the peers compute it."""

import functools

import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, normals, torch_activation
from jax_kernels.bench.cases import quantized
from jax_kernels.jax.backend import ACTIVATIONS
from jax_kernels.runtime.dtypes import is_fp8


def _case(workload: WorkloadView) -> Case:
    m, n, k = workload["m"], workload["n"], workload["k"]
    activation, has_fp8 = workload["activation"] or None, is_fp8(workload["dtype"])
    multiply = functools.partial(jnp.matmul, preferred_element_type="bfloat16" if has_fp8 else None)
    options = {"activation": activation, "transpose_w": bool(workload["weights"])}
    weight_shape = (n, k) if workload["weights"] else (k, n)
    unquantized = Case(
        make_inputs=lambda key: normals(key, [(m, k), weight_shape, weight_shape], workload["dtype"]),
        ours=lambda frontend, *inputs, **kwargs: frontend.gated_matmul(*inputs, **options, **kwargs),
        xla_peers={"xla": lambda x, gate, up: ACTIVATIONS[activation](multiply(x, gate)) * multiply(x, up)},
        torch_peer=lambda torch, x, gate, up: torch_activation(torch, x @ gate, activation) * (x @ up),
        agrees=case.is_near,
        flops=m * n * k * (2 if has_fp8 else 4),
        peak_bytes=16 * m * n,
    )
    return quantized.quantize_case(workload, unquantized, weights=[1, 2])


BENCHMARK = Benchmark(
    sizes={"m": Setting(128, "rows"), "n": Setting(2048, "columns"), "k": Setting(512, "depth")},
    options={
        "dtype": Setting("bfloat16", case.DTYPE_HELP),
        "activation": Setting("silu", "relu, silu, gelu_tanh or gelu_exact"),
        **quantized.OPTIONS,
    },
    case=_case,
)
