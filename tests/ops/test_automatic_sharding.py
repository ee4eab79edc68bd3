"""Where XLA decides the shardings: on 8 CPU devices, through the GPU's own lowering and launcher."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from jax_kernels.runtime.cache import kernel_cache
from tests.support import data, layers, losses, oracle, processes
from tests.support import double as the_double
from tests.support.meshes import collectives, mesh_of, place, row_specs
from tests.support.operations import OPERATIONS, assert_same, loss

AUTO = AxisType.Auto
X, Y, XY = P("x"), P("y"), P(("x", "y"))


def _moe(x, experts, weights, gate, up, w_out):
    return jk.moe(x, experts, weights, (gate, up), w_out)


def _layer():
    x, experts, weights, w_in, w_out = layers.layer(layers.routing(64, 3, 10) - 1, 8, d=64, n=32)
    return x, experts, weights, *jnp.split(w_in, 2, 2), w_out


def _quantized_matrices():
    return [jk.quantize(w.mT, "int8") for w in _layer()[3:]]


def _quantized_moe(x, experts, weights, *leaves):
    gate, up, w_out = jax.tree.unflatten(jax.tree.structure(_quantized_matrices()), leaves)
    return jk.moe(x, experts, weights, (gate, up), w_out, transpose_w=True)


def _int4(a, *leaves):
    return jk.matmul(a, jax.tree.unflatten(jax.tree.structure(_weight()), leaves), transpose_b=True)


def _weight():
    return jk.quantize(data.normal((64, 1024)), "int4", block=(1, 128))


def _ragged():
    return data.normal((256, 64), "bfloat16"), data.normal((4, 64, 128), "bfloat16"), np.array([70, 0, 1, 180])


def _each(x, table, labels, weights):
    return jk.linear_cross_entropy(x, table, labels, weights=weights, reduction="none", soft_cap=9.0)


def _mean(x, table, labels, weights):
    return jk.linear_cross_entropy(x, table, labels, weights=weights, z_loss=0.1)


def _search(name):
    return OPERATIONS[name].ours, OPERATIONS[name].make


# A function, its inputs, those that get gradients, and their specs in each kind of parallelism.
LOSS_SPECS = {
    "data": [XY, P(), XY, XY],
    "FSDP": [X, X, X, X],
    "tensor": [X, Y, X, X],
    "tensor alone": [P(), Y, P(), P()],
}
PROGRAMS = {
    "moe": (
        _moe,
        _layer,
        (0, 2, 3, 4, 5),
        {
            "data": [XY, XY, XY, P(), P(), P()],
            "FSDP": [X, X, X, P(None, "x"), P(None, "x"), P(None, None, "x")],
            "FSDP by experts": [X, X, X, X, X, X],
            "tensor": [X, X, X, P(None, None, "y"), P(None, None, "y"), P(None, "y")],
            "expert": [X, X, X, Y, Y, Y],
            "expert and tensor": [P(), P(), P(), P("x", None, "y"), P("x", None, "y"), P("x", "y")],
        },
    ),
    "quantised moe": (
        _quantized_moe,
        lambda: [*_layer()[:3], *jax.tree.leaves(_quantized_matrices())],
        (0, 2),
        {
            "data": [XY, XY, XY, *[P()] * 6],
            "FSDP by experts": [X] * 9,
            "tensor": [X, X, X, *[P(None, "y")] * 4, P(None, None, "y"), P()],
            "expert": [X, X, X, *[Y] * 6],
        },
    ),
    "ragged_dot": (
        jk.ragged_dot,
        _ragged,
        (0, 1),
        {
            "data": [XY, P(), P()],
            "FSDP": [X, P(None, "x"), P()],
            "FSDP by columns": [X, P(None, None, "x"), P()],
            "columns": [X, P(None, None, "y"), P()],
            "rows": [P("x", "y"), P(None, "y"), P()],
        },
    ),
    "each loss": (_each, losses.head, (0, 1, 3), LOSS_SPECS),
    "mean loss": (_mean, losses.head, (0, 1, 3), LOSS_SPECS),
    "int4": (
        _int4,
        lambda: [data.normal((16, 1024), "bfloat16"), *jax.tree.leaves(_weight())],
        (0,),
        {"data": [XY, P(), P()], "columns": [X, Y, Y], "rows": [P("x", "y"), P(None, "y"), P(None, "y")]},
    ),
    "int8": (
        lambda a, b, scales: jk.matmul(a, b, b_scale=scales, transpose_b=True),
        lambda: [data.normal((16, 256), "bfloat16"), (9 * data.normal((64, 256))).astype("int8"), data.normal((64,))],
        (0,),
        {"columns": [X, Y, Y]},
    ),
    "matmul_top_k": (*_search("matmul_top_k"), (), {"database": [X, Y, Y], "one axis": [XY, XY, XY]}),
    "knn": (*_search("knn"), (), {"database": [X, Y, P("x", "y")], "one axis": [X, X, P(None, "x")]}),
    "knn's gradients": (*_search("knn"), (0, 1), {"data": [XY, P(), XY], "database": [X, Y, P("x", "y")]}),
}


def sent(function, *inputs):
    return sum(size for _, size in collectives(function, *inputs))


@pytest.mark.parametrize(("name", "way"), [(name, way) for name, row in PROGRAMS.items() for way in row[3]])
def test_no_more_is_sent_than_on_an_explicit_mesh(double, name, way, monkeypatch):
    # Only an explicit mesh sends the tokens to the experts, so the comparison is with one that gathers the experts.
    monkeypatch.setattr("jax_kernels.jax.expert_parallel.on_explicit_mesh", lambda *arguments: None)
    function, make, floats, ways = PROGRAMS[name]
    inputs, amounts = make(), {}

    def step(*inputs):
        return jax.value_and_grad(loss(function), floats)(*inputs) if floats else function(*inputs)

    wanted = jax.jit(step)(*inputs)
    for kind in (AxisType.Explicit, AUTO):
        with jax.set_mesh(mesh := mesh_of(kind)):
            placed = place(mesh, inputs, ways[way])
            whole = jax.jit(step, out_shardings=(P(), tuple(ways[way][i] for i in floats))) if floats else jax.jit(step)
            amounts[kind] = sent(whole, *placed)
            if kind == AUTO:
                the_double.launches.clear()
                assert_same(jax.device_get(whole(*placed)), wanted)
    assert len(the_double.launches) >= 8
    assert amounts[AUTO] <= amounts[AxisType.Explicit]


SEARCHES = {
    "product": lambda queries, rows: jk.matmul_top_k(queries, rows, 7),
    "filtered": lambda queries, rows: jk.matmul_top_k(queries, rows, 7, bias=jnp.where(rows[:, 0] > 2, 1, -jnp.inf)),
    "l2": lambda queries, rows: jk.knn(queries, rows, 7),
    "quantised": lambda queries, rows: jk.knn(queries, rows, 7, metric="cosine"),
}


@pytest.mark.parametrize("spec", [P(), X, XY], ids=str)
@pytest.mark.parametrize("name", SEARCHES)
def test_the_gradients_of_a_search_send_no_rows_of_the_database(double, name, spec):
    step, amounts = jax.jit(jax.value_and_grad(loss(SEARCHES[name]), 0 if name == "quantised" else (0, 1))), {}
    for n in (200, 1000):
        queries, rows = data.normal((8, 6, 16), "bfloat16"), data.normal((n, 16), "bfloat16", seed=1)
        inputs = queries, jk.quantize(rows, "int8") if name == "quantised" else rows
        amounts[n] = sent(step, *(placed := place(mesh_of(AUTO), inputs, [spec, XY])))
    assert amounts[1000] - amounts[200] <= (800 if name == "filtered" else 0)  # XLA may gather a bias.
    assert_same(step(*placed), step(*inputs))


def test_layers_under_scan_send_no_pre_activations(double):
    x, experts, weights, *matrices = _layer()

    def model(x, *stacks):
        return jax.lax.scan(lambda x, own: (x + _moe(x, experts, weights, *own), None), x, stacks)[0]

    inputs, gradient = [x, *(jnp.stack([w, w / 2]) for w in matrices)], jax.grad(loss(model), (0, 1, 2, 3))
    placed = place(mesh_of(AUTO), inputs, [P(), *[P(None, "y")] * 3])
    assert collectives(gradient, *placed) == [("all-reduce", x.size)] * 2
    assert_same(jax.jit(gradient)(*placed), jax.jit(gradient)(*inputs))


@pytest.mark.parametrize("name", ["moe", "ragged_dot", "mean loss"])
def test_forward_mode(double, name):
    function, make, _, ways = PROGRAMS[name]

    def moved(x, *others):
        return jax.jvp(lambda x: function(x, *others), [x], [x])

    placed = place(mesh_of(AUTO), make(), list(ways.values())[-1])
    assert_same(jax.jit(moved)(*placed), jax.jit(moved)(*make()))


@pytest.mark.skipif("jax_use_shardy_partitioner" not in jax.config.values, reason="this jax has no GSPMD")
def test_with_gspmd(double):
    placed = place(mesh_of(AUTO), _layer(), PROGRAMS["moe"][3]["expert"])
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        assert collectives(_moe, *placed) == [("all-reduce", placed[0].size // 2)]
        assert_same(jax.jit(_moe)(*placed), _moe(*_layer()))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.parametrize("outer", ["shard_map", "explicit"])
@pytest.mark.parametrize("order", ["pxy", "xpy", "yxp"])
def test_inside_a_partly_manual_shard_map(double, outer, order):
    kinds = [AxisType.Explicit if axis == "p" and outer == "explicit" else AUTO for axis in order]
    mesh, inputs = jax.make_mesh((2, 2, 2), tuple(order), tuple(kinds), devices=jax.devices("cpu")), _layer()
    manual, specs = (*[P("p")] * 3, *[P()] * 3), [*[P(("p", "y"))] * 3, X, X, X]
    mapped = jax.shard_map(_moe, mesh=mesh, in_specs=manual, out_specs=P("p"), axis_names={"p"})
    mapped = mapped if outer == "shard_map" else _moe
    wanted = jax.value_and_grad(loss(_moe), (0, 3, 5))(*inputs)
    with jax.set_mesh(mesh):
        placed = place(mesh, inputs, specs)
        assert collectives(mapped, *placed) == [("all-reduce", inputs[0].size // 4)]
        the_double.launches.clear()
        assert_same(jax.device_get(jax.jit(jax.value_and_grad(loss(mapped), (0, 3, 5)))(*placed)), wanted)
    assert sum(name == "moe_route" for name, *_ in the_double.launches) >= 8


def test_an_eager_gradient_on_explicit_and_automatic_axes(double):
    mesh = jax.make_mesh((2, 4), ("x", "y"), (AxisType.Explicit, AUTO), devices=jax.devices("cpu"))
    op = OPERATIONS["matmul"]
    wanted = jax.value_and_grad(loss(op.plain))(*op.make())
    with jax.set_mesh(mesh):
        assert_same(jax.value_and_grad(loss(op.on(double)))(*place(mesh, op.make(), [X, P(None, "y")])), wanted)


def test_top_k_with_both_axes_sharded_inside_a_partly_manual_shard_map(double):
    mesh = jax.make_mesh((2, 2, 2), ("p", "x", "y"), (AUTO,) * 3, devices=jax.devices("cpu"))
    x, select = data.normal((16, 512)), functools.partial(jk.top_k, k=3, implementation="cute")
    mapped = jax.shard_map(select, mesh=mesh, in_specs=P("p"), out_specs=P("p"), axis_names={"p"})
    with jax.set_mesh(mesh):
        (placed,) = place(mesh, [x], [P(("p", "x"), "y")])
        oracle.assert_selects(jax.jit(mapped)(placed), oracle.top_k(x, 3))
        assert 0 < sent(mapped, placed) <= 2 * 4 * 2 * 3


@pytest.mark.parametrize("shape", [(2, 3), (3, 2), (6, 1)], ids=str)
def test_meshes_of_any_shape_and_order_of_devices(double, shape):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[4, 0, 3, 1, 5, 2]].reshape(shape), ("x", "y"))
    given = losses.head(36)
    placed = place(mesh, given, [Y, X, Y, Y])
    assert sent(_each, *placed) <= (shape[0] + 1) * 36 // shape[1]
    assert_same(jax.jit(_each)(*placed), _each(*given))


def test_a_part_of_a_mesh_axis_and_rows_that_do_not_divide(double):
    lhs, rhs, sizes = _ragged()
    placed = place(mesh := mesh_of(AUTO), [lhs, rhs, sizes], [Y, P(), P()])

    def halves(lhs, rhs, sizes):
        return jax.vmap(jk.ragged_dot, (0, None, None))(lhs.reshape(2, 128, -1), rhs, sizes).reshape(256, -1)

    def uneven(lhs, rhs, sizes):
        return jk.ragged_dot(jax.lax.with_sharding_constraint(lhs[:253], NamedSharding(mesh, Y)), rhs, sizes)

    assert collectives(halves, *placed) == []
    assert_same(jax.jit(halves)(*placed), halves(lhs, rhs, sizes))
    assert_same(jax.jit(uneven)(*placed), jk.ragged_dot(lhs[:253], rhs, sizes))


@pytest.mark.parametrize(("dtype", "implementation"), [("float32", "xla"), ("int8", None), ("bfloat16", None)])
@pytest.mark.parametrize("k", [1, 7])
@pytest.mark.filterwarnings("ignore::jax_kernels.FallbackWarning")
def test_selections_on_sharded_rows_send_nothing_on_any_path(double, dtype, implementation, k):
    x, lengths = (9 * data.normal((16, 300))).astype(dtype), np.arange(16) * 21
    placed = place(mesh_of(AUTO), [x, lengths], [XY, XY])

    def select(x, lengths):
        drawn = jk.sample(jax.random.key(0), x.astype("float32"), top_p=0.9, implementation=implementation)
        return jk.top_k(x, k, lengths=lengths, implementation=implementation), drawn.tokens

    assert collectives(select, *placed) == []
    best, tokens = jax.jit(select)(*placed)
    oracle.assert_selects(best, oracle.top_k(x, k, -1, True, lengths))
    np.testing.assert_array_equal(tokens, select(x, lengths)[1])


def test_plain_products_stay_with_xla_unless_a_kernel_is_demanded(double):
    a, b = data.normal((8, 16, 64), "bfloat16"), data.normal((64, 128), "bfloat16")
    placed = place(mesh_of(AUTO), [a, b], [XY, P()])
    assert "XLA: XLA partitions this over 8 devices" in str(jk.explain(jk.matmul, *placed))
    with pytest.raises(ValueError, match="shard_map"):
        jax.export.export(jax.jit(functools.partial(jk.matmul, implementation="cute")))(*placed)

    def layer(a, b, implementation="cute"):
        return jk.gated_matmul(a, b, b / 2, implementation=implementation)

    gradient = jax.grad(loss(layer), (0, 1))
    assert {kind for kind, _ in collectives(gradient, *placed)} == {"all-reduce"}
    assert_same(
        jax.jit(gradient)(*placed), jax.grad(loss(functools.partial(layer, implementation="xla")), (0, 1))(a, b)
    )
    assert len(the_double.launches) >= 8 * 3


def test_a_demand_that_cannot_be_met_fails_when_the_program_is_compiled(double):
    lhs, rhs, sizes = place(mesh_of(AUTO), _ragged(), [X, P(), P()])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)ragged_dot has no kernel for this call.*float32"):
        jk.ragged_dot(lhs, rhs.astype("float32"), sizes, implementation="cute")


def test_explain_and_precompile_see_each_devices_part(compiler, cache_dir):
    mesh, specs = mesh_of(AUTO), [X, P(None, None, "y"), P()]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in place(mesh, _ragged(), specs)]
    (decision,) = jk.explain(jk.ragged_dot, *types, target="h100")
    assert str(decision).startswith("ragged_dot(bfloat16[128,64], bfloat16[4,64,32], int32[4], int32[]) -> kernel")
    assert not kernel_cache.is_stored(*decision.outcome.kernel)
    jk.precompile(jk.ragged_dot, *types)
    assert kernel_cache.is_stored(*decision.outcome.kernel)


@pytest.mark.parametrize("name", ["ragged_dot", "top_k"])
@pytest.mark.filterwarnings("ignore::jax_kernels.FallbackWarning")
def test_an_export_holds_no_callback(double, name):
    op = OPERATIONS[name]
    placed = place(mesh_of(AUTO), op.make(), row_specs(op))
    exported = jax.export.export(jax.jit(op.ours), disabled_checks=jk.EXPORT_CHECKS)(*placed)
    assert "CustomSPMDPartitioning" not in exported.mlir_module()
    assert_same(exported.call(*placed), op.plain(*op.make()))


@pytest.mark.parametrize("kind", [AUTO, AxisType.Explicit], ids=str)
@pytest.mark.filterwarnings("ignore::jax_kernels.FallbackWarning")
def test_a_mesh_without_devices(double, kind):
    mesh, specs = mesh_of(kind), [X, P(), P()]
    placed = place(mesh, _ragged(), specs)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh.abstract_mesh, spec))
        for x, spec in zip(placed, specs, strict=True)
    ]
    assert ("-> undecided: " in str(jk.explain(jk.ragged_dot, *types))) == (kind == AUTO)
    if kind == AUTO:
        with pytest.raises(ValueError, match="needs a mesh of real devices"):
            jk.precompile(jk.ragged_dot, *types)
    exported = jax.export.export(jax.jit(jk.ragged_dot), disabled_checks=jk.EXPORT_CHECKS)(*types)
    with jax.set_mesh(mesh):
        got = exported.call(*placed)
    assert_same(got, jk.ragged_dot(*_ragged()))


CACHED = """
import json, sys, jax, jax_kernels as jk
from jax_kernels.jax import scope
from jax_kernels.runtime.cache import key
from jax_kernels.runtime.tuning import results as tuning_results
from tests.support import double, meshes
from tests.support.operations import OPERATIONS, assert_same
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
double.install()
op, partitioned = OPERATIONS["ragged_dot"], []
inputs = meshes.place(meshes.mesh_of(jax.sharding.AxisType.Auto), op.make(), meshes.row_specs(op))

def run(**options):
    jax.clear_caches()
    double.specs.clear()
    with scope.targeting(double.TARGET):
        assert_same(jk.ragged_dot(*inputs, **options), op.plain(*op.make()))
    partitioned.append(bool(double.specs))

run()
if sys.argv[2] == "changes":
    run(implementation="cute")
    tuning_results.write({"kernel": "gemm_ragged"}, None, {})
    run()
    key.package_digest = lambda: "another release"
    run()
print(json.dumps(partitioned))
"""


def test_jaxs_persistent_cache_hits_until_a_kernel_may_have_changed(double, tmp_path, cache_dir):
    runs = (processes.finish(processes.start(CACHED, tmp_path / "jax", step)) for step in ("first", "changes"))
    assert [json.loads(run.splitlines()[-1]) for run in runs] == [[True], [False, True, True, True]]
