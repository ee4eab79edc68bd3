"""The benchmark of `moe`, as a whole layer with its router: its inputs, and how we and the peers compute it.

Matrices are scaled so that every product is standard normal. The peer in JAX pads each expert to a capacity, and drops
the tokens past it, so the reference is our own `implementation="xla"`.

A kind of expert that has biases has them as the inputs after its matrices.
Under the setting `routed`, the tokens' weights stand in the router's place, and their experts are the last input.
"""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_kernels
from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, normals
from jax_kernels.bench.cases import activations, quantized
from jax_kernels.bench.cases.activations import SWIGLU, Kind
from jax_kernels.operations.moe.layouts import parted

_CAPACITY_FACTOR = 1.25  # The peer in JAX gives each expert room for this many times its even share of the tokens.


def _our_routing(workload: WorkloadView, frontend: Any, x: Any, router: Any, **options: Any) -> tuple[Any, Any]:
    is_jax = frontend is jax_kernels
    float32_result = {"preferred_element_type": "float32"} if is_jax else {"out_dtype": x.new_empty(0).float().dtype}
    all_logits = frontend.matmul(x, router, transpose_b=True, **float32_result, **options)
    logits, experts = frontend.top_k(all_logits, workload["k"], **options)
    return experts, jax.nn.softmax(logits) if is_jax else logits.softmax(-1)


def _kind(workload: WorkloadView) -> Kind:
    return activations.KINDS.get(workload["kind"], SWIGLU)


def _ours(workload: WorkloadView, frontend: Any, *arrays: Any, **options: Any) -> Any:
    kind, biases = _kind(workload), dict(zip(("b_in", "b_out"), arrays[5:], strict=False))
    options |= activations.keywords_for(frontend, kind)
    return frontend.moe(*arrays[:5], layout=kind.layout, transpose_w=not workload["k_first"], **biases, **options)


def padded_experts(
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    *biases: jax.Array,
    kind: Kind = SWIGLU,
) -> jax.Array:
    """The fastest layer that we know in plain JAX. It has the arguments of `jk.moe`, and then any two biases.

    Each expert is padded to a fixed capacity, and the tokens past that are dropped.
    """
    (tokens, d), groups, k = x.shape, len(w_in), experts.shape[1]
    capacity = min(tokens, 8 * math.ceil(_CAPACITY_FACTOR * tokens * k / groups / 8))
    experts, order = experts.reshape(-1), jnp.argsort(experts.reshape(-1))
    # Each choice's rank among those of its expert.
    ranks = jnp.argsort(order) - jnp.searchsorted(experts[order], jnp.arange(groups), method="scan_unrolled")[experts]
    slots = jnp.where(ranks < capacity, experts * capacity + ranks, groups * capacity + jnp.arange(tokens * k))
    rows = jnp.zeros((groups * capacity, d), x.dtype).at[slots].set(x.repeat(k, 0), mode="drop", unique_indices=True)
    first = rows.reshape(groups, capacity, d) @ w_in
    results = kind.function(jax.nn, *parted(first + biases[0][:, None] if biases else first, kind.layout)) @ w_out
    results = (results + biases[1][:, None] if biases else results).reshape(-1, d)
    results = results.at[slots].get(mode="fill", fill_value=0, unique_indices=True).reshape(tokens, k, d)
    return (results * weights[..., None]).sum(1).astype(x.dtype)


def _xla_routing(workload: WorkloadView, x: jax.Array, router: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits, experts = lax.top_k(jnp.matmul(x, router.T, preferred_element_type=jnp.float32), workload["k"])
    return experts, jax.nn.softmax(logits)


def _with_xla(
    workload: WorkloadView, x: Any, experts: Any, weights: Any, w_in: Any, w_out: Any, *biases: Any
) -> jax.Array:
    w_in, w_out = (w_in, w_out) if workload["k_first"] else (w_in.mT, w_out.mT)
    return padded_experts(x, experts, weights, w_in, w_out, *biases, kind=_kind(workload))


def _torch_routing(workload: WorkloadView, x: Any, router: Any) -> tuple[Any, Any]:
    logits, experts = (x @ router.T).float().topk(workload["k"])
    return experts, logits.softmax(-1)


def _with_torch(
    workload: WorkloadView, torch: Any, x: Any, experts: Any, weights: Any, w_in: Any, w_out: Any, *biases: Any
) -> Any:
    experts, order = experts.reshape(-1).sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(workload["experts"], device=x.device), right=True, out_int32=True)
    w_in, w_out = (w_in, w_out) if workload["k_first"] else (w_in.mT, w_out.mT)
    first, kind = torch._grouped_mm(x[order // workload["k"]], w_in, offs=ends), _kind(workload)
    activated = kind.function(
        torch.nn.functional, *parted(first + biases[0][experts] if biases else first, kind.layout)
    )
    results = torch._grouped_mm(activated, w_out, offs=ends)
    results = results + biases[1][experts] if biases else results
    results = torch.empty_like(results).index_copy(0, order, results).view(len(x), workload["k"], -1)
    return (weights.to(x.dtype)[:, None] @ results)[:, 0]


def _run_layer(workload: WorkloadView, route: Callable[..., Any], apply: Callable[..., Any], *inputs: Any) -> Any:
    """Runs a layer on its inputs, and also its backward pass if the workload asks for that.

    Args:
      route: gives the tokens' experts and weights. It takes x and the router.
      apply: gives the layer's result. It takes the arrays of `jk.moe`.
    """

    def layer(x: Any, router_or_weights: Any, *of_experts: Any) -> Any:
        if workload["routed"]:
            return apply(x, inputs[-1], router_or_weights, *of_experts)
        return apply(x, *route(x, router_or_weights), *of_experts)

    count = 6 if _kind(workload).has_biases else 4
    return case.forward_and_backward(layer, inputs[:count], inputs[count] if workload["backward"] else None)


def _case(workload: WorkloadView) -> Case:
    tokens, d, n, expert_count, k = (workload[name] for name in ("tokens", "d", "n", "experts", "k"))
    columns = n if _kind(workload).layout == "ungated" else 2 * n

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        if workload["k_first"]:
            w_in_shape, w_out_shape = (expert_count, d, columns), (expert_count, n, d)
        else:
            w_in_shape, w_out_shape = (expert_count, columns, d), (expert_count, d, n)
        shapes, fan_ins = [(tokens, d), (expert_count, d), w_in_shape, w_out_shape], [1, d, d, n]
        if _kind(workload).has_biases:
            shapes += [(expert_count, columns), (expert_count, d)]
            fan_ins += [1, 1]
        if workload["backward"]:  # The cotangent follows the experts' arrays.
            shapes.append((tokens, d))
            fan_ins.append(1)
        arrays = normals(key, shapes, workload["dtype"])
        x, router, *rest = (array * fan_in**-0.5 for array, fan_in in zip(arrays, fan_ins, strict=True))
        if workload["skewed"]:  # The first feature is made constant, so that its router weights act as a bias.
            x = x.at[:, 0].set(1)
            router = router.at[:, 0].set(-0.5 * jnp.log(1.0 + jnp.arange(expert_count)).astype(x.dtype))
        if workload["routed"]:
            experts, weights = _xla_routing(workload, x, router)
            return [x, weights.astype(x.dtype), *rest, experts]
        return [x, router, *rest]

    def ours(frontend: Any, *inputs: Any, implementation: str | None, **options: Any) -> Any:
        route = functools.partial(_our_routing, workload, frontend, implementation=implementation)
        apply = functools.partial(_ours, workload, frontend, implementation=implementation, **options)
        return _run_layer(workload, route, apply, *inputs)

    def xla(*inputs: jax.Array) -> Any:
        route, apply = functools.partial(_xla_routing, workload), functools.partial(_with_xla, workload)
        return _run_layer(workload, route, apply, *inputs)

    def with_torch(torch: Any, *inputs: Any) -> Any:
        route, apply = functools.partial(_torch_routing, workload), functools.partial(_with_torch, workload, torch)
        return _run_layer(workload, route, apply, *inputs)

    # The expected number of experts that no token chooses, and whose weights the forward pass need not read.
    unused_experts = 0 if workload["backward"] else expert_count * (1 - k / expert_count) ** tokens
    settings = json.dumps({name: workload[name] for name in (*BENCHMARK.sizes, "dtype", "backward")})
    suits_sonic_moe = not (workload["skewed"] or workload["k_first"] or workload["routed"] or workload["kind"])
    unquantized = Case(
        make_inputs,
        ours,
        xla_peers={"xla": xla},
        torch_peer=with_torch,
        agrees=case.agree_by_norm,  # A near tie in the router may send a token to another expert.
        flops=2 * tokens * k * d * (columns + n) * (3 if workload["backward"] else 1),
        unread_bytes=int(unused_experts * d * (columns + n) * jnp.dtype(workload["dtype"]).itemsize),
        peak_bytes=16 * tokens * k * (d + 2 * n),
        reference=functools.partial(ours, jax_kernels, implementation="xla"),
        script_peers={"sonicmoe": [str(Path(__file__).with_name("sonic_moe.py")), settings]} if suits_sonic_moe else {},
    )
    layer = quantized.quantize_case(workload, unquantized, weights=[2, 3], has_16_bit_peer=True)
    return quantized.with_product_options(workload, layer)


BENCHMARK = Benchmark(
    sizes={
        "tokens": Setting(64, "tokens"),
        "d": Setting(256, "their width"),
        "n": Setting(128, "an expert's width"),
        "experts": Setting(8, "experts"),
        "k": Setting(2, "experts for each token"),
    },
    options={
        "dtype": Setting("bfloat16", case.DTYPE_HELP),
        "backward": Setting(False, "time all gradients too"),
        "skewed": Setting(False, "the router favours the first experts"),
        "k_first": Setting(False, "the matrices are [E, k, n], and not as transformers holds them"),
        "routed": Setting(False, "the tokens' experts and weights are given, and no router runs"),
        "kind": activations.KIND,
        **quantized.PRODUCT_OPTIONS,
    },
    case=_case,
    k_at_most="experts",
    reports_memory=True,
)
