import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from tests.support import data
from tests.support import double as the_double
from tests.support.meshes import mesh_of, place
from tests.support.operations import assert_same, loss

HALF, SIZES = "bfloat16", np.array([5, 0, 1, 8], np.int32)


def calls(function, *inputs):
    """The names of our primitives, and of lax's that should be gone."""
    text = str(jax.make_jaxpr(function)(*inputs))
    names = ("jax_kernels_top_k", "jax_kernels_matmul_top_k", "jax_kernels_ragged_dot", "top_k", "ragged_dot_general")
    return {name.replace("jax_kernels_", "jk."): text.count(f" {name}[") for name in names if f" {name}[" in text}


def layer(x, w):
    return lax.top_k(lax.ragged_dot(x, w, SIZES, preferred_element_type="float32"), 3)[0]


def inputs(seed=0):
    return jnp.asarray(data.normal((16, 32), HALF, seed)), jnp.asarray(data.normal((4, 32, 24), HALF, seed + 1))


@jax.custom_vjp
def with_vjp(x, w):
    return layer(x, w)


@jax.custom_jvp
def with_jvp(x, w):
    return layer(x, w)


with_vjp.defvjp(lambda *pair: (layer(*pair), pair), lambda pair, g: jax.vjp(layer, *pair)[1](2 * g))
with_jvp.defjvp(lambda pair, dots: jax.jvp(layer, pair, tuple(3 * dot for dot in dots)))

AROUND = {
    "nothing": layer,
    "jit": jax.jit(layer),
    "scan": lambda x, w: lax.scan(lambda total, x: (total + layer(x, w), None), jnp.zeros((16, 3)), x[None])[0],
    "cond": lambda x, w: lax.cond(x[0, 0] > -9, layer, lambda x, w: jnp.zeros((16, 3)), x, w),
    "checkpoint": jax.checkpoint(layer),
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
    "shard_map": lambda x, w: jax.shard_map(
        lambda x, w: lax.pmean(layer(x, w), "x"),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(P("x"), P()),
        out_specs=P(),
        check_vma=False,
    )(jnp.concatenate([x, 2 * x]), w),
}


@pytest.mark.parametrize("around", AROUND)
def test_results_and_gradients_with_grad_on_either_side(double, around):
    function, both = AROUND[around], functools.partial(jax.value_and_grad, argnums=(0, 1))
    wanted = both(loss(function))(*inputs())
    assert calls(jk.accelerate(function), *inputs()) == {"jk.top_k": 1, "jk.ragged_dot": 1}
    for ours in (both(loss(jk.accelerate(function))), jk.accelerate(both(loss(function)))):
        assert calls(ours, *inputs()).keys() == {"jk.top_k", "jk.ragged_dot"}
        assert_same(jax.jit(ours)(*inputs()), wanted)
    assert the_double.launches


def test_while_loop_and_shard_map_with_its_checks_on(double):
    def looped(x):
        return lax.while_loop(lambda x: lax.top_k(x, 2)[0].max() < 99, lambda x: 2 * x + lax.top_k(x, 2)[0][:, :1], x)

    mapped = jax.shard_map(
        lambda x, w: lax.pmean(lax.top_k(x @ w[0], 2)[0], "x"),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(P("x"), P()),
        out_specs=P(),
    )
    x, w = (each.astype("float32") for each in inputs())
    assert calls(jk.accelerate(looped), x) == {"jk.top_k": 2}
    np.testing.assert_array_equal(jk.accelerate(looped)(x), looped(x))
    assert calls(jk.accelerate(jax.jit(mapped)), x, w) == {"jk.matmul_top_k": 1}
    assert_same(*(jax.grad(loss(f), (0, 1))(x, w) for f in (jk.accelerate(jax.jit(mapped)), mapped)))


def test_vmap_on_either_side(double):
    def with_sizes(x, w, sizes):
        return lax.top_k(lax.ragged_dot(x, w, sizes, preferred_element_type="float32"), 3)

    stacked = *map(jnp.stack, zip(inputs(), inputs(5), strict=True)), np.stack([SIZES, SIZES[::-1]])
    for ours in (jax.vmap(jk.accelerate(with_sizes)), jk.accelerate(jax.vmap(with_sizes))):
        assert calls(ours, *stacked) == {"jk.top_k": 1, "jk.ragged_dot": 1}
        assert_same(ours(*stacked), jax.vmap(with_sizes)(*stacked))


@pytest.mark.parametrize(
    ("shapes", "dot", "ragged", "group", "is_ours"),
    [
        ([(32, 16), (24, 4, 32), (4,)], (([0], [2]), ([], [])), 1, [1], True),
        ([(2, 16, 4, 8), (4, 4, 8, 3, 8), (2, 4)], (([2, 3], [1, 2]), ([], [])), 1, [0], True),
        ([(2, 16, 8), (2, 16, 24), (2, 4)], (([1], [1]), ([0], [0])), 1, [], True),
        ([(16, 2, 8), (4, 8, 8), (4,)], (([2], [1]), ([], [])), 0, [0], False),
        ([(16, 2, 8), (16, 8, 8), (4,)], (([2], [1]), ([0], [0])), 0, [], False),
    ],
)
def test_ragged_dot_general(double, shapes, dot, ragged, group, is_ours):
    numbers = lax.RaggedDotDimensionNumbers(dot, [ragged], group)
    function = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    given = *(data.normal(shape, HALF) for shape in shapes[:2]), np.resize([5, 0, 1, 8, 2, 9, 5, 0], shapes[2])
    assert calls(jk.accelerate(function), *given) == {"jk.ragged_dot" if is_ours else "ragged_dot_general": 1}
    assert_same(jk.accelerate(function)(*given), function(*given))


SEARCHES = {
    "a transposed database": (lambda q, rows: lax.top_k(q @ rows.T, 4), True),
    "einsum and a batch": (lambda q, rows: lax.top_k(jnp.einsum("abd,nd->abn", q.reshape(2, 3, -1), rows), 4), True),
    "one query": (lambda q, rows: lax.top_k(rows @ q[0], 4), True),
    "mapped databases": (
        lambda q, rows: jax.vmap(lambda q, rows: lax.top_k(rows @ q, 4))(q, rows.reshape(6, -1, 16)),
        True,
    ),
    "approximate": (lambda q, rows: lax.approx_max_k(q @ rows.T, 4), True),
    "smallest": (lambda q, rows: lax.approx_min_k(q @ rows.T, 4), False),
    "another axis": (lambda q, rows: lax.top_k(rows @ q.T, 4, axis=0), False),
    "another use": (lambda q, rows: (lax.top_k(scores := q @ rows.T, 4), scores), False),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_product_is_fused_into_its_only_use(double, name):
    (function, is_fused), given = SEARCHES[name], (data.normal((6, 16)), data.normal((600, 16), seed=1))
    assert calls(jk.accelerate(function), *given) == {"jk.matmul_top_k" if is_fused else "jk.top_k": 1}
    assert_same(jk.accelerate(function)(*given), function(*given))
    assert_same(*(jax.grad(loss(f), (0, 1))(*given) for f in (jk.accelerate(function), function)))


def test_a_large_table_is_not_transposed_for_a_few_queries():
    head = jk.accelerate(lambda x, w: lax.top_k((x @ w).astype("float32"), 8))
    few, many, table = (jax.ShapeDtypeStruct(shape, HALF) for shape in [(4, 1024), (4096, 1024), (1024, 50000)])
    assert (calls(head, few, table), calls(head, many, table)) == ({"jk.top_k": 1}, {"jk.matmul_top_k": 1})
    assert jax.eval_shape(head, many, table)[0].dtype == "float32"


def test_a_weak_type_stays_weak(double):
    def function(mask):
        return lax.top_k(jnp.where(mask, 1.0, 0.0), 3)[0]

    mask = data.normal((4, 64)) > 0
    assert jax.typeof(jk.accelerate(function)(mask)) == jax.typeof(function(mask))
    assert_same(jk.accelerate(function)(mask), function(mask))


def test_explain_lists_the_replacements():
    assert [each.operation for each in jk.explain(jk.accelerate(layer), *inputs(), target="h100")] == [
        "ragged_dot",
        "top_k",
    ]
    assert not jk.explain(layer, *inputs(), target="h100")


def test_all_else_passes_through():
    def kernel(x, out):
        out[...] = lax.top_k(x[...], 2)[0]

    def function(x, scale, *, label):
        own = pallas.pallas_call(kernel, jax.ShapeDtypeStruct((16, 2), x.dtype), interpret=True)(x)
        called = jax.pure_callback(np.negative, x, x)
        return {
            "own": own * scale,
            "called": called,
            "label": label,
            "rough": lax.approx_max_k(x, 2, aggregate_to_topk=False),
        }

    x = data.normal((16, 32))
    got, wanted = (f(x, 2, label="text") for f in (jk.accelerate(function), function))
    assert got.pop("label") == wanted.pop("label")
    assert_same(got, wanted)
    assert calls(lambda x: jk.accelerate(function)(x, 2, label=None), x) == {"top_k": 1}


def test_an_inner_jit_compiles_once(caplog):
    function, given = jk.accelerate(jax.jit(layer)), inputs()
    function(*given)
    with jax.log_compiles():
        function(*given)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_on_a_mesh(double, kind):
    def function(x, rows):
        return lax.top_k(x @ rows.T, 2), lax.top_k(x, 3)

    given = data.normal((16, 32)), data.normal((200, 32), seed=1)
    with jax.set_mesh(mesh := mesh_of(kind)):
        placed = place(mesh, given, [P("x"), P()])
        got = jax.jit(jk.accelerate(function))(*placed)
    assert_same(got, function(*given))
    assert all(x.sharding.spec[0] == "x" for x in jax.tree.leaves(got))
    assert len(the_double.launches) >= 16


@pytest.mark.parametrize("dtype", ["float32", HALF])
def test_approx_min_k_ranks_nan_of_either_sign_last(backend, dtype):
    x = jnp.tile(np.array([3, np.nan, 1, -np.nan], np.float32).astype(dtype), (64, 1))
    values, indices = jk.accelerate(lambda x: lax.approx_min_k(x, 2))(x)
    assert (values.tolist(), indices.tolist()) == ([[1, 3]] * 64, [[2, 0]] * 64)


@pytest.fixture
def new_transformations():
    """JAX's next checkpoint and custom derivatives."""
    names = [name for name in ("jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3") if name in jax.config.values]
    before = {name: jax.config.values[name] for name in names}
    for name in names:
        jax.config.update(name, True)
    yield
    for name in names:
        jax.config.update(name, before[name])


@pytest.mark.parametrize("kind", ["checkpoint", "custom_vjp", "custom_jvp"])
def test_it_looks_inside_jaxs_new_transformations(new_transformations, kind):
    function = getattr(jax, kind)(layer)
    if kind == "custom_vjp":
        function.defvjp(with_vjp.fwd, with_vjp.bwd)
    if kind == "custom_jvp":
        function.defjvp(with_jvp.jvp)
    for transform in (lambda f: f, lambda f: jax.grad(loss(f), (0, 1))):
        ours = transform(jk.accelerate(function))
        assert {each.operation for each in jk.explain(ours, *inputs(), target="h100")} == {"ragged_dot", "top_k"}
        assert_same(jax.jit(ours)(*inputs()), transform(function)(*inputs()))
    assert sum(each.operation == "ragged_dot" for each in jk.explain(ours, *inputs(), target="h100")) >= 3


def test_our_policies_refuse_jaxs_new_checkpoint(new_transformations):
    with pytest.raises(NotImplementedError, match=r"jax_remat3.*save_only_these_names"):
        jax.checkpoint(layer, policy=jk.checkpoint_policies.dots_saveable)
