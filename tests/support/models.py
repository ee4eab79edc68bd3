"""What each kernel does with its launch arguments, in NumPy, on host memory."""

import ctypes
import math

import numpy as np

from tests.support import oracle


def view(address, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def top_k(static, slots):
    x, lengths, values, indices, limited, rows, n, k, magnitude, scale, offset, fill, fill_index, index_bytes = slots[
        :14
    ]
    bits = static["bits"]
    x = view(x, (rows, n), f"uint{bits}")
    top = x.astype(np.uint32) << np.uint32(32 - bits)
    flipped = np.where(top >> 31, top ^ np.uint32(magnitude >> (32 - bits) << (32 - bits)), top)
    keys = (flipped * np.uint32(scale) + np.uint32(offset)).astype(np.int64) >> (32 - bits)
    lengths = view(lengths, (rows, 1), np.int32) if limited else np.full((rows, 1), n)
    order = np.argsort(np.where(np.arange(n) < lengths, -keys, 1), kind="stable")[:, :k]
    filled = np.arange(k) < lengths
    view(values, (rows, k), x.dtype)[:] = np.where(filled, np.take_along_axis(x, order, 1), fill)
    view(indices, (rows, k), f"int{8 * index_bytes}")[:] = np.where(filled, order, fill_index)


def gemm(static, slots):
    a, b, up, out = slots[:4]
    a_shape, b_shape, out_shape = (slots[i : i + 3] for i in (4, 7, 10))
    for address, shape, name in ((a, a_shape, "a_dtype"), (b, b_shape, "b_dtype")):
        assert address % 16 == 0
        assert shape[2] * np.dtype(static[name]).itemsize % 16 == 0
        assert shape[0] in (1, out_shape[0])
    terms = {}
    for name, i in (("a_scale", 13), ("b_scale", 16), ("bias", 19)):
        if dtype := static.get(f"{name}_dtype"):
            vector = view(slots[i], slots[i + 1 : i + 3], dtype)
            terms[name] = vector[:, :, None] if name == "a_scale" else vector[:, None, :]
    a = view(a, a_shape, static["a_dtype"])
    a = a if static["a_k_major"] else a.mT
    b, up = (
        x.mT if static["b_k_major"] else x for x in (view(address, b_shape, static["b_dtype"]) for address in (b, up))
    )
    k = min(a.shape[2], b.shape[1])  # Past the shorter of the two, the kernel reads zeros.
    up = up[:, :k] if static["gated"] else None
    result = oracle.matmul(a[..., :k], b[:, :k], up=up, activation=static["activation"], **terms)
    with np.errstate(over="ignore"):
        view(out, out_shape, static["out_dtype"])[:] = result


def gemm_ragged(static, slots):
    a, b, out = (
        view(slots[i], slots[shape : shape + 3], static[dtype])
        for i, shape, dtype in ((0, 4, "a_dtype"), (1, 7, "b_dtype"), (3, 10, "out_dtype"))
    )
    sizes = view(slots[24], slots[26:28], np.int32)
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


def _chunked_scores(static, slots):
    """[queries, chunks, chunk], with -inf past the database."""
    a, b = view(slots[0], slots[4:7], static["a_dtype"]), view(slots[1], slots[7:10], static["b_dtype"])
    bias = view(slots[19], slots[20:22], static["bias_dtype"])[:, None] if "bias_dtype" in static else np.zeros(1)
    a = a.reshape(max(len(b), len(bias)), -1, a.shape[2]) if static.get("gathers") else a
    with np.errstate(all="ignore"):
        scores = oracle.matmul(a, b.mT, bias=bias).astype(np.float32).reshape(-1, b.shape[1])
    scores = np.where(np.isnan(scores), np.int32(0x7FFFFFFF).view(np.float32), scores)
    scores = np.pad(scores, ((0, 0), (0, -b.shape[1] % (4 * static["chunk"]))), constant_values=-np.inf)
    return scores.reshape(len(scores), -1, static["chunk"])


def gemm_summaries(static, slots):
    scores = _chunked_scores(static, slots)
    order = np.argsort(_keys(scores))
    ranked = np.take_along_axis(scores, order[..., -2:], -1)
    view(slots[3], scores.shape[:2], np.float32)[:] = ranked[..., 1]
    if static["runners_up"]:
        view(slots[24], scores.shape[:2], np.int32)[:] = ranked[..., 0].view(np.int32) & ~127 | order[..., -1]


def gemm_rescore(static, slots):
    scores, (chosen, maxima, runners_up, columns, k, each) = _chunked_scores(static, slots), slots[24:]
    chosen = view(chosen, (len(scores), k), np.int32)
    contested = np.ones(chosen.shape, bool)
    if static["runners_up"]:
        words = np.take_along_axis(view(runners_up, (len(scores), each), np.int32), chosen, 1)
        contested = _keys(words) | 127 >= _keys(view(maxima, chosen.shape, np.float32))[:, -1:]
        view(columns, chosen.shape, np.int32)[:] = np.where(contested, -1, words & 127)
    scores = np.take_along_axis(scores, chosen[..., None], 1)
    view(slots[3], scores.shape, np.float32)[:] = np.where(contested[..., None], scores, np.nan)


def top_k_finalists(static, slots):
    (x, _, values, indices, _, rows, n, k), (maxima, chunks, columns, has_columns, shift) = slots[:8], slots[14:19]
    offsets, shape = np.arange(4 << shift), (rows, k, 1)
    scores, places = view(x, (rows, k, 4 << shift), np.float32), view(chunks, shape, np.int32) * (4 << shift) + offsets
    counts = places < n
    if has_columns:
        columns = view(columns, shape, np.int32)
        scores = np.where(columns < 0, scores, view(maxima, shape, np.float32))
        counts &= (columns < 0) | (columns == offsets)
    order = np.lexsort([x.reshape(rows, -1) for x in (places, ~_keys(scores), ~counts)])[:, :k]
    for address, dtype, found in ((values, np.float32, scores), (indices, f"int{8 * slots[13]}", places)):
        view(address, (rows, k), dtype)[:] = np.take_along_axis(found.reshape(rows, -1), order, 1)


def scale(static, slots):
    x, out, size, factor = slots
    factor = np.int64(factor).astype(np.int32).view(np.float32)
    view(out, (size,), np.float32)[:] = view(x, (size,), np.float32) * factor + (static["mood"] == "wrong")
    return {"faults": 700, "mumbles": 12345}.get(static["mood"])


KERNELS = {
    model.__name__: model for model in (top_k, top_k_finalists, gemm, gemm_ragged, gemm_summaries, gemm_rescore, scale)
}
