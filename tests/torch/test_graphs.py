"""CUDA graphs and streams."""

import contextlib
import functools
import time

import jax
import numpy as np
import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

import jax_kernels as jk
import jax_kernels.torch as jkt
from tests.support import processes

WATCHDOG_SECONDS = 5  # between XLA's queries of its streams


def selecting(k):
    def agrees(x, got):
        wanted = x.double().sort(dim=-1, descending=True, stable=True).indices[:, :k]
        return torch.equal(got.indices, wanted) and torch.equal(got.values.double(), x.double().gather(1, wanted))

    return lambda api, x: api.top_k(x, k, implementation="cute"), agrees


def multiplying():
    def agrees(a, b, got):
        wanted = a.float() @ b.float().T
        return (got.float() - wanted).norm() < 4e-3 * wanted.norm()

    return lambda api, a, b: api.matmul(a, b, transpose_b=True, implementation="cute"), agrees


def searching(rtol=1e-5):
    def agrees(queries, database, got):
        scores = queries.float() @ database.float().T
        wanted = scores.topk(10).values, scores.gather(1, got.indices)
        return all(torch.allclose(got.values, x, rtol=rtol, atol=1e-3) for x in wanted)

    return lambda api, queries, database: api.matmul_top_k(queries, database, 10, implementation="cute"), agrees


def routing():
    def sizes_of(lhs):
        """They change with the input, on the device."""
        return (lhs[:, :8] > 1.1).sum(0)

    def agrees(lhs, rhs, got):
        groups = (torch.arange(len(lhs), device="cuda")[:, None] >= sizes_of(lhs).cumsum(0)).sum(1)
        wanted = sum((groups == g)[:, None] * (lhs.float() @ rhs[g].float()) for g in range(8))
        return (got.float() - wanted).norm() < 4e-3 * wanted.norm()

    return lambda api, lhs, rhs: api.ragged_dot(lhs, rhs, group_sizes=sizes_of(lhs), implementation="cute"), agrees


def mixing():
    def agrees(x, w_in, w_out, got):
        weights, experts = jkt.top_k(x[:, :8], 2, implementation="xla")
        gate, up = (x.float() @ w_in.float() / 16).chunk(2, -1)
        each = (torch.nn.functional.silu(gate) * up) @ w_out.float()
        wanted = (each[experts, torch.arange(len(x), device="cuda")[:, None]] * weights[..., None]).sum(1)
        return (got.float() - wanted).norm() < 6e-3 * wanted.norm()

    def call(api, x, w_in, w_out):
        """The routing changes with the input, on the device."""
        weights, experts = api.top_k(x[:, :8], 2, implementation="xla")
        return api.moe(x, experts, weights, w_in / 16, w_out, implementation="cute")

    return call, agrees


SELECTED, MULTIPLIED = ("float32", "bfloat16", "float16", "int32"), ("bfloat16", "float16", "float8_e4m3fn")
FAMILIES = {
    "lanes": (*selecting(8), [(512, 128)], SELECTED),
    "block": (*selecting(50), [(64, 9001)], SELECTED),
    "cluster": (*selecting(50), [(2, 70_001)], SELECTED),
    "split": (*selecting(5), [(1, 1_000_003)], SELECTED),
    "deep": (*selecting(500), [(1, 2_000_003)], SELECTED),
    "filter": (*selecting(2000), [(300, 20_001)], SELECTED),
    "buckets": (*selecting(20_000), [(3, 100_003)], SELECTED),
    "gemm": (*multiplying(), [(1024, 512), (2048, 512)], MULTIPLIED),
    "split gemm": (*multiplying(), [(8, 8192), (256, 8192)], MULTIPLIED),
    "search": (*searching(), [(100, 64), (50_001, 64)], MULTIPLIED[:2]),
    "wide search": (*searching(rtol=1e-4), [(100, 1024), (20_001, 1024)], MULTIPLIED[:2]),
    "ragged": (*routing(), [(1000, 128), (8, 128, 256)], MULTIPLIED[:2]),
    "moe": (*mixing(), [(1500, 128), (8, 128, 128), (8, 64, 128)], MULTIPLIED[:2]),
}


@pytest.fixture(autouse=True)
def kernels(gpu):
    for call, _, shapes, dtypes in FAMILIES.values():
        for dtype in dtypes:
            gpu.needs(functools.partial(call, jk), *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    gpu.or_skip()
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")


def capturing_beside_jax(graph):
    """The `gpu` fixture starts JAX's backend, whose watchdog would spoil a capture in torch's default mode."""
    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def random(shapes, dtype):
    return [
        (torch.randn(shape, device="cuda") * (1000 if dtype == "int32" else 1)).to(getattr(torch, dtype))
        for shape in shapes
    ]


def replay(family, dtype):
    call, agrees, shapes, _ = FAMILIES[family]
    inputs, graph = random(shapes, dtype), torch.cuda.CUDAGraph()
    # Under a mode, the call goes through the custom op. The second call is a repeated one.
    with torch.cuda.graph(graph), BaseTorchFunctionMode() if dtype == "bfloat16" else contextlib.nullcontext():
        results = [call(jkt, *inputs) for _ in range(2)]
    with torch.no_grad():
        for _ in range(100):
            for x, fresh in zip(inputs, random(shapes, dtype), strict=True):
                x.copy_(fresh)
            graph.replay()
            assert all(agrees(*inputs, got) for got in results), (family, dtype)


FIRST_CALL = """
import sys, jax._src.xla_bridge as bridge
from tests.torch.test_graphs import FAMILIES, BaseTorchFunctionMode, jkt, random, replay
call, agrees, shapes, dtypes = FAMILIES[sys.argv[1]]
if sys.argv[2] == "captured":
    for dtype in sorted(dtypes):
        replay(sys.argv[1], dtype)
else:
    inputs = random(shapes, "bfloat16")
    with BaseTorchFunctionMode():
        got = call(jkt, *inputs)
    assert agrees(*inputs, got)
print(bridge.backends_are_initialized(), "cutlass" in sys.modules)
"""


@pytest.mark.parametrize("how", ["eager", "captured"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_call_of_a_fresh_process(family, how):
    call, _, shapes, dtypes = FAMILIES[family]
    for dtype in dtypes:
        call(jkt, *random(shapes, dtype))  # warms the disk cache
    assert processes.python(FIRST_CALL, family, how) == "False False"


@pytest.mark.parametrize("family", FAMILIES)
def test_two_streams_at_once(family):
    call, agrees, shapes, dtypes = FAMILIES[family]
    streams, runs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(10**6 * (turn < 2))
            inputs = random(shapes, dtypes[0])
            runs.append((*inputs, call(jkt, *inputs)))
    torch.cuda.synchronize()
    assert all(agrees(*run) for run in runs)


@pytest.mark.parametrize("family", ["split", "gemm"])
def test_reduce_overhead(family):
    call, agrees, shapes, dtypes = FAMILIES[family]
    torch.compiler.reset()
    compiled = torch.compile(functools.partial(call, jkt), mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        inputs = random(shapes, dtypes[0])
        assert agrees(*inputs, compiled(*inputs))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_probe_leaves_a_capture_whole(dtype):
    x, counter, graph = random([(4, 6)], dtype)[0].T, torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with capturing_beside_jax(graph):
        found = jk.probe(x)
        counter += 1
    graph.replay()
    assert (found.pointer, found.strides, found.dtype, found.device) == (
        x.data_ptr(),
        (1, 6),
        np.dtype(dtype),
        ("cuda", 0),
    )
    assert counter.item() == 1


def test_a_hand_off_refuses_a_capture_and_leaves_it_whole():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    shared = jkt.to_jax(x.clone())
    doomed = jkt.to_torch(shared)
    with capturing_beside_jax(graph):
        del doomed
        for attempt in (lambda: jkt.to_jax(x), lambda: jkt.to_torch(shared), lambda: jkt.wrap(abs)(x)):
            with pytest.raises(RuntimeError, match="cannot be captured"):
                attempt()
        x += 1
    graph.replay()
    assert x.tolist() == [2] * 4


def test_a_long_capture_between_hand_offs():
    call, agrees, shapes, dtypes = FAMILIES["block"]
    (x,), graph, negated = random(shapes, dtypes[0]), torch.cuda.CUDAGraph(), jkt.wrap(jax.lax.neg)
    x = negated(x)
    with capturing_beside_jax(graph):
        time.sleep(WATCHDOG_SECONDS + 1)
        got = call(jkt, x)
    graph.replay()
    assert agrees(x, got)
    assert torch.equal(negated(x), -x)


def test_the_current_device_stays_with_two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call, agrees, shapes, _ = FAMILIES["block"]
    x = random(shapes, "bfloat16")[0].to("cuda:1")
    assert agrees(x, call(jkt, x))
    assert (jk.probe(x).device, torch.cuda.current_device()) == (("cuda", 1), 0)
