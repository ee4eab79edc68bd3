"""On 8 CPU devices, through the GPU's own lowering and launcher, with the compiled program's collectives."""

import dataclasses
import functools
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from tests.support import data, layers, losses, oracle, processes
from tests.support import double as the_double
from tests.support.meshes import collectives, mesh_of, place, row_specs
from tests.support.operations import OPERATIONS, assert_same, loss

every_operation = pytest.mark.parametrize("op", OPERATIONS.values(), ids=OPERATIONS.keys())
both_meshes = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


@pytest.mark.parametrize(("name", "op"), OPERATIONS.items(), ids=OPERATIONS.keys())
@both_meshes
def test_sharded_rows_need_no_collective(double, name, op, kind):
    inputs = place(mesh_of(kind), op.make(), row_specs(op))
    assert collectives(op.ours, *inputs) == collectives(op.on(double), *inputs) == []
    assert_same(jax.jit(op.on(double))(*inputs), op.plain(*op.make()))
    assert len(the_double.launches) >= 8
    the_double.launches.clear()
    assert_same(jax.jit(op.ours)(*inputs), op.plain(*op.make()))
    is_plain_product = name.endswith(("matmul", "dot_general"))
    assert len(the_double.launches) >= 8 or (kind == AxisType.Auto and is_plain_product)


@every_operation
def test_gradient_and_vmap_on_an_explicit_mesh(double, op):
    mesh, ours = mesh_of(AxisType.Explicit), op.on(double)
    wanted = jax.grad(loss(op.plain), op.floats)(*op.make())
    batches = [jnp.stack([x, x]) for x in op.make()]
    mapped = jax.vmap(op.plain)(*batches)
    with jax.set_mesh(mesh):
        assert_same(jax.jit(jax.grad(loss(ours), op.floats))(*place(mesh, op.make(), row_specs(op))), wanted)
        placed = place(mesh, batches, [P("x")] * len(batches))
        assert_same(jax.jit(jax.vmap(ours))(*placed), mapped)
        assert collectives(jax.vmap(ours), *placed) == []


@every_operation
def test_reduced_operands(double, op):
    mesh, others = mesh_of(AxisType.Explicit), [i for i in op.floats if i not in op.by_rows] or [0]
    specs = [P(reduced={"x"}) if i in others else P("x") if i in op.by_rows else P() for i in range(len(op.inputs))]
    wanted = jax.value_and_grad(loss(op.plain), op.floats)(*op.make())

    def ours(*inputs):
        return op.on(double)(*map(jax.reshard, inputs, specs))

    with jax.set_mesh(mesh):
        inputs = place(mesh, op.make(), [P()] * len(specs))
        assert_same(jax.jit(jax.value_and_grad(loss(ours), op.floats))(*inputs), wanted)


@pytest.mark.parametrize(
    "specs", [(P(), P()), (P(), P(None, None, "y")), (P("x"), P("y")), (P(None, "y"), P())], ids=str
)
def test_plain_ragged_dot_on_an_explicit_mesh(specs):
    op, mesh = OPERATIONS["ragged_dot"], mesh_of(AxisType.Explicit)
    wanted = jax.value_and_grad(loss(op.plain), op.floats)(*op.make())
    with jax.set_mesh(mesh):
        inputs = place(mesh, op.make(), [*specs, P()])
        assert_same(jax.jit(jax.value_and_grad(loss(op.ours), op.floats))(*inputs), wanted)


def test_ragged_dot_adds_its_bias_once_where_k_is_sharded(double):
    op, mesh = OPERATIONS["ragged_dot with an offset and a bias"], mesh_of(AxisType.Explicit)
    ours, wanted = op.on(double), jax.value_and_grad(loss(op.plain), op.floats)(*op.make())
    with jax.set_mesh(mesh):
        inputs = place(mesh, op.make(), [P("x", "y"), P(None, "y"), P(), P(), P()])
        assert_same(jax.jit(jax.value_and_grad(loss(ours), op.floats))(*inputs), wanted)
        assert ours(*inputs, out_sharding=P(None, "y")).sharding.spec == P(None, "y")


@pytest.mark.parametrize(
    ("tokens", "groups", "width", "summed"),
    [("x", None, None, 0), ("x", "y", None, 8), (None, None, "y", 16), (None, "x", "y", 16)],
)
@pytest.mark.parametrize("implementation", ["cute", "xla"])
def test_moe_sums_once_over_experts_and_width(double, tokens, groups, width, summed, implementation):
    given, mesh = layers.layer(layers.routing(16, 3, 10) - 1, 8, n=32), mesh_of(AxisType.Explicit)
    specs = [*[P(tokens)] * 3, *[P(groups, None, width)] * 2, P(groups, width), P(tokens)]

    def moe(x, experts, weights, gate, up, w_out):
        return jk.moe(x, experts, weights, (gate, up), w_out, implementation=implementation)

    @jax.jit
    def with_gradients(x, experts, *others):
        out, pull_back = jax.vjp(lambda x, *floats: moe(x, experts, *floats), x, *others[:-1])
        return out, *pull_back(others[-1])

    arrays = *given[:3], *jnp.split(given.w_in, 2, 2), given.w_out, layers.cotangent(given)
    with jax.set_mesh(mesh):
        inputs = place(mesh, arrays, specs)
        assert collectives(moe, *inputs[:-1]) == [("all-reduce", summed * 40)] * bool(summed)
        *got, of_gate, of_up, of_out = jax.device_get(with_gradients(*inputs))
    got = *got, np.concatenate([of_gate, of_up], 2), of_out
    layers.assert_near(got, layers.exact(given, arrays[-1]), "bfloat16")


def test_moe_with_experts_sharded_by_hand_or_one_matrix_sharded_by_width(double):
    op = OPERATIONS["moe"]

    def local(x, experts, *others):
        return jax.lax.psum(op.on(double)(x, experts - jax.lax.axis_index("y"), *others), "y")

    specs, wanted = (*[P("x")] * 3, P("y"), P("y")), jax.value_and_grad(loss(op.plain), op.floats)(*op.make())
    mapped = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=P("x"))
    assert_same(jax.jit(jax.value_and_grad(loss(mapped), op.floats))(*op.make()), wanted)
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        inputs = place(mesh, op.make(), [*specs[:3], P(None, None, "y"), P(None, "y")])
        assert_same(jax.jit(jax.value_and_grad(loss(op.on(double)), op.floats))(*inputs), wanted)


@pytest.mark.parametrize(
    ("tokens", "table", "moved"),
    [
        ("x", P(), 1 + 1),
        (None, P("y"), 1 + 5 * 40),
        ("x", P("y"), 1 + 1 + 5 * 20),
        ("x", P(None, "x"), 1 + 1 + 300 * 32),
    ],
    ids=["tokens", "vocabulary", "both", "FSDP"],
)
@pytest.mark.parametrize("implementation", ["cute", "xla"])
def test_the_loss_sends_only_a_few_numbers_for_each_token(double, tokens, table, moved, implementation):
    given, mesh = losses.head(), mesh_of(AxisType.Explicit)

    def mean(x, table, labels, weights):
        return jk.linear_cross_entropy(x, table, labels, weights=weights, z_loss=0.1, implementation=implementation)

    both = jax.jit(jax.value_and_grad(mean, (0, 1, 3)))
    with jax.set_mesh(mesh):
        inputs = place(mesh, given, [P(tokens), table, P(tokens), P(tokens)])
        assert sum(size for _, size in collectives(mean, *inputs)) <= moved
        assert table != P() or sum(size for _, size in collectives(both, *inputs)) <= given.table.size + 3
        value, gradients = jax.device_get(both(*inputs))
    losses.assert_near([value, *gradients], losses.exact(given, z_loss=0.1), "bfloat16", roundings=2)


@pytest.mark.parametrize("name", ["moe", "linear_cross_entropy", "matmul", "matmul_top_k"])
def test_a_mesh_axis_of_one_device(double, name):
    op, mesh = OPERATIONS[name], jax.make_mesh((2, 1), ("x", "y"), devices=jax.devices("cpu")[:2])
    specs = [P("x") if i in op.by_rows else P("y") for i in range(len(op.inputs))]
    wanted = jax.value_and_grad(loss(op.plain), op.floats)(*op.make())
    with jax.set_mesh(mesh):
        assert_same(jax.jit(jax.value_and_grad(loss(op.on(double)), op.floats))(*place(mesh, op.make(), specs)), wanted)


@pytest.mark.parametrize("name", ["top_k with lengths", "fused matmul", "moe", "knn", "linear_cross_entropy"])
@pytest.mark.parametrize("outer", ["vmap", "shard_map"])
def test_gradients_where_an_outer_map_has_one_explicit_axis(double, name, outer):
    op, mesh = OPERATIONS[name], jax.make_mesh((2, 2, 2), ("x", "y", "unused"), devices=jax.devices("cpu"))
    axes = tuple(0 if i in op.by_rows else None for i in range(len(op.inputs)))
    inputs = [x if axis is None else x.reshape(2, -1, *x.shape[1:]) for x, axis in zip(op.make(), axes, strict=True)]
    wanted = jax.grad(loss(jax.vmap(op.plain, axes)), op.floats)(*inputs)
    with jax.set_mesh(mesh):
        ours, specs = jax.vmap(op.on(double), axes), [P() if axis is None else P("x") for axis in axes]
        if outer == "shard_map":
            ours = jax.shard_map(ours, in_specs=tuple(specs), out_specs=P("x"), axis_names={"x"})
        placed = place(mesh, inputs, [P() if axis is None else P("x", "y") for axis in axes])
        assert_same(jax.jit(jax.grad(loss(ours), op.floats))(*placed), wanted)


def test_a_sum_of_bfloat16_over_only_some_mesh_axes(double):
    op, mesh = OPERATIONS["dot_general"], mesh_of(AxisType.Explicit)
    ours, plain = (jax.value_and_grad(loss(f), op.floats) for f in (op.on(double), op.plain))
    wanted = plain(*op.make())
    with jax.set_mesh(mesh):
        assert_same(jax.jit(ours)(*place(mesh, op.make(), [P(), P(None, "x")])), wanted)


@every_operation
def test_shard_map_with_its_checks_on(double, op):
    if not op.is_separable:
        plain = jax.vmap(op.plain, (0, *[None] * (len(op.inputs) - 1)))
        op = dataclasses.replace(op, plain=lambda x, *rest: plain(x.reshape(8, 2, -1), *rest).reshape(16, -1))
    mapped = jax.shard_map(
        op.on(double), mesh=mesh_of(AxisType.Auto), in_specs=tuple(row_specs(op)), out_specs=P(("x", "y"))
    )
    assert_same(jax.jit(mapped)(*op.make()), op.plain(*op.make()))
    assert_same(jax.jit(jax.grad(loss(mapped), op.floats))(*op.make()), jax.grad(loss(op.plain), op.floats)(*op.make()))
    assert collectives(mapped, *place(mesh_of(AxisType.Auto), op.make(), row_specs(op))) == []


@both_meshes
@pytest.mark.parametrize("spec", [P(None, ("x", "y")), P("x", "y")], ids=str)
@pytest.mark.parametrize(("limited", "largest"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("implementation", ["cute", "xla"])
def test_top_k_along_a_sharded_axis_moves_only_candidates(double, kind, spec, limited, largest, implementation):
    x, k = data.awkward_rows(4096, "float32")[1:], 20
    lengths = data.with_lengths(x, k)[1] + 512 * (limited and largest) * (jnp.arange(12) == 7) if limited else None
    select = functools.partial(
        jk.top_k, k=k, largest=largest, lengths=lengths, fill_index=-7, implementation=implementation
    )
    (placed,) = place(mesh_of(kind), [x], [spec])
    oracle.assert_selects(jax.jit(select)(placed), oracle.top_k(x, k, -1, largest, lengths, -7))
    assert 0 < max(size for _, size in collectives(select, placed)) <= 2 * 12 * 8 * k


def test_k_above_a_shards_length_and_its_gradient(double):
    x, mesh = data.normal((4, 64)), mesh_of(AxisType.Explicit)
    select = functools.partial(jk.top_k, k=30, axis=0)
    wanted = jax.grad(loss(select))(x.T)
    with jax.set_mesh(mesh):
        (placed,) = place(mesh, [x.T], [P(("x", "y"))])
        oracle.assert_selects(select(placed), oracle.top_k(x.T, 30, 0))
        assert_same(jax.grad(loss(select))(placed), wanted)


@pytest.mark.parametrize(
    ("a_spec", "b_spec", "out_spec"),
    [
        (P("x"), P(None, "y"), P("x", "y")),
        (P(), P(None, "y"), P(None, "y")),
        (P("x", "y"), P("y"), P("x", None)),
        (P("x"), P("x"), P("x", None)),
        (P(), P("y"), P(None, None)),
    ],
    ids=["m and n", "n", "m and k", "m, and the weights' k", "the weights' k"],
)
def test_products_communicate_no_more_than_jnp(double, a_spec, b_spec, out_spec):
    mesh, (_, b, bias, *_) = mesh_of(AxisType.Explicit), OPERATIONS["fused matmul"].make()
    a = data.normal((512 if a_spec else 8, 64), "bfloat16")
    ours = functools.partial(jk.matmul, bias=bias, activation="relu", implementation="cute")
    with jax.set_mesh(mesh):
        placed = place(mesh, [a, b], [a_spec, b_spec])
        got = jax.jit(ours)(*placed)
        theirs = collectives(functools.partial(jnp.matmul, out_sharding=out_spec), *placed)
        assert sum(size for _, size in collectives(ours, *placed)) <= sum(size for _, size in theirs)
        gated = jk.gated_matmul(*placed, placed[1], implementation="cute")
    assert got.sharding.is_equivalent_to(NamedSharding(mesh, out_spec), 2)
    oracle.assert_rounded_once(got, oracle.matmul(a, b, bias=bias, activation="relu"))
    oracle.assert_rounded_once(gated, oracle.matmul(a, b, up=b, activation="silu"), 1e-5)


def test_a_sharded_database_sends_only_candidates(double):
    op, mesh = OPERATIONS["matmul_top_k"], mesh_of(AxisType.Explicit)
    placed = place(mesh, op.make(), [P("x"), P("y"), P("y")])
    assert_same(jax.jit(op.on(double))(*placed), op.plain(*op.make()))
    assert 0 < sum(size for _, size in collectives(op.on(double), *placed)) <= 2 * 8 * 4 * 2


@pytest.mark.parametrize("specs", [(P("x"), P(None, None, "y")), (P(None, "y"), P(None, "y")), (P(), P("y"))], ids=str)
def test_ragged_dot_with_split_weights(double, specs):
    op, mesh = OPERATIONS["ragged_dot"], mesh_of(AxisType.Explicit)
    wanted = jax.value_and_grad(loss(op.plain), (0, 1))(*op.make())
    with jax.set_mesh(mesh):
        assert_same(jax.value_and_grad(loss(op.on(double)), (0, 1))(*place(mesh, op.make(), [*specs, P()])), wanted)


HOST = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
address = "127.0.0.1:" + sys.argv[1]
jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
import jax_kernels as jk
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from jax_kernels.jax import scope
from tests.support import data, double, layers, meshes, oracle
double.install()
x, w = data.awkward_rows(1024, "float32"), data.normal((1024, 16), "bfloat16")
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("n",), (kind,))
    place = lambda x, *spec: jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), x.__getitem__)
    whole = lambda f: jax.jit(f, out_shardings=NamedSharding(mesh, P()))
    with scope.targeting(double.TARGET):
        got = whole(lambda x: jk.top_k(x, 9, implementation="cute"))(place(x, None, "n"))
        oracle.assert_selects([part.addressable_data(0) for part in got], oracle.top_k(x, 9))
        multiply = whole(lambda a, b: jk.matmul(a, b, activation="relu", implementation="cute"))
        got = multiply(place(w.T, None, "n"), place(w, "n"))
        oracle.assert_rounded_once(got.addressable_data(0), oracle.matmul(w.T, w, activation="relu"))
        layer = layers.layer(layers.routing(16, 2, 8), 8)
        placed = [place(np.asarray(each), *["n"][: each.ndim - 2]) for each in layer]
        assert [kind for kind, _ in meshes.collectives(jk.moe, *placed)] == ["all-reduce"]
        got = whole(jk.moe)(*placed).addressable_data(0)
        layers.assert_near([got], layers.exact(layer, layers.cotangent(layer))[:1], "bfloat16")
launches, layer = len(double.launches), layers.layer(layers.routing(4 * 160, 1, 2), 8, n=96)
g = layers.cotangent(layer)
def step(x, experts, weights, w_in, w_out, g):
    out, pull_back = jax.vjp(lambda x, *floats: jk.moe(x, experts, *floats), x, weights, w_in, w_out)
    return out, *pull_back(g)
for kind in (AxisType.Auto, AxisType.Explicit):  # Every token goes to the first device, in several rounds and passes.
    mesh = jax.make_mesh((4,), ("n",), (kind,))
    with scope.targeting(double.TARGET), jax.set_mesh(mesh):
        placed = [place(np.asarray(each), "n") for each in (*layer, g)]
        assert {kind for kind, _ in meshes.collectives(step, *placed)} == {"all-to-all", "all-reduce"}
        got = [each.addressable_data(0) for each in whole(step)(*placed)]
    layers.assert_near(got, layers.exact(layer, g), "bfloat16")
print(launches)
"""


def test_two_hosts(double):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # With these two seeds, a set of the mesh's axes has another order on each host.
    hosts = [processes.start(HOST, port, rank, PYTHONHASHSEED=rank) for rank in range(2)]
    try:
        assert [processes.finish(host).splitlines()[-1] for host in hosts] == ["24", "24"]
    finally:
        for host in hosts:
            host.kill()
