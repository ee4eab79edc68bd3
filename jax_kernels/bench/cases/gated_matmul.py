"""The benchmark of `gated_matmul`: its inputs, and how we and the peers compute it."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, normals
from jax_kernels.bench.cases import activations, quantized
from jax_kernels.runtime.dtypes import is_fp8

_GATINGS = tuple(name for name, kind in activations.KINDS.items() if kind.layout != "ungated")


def _with_gradients(workload: WorkloadView, gated: Case) -> Case:
    """The case of a whole gated layer and its gradients. The gate's derivative is fused with the down projection's."""
    m, n, k = workload["m"], workload["n"], workload["k"]

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        """Scales the matrices so that the pre-activations are standard normal, where an activation is not linear."""
        x, gate, up, down, cotangent = normals(key, [(m, k), (k, n), (k, n), (n, k), (m, k)], workload["dtype"])
        return [x, gate * k**-0.5, up * k**-0.5, down * n**-0.5, cotangent]

    def run_layer(first: Callable[..., Any], second: Callable[..., Any], *inputs: Any) -> Any:
        return case.forward_and_backward(
            lambda x, gate, up, down: second(first(x, gate, up), down), inputs[:4], inputs[4]
        )

    def ours(frontend: Any, *inputs: Any, **options: Any) -> Any:
        first = functools.partial(gated.ours, frontend, **options)
        return run_layer(first, functools.partial(frontend.matmul, **options), *inputs)

    def with_torch(torch: Any, *inputs: Any) -> Any:
        assert gated.torch_peer
        return run_layer(functools.partial(gated.torch_peer, torch), torch.matmul, *inputs)

    return dataclasses.replace(
        gated,
        make_inputs=make_inputs,
        ours=ours,
        xla_peers={"xla": functools.partial(run_layer, gated.xla_peers["xla"], jnp.matmul)},
        torch_peer=with_torch,
        agrees=case.agree_by_norm,
        flops=18 * m * n * k,
    )


def _case(workload: WorkloadView) -> Case:
    m, n, k = workload["m"], workload["n"], workload["k"]
    activation, has_fp8 = workload["activation"] or None, is_fp8(workload["dtype"])
    weight_shape = (n, k) if workload["weights"] else (k, n)
    kind = activations.KINDS.get(workload["gating"])

    def ours(frontend: Any, *inputs: Any, **options: Any) -> Any:
        if kind:
            function = activations.keywords_for(frontend, kind)
        else:
            function = {"activation": activations.activation_for(frontend, activation)}
        return frontend.gated_matmul(*inputs, transpose_w=bool(workload["weights"]), **function, **options)

    def multiply(x: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.matmul(x, w.T if workload["weights"] else w, preferred_element_type="bfloat16" if has_fp8 else None)

    def gating(nn: ModuleType, gate: Any, up: Any) -> Any:
        return kind.function(nn, gate, up) if kind else activations.activate(activation, nn, gate) * up

    unquantized = Case(
        make_inputs=lambda key: normals(key, [(m, k), weight_shape, weight_shape], workload["dtype"]),
        ours=ours,
        xla_peers={"xla": lambda x, gate, up: gating(jax.nn, multiply(x, gate), multiply(x, up))},
        torch_peer=lambda torch, x, gate, up: gating(torch.nn.functional, x @ gate, x @ up),
        agrees=case.is_near,
        flops=m * n * k * (2 if has_fp8 else 4),
        peak_bytes=16 * m * n,
    )
    if workload["backward"]:
        return _with_gradients(workload, unquantized)
    return quantized.quantize_case(workload, unquantized, weights=[1, 2], has_16_bit_peer=True)


BENCHMARK = Benchmark(
    sizes={"m": Setting(128, "rows"), "n": Setting(2048, "columns"), "k": Setting(512, "depth")},
    options={
        "dtype": Setting("bfloat16", case.DTYPE_HELP),
        "activation": Setting("silu", ", ".join(activations.NAMES)),
        "gating": Setting("", f"in place of that, the gating of {' or '.join(_GATINGS)}", _GATINGS),
        "backward": Setting(False, "time a whole layer, with its down projection and all gradients"),
        **quantized.OPTIONS,
    },
    case=_case,
)
