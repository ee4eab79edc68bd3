"""gated_matmul's inputs, and how we and the peers compute it."""

import functools

import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, normals, torch_activation
from jax_kernels.bench.cases import quantized
from jax_kernels.jax.backend import ACTIVATIONS
from jax_kernels.runtime.dtypes import is_fp8


def _case(w: Row) -> Case:
    m, n, k, activation, fp8 = w["m"], w["n"], w["k"], w["activation"] or None, is_fp8(w["dtype"])
    multiply = functools.partial(jnp.matmul, preferred_element_type="bfloat16" if fp8 else None)
    options = {"activation": activation, "transpose_w": bool(w["weights"])}
    plain = Case(
        make=lambda key: normals(key, [(m, k), *[(n, k) if w["weights"] else (k, n)] * 2], w["dtype"]),
        ours=lambda api, *inputs, **others: api.gated_matmul(*inputs, **options, **others),
        xla={"xla": lambda x, gate, up: ACTIVATIONS[activation](multiply(x, gate)) * multiply(x, up)},
        torch=lambda torch, x, gate, up: torch_activation(torch, x @ gate, activation) * (x @ up),
        agrees=case.is_near,
        operations=m * n * k * (2 if fp8 else 4),
        peak_bytes=16 * m * n,
    )
    return quantized.case_of(w, plain, [1, 2])


BENCHMARK = Benchmark(
    sizes={"m": Key(128, "rows"), "n": Key(2048, "columns"), "k": Key(512, "depth")},
    keys={
        "dtype": Key("bfloat16", case.DTYPES),
        "activation": Key("silu", "relu, silu, gelu_tanh or gelu_exact"),
        **quantized.KEYS,
    },
    case=_case,
)
