"""What each kernel does with its launch arguments, in NumPy, on host memory."""

import ctypes
import math

import numpy as np

from jax_kernels.kernels.activation.planning.arguments import ActivationArguments
from jax_kernels.kernels.gating.planning.arguments import GateBackwardArguments, GatedForwardArguments, GemmSumArguments
from jax_kernels.kernels.gemm.planning.arguments import GemmArguments, RaggedGemmArguments
from jax_kernels.kernels.sampling.planning.arguments import SamplerArguments
from jax_kernels.kernels.top_k.planning.arguments import TopKArguments
from jax_kernels.runtime.launch import unflatten
from tests.support import expressions, oracle


def view(address, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def matrix(given, dtype):
    return view(given.address, (given.batch, given.rows, given.columns), dtype)


def vector(given, dtype):
    if not given.address:
        return np.full((1, 1), given.value).astype(np.uint32).view(dtype)
    return view(given.address, (given.batch, given.length), dtype)


def top_k(static, slots):
    job, bits = unflatten(TopKArguments, slots), static["bits"]
    x, shape = view(job.x, (job.rows, job.n), f"uint{bits}"), (job.rows, job.k)
    top = x.astype(np.uint32) << np.uint32(32 - bits)
    flipped = np.where(top >> 31, top ^ np.uint32(job.order.magnitude >> (32 - bits) << (32 - bits)), top)
    keys = (flipped * np.uint32(job.order.scale) + np.uint32(job.order.offset)).astype(np.int64) >> (32 - bits)
    lengths = np.minimum(view(job.lengths, (job.rows, 1), np.int32) if job.lengths else job.n, job.limit)
    order = np.argsort(np.where(np.arange(job.n) < lengths, -keys, 1), kind="stable")[:, : job.k]
    filled = np.arange(job.k) < lengths
    order = order if static.get("sorted", True) else np.sort(order)
    view(job.values, shape, x.dtype)[:] = np.where(filled, np.take_along_axis(x, order, 1), job.fill_bits)
    view(job.indices, shape, f"int{8 * job.index_bytes}")[:] = np.where(filled, order, job.fill_index)


def top_k_sample(static, slots):
    """Any sample will do, since the model of the sample sort ignores it."""
    job = unflatten(TopKArguments, slots)
    view(job.values, (job.rows, job.k), np.uint32)[:] = 0


def _parameter(given, rows, dtype):
    if not given.address:
        return np.full(rows, given.value).astype(np.uint32).view(dtype)
    return np.resize(view(given.address, (rows if given.stride else 1,), "int64" if given.is_wide else dtype), rows)


def sample(static, slots):
    job = unflatten(SamplerArguments, slots)
    tokens, logprobs = view(job.tokens, (job.rows,), f"int{8 * job.token_bytes}"), view(job.logprobs, (job.rows,), "f4")
    names = {"seeds": "i4", "offsets": "i4", "temperature": "f4", "top_k": "i4", "top_p": "f4", "min_p": "f4"}
    columns = [_parameter(getattr(job, name), job.rows, dtype).tolist() for name, dtype in names.items()]
    logits, known = view(job.logits, (job.rows, job.n), static["dtype"]), {}
    for row, (seed, offset, *parameters) in enumerate(zip(*columns, strict=True)):
        if (request := (logits[row].tobytes(), *parameters)) not in known:
            known[request] = oracle.sampled(logits[row], *parameters)
        tokens[row] = np.random.default_rng([seed % 2**64, offset % 2**64]).choice(job.n, p=known[request][0])
        logprobs[row] = known[request][1][tokens[row]]


def product_of(static, product, function=None):
    for given, name in ((product.a, "a_dtype"), (product.b, "b_dtype")):
        assert given.address % 16 == 0
        assert given.columns * np.dtype(static[name]).itemsize % 16 == 0
        assert given.batch in (1, product.out.batch)
    terms = {}
    for name in ("a_scale", "b_scale", "bias"):
        if dtype := static.get(f"{name}_dtype"):
            terms[name] = np.expand_dims(vector(getattr(product, name), dtype), 2 if name == "a_scale" else 1)
    a = matrix(product.a, static["a_dtype"])
    a = a if static["a_k_major"] else a.mT
    b, up = (matrix(product.b._replace(address=x or product.b.address), static["b_dtype"]) for x in (None, product.up))
    b, up = (b.mT, up.mT) if static["b_k_major"] else (b, up)
    k = min(a.shape[2], b.shape[1])  # Past the shorter of the two, the kernel reads zeros.
    products = [oracle.matmul(a[..., :k], w[:, :k], **terms) for w in ([b, up] if product.up else [b])]
    result = expressions.value(function, *products) if function else products[0]
    return np.where(terms["bias"] == -np.inf, -np.inf, result) if static["bias_masks"] else result


def _store(static, product, address, result):
    with np.errstate(over="ignore"):
        matrix(product.out._replace(address=address), static["out_dtype"])[:] = result


def gemm(static, slots):
    product = unflatten(GemmArguments, slots)
    _store(static, product, product.out.address, product_of(static, product, static["function"]))


def gemm_gated_forward(static, slots):
    product, gate, up = unflatten(GatedForwardArguments, slots)
    gemm(static, slots)
    for address, weights in ((gate, product.b.address), (up, product.up)):
        _store(
            static, product, address, product_of(static, product._replace(b=product.b._replace(address=weights), up=0))
        )


def gemm_gate_backward(static, slots):
    product, *saved, up_gradient = unflatten(GateBackwardArguments, slots)
    gate, up = (matrix(product.out._replace(address=address), static["out_dtype"]) for address in saved)
    found = expressions.gradients(static["function"], product_of(static, product).astype(gate.dtype), gate, up)
    for address, result in zip((product.out.address, up_gradient), found, strict=True):
        _store(static, product, address, result)


def gemm_sum(static, slots):
    first, a, b = unflatten(GemmSumArguments, slots)
    second = first._replace(a=first.a._replace(address=a), b=first.b._replace(address=b))
    _store(static, first, first.out.address, product_of(static, first) + product_of(static, second))


def gemm_ragged(static, slots):
    given = unflatten(RaggedGemmArguments, slots)
    a, b, out = (matrix(getattr(given.product, name), static[f"{name}_dtype"]) for name in ("a", "b", "out"))
    sizes = view(given.sizes, (given.sets, given.groups), np.int32)
    (sets, each), a = sizes.shape, a.reshape(len(sizes), -1, a.shape[2])
    starts = view(given.starts, (sets,), np.int32) if given.starts else [0] * sets
    bias = vector(given.product.bias, static["bias_dtype"]) if "bias_dtype" in static else np.zeros((len(b), 1))
    for i, start in enumerate(starts):
        if static["ragged"] == "k":
            rhs = b.reshape(sets, -1, b.shape[2])[i]
            out[i * each : (i + 1) * each] = oracle.ragged_outer(a[i], rhs, sizes[i], start)
        else:
            weights, own = (x.reshape(-1, each, *x.shape[1:])[i % (len(b) // each)] for x in (b, bias))
            weights, own = (
                weights.mT if static["b_k_major"] else weights,
                np.pad(own, [(0, 0), (0, out.shape[2] - own.shape[1])]),
            )
            out.reshape(sets, -1, out.shape[2])[i] = oracle.ragged_dot(a[i], weights, sizes[i], start, own)


def activation(static, slots):
    args = unflatten(ActivationArguments, slots)
    assert args.count % 8 == 0
    assert not any(address % 16 for address in args[1:])
    cotangent, *inputs = (
        view(getattr(args, name), (args.count,), static[f"{name}_dtype"]) if getattr(args, name) else None
        for name in ("cotangent", "x", "up")
    )
    inputs, function = [x for x in inputs if x is not None], static["function"]
    found = (
        expressions.gradients(function, cotangent, *inputs)
        if args.cotangent
        else [expressions.value(function, *inputs)]
    )
    with np.errstate(over="ignore"):
        for address, result in zip((args.out, args.up_gradient), found, strict=False):
            view(address, (args.count,), static["out_dtype"])[:] = result


def scale(static, slots):
    x, out, size, factor = slots
    factor = np.int64(factor).astype(np.int32).view(np.float32)
    view(out, (size,), np.float32)[:] = view(x, (size,), np.float32) * factor + (static["mood"] == "wrong")
    return {"faults": 700, "mumbles": 12345}.get(static["mood"])


KERNELS = {x.__name__: x for x in (top_k, gemm, gemm_gated_forward, gemm_gate_backward, gemm_sum, gemm_ragged, scale)}
KERNELS |= {"top_k_sample": top_k_sample, "top_k_buckets": top_k, "sample": sample, "activation": activation}
