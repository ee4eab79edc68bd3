"""Second processes, exported programs and command buffers."""

import functools
import glob
import importlib.resources
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_kernels as jk
from jax_kernels.runtime.compile import toolchain
from tests.ops.test_transformations import symbolic
from tests.support import data, oracle, processes
from tests.support.operations import OPERATIONS

LOAD_EXPORT = """
import pathlib, sys, jax, jax_kernels
from tests.support.operations import OPERATIONS, assert_same
for number, op in enumerate(OPERATIONS.values()):
    exported = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1], str(number)).read_bytes()))
    for rows in (3, 16):
        inputs = [x[:rows] if i in op.by_rows else x for i, x in enumerate(op.make())]
        assert_same(exported.call(*inputs), op.plain(*inputs))
print("ran", number + 1)
"""


def test_exports_run_with_no_cache_and_no_compiler(gpu, tmp_path):
    for op in OPERATIONS.values():
        gpu.needs(op.on(gpu), *symbolic(op))
    gpu.or_skip()
    exporter = """
        import pathlib, sys, jax, jax_kernels as jk
        from tests.ops.test_transformations import OPERATIONS, functools, symbolic
        for number, op in enumerate(OPERATIONS.values()):
            with jk.target("h100"):
                ours = jax.jit(functools.partial(op.ours, implementation="cute"))
                exported = jax.export.export(ours, platforms=["cuda"], disabled_checks=jk.EXPORT_CHECKS)(*symbolic(op))
            pathlib.Path(sys.argv[1], str(number)).write_bytes(exported.serialize())
    """
    processes.python(exporter, tmp_path, JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    runtime = {"JAX_KERNELS_CACHE_DIR": tmp_path / "empty", "JAX_KERNELS_RUNTIME_LIBRARY": toolchain.runtime_library()}
    assert processes.python(processes.HIDE_COMPILER + LOAD_EXPORT, tmp_path, **runtime) == f"ran {len(OPERATIONS)}"


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (lambda x: jk.top_k(x, 50, implementation="cute"), [(50_257,)]),
        (lambda x, w: jk.matmul(x, w, implementation="cute"), [(4096,), (4096, 2048)]),
    ],
    ids=["top_k", "matmul"],
)
def test_an_export_for_any_batch_takes_a_small_batchs_own_kernel(double, call, shapes):
    def inputs(rows):
        return [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((rows, *shapes[0]), *shapes[1:])]

    def kernels(fn, rows):
        return re.findall(r'name = "(.*?)"', jax.jit(fn).lower(*inputs(rows)).compile().as_text())

    exported = jax.export.export(jax.jit(call), disabled_checks=jk.EXPORT_CHECKS)(
        *inputs(*jax.export.symbolic_shape("b"))
    )
    found = [kernels(exported.call, rows) for rows in (2, 128, 5000)]
    assert found[:2] == [kernels(call, 2), kernels(call, 128)]
    assert len({name for (name,) in found}) == 3


def head(hidden, table, implementation="cute"):
    logits = jk.matmul(hidden, table, transpose_b=True, preferred_element_type="float32", implementation=implementation)
    return logits, *jk.top_k(logits, 50, implementation=implementation)


def decode(table, tokens, key):
    def step(tokens, key):
        _, values, indices = head(table[tokens], table)
        picks = jax.random.categorical(key, values / 100)
        return (jnp.take_along_axis(indices, picks[:, None], 1)[:, 0],) * 2

    return lax.scan(step, tokens, jax.random.split(key, 12))[1]


TABLE, TOKENS = data.normal((70_001, 64), "bfloat16"), np.arange(2, dtype=np.int32)
CAPTURED = {"xla_gpu_graph_min_graph_size": 1, "xla_enable_command_buffers_during_profiling": True}


def graph_launches(run, folder):
    """Whether each of our kernels that a profile shows was launched as part of a CUDA graph."""
    with jax.profiler.trace(folder):
        jax.block_until_ready(run())
    planes = jax.profiler.ProfileData.from_file(glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)[0]).planes
    events = [event for plane in planes if "GPU" in plane.name for line in plane.lines for event in line.events]
    return {
        (e.name.split("_")[0], any("graph" in name for name, _ in e.stats))
        for e in events
        if e.name.startswith(("top_k_", "gemm_b"))
    }


@pytest.mark.filterwarnings("ignore:builtin type event_stats")
def test_command_buffers_replay_on_changing_inputs(gpu, tmp_path):
    gpu.needs(head, TABLE[:2], TABLE).or_skip()
    table, captured = jnp.asarray(TABLE), jax.jit(head, compiler_options=CAPTURED)
    for step in range(100):
        logits, *selected = captured(TABLE[step : step + 2], table)
        oracle.assert_selects(selected, oracle.top_k(logits, 50))
        oracle.assert_rounded_once(np.asarray(logits)[:, ::97], oracle.matmul(TABLE[step : step + 2], TABLE[::97].T))
    assert graph_launches(lambda: captured(TABLE[:2], table), tmp_path) == {("gemm", True), ("top", True)}


@pytest.mark.filterwarnings("ignore:builtin type event_stats")
def test_a_decoding_loop_in_command_buffers(gpu, tmp_path):
    inputs = TABLE, TOKENS, jax.random.key(0)
    gpu.needs(decode, *inputs).or_skip()
    captured = functools.partial(jax.jit(decode, compiler_options=CAPTURED), *inputs)
    direct = functools.partial(jax.jit(decode, compiler_options={"xla_gpu_enable_command_buffer": ""}), *inputs)
    np.testing.assert_array_equal(captured(), direct())
    assert len(np.unique(direct())) > 12
    assert graph_launches(captured, tmp_path / "on") == {("gemm", True), ("top", True)}
    assert graph_launches(direct, tmp_path / "off") == {("gemm", False), ("top", False)}


PERSISTENT = """
import sys, jax, numpy as np, jax_kernels as jk
from jax_kernels.jax import scope
from tests.support import data, double, oracle
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
if not scope.local_gpu():
    double.install()
with scope.targeting(None if scope.local_gpu() else double.TARGET):
    x = data.normal((16, 256))
    oracle.assert_selects(jax.jit(lambda x: jk.top_k(x, 4, implementation="cute"))(x), oracle.top_k(x, 4))
print("cache_hits" in events, "cutlass" in sys.modules)
"""


@pytest.mark.parametrize("where", ["double", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jaxs_persistent_cache_serves_a_second_process(where, request, tmp_path):
    backend = request.getfixturevalue(where)
    if where == "gpu":
        backend.needs(OPERATIONS["top_k"].on(backend), data.normal((16, 256))).or_skip()
    first, second = (processes.python(PERSISTENT, JAX_COMPILATION_CACHE_DIR=tmp_path) for _ in range(2))
    assert (first.split()[0], second) == ("False", "True False")


def test_an_edited_kernel_lowers_to_another_program(compiler, tmp_path, cache_dir):
    """JAX's persistent cache is keyed on the lowered program, which holds the kernel's code."""
    shutil.copy(importlib.resources.files("tests.support") / "scale_kernel.py", tmp_path / "edited.py")
    lower = """
        import hashlib, jax, jax_kernels as jk
        from jax_kernels.authoring import run_tunable
        from tests.support.scale import X, declare
        with jk.target("h100"):
            traced = jax.jit(lambda x: run_tunable(declare("edited"), x)).trace(X)
        print(hashlib.sha256(traced.lower(lowering_platforms=("cuda",)).as_text().encode()).hexdigest())
    """
    before, again = (processes.python(lower, PYTHONPATH=str(tmp_path)) for _ in range(2))
    (tmp_path / "edited.py").write_text((tmp_path / "edited.py").read_text().replace("* factor", "+ factor"))
    assert before == again != processes.python(lower, PYTHONPATH=str(tmp_path))
