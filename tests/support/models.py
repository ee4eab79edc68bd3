"""What each kernel does with its launch arguments, in NumPy, on host memory."""

import ctypes
import math

import numpy as np

from jax_kernels.kernels.gating.arguments import Differentiating, Saving, Summing
from jax_kernels.kernels.gemm.arguments import Product, RaggedProduct
from jax_kernels.kernels.search.arguments import Finishing, Rescoring, Summarizing
from jax_kernels.kernels.top_k.arguments import Selection
from jax_kernels.runtime.launch import unflatten
from tests.support import oracle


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
    job, bits = unflatten(Selection, slots), static["bits"]
    x, shape = view(job.x, (job.rows, job.n), f"uint{bits}"), (job.rows, job.k)
    top = x.astype(np.uint32) << np.uint32(32 - bits)
    flipped = np.where(top >> 31, top ^ np.uint32(job.order.magnitude >> (32 - bits) << (32 - bits)), top)
    keys = (flipped * np.uint32(job.order.scale) + np.uint32(job.order.offset)).astype(np.int64) >> (32 - bits)
    lengths = np.minimum(view(job.lengths, (job.rows, 1), np.int32) if job.lengths else job.n, job.limit)
    order = np.argsort(np.where(np.arange(job.n) < lengths, -keys, 1), kind="stable")[:, : job.k]
    filled = np.arange(job.k) < lengths
    view(job.values, shape, x.dtype)[:] = np.where(filled, np.take_along_axis(x, order, 1), job.fill_bits)
    view(job.indices, shape, f"int{8 * job.index_bytes}")[:] = np.where(filled, order, job.fill_index)


def _product(static, product, activation=None):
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
    result = oracle.matmul(a[..., :k], b[:, :k], up=up[:, :k] if product.up else None, activation=activation, **terms)
    return np.where(terms["bias"] == -np.inf, -np.inf, result) if static["bias_masks"] else result


def _store(static, product, address, result):
    with np.errstate(over="ignore"):
        matrix(product.out._replace(address=address), static["out_dtype"])[:] = result


def gemm(static, slots):
    product = unflatten(Product, slots)
    _store(static, product, product.out.address, _product(static, product, static["activation"]))


def gemm_gated_saving(static, slots):
    product, gate, up = unflatten(Saving, slots)
    gemm(static, slots)
    for address, weights in ((gate, product.b.address), (up, product.up)):
        _store(
            static, product, address, _product(static, product._replace(b=product.b._replace(address=weights), up=0))
        )


def gemm_gate_gradients(static, slots):
    product, *saved, up_gradient = unflatten(Differentiating, slots)
    gate, up = (matrix(product.out._replace(address=address), static["out_dtype"]) for address in saved)
    found = oracle.gate_gradients(_product(static, product).astype(gate.dtype), gate, up, static["activation"])
    for address, result in zip((product.out.address, up_gradient), found, strict=True):
        _store(static, product, address, result)


def gemm_sum(static, slots):
    first, a, b = unflatten(Summing, slots)
    second = first._replace(a=first.a._replace(address=a), b=first.b._replace(address=b))
    _store(static, first, first.out.address, _product(static, first) + _product(static, second))


def gemm_ragged(static, slots):
    given = unflatten(RaggedProduct, slots)
    a, b, out = (matrix(getattr(given.product, name), static[f"{name}_dtype"]) for name in ("a", "b", "out"))
    sizes = view(given.sizes, (given.sets, given.groups), np.int32)
    (sets, each), a = sizes.shape, a.reshape(len(sizes), -1, a.shape[2])
    for i in range(sets):
        if static["ragged"] == "k":
            out[i * each : (i + 1) * each] = oracle.ragged_outer(a[i], b.reshape(sets, -1, b.shape[2])[i], sizes[i])
        else:
            weights = b.reshape(-1, each, *b.shape[1:])[i % (len(b) // each)]
            weights = weights.mT if static["b_k_major"] else weights
            out.reshape(sets, -1, out.shape[2])[i] = oracle.ragged_dot(a[i], weights, sizes[i])


def _keys(scores):
    bits = scores.view(np.int32)
    return np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _chunked_scores(static, product):
    """[queries, chunks, chunk], with -inf past the database."""
    a, b = matrix(product.a, static["a_dtype"]), matrix(product.b, static["b_dtype"])
    bias = vector(product.bias, static["bias_dtype"])[:, None] if "bias_dtype" in static else np.zeros(1)
    a = a.reshape(max(len(b), len(bias)), -1, a.shape[2])
    with np.errstate(all="ignore"):
        scores = np.where(bias == -np.inf, -np.inf, oracle.matmul(a, b.mT, bias=bias))
        scores = scores.astype(np.float32).reshape(-1, b.shape[1])
    scores = np.where(np.isnan(scores), np.int32(0x7FFFFFFF).view(np.float32), scores)
    scores = np.pad(scores, ((0, 0), (0, -b.shape[1] % (4 * static["chunk"]))), constant_values=-np.inf)
    return scores.reshape(len(scores), -1, static["chunk"])


def gemm_summaries(static, slots):
    given = unflatten(Summarizing, slots)
    scores = _chunked_scores(static, given.product)
    order = np.argsort(_keys(scores))
    ranked = np.take_along_axis(scores, order[..., -2:], -1)
    view(given.product.out.address, scores.shape[:2], np.float32)[:] = ranked[..., 1]
    if static["runners_up"]:
        view(given.runners_up, scores.shape[:2], np.int32)[:] = ranked[..., 0].view(np.int32) & ~127 | order[..., -1]


def gemm_rescore(static, slots):
    given = unflatten(Rescoring, slots)
    scores = _chunked_scores(static, given.product)
    chosen = view(given.chosen, (len(scores), given.k), np.int32)
    rescored = np.ones(chosen.shape, bool)
    if static["runners_up"]:
        words = np.take_along_axis(view(given.runners_up, (len(scores), given.chunks), np.int32), chosen, 1)
        rescored = _keys(words) | 127 >= _keys(view(given.maxima, chosen.shape, np.float32))[:, -1:]
        view(given.columns, chosen.shape, np.int32)[:] = np.where(rescored, -1, words & 127)
    scores = np.take_along_axis(scores, chosen[..., None], 1)
    view(given.product.out.address, scores.shape, np.float32)[:] = np.where(rescored[..., None], scores, np.nan)


def top_k_finalists(static, slots):
    given = unflatten(Finishing, slots)
    job, chunk = given.selection, 4 << given.shift
    offsets, shape = np.arange(chunk), (job.rows, job.k, 1)
    scores = view(job.x, (job.rows, job.k, chunk), np.float32)
    places = view(given.chosen, shape, np.int32) * chunk + offsets
    counts = places < job.n
    if given.columns:
        columns = view(given.columns, shape, np.int32)
        scores = np.where(columns < 0, scores, view(given.maxima, shape, np.float32))
        counts &= (columns < 0) | (columns == offsets)
    order = np.lexsort([x.reshape(job.rows, -1) for x in (places, ~_keys(scores), ~counts)])[:, : job.k]
    for address, dtype, found in ((job.values, np.float32, scores), (job.indices, f"int{8 * job.index_bytes}", places)):
        view(address, shape[:2], dtype)[:] = np.take_along_axis(found.reshape(job.rows, -1), order, 1)


def scale(static, slots):
    x, out, size, factor = slots
    factor = np.int64(factor).astype(np.int32).view(np.float32)
    view(out, (size,), np.float32)[:] = view(x, (size,), np.float32) * factor + (static["mood"] == "wrong")
    return {"faults": 700, "mumbles": 12345}.get(static["mood"])


_GEMMS = gemm, gemm_gated_saving, gemm_gate_gradients, gemm_sum, gemm_ragged, gemm_summaries, gemm_rescore
KERNELS = {model.__name__: model for model in (top_k, top_k_finalists, *_GEMMS, scale)}
