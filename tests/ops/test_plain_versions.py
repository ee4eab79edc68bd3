"""The paths by which the plain versions save time and memory. Those for an accelerator run on the CPU too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from jax_kernels.jax import ragged_tiles, top_k
from jax_kernels.jax.lowering import LoweringBackend
from jax_kernels.operations.loss import plain as loss_plain
from jax_kernels.operations.sample import plain as sample_plain
from jax_kernels.operations.search import blocks, l2_filter
from tests.ops import test_linear_cross_entropy as loss_tests
from tests.support import data, layers, losses, oracle, sampling
from tests.support.plain import GROUP_SIZES, search_with_copies


@pytest.fixture(autouse=True)
def _without_earlier_programs():
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def as_accelerator(monkeypatch):
    monkeypatch.setattr(LoweringBackend, "is_on_accelerator", lambda self: True)


@pytest.fixture
def multiplied(monkeypatch):
    """The shape of the second operand of each product of tiles that runs."""
    shapes, real = [], ragged_tiles.bare_product

    def noting(xp, a, b, options):
        jax.debug.callback(lambda: shapes.append((b.shape, b.dtype.name)))
        return real(xp, a, b, options)

    monkeypatch.setattr(ragged_tiles, "bare_product", noting)
    monkeypatch.setattr(ragged_tiles, "_ENTRIES_PER_STEP", 1)
    return shapes


def test_padded_groups_and_the_rows_that_they_leave(as_accelerator, monkeypatch):
    monkeypatch.setattr(ragged_tiles, "_ENTRIES_PER_STEP", 500)
    lhs, rhs, bias, g = (data.normal(shape, "bfloat16") for shape in [(480, 17), (12, 17, 9), (12, 9), (480, 9)])

    @jax.jit
    def with_gradients(sizes):
        out, pull_back = jax.vjp(lambda *pair: jk.ragged_dot(*pair, sizes, bias=bias, implementation="xla"), lhs, rhs)
        return out, *pull_back(g)

    for sizes in map(np.array, GROUP_SIZES.values()):
        wanted = oracle.ragged_dot(lhs, rhs, sizes, 0, bias), oracle.ragged_dot(g, rhs.mT, sizes)
        for got, exact in zip(with_gradients(sizes), (*wanted, oracle.ragged_outer(lhs, g, sizes)), strict=True):
            oracle.assert_rounded_once(got, exact, 2e-5)


def test_the_products_follow_the_groups_sizes(multiplied):
    lhs, rhs, batches = data.normal((480, 17)), data.normal((12, 17, 9)), {}
    multiply = jax.jit(functools.partial(jk.ragged_dot, implementation="xla"))
    for name, sizes in GROUP_SIZES.items():
        multiplied.clear()
        multiply(lhs, rhs, np.array(sizes)).block_until_ready()
        jax.effects_barrier()
        batches[name] = sorted(shape[0] for shape, _ in multiplied)
    assert list(batches.values()) == [[12], [1, 1, 1, 12], [1] * 7, [1, 1], []]


def test_only_the_experts_that_are_used_are_dequantised(on_cpu, multiplied):
    given = layers.layer(np.array([[5, -1], [16, 5], [9, 99]]), 16, 32, 32)
    matrices = [jk.quantize(w.mT, "int4", block=(1, 32)) for w in given[3:]]
    got = jk.moe(*given[:3], *matrices, transpose_w=True, implementation="xla").block_until_ready()
    jax.effects_barrier()
    assert sorted(multiplied) == [((1, 32, 32), "bfloat16")] * 2 + [((1, 64, 32), "bfloat16")] * 2
    real = given._replace(w_in=matrices[0].dequantize().mT, w_out=matrices[1].dequantize().mT)
    layers.assert_near([got], layers.exact(real, given.x)[:1], "bfloat16")


@pytest.mark.parametrize("w_in_dtype", ["bfloat16", "float32"])
def test_moe_heeds_its_precision_where_any_matrix_is_float32(w_in_dtype):
    given = layers.layer(layers.routing(64, 2, 4), 4)
    given = given._replace(w_in=given.w_in.astype(w_in_dtype), w_out=given.w_out.astype("float32"))
    traced = jax.jit(functools.partial(jk.moe, precision="highest", implementation="xla")).trace(*given)
    products = [x for x in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines() if "dot_general" in x]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_a_few_rows_read_their_quantised_matrices_without_tiles(as_accelerator, multiplied):
    sizes, bias = np.array([0, 2, 0, 1, 0, 0, 2, 0]), data.normal((8, 9))
    lhs, rhs = data.normal((7, 64), "bfloat16"), data.normal((8, 9, 64))
    lhs[[0, 6]], rhs[0] = np.nan, np.nan
    weights = jk.quantize(rhs, "int4", block=(1, 32))
    got = jk.ragged_dot(lhs, weights, np.r_[1, sizes], group_offset=np.array([1]), bias=bias, transpose_rhs=True)
    oracle.assert_rounded_once(got, oracle.ragged_dot(lhs, weights.dequantize().mT, sizes, 1, bias), 1e-5)
    jax.effects_barrier()
    assert not multiplied


@pytest.mark.parametrize(("n", "options"), [(304, {}), (304, {"soft_cap": 3.0, "z_loss": 0.1}), (1, {})])
def test_the_loss_from_one_read_of_its_logits(xla, as_accelerator, monkeypatch, n, options):
    monkeypatch.setattr(loss_plain, "BLOCK_OF_LOGITS", 1500)
    loss_tests.check(xla, losses.head(53, n), **options)


@pytest.mark.parametrize(("n", "k"), [(1025, 2), (40_001, 3), (5000, 70)])
def test_top_k_by_chunks(n, k):
    lowest = np.iinfo(np.int32).min
    keys = np.random.default_rng(0).integers(0, [[2], [300], [2**31], [1], [1]], (5, n)).astype(np.int32)
    keys[3], keys[4], keys[3, -1] = lowest, np.arange(n), 0
    oracle.assert_selects(jax.jit(top_k._top_keys_by_chunks, static_argnums=1)(keys, k), oracle.top_k(keys, k))


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 0), ("float16", 0), ("float32", 1000)])
def test_l2_searches_again_only_the_queries_that_it_cannot_prove(as_accelerator, monkeypatch, dtype, offset):
    unproven, real = [], l2_filter.with_unproven_redone

    def noting(xp, x, results, search):
        jax.debug.callback(
            lambda indices: unproven.extend(np.flatnonzero(indices == l2_filter.UNPROVEN)), results[1][:, 0]
        )
        return real(xp, x, results, search)

    monkeypatch.setattr(l2_filter, "with_unproven_redone", noting)
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 20_000)
    queries, database = (x + offset for x in search_with_copies(dtype))
    database[::9, 0], mask = np.nan, data.normal((70, 3001), seed=2) > -1
    got = jk.knn(queries, database, 10, mask=mask, implementation="xla")
    oracle.assert_nearest(got, queries, database, "l2", mask)
    jax.effects_barrier()
    assert unproven == [2, 39]


@pytest.mark.parametrize("scale", [1e-25, 3e18])
def test_l2_where_the_norms_underflow_or_overflow(scale):
    database = (data.normal((1000, 16)) / 64 + 8) * np.float32(scale)
    scores, indices = jk.knn(database[:200], database, 1, implementation="xla")
    assert not scores.any() and indices[:, 0].tolist() == (list(range(200)) if scale > 1 else [0] * 200)


def test_l2_under_vmap_and_with_a_symbolic_number_of_queries(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 20_000)
    (queries, database), search = search_with_copies(), functools.partial(jk.knn, k=4, implementation="xla")
    databases = np.stack([database[::-1], database])
    for got, own in zip(zip(*jax.vmap(search, (None, 0))(queries, databases), strict=True), databases, strict=True):
        oracle.assert_nearest(got, queries, own, "l2")
    types = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("m"), 25), "float32"), database
    exported = jax.export.export(jax.jit(search))(*types)
    for m in (3, 70):
        oracle.assert_nearest(exported.call(queries[:m], database), queries[:m], database, "l2")


def test_l2_does_not_widen_the_database():
    types = jax.ShapeDtypeStruct((256, 128), "bfloat16"), jax.ShapeDtypeStruct((20_000_000, 128), "bfloat16")
    program = jax.jit(functools.partial(jk.knn, k=10, implementation="xla")).lower(*types).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e9


def test_sample_draws_the_same_in_blocks(monkeypatch):
    logits, given = 3 * data.normal((2, 10, 300)), sampling.parameters(sampling.REQUESTS.values())
    draw = functools.partial(jk.sample, jax.random.key(0), logits, **{name: x[None] for name, x in given.items()})
    whole = draw(implementation="xla")
    monkeypatch.setattr(sample_plain, "BLOCK_OF_LOGITS", 1000)
    jax.clear_caches()
    got = draw(implementation="xla")
    np.testing.assert_array_equal(got.tokens, whole.tokens)
    np.testing.assert_allclose(got.logprobs, whole.logprobs, atol=1e-6)


def test_the_scratch_of_sample_does_not_follow_the_rows():
    draw = jax.jit(functools.partial(jk.sample, top_p=0.9, implementation="xla"))
    program = draw.lower(jax.random.key(0), jax.ShapeDtypeStruct((2048, 151936), jnp.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 250e6


def test_the_loops_run_inside_shard_map(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 20_000)
    monkeypatch.setattr(sample_plain, "BLOCK_OF_LOGITS", 100)
    monkeypatch.setattr(ragged_tiles, "_ENTRIES_PER_STEP", 1)
    (queries, database), rhs, sizes = search_with_copies(), data.normal((5, 25, 9)), np.array([7, 3, 25, 0, 0])

    def on_shard(queries):
        product, pull_back = jax.vjp(lambda rhs: jk.ragged_dot(queries, rhs, sizes), rhs * (1 + 0 * queries[0, 0]))
        tokens = jk.sample(jax.random.key(0), queries, top_k=1).tokens
        return jk.knn(queries, database, 4), tokens, product, pull_back(product)[0]

    mesh, by_rows = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2]), P("x")
    got = jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=by_rows, out_specs=by_rows))(queries)
    neighbours, tokens, product, gradient = jax.device_get(got)
    oracle.assert_nearest(neighbours, queries, database, "l2")
    np.testing.assert_array_equal(tokens, queries.argmax(1))
    assert oracle.error(product[35:], oracle.ragged_dot(queries[35:], rhs, sizes)) < 1e-5
    assert oracle.error(gradient[5:], oracle.ragged_outer(queries[35:], product[35:], sizes)) < 1e-5


def _for_a_gpu(function, *dtypes):
    types = [jax.ShapeDtypeStruct((24, 16), dtype) for dtype in dtypes]
    plain = jax.jit(functools.partial(function, k=5, implementation="xla"))
    return plain.trace(*types).lower(lowering_platforms=("cuda",)).as_text()


def test_on_a_gpu_knn_multiplies_float16_in_float32():
    text = _for_a_gpu(functools.partial(jk.knn, metric="dot"), "float16", "float16")
    (product,) = (line for line in text.splitlines() if "stablehlo.dot_general" in line)
    assert "xf16>" not in product and "HIGHEST" in product


def test_on_a_gpu_int4_is_widened_apart_from_the_product():
    def barriers(dtype):
        return _for_a_gpu(jk.matmul_top_k, "float32", dtype).count("optimization_barrier")

    assert barriers("int4") > barriers("int8")
