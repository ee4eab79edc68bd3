import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from jax_kernels.kernels.loss.planning.arguments import ExpLogitsArguments
from jax_kernels.operations.loss import kept as loss_kept
from jax_kernels.operations.loss import launches as loss_launches
from jax_kernels.operations.loss import plain as loss_plain
from jax_kernels.runtime.launch import unflatten
from tests.support import data, loss_models, losses, oracle
from tests.support import double as the_double
from tests.support.losses import head, mostly_ignored
from tests.support.models import view
from tests.support.operations import assert_same, dot


def on(backend, transpose_table=False, **options):
    def loss(x, table, labels, weights):
        how = {"transpose_table": transpose_table, "implementation": backend.implementation, "precision": "highest"}
        table = table.mT if transpose_table else table
        return jk.linear_cross_entropy(x, table, labels, weights=weights, **how, **options)

    return loss


def with_gradients(loss, given, cotangent=1.0):
    def both(x, table, labels, weights):
        out, pull_back = jax.vjp(lambda x, table, weights: loss(x, table, labels, weights), x, table, weights)
        return out, *pull_back(jnp.broadcast_to(jnp.float32(cotangent), out.shape))

    return jax.jit(both)(*given)


def check(backend, given, cotangent=1.0, transpose_table=False, **options):
    loss, wanted = on(backend, transpose_table, **options), losses.exact(given, cotangent=cotangent, **options)
    got = with_gradients(loss, given, cotangent)
    assert [x.dtype for x in got] == ["float32", given.x.dtype, given.table.dtype, given.weights.dtype]
    losses.assert_near(got, wanted, given.x.dtype)
    losses.assert_near([jax.jit(lambda *given: loss(*given))(*given)], wanted, given.x.dtype)
    return got


def plain(x, table, labels, weights):
    each = -(jax.nn.log_softmax(dot(x, table.T)) * jax.nn.one_hot(labels, len(table))).sum(1)
    return (each * weights).sum() / (weights * (labels >= 0)).sum()


both_ways = pytest.mark.parametrize("reduction", ["mean", "none"])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("dtype", "options"), [("bfloat16", {}), ("float16", {"z_loss": 0.1}), ("bfloat16", {"soft_cap": 3.0})]
)
def test_the_loss_and_its_gradients(backend, reduction, dtype, options):
    cotangent = data.normal((40,), seed=5) if reduction == "none" else 3.0
    check(backend, head(dtype=dtype), cotangent, reduction=reduction, **options)


@pytest.mark.parametrize(("m", "n", "d"), [(9, 50257, 16), (130, 264, 72), (7, 13, 37), (1, 2, 8)])
@pytest.mark.parametrize("transposed", [False, True])
def test_layouts_and_sizes(backend, m, n, d, transposed):
    check(backend, head(m, n, d), transpose_table=transposed)


def test_the_weights_of_a_sum_may_have_either_sign(backend):
    check(backend, head()._replace(weights=data.normal((40,), seed=5)), reduction="sum")


def test_one_entry_is_certain(backend):
    assert not any(np.any(x) for x in with_gradients(on(backend), head(n=1)))


def test_no_vocabulary_needs_a_padded_copy():
    gradient = jax.grad(jk.linear_cross_entropy, (0, 1))
    assert not any(decision.copies for decision in jk.explain(gradient, *head(n=50257)[:3], target="h100"))
    assert "table (padded)" in str(jk.explain(gradient, *head(d=20)[:3], target="h100"))


@both_ways
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_huge_logits(backend, reduction, dtype):
    check(backend, head(dtype=dtype, scale=1e4), reduction=reduction)


@both_ways
@pytest.mark.parametrize(("dtype", "missed"), [("bfloat16", 1e-4), ("float16", 1e-4), ("bfloat16", 1e-9)])
def test_a_token_that_is_predicted_well_keeps_its_gradient(backend, reduction, dtype, missed):
    check(backend, losses.well_predicted(-np.log(missed), dtype), 2.0**12, reduction=reduction)


@both_ways
def test_an_ignored_token_may_hold_anything(backend, reduction):
    given = head()
    given.x[given.labels < 0], given.weights[given.labels < 0] = np.nan, np.inf
    assert not np.any(check(backend, given, reduction=reduction)[1][given.labels < 0])


@both_ways
def test_all_tokens_ignored(backend, reduction):
    given = head()._replace(labels=np.full(40, -1))
    assert not any(np.any(x) for x in with_gradients(on(backend, reduction=reduction), given))


@pytest.mark.parametrize("label", [300, 303, 2**31 - 1])
def test_a_label_past_the_table_gives_nan(backend, label):
    (given := head()).labels[3] = label
    np.testing.assert_array_equal(np.isnan(on(backend, reduction="none")(*given)), np.arange(40) == 3)
    assert np.isnan(on(backend)(*given))


@pytest.mark.parametrize("signs", ["mixed", "negative"])
def test_the_mean_divides_by_the_weights_magnitudes(backend, signs):
    given = head()
    centred = given.weights - given.weights[given.labels >= 0].mean()
    check(backend, given._replace(weights=centred if signs == "mixed" else -given.weights))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_label_past_the_table_with_no_weight_adds_nothing(backend, reduction):
    given, ignored = head(), head()
    given.labels[3], given.weights[3], ignored.labels[3] = 300, 0, -1
    got = with_gradients(on(backend, reduction=reduction), given)
    losses.assert_near(got, losses.exact(ignored, reduction), "bfloat16")


def test_a_label_past_the_table_that_is_sliced_away_adds_nothing(backend):
    given, ignored = head(), head()
    given.labels[-1], ignored.labels[-1] = 300, -1
    got = with_gradients(lambda *given: on(backend, reduction="none")(*given)[:-1].sum(), given)
    losses.assert_near(got, losses.exact(ignored, "sum"), "bfloat16")


def test_a_float16_gradient_that_underflows_is_not_nan(backend):
    got = with_gradients(on(backend, reduction="none"), head(dtype="float16"), 2.0**-120)
    assert not any(np.any(gradient) for gradient in got[1:3])


@pytest.mark.parametrize("soft_cap", [1e-20, 1e20])
def test_the_extreme_caps(backend, soft_cap):
    given = head()
    losses.assert_near([on(backend, soft_cap=soft_cap)(*given)], losses.exact(given, soft_cap=soft_cap), "bfloat16")


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32"])
def test_labels_of_any_integer_dtype(xla, dtype):
    given = head()._replace(labels=np.arange(40, dtype=dtype) * 3)
    check(xla, given)


@both_ways
def test_float16_gradients_survive_loss_scaling(backend, reduction):
    """Before they are scaled, the gradients are far below the least float16."""
    given = head(dtype="float16")
    given = given._replace(weights=given.weights * np.float32(2.0**-30))
    check(backend, given, 2.0**36, reduction=reduction.replace("mean", "sum"))


@both_ways
@pytest.mark.parametrize("transposed", [False, True])
def test_in_blocks(backend, monkeypatch, reduction, transposed):
    monkeypatch.setattr(loss_launches, "SCRATCH_BYTES", 25_000)
    monkeypatch.setattr(loss_plain, "BLOCK_OF_LOGITS", 5000)
    monkeypatch.setattr(loss_plain, "BLOCK_OF_TABLE", 4000)
    jax.clear_caches()
    for dtype in ("bfloat16", "float16"):
        check(backend, head(53, 304, dtype=dtype), reduction=reduction, transpose_table=transposed)
    second = [jax.grad(lambda *given, f=f: jnp.square(jax.grad(f)(*given)).sum(), 1) for f in (on(backend), plain)]
    assert_same(*(jax.jit(f)(*head(53, 304)) for f in second))


@both_ways
@pytest.mark.parametrize(("scratch", "kept"), [(10**9, 10**9), (250_000, 0), (250_000, 320_000)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_ignored_tokens_are_skipped_and_exponentials_kept(backend, monkeypatch, dtype, reduction, scratch, kept):
    """One program serves all labels. All exponentials are kept, or none, or five eighths."""
    monkeypatch.setattr(loss_launches, "SCRATCH_BYTES", scratch)
    monkeypatch.setattr(loss_kept, "KEPT_BYTES", kept)
    jax.clear_caches()
    cotangent = data.normal((800,)) if reduction == "none" else 1.0
    both = jax.jit(lambda *given: with_gradients(on(backend, reduction=reduction), given, cotangent))
    for share in (0, 0.2, 0.75, 1):
        given = mostly_ignored(share, dtype=dtype)
        losses.assert_near(both(*given), losses.exact(given, cotangent=cotangent, reduction=reduction), dtype)


def counts_of_logits(monkeypatch):
    """A list that gets, for each launch that computes logits, for how many tokens it does."""
    counts, real = [], loss_models.loss_exp_logits

    def counting(static, slots):
        args = unflatten(ExpLogitsArguments, slots)
        counts.append(int(view(args.count, (1,), np.int32)[0]) if args.count else args.product.out.rows)
        real(static, slots)

    monkeypatch.setitem(the_double.KERNELS, "loss_exp_logits", counting)
    return counts


@pytest.mark.parametrize(("share", "kept", "most"), [(0.75, 0, 512), (0, 10**9, 928), (0, 320_000, 1340)])
def test_how_many_logits_are_computed(double, monkeypatch, share, kept, most):
    monkeypatch.setattr(loss_kept, "KEPT_BYTES", kept)
    jax.clear_caches()
    counts = counts_of_logits(monkeypatch)
    jax.block_until_ready(with_gradients(on(double, reduction="none"), mostly_ignored(share)))
    assert 0 < sum(counts) <= most


def test_exponentials_that_were_kept_for_other_tokens_are_not_used(backend):
    """The forward pass has two members' tokens at once, and each backward pass those of one."""
    given, loss = mostly_ignored(0.2, 1200), on(backend, reduction="none")
    x, labels, weights = (each.reshape(2, 600, *each.shape[1:]) for each in (given.x, given.labels, given.weights))
    pull_backs = jax.vmap(lambda x, *others: jax.vjp(lambda x: loss(x, given.table, *others), x)[1])(x, labels, weights)
    got = jax.lax.map(lambda pull_back: pull_back(jnp.ones(600))[0], pull_backs)
    assert oracle.error(got.reshape(given.x.shape), losses.exact(given, reduction="none")[1]) < 2**-7


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("rows", [None, "y"])
def test_exponentials_are_kept_on_a_mesh(double, axis_type, rows):
    given, mesh = mostly_ignored(0.2, 1200), jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2)
    with jax.set_mesh(mesh):
        placed = jax.device_put(tuple(given), (P("x"), P(rows), P("x"), P("x")))
        got = jax.jit(jax.grad(lambda *given: on(double, reduction="none")(*given).sum(), (0, 1)))(*placed)
    assert all(
        oracle.error(*pair) < 2**-7 for pair in zip(got, losses.exact(given, reduction="none")[1:], strict=False)
    )


@pytest.mark.parametrize(("reduction", "wanted", "products"), [("mean", (0, 1), 3), ("sum", 0, 2), ("none", (0, 1), 4)])
def test_the_number_of_products(double, reduction, wanted, products):
    loss = on(double, reduction=reduction)
    jax.block_until_ready(jax.jit(jax.value_and_grad(lambda *given: loss(*given).sum(), wanted))(*head()))
    assert sum(name in ("loss_exp_logits", "gemm") for name, *_ in the_double.launches) == products


@both_ways
@pytest.mark.parametrize("m", [1 << 14, 1 << 18])
def test_scratch_is_bounded(backend, reduction, m):
    n, d, loss = 128256, 4096, on(backend, reduction=reduction)
    types = map(jax.ShapeDtypeStruct, [(m, d), (n, d), (m,), (m,)], ["bfloat16", "bfloat16", "int32", "float32"])
    program = jax.jit(jax.value_and_grad(lambda *given: loss(*given).sum(), (0, 1))).lower(*types).compile()
    widened = 4 * (m + n) * d * (backend.target == the_double.TARGET)  # The CPU widens an array to gather from it.
    assert program.memory_analysis().temp_size_in_bytes < 2e9 + 4 * (m + n) * d + widened


def test_float32_and_mixed_dtypes_take_the_plain_version(xla):
    check(xla, given := head(dtype="float32"), soft_cap=3.0, z_loss=0.1)
    mixed = given._replace(x=given.x.astype("bfloat16"))
    check(xla, mixed)
    assert "bfloat16 and float32" in str(jk.explain(jk.linear_cross_entropy, *mixed[:3], target="h100"))


@pytest.mark.parametrize("shape", [(), (2, 3, 4), (0,), (3, 0)])
def test_any_leading_shape(backend, shape):
    count = int(np.prod(shape))
    given = head(count)
    x, labels = given.x.reshape(*shape, 32), given.labels.reshape(shape)
    wanted = losses.exact(given._replace(weights=np.ones(count)))
    loss = functools.partial(jk.linear_cross_entropy, implementation=backend.implementation if count else None)
    value, (of_x, of_table) = jax.value_and_grad(loss, (0, 1))(x, given.table, labels)
    losses.assert_near([value, of_x.reshape(count, 32), of_table], wanted, "bfloat16")
    assert loss(x, given.table, labels, reduction="none").shape == shape


def test_weights_broadcast_and_may_be_a_mask(xla):
    x, table, labels, _ = head()
    mask, loss = np.array([[True], [False]]), on(xla)
    got = loss(x.reshape(2, 20, -1), table, labels.reshape(2, 20), mask)
    assert oracle.error(got, loss(x[:20], table, labels[:20], None)) < 1e-6


@pytest.mark.parametrize("axes", [(0, None, 0, 0), (None, 0, None, None), (None, None, 0, None), (0, 0, 0, 0)], ids=str)
def test_the_mean_under_vmap_and_grad_in_either_order(backend, axes):
    pairs = zip(head(), head(seed=3), axes, strict=True)
    inputs = [x if axis is None else np.stack([x, other]) for x, other, axis in pairs]

    def transformed(f):
        outer = jax.grad(lambda *given: jax.vmap(f, axes)(*given) @ jnp.array([1.0, -3.0]), (0, 1, 3))
        return outer(*inputs), jax.vmap(jax.value_and_grad(f, (0, 1, 3)), axes)(*inputs)

    assert_same(jax.jit(lambda: transformed(on(backend)))(), transformed(plain))


@pytest.mark.parametrize("argnums", [(0, 1, 3), (1,), (3,)], ids=str)
def test_the_mean_in_forward_mode(backend, argnums):
    given, tangents = head(), head(seed=3)

    def jvp(f):
        def of_some(*primals):
            return f(*(dict(enumerate(given)) | dict(zip(argnums, primals, strict=True))).values())

        return jax.jvp(jax.checkpoint(of_some), [given[i] for i in argnums], [tangents[i] for i in argnums])

    assert_same(jvp(on(backend)), jvp(plain))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": np.zeros(40, "float32")}, TypeError, "labels must hold integers, got float32"),
        ({"soft_cap": 1e39}, ValueError, "soft_cap must be finite in float32"),
        ({"soft_cap": 1e30}, ValueError, r"soft_cap must be positive, from 1e-20 to 1e\+20"),
        ({"z_loss": 1e39}, ValueError, "z_loss must be finite in float32"),
        ({"labels": np.zeros(40, "bool")}, TypeError, "labels must hold integers, got bool"),
        ({"labels": np.zeros((40, 1), "int32")}, ValueError, r"labels must have x's leading shape, \(40,\)"),
        ({"x": np.zeros((40, 32), "int32")}, TypeError, "x must hold real floating-point numbers"),
        ({"x": np.float32(1)}, ValueError, r"x must be \[..., d\]"),
        ({"table": np.zeros((32, 300), "float32")}, ValueError, r"table must be \[n, d\], where x has d = 32"),
        ({"table": np.zeros((0, 32), "float32")}, ValueError, "table must have from 1 to"),
        ({"transpose_table": True}, ValueError, r"table must be \[d, n\] with transpose_table"),
        ({"weights": np.ones(300, "float32")}, ValueError, "weights must have the shape of labels"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of 'none', 'sum', 'mean', got 'avg'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1, got 1.5"),
        ({"reduction": None}, ValueError, "reduction must be one of"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be positive"),
        ({"soft_cap": np.inf}, ValueError, "soft_cap must be finite"),
        ({"z_loss": np.ones(2)}, TypeError, "z_loss must be a number"),
    ],
)
def test_bad_input_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        jk.linear_cross_entropy(**head()._asdict() | changes)
