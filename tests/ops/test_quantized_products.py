"""The operations that take a Quantized, against float64 on the array that it stands for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_kernels as jk
from tests.support import data, layers, oracle
from tests.support import double as the_double
from tests.support.meshes import collectives, mesh_of
from tests.support.operations import loss
from tests.support.quantized import FORMATS, FP8, activations, parts
from tests.support.quantized_products import assert_near, layer_with, linear, placed, weights

every_format = pytest.mark.parametrize("format_", FORMATS)
some_formats = pytest.mark.parametrize("format_", ["fp8 rows", "fp8 blocks", "int4 groups with zero points"])


@every_format
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_matmul_with_short_last_blocks(backend, format_, dtype):
    x, (w, real) = activations((3, 5, 2880), dtype), weights(format_, 576, 2880)
    got = linear(backend)(x, w)
    assert got.dtype == dtype
    assert_near(got, oracle.matmul(x, real.T))


@some_formats
def test_the_epilogue_a_wide_result_and_a_vector(backend, format_):
    x, (w, real) = activations((5, 200)), weights(format_, 33, 200)
    terms = {"bias": data.normal((33,)), "a_scale": data.normal((5, 1)), "b_scale": 0.5, "activation": "gelu_tanh"}
    assert_near(linear(backend, preferred_element_type="float32", **terms)(x, w), oracle.matmul(x, real.T, **terms), 2)
    assert_near(linear(backend)(x[0], w), oracle.matmul(x[0], real.T))


@some_formats
def test_float32_activations_take_the_plain_version(format_):
    x, (w, real) = activations((5, 256), "float32"), weights(format_, 40, 256)
    assert_near(jk.matmul(x, w, transpose_b=True, precision="highest"), oracle.matmul(x, real.T))
    assert "no kernel multiplies float32" in str(
        jk.explain(lambda x, w: jk.matmul(x, w, transpose_b=True), x, w, target="h100")
    )


@pytest.mark.parametrize("dtype", [FP8, "int8"])
@pytest.mark.parametrize("transpose_b", [True, False])
def test_a_plain_array_with_a_scale_is_read_in_place(backend, dtype, transpose_b):
    x, given = activations((4, 256)), parts((2, 144, 256), dtype)
    values, scale = given.values if transpose_b else given.values.mT, given.scales[0, :, 0]
    options = {"implementation": backend.implementation}
    dense = functools.partial(jk.matmul, transpose_b=transpose_b, b_scale=scale, **options)
    ragged = functools.partial(jk.ragged_dot, group_sizes=jnp.array([1, 3]), transpose_rhs=transpose_b, **options)
    assert_near(dense(x, values[0]), oracle.matmul(x, given.real[0].T))
    assert_near(ragged(x, values), oracle.ragged_dot(x, given.values.mT, [1, 3]))
    if backend.target is None:
        return
    for function, b in ((dense, values[0]), (ragged, values)):
        (decision,) = jk.explain(function, x, b, target="h100")
        assert decision.outcome.tunable.name == "gemm_quantized" and not decision.copies


@pytest.mark.parametrize("blocks", [((1, 128), (128, 128)), ((1, None), (1, None)), ((128, 128), (1, None))], ids=str)
def test_fp8_activations(backend, blocks):
    a, b = parts((2, 130, 400), FP8, blocks[0], seed=1), parts((3, 200, 400), FP8, blocks[1])
    got = linear(backend)(a.made(jk), jax.tree.map(lambda leaf: leaf[0], b.made(jk)))
    assert got.dtype == "bfloat16"
    assert_near(got, oracle.matmul(a.real, b.real[0].T))
    lhs, sizes = jax.tree.map(lambda leaf: leaf[0], a.made(jk)), np.array([100, 0, 20])
    got = jk.ragged_dot(lhs, b.made(jk), sizes, transpose_rhs=True, implementation=backend.implementation)
    assert_near(got, oracle.ragged_dot(a.real[0], b.real.mT, sizes))


def test_quantised_activations_beside_a_plain_fp8_array_in_either_layout(backend):
    a, b, sizes = parts((130, 400), FP8, (1, 128), seed=1), parts((3, 208, 400), FP8).values, np.array([100, 0, 20])
    assert_near(jk.matmul(a.made(jk), b[0].T, implementation=backend.implementation), oracle.matmul(a.real, b[0].T))
    for rhs, flag in ((b, True), (b.mT, False)):
        assert_near(jk.ragged_dot(a.made(jk), rhs, sizes, transpose_rhs=flag), oracle.ragged_dot(a.real, b.mT, sizes))


@every_format
def test_gated_matmul(backend, format_):
    x, ((gate, real_gate), (up, real_up)) = activations((7, 320)), (weights(format_, 200, 320, seed=i) for i in (0, 1))
    got = jk.gated_matmul(x, gate, up, transpose_w=True, implementation=backend.implementation)
    assert_near(got, oracle.matmul(x, real_gate.T, up=real_up.T, activation="silu"), 1.5)


@every_format
def test_ragged_dot_with_an_offset_and_a_bias(backend, format_):
    x, (w, real), bias = activations((60, 200), "float16"), weights(format_, 3, 75, 200), data.normal((3, 75))
    options = {"transpose_rhs": True, "bias": bias, "implementation": backend.implementation}
    got = jk.ragged_dot(x, w, jnp.array([4, 30, 0, 20, 5]), group_offset=1, **options)
    assert_near(got, oracle.ragged_dot(x, real.mT, [30, 0, 20], 4, bias))


@pytest.mark.parametrize("format_", ["fp8 blocks", "mxfp4"])
@pytest.mark.parametrize("case", ["all on one expert", "one token", "experts of -1 and E", "no expert exists"])
def test_moe(backend, case, format_):
    given, w_in, w_out = layer_with(format_, *layers.HARD_CASES[case])
    got = jk.moe(*given[:3], w_in, w_out, transpose_w=True, implementation=backend.implementation)
    layers.assert_near([got], layers.exact(given, given.x)[:1], "bfloat16")
    if backend.target == the_double.TARGET:
        is_sorted = given.experts.size > 32
        products = ["moe_route", *["gemm_quantized"] * 2] if is_sorted else ["moe_quantized_few_tokens"] * 2
        assert [name for name, *_ in the_double.launches] == [*products, "moe_combine"]


def test_moe_with_a_pair_or_one_wide_matrix_and_its_gradients(backend):
    given, w_in, w_out = layer_with("int4 groups", *layers.HARD_CASES["idle experts"])
    pair, g = [jax.tree.map(lambda leaf, i=i: jnp.split(leaf, 2, 1)[i], w_in) for i in (0, 1)], layers.cotangent(given)
    layer = functools.partial(jk.moe, transpose_w=True, implementation=backend.implementation)
    wanted = layers.exact(given, g)
    for second in (w_out, w_out.dequantize().astype("bfloat16")):
        layers.assert_near([layer(*given[:3], pair, second)], wanted[:1], "bfloat16")
    out, pull_back = jax.vjp(lambda x, weights: layer(x, given.experts, weights, w_in, w_out), given.x, given.weights)
    layers.assert_near([out, *pull_back(g)], wanted[:3], "bfloat16")


@pytest.mark.parametrize("plain", ["w_in", "w_out"])
def test_a_plain_matrix_of_a_moe_gets_its_gradient_beside_a_quantized(backend, plain):
    given, w_in, w_out = layer_with("fp8 blocks", *layers.HARD_CASES["experts of -1 and E"])
    given, g = given._replace(**{plain: getattr(given, plain).astype("bfloat16")}), layers.cotangent(given)

    def layer(x, w):
        matrices = {"w_in": w_in, "w_out": w_out, plain: w.mT}
        return jk.moe(x, *given[1:3], **matrices, transpose_w=True, implementation=backend.implementation)

    (out, pull_back), wanted = jax.vjp(layer, given.x, getattr(given, plain)), layers.exact(given, g)
    layers.assert_near([out, *pull_back(g)], [*wanted[:2], wanted[3 if plain == "w_in" else 4]], "bfloat16")


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: jax.jvp(f, [x], [x[::-1]]),
        lambda f, x: jax.vmap(jax.grad(loss(f)))(jnp.stack([x, -x])),
        lambda f, x: jax.grad(loss(jax.vmap(f)))(jnp.stack([x, -x])),
        lambda f, x: jax.grad(loss(jax.checkpoint(f, policy=jk.checkpoint_policies.dots_saveable)))(x),
        lambda f, x: jax.grad(loss(jax.grad(loss(f))))(x),
    ],
    ids=["jvp", "vmap of grad", "grad of vmap", "checkpoint", "second derivative"],
)
@pytest.mark.filterwarnings("error::jax_kernels.FallbackWarning")
def test_moe_under_transformations(backend, transform):
    given, w_in, w_out = layer_with("mxfp4", layers.routing(20, 2, 5) - 1, 3)

    def transformed(x, *matrices, **options):
        return transform(lambda x: jk.moe(x, *given[1:3], *matrices, transpose_w=True, **options), x)

    got = jax.jit(transformed)(given.x, w_in, w_out)
    wide = given.x.astype("float32"), w_in.dequantize(), w_out.dequantize()
    wanted = jax.jit(functools.partial(transformed, precision="highest", implementation="xla"))(*wide)
    assert oracle.error(np.stack(jax.tree.leaves(got)), np.stack(jax.tree.leaves(wanted))) < 2**-6


def test_the_gradient_of_a_moe_keeps_only_its_operands_and_pre_activations():
    given, w_in, w_out = layer_with("int4 groups", layers.routing(500, 4, 4), 4)
    _, pull_back = jax.vjp(lambda x: jk.moe(x, *given[1:3], w_in, w_out, transpose_w=True), given.x)
    kept, operands = (sum(x.nbytes for x in jax.tree.leaves(tree)) for tree in (pull_back, (given[:3], w_in, w_out)))
    assert kept <= operands + given.experts.size * w_in.shape[1] * given.x.itemsize


@some_formats
def test_gradients_flow_to_the_other_operands(backend, format_):
    x, (w, real), bias = activations((6, 256)), weights(format_, 3, 136, 256), data.normal((3, 136))
    first, second = (jax.tree.map(lambda leaf, i=i: leaf[i], w) for i in (0, 1))

    def total(w, first, second, how, x, bias):
        outs = [
            jk.matmul(x, first, transpose_b=True, bias=bias[0], activation="silu", implementation=how),
            jk.matmul(x.T, w, transpose_a=True, transpose_b=True, implementation=how),
            jk.gated_matmul(x, first, second, transpose_w=True, implementation=how),
            jk.ragged_dot(x, w, jnp.array([2, 0, 3]), transpose_rhs=True, bias=bias, implementation=how),
        ]
        return sum(jnp.square(out.astype("float32") + 1).sum() for out in outs)

    got = jax.jit(jax.grad(total, (4, 5)), static_argnums=3)(w, first, second, backend.implementation, x, bias)
    with jax.default_matmul_precision("highest"):
        wanted = jax.grad(total, (4, 5))(real, real[0], real[1], "xla", x.astype("float32"), bias)
    assert max(oracle.error(mine, np.asarray(theirs)) for mine, theirs in zip(got, wanted, strict=True)) < 2**-7


@every_format
def test_the_activations_gradient_reads_the_weights_in_place(backend, format_):
    (w, real), g, sizes = weights(format_, 3, 136, 288), activations((150, 136)), [20, 0, 120]
    products = [
        (lambda x, w: linear(backend)(x, w[1]), oracle.matmul(g, real[1])),
        (lambda x, w: jk.ragged_dot(x, w, np.array(sizes), transpose_rhs=True), oracle.ragged_dot(g, real, sizes)),
    ]
    for product, wanted in products:

        def gradient(x, w, product=product):
            return jax.vjp(lambda x: product(x, w), x)[1](g)[0]

        assert_near(gradient(x := activations((150, 288)), w), wanted, 1.5)
        assert not any(decision.copies for decision in jk.explain(gradient, x, w, target="h100"))


def test_a_quantized_gets_no_gradient_and_is_all_that_a_gradient_keeps():
    x, (w, _) = activations((4, 256)), weights("fp8 blocks", 512, 256)
    _, pull_back = jax.vjp(lambda x, w: jk.matmul(x, w, transpose_b=True, activation="relu"), x, w)
    assert max(leaf.nbytes for leaf in jax.tree.leaves(pull_back)) <= w.values.nbytes
    assert not pull_back(jnp.ones((4, 512), "bfloat16"))[1].scales.any()


@pytest.mark.parametrize("block", [(1, None), (1, 128)], ids=str)
@pytest.mark.parametrize("scale", [2.0**-14, 2.0**-26])
def test_small_scales_do_not_underflow_in_float16(backend, block, scale):
    given = parts((256, 256), "int8", block)
    given = given._replace(scales=np.full_like(given.scales, scale))
    x, g = activations((8, 256), "float16") * np.float16(64), np.full((8, 256), 2.0**-26 / scale, "float16")
    out, pull_back = jax.vjp(lambda x: linear(backend)(x, given.made(jk)), x)
    assert_near(out, oracle.matmul(x, given.real.T))
    np.testing.assert_allclose(oracle.wide(pull_back(g)[0]), oracle.matmul(g, given.real), rtol=2**-9, atol=2**-24)


@some_formats
def test_scan_and_vmap_over_stacked_layers(backend, format_):
    x, (w, real) = activations((3, 4, 160)), weights(format_, 3, 160, 160)
    scanned = jax.jit(lambda x, w: jax.lax.scan(lambda x, each: (linear(backend)(x, each), None), x, w)[0])(x[0], w)
    assert_near(scanned, oracle.matmul(x[0], real[0].T @ real[1].T @ real[2].T), 2)
    assert_near(jax.vmap(linear(backend))(x, w), oracle.matmul(x, real.mT))
    assert_near(jax.vmap(linear(backend), (None, 0))(x[0], w), oracle.matmul(x[0], real.mT))
    sizes = np.array([[1, 1, 2], [0, 4, 0], [2, 0, 1]])
    ragged = functools.partial(jk.ragged_dot, rhs=w, transpose_rhs=True, implementation=backend.implementation)
    wanted = np.stack([oracle.ragged_dot(rows, real.mT, own) for rows, own in zip(x, sizes, strict=True)])
    assert_near(jax.vmap(lambda rows, own: ragged(rows, group_sizes=own))(x, sizes), wanted)


@every_format
@pytest.mark.parametrize("axis", ["n", "k"])
def test_sharding_along_either_axis(double, format_, axis):
    mesh, x, (w, real) = mesh_of(AxisType.Explicit), activations((4, 512)), weights(format_, 512, 512)
    inputs = (
        placed(mesh, x, (None, "y" if axis == "k" else None)),
        placed(mesh, w, ("y", None) if axis == "n" else (None, "y")),
    )
    assert collectives(linear(double), *inputs) == [("all-reduce", 4 * 512)] * (axis == "k")
    assert_near(jax.jit(linear(double))(*inputs), oracle.matmul(x, real.T))
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda x, w: linear(double)(x, w).astype("float32").sum()))(*inputs)
        np.testing.assert_array_equal(inputs[1].dequantize(), real.astype(np.float32))
        again = jk.quantize(inputs[1].dequantize(), w.dtype, block=w.block)
    assert_near(gradient, np.ones((4, 512)) @ real, 1.5)
    assert again.values.sharding.spec == inputs[1].values.sharding.spec


def test_a_split_that_would_cut_a_block_is_not_taken(double):
    mesh, x, (w, real) = mesh_of(AxisType.Explicit), activations((4, 448)), weights("int4 groups", 64, 448)
    inputs = placed(mesh, x, (None, "y")), placed(mesh, w, (None, "y"))
    assert_near(jax.jit(linear(double))(*inputs), oracle.matmul(x, real.T))


def test_sharded_experts_and_automatic_sharding(double):
    given, w_in, w_out = layer_with("fp8 blocks", layers.routing(8, 2, 4), 4)
    for kind in (AxisType.Explicit, AxisType.Auto):
        matrices = placed(mesh_of(kind), (w_in, w_out), ("y", None, None))
        got = jax.jit(functools.partial(jk.moe, transpose_w=True))(*given[:3], *matrices)
        layers.assert_near([got], layers.exact(given, given.x)[:1], "bfloat16")


def test_an_export_takes_a_quantized_and_any_number_of_tokens(xla):
    x, (w, real), (m,) = activations((5, 256)), weights("mxfp4", 40, 256), jax.export.symbolic_shape("m")
    exported = jax.export.export(jax.jit(linear(xla)))(jax.ShapeDtypeStruct((m, 256), "bfloat16"), w)
    assert_near(jax.export.deserialize(exported.serialize()).call(x, w), oracle.matmul(x, real.T))
    explained = jk.explain(
        functools.partial(jk.matmul, transpose_b=True), jax.ShapeDtypeStruct((m, 256), "bfloat16"), w, target="h100"
    )
    assert len({choice.config.tile_m for choice in explained.choices()}) > 2


@pytest.mark.parametrize("dtype", [FP8, "int8"])
@pytest.mark.parametrize(
    ("metric", "queries_dtype", "m"),
    [
        ("product", "bfloat16", 1),
        ("product", "float32", 200),
        ("l2", "float16", 3),
        ("cosine", "bfloat16", 70),
        ("dot", "float32", 9),
    ],
)
def test_searches_are_exact_for_the_rows_that_a_database_stands_for(backend, metric, queries_dtype, m, dtype):
    rows = data.normal((5003, 200)) * 2 ** data.normal((5003, 1), seed=1)
    rows[7], rows[1000:1040] = 0, rows[999]
    database, queries = jk.quantize(rows, dtype), activations((m, 200), queries_dtype)
    real, mask, how = np.asarray(database.dequantize()), np.arange(5003) % 3 > 0, backend.implementation
    if metric == "product":
        bias = data.normal((5003,), seed=2)
        got = jk.matmul_top_k(queries, database, 20, bias=bias, implementation=how)
        return oracle.assert_nearest(got, queries, real, "dot", bias=bias)
    got = jk.knn(queries, database, 20, metric=metric, mask=mask, norms=np.ones(5003), implementation=how)
    return oracle.assert_nearest(got, queries, real, metric, mask)


def test_a_row_finds_itself_and_nan_is_never_found(backend):
    given = parts((300, 64), FP8)
    given.scales[[3, 4, 5, 6]], given.values[9, 5] = [[np.nan], [1e20], [1e-30], [-2]], np.nan
    queries = np.tile(np.nan_to_num(given.real[[4, 5, 6, 100]]).astype(np.float32), (300, 1))
    for k in (1, 300):
        scores, indices = jk.knn(queries[: 1200 // k], given.made(jk), k, implementation=backend.implementation)
        assert indices[:4, 0].tolist() == [4, 5, 6, 100] and not scores[:, 0].any()
        assert not np.isin(indices, [3, 9]).any()


@pytest.mark.parametrize("format_", ["fp8 blocks", "int4 groups with zero points"])
def test_any_database_is_searched_and_differentiated(format_):
    queries, (database, real) = activations((4, 256), "float32"), weights(format_, 300, 256)
    oracle.assert_nearest(jk.knn(queries, database, 5), queries, real.astype(np.float32), "l2")
    for search in (jk.knn, jk.matmul_top_k):
        got, wanted = (jax.grad(lambda x, f=search, w=w: f(x, w, 5)[0].sum())(queries) for w in (database, real))
        assert oracle.error(got, np.asarray(wanted)) < 1e-6
