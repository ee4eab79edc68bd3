"""Programs that together launch every kernel family that can be tuned."""

import jax

import jax_kernels as jk


def _types(*shapes, dtype="bfloat16"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _gradients(function, count):
    return jax.grad(lambda *arrays: function(*arrays).astype("float32").sum(), range(count))


def _int4(w):
    return jax.eval_shape(lambda w: jk.quantize(w, "int4", block=(1, 128)), w)


def _gated_layer(x, gate, up, down):
    return jk.matmul(jk.gated_matmul(x, gate, up, activation="gelu_tanh"), down)


def _layer_of_experts(x, weights, w_in, w_out, experts):
    return jk.moe(x, experts, weights, w_in, w_out, transpose_w=True)


def _policy(x, table, bias, labels):
    return sum(jk.linear_logprobs(x, table, labels, bias=bias, temperature=0.7, entropy=True, argmax=True))


_X, _W, _W_IN, _W_OUT, _ROWS = _types((512, 1024), (1024, 2048), (8, 1024, 1024), (8, 1024, 512), (200_000, 1024))
_EXPERTS, _SIZES, _LABELS = _types((512, 2), (8,), (16384,), dtype="int32")
_WEIGHTS, _LOGITS, _POINTS, _CENTRES = _types((512, 2), (8, 50_000), (100_000, 64), (256, 64), dtype="float32")

# Each is a function and its arguments. In 0.2.0, only those of SELECTIONS had kernels on every card.
SELECTIONS = {
    "top_k": (lambda x: jk.top_k(x, 40), _LOGITS),
    "sample sort": (lambda x: jk.top_k(x, 20_000), _LOGITS),
    "sample": (lambda x: jk.sample(jax.random.key(0), x, top_p=0.9), _LOGITS),
}
RELEASED_PROGRAMS = SELECTIONS | {
    "matmul": (lambda x, w, bias: jk.matmul(x, w, bias=bias, activation="silu"), _X, _W, *_types((2048,))),
    "gated layer": (_gradients(_gated_layer, 3), _X, _W, _W, *_types((2048, 1024))),
    "ragged_dot": (_gradients(jk.ragged_dot, 2), _X, _W_IN, _SIZES),
    "moe": (_layer_of_experts, _X, _WEIGHTS, _W_IN, _W_OUT, _EXPERTS),
    "moe gradients": (_gradients(_layer_of_experts, 4), _X, _WEIGHTS, _W_IN, _W_OUT, _EXPERTS),
    "quantised matmul": (lambda x, w: jk.matmul(x, w, transpose_b=True), _X, _int4(_ROWS)),
    "quantised moe": (_layer_of_experts, _X, _WEIGHTS, _int4(_W_IN), _int4(_W_OUT), _EXPERTS),
    "loss": (_gradients(jk.linear_cross_entropy, 2), *_types((16384, 1024)), _ROWS, _LABELS),
    "matmul_top_k": (lambda queries, rows: jk.matmul_top_k(queries, rows, 10), _X, _ROWS),
    "knn": (lambda queries, rows: jk.knn(queries, rows, 10), _CENTRES, _POINTS),
    "nearest": (lambda queries, rows: jk.knn(queries, rows, 1), _POINTS, _CENTRES),
}
PROGRAMS = RELEASED_PROGRAMS | {
    "logprobs": (_gradients(_policy, 3), *_types((16384, 1024), (200_000, 1024), (200_000,)), _LABELS),
}
