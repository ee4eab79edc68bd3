"""jkt.quantize and jkt.Quantized, and the operations that take one."""

import functools
import io

import numpy as np
import pytest
import torch

import jax_kernels as jk
import jax_kernels.torch as jkt
from tests.support import data, layers, oracle
from tests.support import double as the_double
from tests.support.quantized import FORMAT_2, FORMATS, FP4, FP8, activations, parts
from tests.torch.tensors import array, tensor

some_formats = pytest.mark.parametrize("format_", ["fp8 rows", "fp8 blocks", "int4 groups with zero points", "mxfp4"])


def weights(format_, *shape, device="cpu", seed=0):
    given = parts(shape, *FORMATS[format_], seed=seed)
    return given.made(jkt, functools.partial(tensor, device=device)), given.real


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int4, torch.float4_e2m1fn_x2, "nf4"], ids=str)
def test_both_front_ends_store_the_same_leaves(dtype):
    x = data.normal((2, 70, 99))
    ours = jkt.quantize(tensor(x).requires_grad_(), dtype, block=(32, 32))
    theirs = jk.quantize(x, ours.format.dtype, block=(32, 32))
    assert (ours.shape, ours.dtype, ours.format) == (x.shape, dtype, theirs.format)
    assert np.mean(array(ours.values) == np.asarray(theirs.values)) > 0.999  # XLA may multiply by a reciprocal.
    assert oracle.error(array(ours.dequantize()), np.asarray(theirs.dequantize())) < 1e-2


@some_formats
def test_parts_and_saved_files(format_):
    w, real = weights(format_, 2, 130, 200)
    values, scales, zero_points = w.parts()
    torch.save(
        jkt.Quantized.from_parts(values, scales, dtype=w.dtype, block=w.block, zero_points=zero_points),
        file := io.BytesIO(),
    )
    np.testing.assert_array_equal(array(torch.load(io.BytesIO(file.getvalue())).dequantize()), real.astype(np.float32))
    assert w.to("meta").dequantize().shape == real.shape


def test_mxfp4_in_torchs_own_dtypes():
    given = parts((4, 64), FP4, (1, 32), "uint8")
    values, scales = tensor(given.values).view(torch.float4_e2m1fn_x2), tensor(given.scales).view(torch.float8_e8m0fnu)
    w = jkt.Quantized.from_parts(values, scales, dtype=FP4, block=(1, 32))
    np.testing.assert_array_equal(array(w.dequantize()), given.real)


def program(x, w, stack, sizes, how=None):
    fused = jkt.matmul(x, w, transpose_b=True, a_scale=0.5, activation="silu", implementation=how)
    gated = jkt.gated_matmul(x, w, w, transpose_w=True, implementation=how)
    return fused + gated + jkt.ragged_dot(x, stack, group_sizes=sizes, transpose_rhs=True, implementation=how)


def inputs(format_, device):
    """For `program`, with its result and the gradient of that result's sum."""
    (w, real), (stack, reals) = weights(format_, 72, 256, device=device), weights(format_, 2, 72, 256, device=device)
    x, sizes = tensor(activations((6, 256))), torch.tensor([2, 3])
    wide = x.double().requires_grad_()
    out = program(wide, torch.tensor(real), torch.tensor(reals), sizes)
    wanted = out.detach().numpy(), torch.autograd.grad(out.sum(), wide)[0].numpy()
    return (x.to(device), w, stack, sizes.to(device)), wanted


@some_formats
def test_products_their_replays_and_their_gradients(place, format_):
    (x, *others), wanted = inputs(format_, place.device)
    results = [array(program(x, *others, place.implementation)) for _ in range(3)]
    assert results[0].tobytes() == results[2].tobytes()
    (gradient,) = torch.autograd.grad(program(x.requires_grad_(), *others, place.implementation).sum(), x)
    assert max(oracle.error(results[0], wanted[0]), oracle.error(array(gradient), wanted[1])) < 2**-7


@pytest.mark.parametrize("format_", ["fp8 rows", "mxfp4"])
def test_torch_compile_and_vmap(device, format_):
    (x, *others), wanted = inputs(format_, device)
    out = torch.compile(program, fullgraph=True, backend="aot_eager")(x.requires_grad_(), *others)
    (gradient,) = torch.autograd.grad(out.sum(), x)
    assert max(oracle.error(array(out), wanted[0]), oracle.error(array(gradient), wanted[1])) < 2**-7
    mapped = torch.vmap(functools.partial(jkt.matmul, x.detach(), transpose_b=True))(others[1])
    assert oracle.error(array(mapped), oracle.matmul(array(x), array(others[1].dequantize()).mT)) < 2**-8


def test_activations_are_quantised_inside_a_compiled_program(device):
    x, (w, real) = tensor(activations((6, 256)), device), weights("fp8 blocks", 72, 256, device=device)

    def linear(x, w):
        return jkt.matmul(jkt.quantize(x, FP8, block=(1, 128)), w, transpose_b=True, b_scale=2.0)

    wanted = 2 * array(jkt.quantize(x, FP8, block=(1, 128)).dequantize()) @ real.T
    for function in (linear, torch.compile(linear, fullgraph=True, backend="aot_eager")):
        assert oracle.error(array(function(x, w)), wanted) < 2**-8


@pytest.mark.parametrize("kind", ["a global scale", "an order"])
def test_format_2_in_products_their_gradients_and_a_compiled_program(place, kind):
    given, x, sizes = FORMAT_2[kind](2, 72, 256), tensor(activations((6, 256))), torch.tensor([2, 3])
    stack, real = given.made(jkt, functools.partial(tensor, device=place.device)), torch.tensor(given.real)
    wanted = program(wide := x.double().requires_grad_(), real[1], real, sizes)
    (wanted_gradient,) = torch.autograd.grad(wanted.sum(), wide)
    x, others = x.to(place.device), (stack[1], jkt.Quantized.stack(stack), sizes.to(place.device), place.implementation)
    for _ in range(3):
        assert oracle.error(array(program(x, *others)), array(wanted)) < 2**-7
    for function in (program, torch.compile(program, fullgraph=True, backend="aot_eager")):
        (gradient,) = torch.autograd.grad(function(x.requires_grad_(), *others).sum(), x)
        assert oracle.error(array(gradient), array(wanted_gradient)) < 2**-7


def test_compute_dtype(place):
    x, (w, real) = tensor(activations((6, 256)), place.device), weights("fp8 blocks", 2, 72, 256, device=place.device)
    options = {"compute_dtype": torch.float8_e4m3fn, "implementation": place.implementation}
    sizes, first = torch.tensor([6, 0], device=place.device), w[0]
    wanted = array(jkt.quantize(x, FP8, block=(1, 128)).dequantize()) @ real[0].T
    linear = functools.partial(jkt.linear, weight=first, **options)
    ragged = functools.partial(jkt.ragged_dot, rhs=w, group_sizes=sizes, transpose_rhs=True, **options)
    for function in (linear, ragged, torch.compile(lambda x: linear(x), fullgraph=True, backend="aot_eager")):
        assert max(oracle.error(array(function(x)), wanted) for _ in range(3)) < 2**-7
        leaf = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(function(leaf).sum(), leaf)
        assert oracle.error(array(gradient), np.ones((6, 72)) @ real[0]) < 2**-7


def test_compute_dtype_in_moe_is_as_in_jax(place):
    matrices = [parts((4, *shape), FP8, (128, 128), seed=i) for i, shape in enumerate([(256, 256), (256, 128)])]
    given, convert = layers.layer(layers.routing(8, 2, 4), 4, 256, 128), functools.partial(tensor, device=place.device)
    options = {"transpose_w": True, "compute_dtype": FP8}
    wanted = jk.moe(*given[:3], *(w.made(jk) for w in matrices), **options, implementation="xla")
    operands = *map(convert, given[:3]), *(w.made(jkt, convert) for w in matrices)
    assert oracle.error(array(jkt.moe(*operands, **options, implementation=place.implementation)), wanted) < 0.02


@pytest.mark.parametrize("block", [(1, 32), (128, 128), (None, None), (None, 1)], ids=str)
def test_a_large_weight_is_quantised_in_pieces_with_the_same_result(block, monkeypatch):
    x = tensor(data.normal((2, 300, 70)))
    whole = jkt.quantize(x, "int4", block=block)
    monkeypatch.setattr("jax_kernels.operations.quantized.quantize._MIN_PIECE_ENTRIES", 1)
    pieces = jkt.quantize(x, "int4", block=block)
    assert pieces.format == whole.format and all(map(torch.equal, pieces.leaves[:2], whole.leaves[:2]))


def test_moe_and_its_gradients(place):
    (w_in, real_in), (w_out, real_out) = (
        weights("mxfp4", 4, *shape, device=place.device) for shape in ((128, 96), (96, 64))
    )
    given = layers.layer(*layers.HARD_CASES["experts of -1 and E"], 96, 64)._replace(w_in=real_in.mT, w_out=real_out.mT)
    x, experts, shares, g = (tensor(each, place.device) for each in (*given[:3], layers.cotangent(given)))
    layer = functools.partial(jkt.moe, w_in=w_in, w_out=w_out, transpose_w=True, implementation=place.implementation)
    outs = [layer(x, experts, shares) for _ in range(3)]
    gradients = torch.autograd.grad(layer(x.requires_grad_(), experts, shares.requires_grad_()), (x, shares), g)
    layers.assert_near(list(map(array, (outs[2], *gradients))), layers.exact(given, array(g))[:3], "bfloat16")


def test_searches(place):
    queries, (database, real) = activations((3, 64)), weights("fp8 rows", 3000, 64, device=place.device)
    for search, metric in ((jkt.knn, "l2"), (jkt.matmul_top_k, "dot")) * 3:
        got = search(tensor(queries, place.device), database, 7, implementation=place.implementation)
        oracle.assert_nearest(list(map(array, got)), queries, real.astype(np.float32), metric)


def test_a_graph_replays_with_new_tokens_and_sizes(gpu):
    if gpu.target == the_double.TARGET or not torch.cuda.is_available():
        pytest.skip("needs torch on a GPU")
    (x, w, stack, sizes), _ = inputs("mxfp4", "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        out = program(x, w, stack, sizes, "cute")
    for first in range(5):
        x.normal_()
        sizes[0] = first
        graph.replay()
        assert torch.equal(out, program(x, w, stack, sizes, "cute"))
