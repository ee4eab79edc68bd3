import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from tests.support import data
from tests.support import double as the_double
from tests.support.meshes import collectives, mesh_of, place
from tests.support.operations import assert_same, loss


@st.composite
def products(draw):
    """Two shapes, and any dimension numbers for them."""
    batch, k, m, n = (draw(st.lists(st.sampled_from([1, 3, 8]), max_size=2)) for _ in range(4))
    orders = [draw(st.permutations(range(len(batch + k + own)))) for own in (m, n)]
    shapes = [tuple((batch + k + own)[i] for i in order) for own, order in zip((m, n), orders, strict=True)]
    groups = range(len(batch), len(batch + k)), range(len(batch))
    return shapes, tuple(tuple(tuple(map(order.index, group)) for order in orders) for group in groups)


def wide(lhs, rhs, numbers):
    return lax.dot_general(lhs.astype("float32"), rhs.astype("float32"), numbers, "highest").astype(lhs.dtype)


@given(products())
def test_any_dimension_numbers(backend, product):
    (shapes, numbers), ours = product, functools.partial(jk.dot_general, implementation=backend.implementation)
    pair = [data.normal(shape, "bfloat16", seed) for seed, shape in enumerate(shapes)]

    def with_gradients(f, *pair):
        out, pull_back = jax.vjp(lambda *pair: f(*pair, numbers), *pair)
        return out, pull_back(data.normal(out.shape, "bfloat16", 2))

    assert_same(*(jax.jit(with_gradients, static_argnums=0)(f, *pair) for f in (ours, wide)))


@pytest.mark.parametrize(
    ("left", "right", "preferred"),
    [
        ("float32", "bfloat16", None),
        ("int8", "int8", "int32"),
        ("complex64", "complex64", None),
        ("bool", "bool", None),
    ],
)
def test_dtypes_are_those_of_lax(left, right, preferred):
    pair = (3 * data.normal((4, 8))).astype(left), (3 * data.normal((8, 2), seed=1)).astype(right)
    got, wanted = (f(*pair, (((1,), (0,)), ((), ())), None, preferred) for f in (jk.dot_general, lax.dot_general))
    assert got.dtype == wanted.dtype
    assert jnp.array_equal(got, wanted)


@pytest.mark.parametrize("real", ["bfloat16", "float16"])
def test_gradients_with_a_real_and_a_complex_operand(real):
    def gradients(f):
        return jax.grad(lambda a, b: abs(f(a, b, (((1,), (0,)), ((), ())))).sum(), (0, 1))(a, b)

    a, b = data.normal((4, 8), real), data.normal((8, 2), seed=1) + 1j * data.normal((8, 2), seed=2)
    for got, wanted in zip(gradients(jk.dot_general), gradients(lax.dot_general), strict=True):
        assert got.dtype == wanted.dtype
        assert jnp.allclose(got, wanted, atol=0.02)


def test_a_small_cotangent_of_float16_operands_survives(backend):
    a, b = data.normal((16, 64), "float16"), 2.0**12 * data.normal((64, 8), "float16", 1)

    def gradient(f):
        return jax.grad(lambda a: f("mk,kn->mn", a, b, preferred_element_type="float32").sum() * 2.0**-26)(a)

    assert_same(gradient(functools.partial(jk.einsum, implementation=backend.implementation)), gradient(jnp.einsum))


@pytest.mark.parametrize(
    ("subscripts", "is_kernel"),
    [
        ("btd,dhk->bthk", True),
        ("bthk,hkd->btd", True),
        ("btd,nd->btn", True),
        ("etd,edn->etn", True),
        ("bthk,khd->btd", False),
        ("bthk,bshk->bhts", False),
        ("btd,hdk->bthk", False),
    ],
)
def test_no_copy_is_added_in_either_pass(subscripts, is_kernel):
    types = [jax.ShapeDtypeStruct((16,) * len(own), "bfloat16") for own in subscripts.split("->")[0].split(",")]
    gradient = jax.value_and_grad(loss(functools.partial(jk.einsum, subscripts)), (0, 1))
    decisions = jk.explain(gradient, *types, target="h100")
    assert [isinstance(each.outcome, str) for each in decisions] == [not is_kernel] * 3
    assert not any(each.copies for each in decisions)
    assert is_kernel or "would need a copy of" in str(decisions)


@pytest.mark.parametrize(
    ("layer_in", "shape"),
    [
        (lambda nnx: functools.partial(nnx.Linear, 32, 24), (2, 5, 32)),
        (lambda nnx: functools.partial(nnx.LinearGeneral, (4, 8), (3, 8), axis=(-2, -1)), (2, 5, 4, 8)),
        (lambda nnx: functools.partial(nnx.Einsum, "btd,dhk->bthk", (32, 3, 8), (3, 8)), (2, 5, 32)),
    ],
    ids=["Linear", "LinearGeneral", "Einsum"],
)
def test_layers_of_flax_nnx(double, layer_in, shape):
    make = layer_in(nnx := pytest.importorskip("flax.nnx", exc_type=ImportError))  # flax may lag behind the newest jax.
    ours = {"einsum_op": jk.einsum} if make.func is nnx.Einsum else {"dot_general": jk.dot_general}
    x, step = data.normal(shape), nnx.value_and_grad(lambda layer, x: loss(layer)(x))
    assert_same(*(step(make(dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **own), x) for own in (ours, {})))
    assert len(the_double.launches) == 2


def test_dense_of_flax_linen(double):
    x, layers = (
        data.normal((2, 5, 32)),
        [linen.Dense(24, dtype="bfloat16", dot_general=f) for f in (jk.dot_general, None)],
    )
    parameters = layers[1].init(jax.random.key(0), x)
    assert_same(*(layer.apply(parameters, x) for layer in layers))
    assert len(the_double.launches) == 1


@pytest.mark.parametrize(
    ("specs", "out"),
    [
        ((P("x", None, "y"), P("y")), P("x")),
        ((P("x", None, "y"), P("y")), P("x", "y")),
        ((P("x", "y"), P()), P("x", "y")),
        ((P(None, None, None, "y"), P(None, "y", "x")), P(None, None, "x")),
    ],
    ids=str,
)
def test_out_sharding_sends_no_more_than_jnp(double, specs, out):
    pair = data.normal((4, 8, 4, 32), "bfloat16"), data.normal((4, 32, 16), "bfloat16")
    ours, theirs = (functools.partial(f, "bthk,hkd->btd", out_sharding=out) for f in (jk.einsum, jnp.einsum))
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        placed = place(mesh, pair, specs)
        assert jax.typeof(ours(*placed)) == jax.typeof(theirs(*placed))
        assert sum(size for _, size in collectives(ours, *placed)) <= sum(
            size for _, size in collectives(theirs, *placed)
        )
        assert_same(*(jax.jit(jax.value_and_grad(loss(f), (0, 1)))(*placed) for f in (ours, theirs)))
    assert the_double.launches


def test_a_checkpoint_policy_tells_batch_axes_apart():
    def count(subscripts):
        def layer(a):
            return jnp.sin(jk.einsum(subscripts, a, jnp.ones((2, 2, 2)))).sum()

        saving = jax.checkpoint(layer, policy=jk.checkpoint_policies.dots_with_no_batch_dims_saveable)
        return len(jk.explain(jax.value_and_grad(saving), jnp.ones((2, 2, 2))))

    assert (count("abk,kcd->abcd"), count("bmk,bkn->bmn")) == (2, 3)


def test_bad_input_is_refused():
    x = jnp.ones((2, 3))
    with pytest.raises(TypeError, match="contracting dimensions"):
        jk.dot_general(x, x, (((1,), (0,)), ((), ())))
    with pytest.raises(TypeError, match="rhs must be a JAX or NumPy array"):
        jk.dot_general(x, [1, 2, 3], (((1,), (0,)), ((), ())))
    with pytest.raises(ValueError, match="implementation must be"):
        jk.einsum("ij->i", x, implementation="fast")


def test_an_axis_may_be_a_bare_integer_and_the_order_unordered(backend):
    x, w = data.normal((8, 64), "bfloat16"), data.normal((16, 64), "bfloat16")
    ours = functools.partial(jk.dot_general, x, w, ((1, 1), ((), ())), implementation=backend.implementation)
    assert_same(ours(reduction_order="unordered"), lax.dot_general(x, w, (((1,), (1,)), ((), ()))))
    with pytest.raises(ValueError, match="reduction_order must be None or 'unordered'"):
        ours(reduction_order="sequential")
