"""Which of a kernel and XLA serves a call, and how users find out."""

import functools
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels.jax import scope
from jax_kernels.runtime import driver
from jax_kernels.runtime.target import device_target
from tests.support import processes

X, HALF = jax.ShapeDtypeStruct((8, 8192), jnp.float32), jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)


@pytest.mark.parametrize(
    ("fn", "args", "target", "words"),
    [
        (jk.top_k, (X, 8), "H100", "top_k(float32[8,8192]) -> kernel top_k for h100, default"),
        (jk.top_k, (X, 8), "sm_86", "kernel top_k for sm_86"),
        (jk.top_k, (X, 8), "sm_75", "XLA: sm_75 is a GPU that jax-kernels does not know"),
        (jk.top_k, (X, 5000), "h100", "-> kernel top_k_sample"),
        (jk.top_k, (X.update(dtype=jnp.int8), 8), "h100", "XLA: no kernel selects among int8"),
        (functools.partial(jk.top_k, implementation="xla"), (X, 8), "h100", "XLA: implementation='xla'"),
        (
            jk.gated_matmul,
            (HALF,) * 3,
            "h200",
            "gated_matmul(bfloat16[512,512], bfloat16[512,512], bfloat16[512,512]) -> kernel gemm",
        ),
        (jk.top_k, (X, 1), "h100", "XLA: the best entry of a few short rows"),
        (jk.matmul, (HALF.update(shape=(2500, 4096)), HALF.update(shape=(4096, 1024))), "h100", "XLA: our tiles fit"),
        (jk.matmul, (HALF.update(shape=(4096, 4096)),) * 2, "h100", "-> kernel gemm"),
        (jk.matmul, (HALF, HALF), "a100", "XLA: a plain product has nothing to fuse"),
        (jk.matmul, (HALF.update(dtype=jnp.float32),) * 2, "h100", "XLA: no kernel multiplies float32 by float32"),
        (
            functools.partial(jk.matmul, implementation="cute"),
            (HALF, HALF),
            "sm_75",
            "error: sm_75 is a GPU that jax-kernels does not know",
        ),
    ],
)
def test_explain(fn, args, target, words, cache_dir):
    assert words in jk.explain(fn, *args, target=target).details()
    assert not cache_dir.exists()


@pytest.mark.parametrize("front_end", ["jax_kernels", "jax_kernels.torch"])
def test_a_call_has_one_short_line_however_many_kernels_it_takes(front_end):
    module, queries, rows = (
        pytest.importorskip(front_end),
        np.zeros((256, 64), "float32"),
        np.zeros((9999, 64), "float32"),
    )
    inputs = (queries, rows) if module is jk else map(pytest.importorskip("torch").from_numpy, (queries, rows))
    found = module.explain(lambda *pair: module.top_k(module.knn(*pair, 10).scores, 3), *inputs, target="h100")
    search, selection = str(found).splitlines()
    assert re.fullmatch(r"knn\(.*\) -> kernels gemm_summaries \(\d+x\d+\), top_k, search_verify", search)
    assert selection == "top_k(float32[256,10]) -> kernel top_k"
    assert found.details().count("Config(") == len(found) == 4


def test_explain_lists_every_call_every_time():
    twice = jax.jit(lambda x: (jk.top_k(x, 3), jk.top_k(-x, 3)))
    assert [len(jk.explain(twice, X, target="h100")) for _ in range(2)] == [2, 2]


def test_cute_is_decided_at_lowering(compiler):
    with jk.target("h100"):
        traced = jax.jit(functools.partial(jk.top_k, k=8, implementation="cute")).trace(X)
    assert "jax_kernels_v1" in traced.lower(lowering_platforms=("cuda",)).as_text()
    with pytest.raises(ValueError, match="NVIDIA GPUs, and this is lowered for cpu"):
        traced.lower(lowering_platforms=("cpu",))


def test_a_target_set_inside_a_jitted_function_holds():
    @jax.jit
    def inner(x):
        with jk.target("a100"):
            return jk.top_k(x, 8)

    assert "for a100" in jk.explain(inner, X, target="h100").details()


def test_a_target_is_per_thread():
    seen = []
    with jk.target("a100"):
        thread = threading.Thread(target=lambda: seen.append(jk.explain(jk.top_k, X, 8).details()))
        thread.start()
        thread.join()
        assert "for a100" in jk.explain(jk.top_k, X, 8).details()
    assert "a100" not in seen[0]


def test_target_from_the_environment(monkeypatch):
    monkeypatch.setenv("JAX_KERNELS_TARGET", "L40S")
    assert "for l40s" in jk.explain(jk.top_k, X, 8).details()
    monkeypatch.setenv("JAX_KERNELS_TARGET", "h1000")
    with pytest.raises(ValueError, match=r"JAX_KERNELS_TARGET must be one of a100.* got 'h1000'"):
        jk.explain(jk.top_k, X, 8)


def test_targets_of_real_cards():
    assert device_target("NVIDIA H100 PCIe", (9, 0), 114).name == "h100"
    assert device_target("NVIDIA GeForce RTX 5090", (12, 0), 170).arch == "sm_120a"
    assert "Tesla T4" in device_target("Tesla T4", (7, 5), 40).refusal


def test_importing_loads_neither_torch_nor_the_compiler_nor_a_backend():
    code = """
        import sys, jax_kernels, jax._src.xla_bridge as bridge
        heavy = {"torch", "cutlass", "typer", "rich", "matplotlib"}
        print(sorted(heavy & set(sys.modules)), bridge.backends_are_initialized())
    """
    assert processes.python(code) == "[] False"


def test_explain_counts_equal_calls():
    def three(x):
        return [jk.top_k(x + i, 3) for i in range(3)]

    assert len(jk.explain(three, X, target="h100")) == 3

    def swiglu(x, gate, up, down):
        return jk.matmul(jax.nn.silu(jk.matmul(x, gate)) * jk.matmul(x, up), down).astype(jnp.float32).sum()

    assert len(jk.explain(jax.value_and_grad(swiglu, (0, 1, 2, 3)), *[HALF] * 4, target="h100")) == 9


def test_explain_shows_results_transposes_and_copies():
    odd = HALF.update(shape=(512, 1001))
    found = jk.explain(jk.matmul, HALF, odd, transpose_a=True, preferred_element_type="float32", target="h100")
    assert "; copies b (" in str(found)
    assert "; gives float32[512,1001]; transposes a; copies b" in found.details()
    assert "copies" not in str(jk.explain(jk.matmul, HALF, HALF, target="h100"))


def test_keyword_arguments_and_a_numpy_k(compiler):
    assert "gives float32[8,5]" in jk.explain(jk.top_k, X, np.int64(5), largest=False, target="h100").details()
    compiled = jk.precompile(lambda *, x, k: jk.top_k(x, k), x=X, k=np.int32(5))
    assert len(compiled.built + compiled.cached) == 1


def test_a_step_that_updates_its_model_in_place():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # flax may lag behind the newest jax.

    class Layer(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.ones(HALF.shape, HALF.dtype))

    @nnx.jit
    def step(layer, x):
        loss, grads = nnx.value_and_grad(lambda layer: jk.matmul(x, layer.w[...]).astype(jnp.float32).sum())(layer)
        layer.w[...] -= grads.w[...]
        return loss

    forward, backward = jk.explain(step, Layer(), HALF, target="h100")
    assert (forward.transposed, backward.transposed) == ((), ("a",))


def test_an_old_driver_leaves_calls_to_xla(monkeypatch):
    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 4))
    with scope.targeting(device_target("NVIDIA H100", (9, 0), 132)):
        for explained in (jk.explain(jk.top_k, X, 8), jk.explain(jk.matmul, HALF, HALF)):
            assert "XLA: the driver is for CUDA 12.4, and the kernels need one for CUDA 12.8" in str(explained)
    with jk.target("h100"):
        traced = jax.jit(lambda x: jk.top_k(x, 8)).trace(X)
    assert "jax_kernels" not in traced.lower(lowering_platforms=("cuda",)).as_text().replace("jax_kernels_top_k", "")


def test_precompile_for_a_range_of_sizes(compiler, cache_dir):
    b, t = jax.export.symbolic_shape("b, t")

    def head(x, k):
        return jk.top_k(x if len(x) < 6 else x.astype("bfloat16"), k)

    compiled = jk.precompile(
        head, jax.ShapeDtypeStruct((2 * b, 64 * t), "float32"), k=t, sizes={"b": range(1, 4), "t": [4]}
    )
    wanted = [jk.explain(head, jax.ShapeDtypeStruct((rows, 256), "float32"), 4, target="h100") for rows in (2, 4, 6)]
    assert set(compiled.built) == {each.choices()[0].launch.spec for each in wanted}
    assert len(compiled.built) == 2


@pytest.mark.parametrize(
    ("shape", "sizes", "error", "words"),
    [
        ("b, 64", {"c": [1]}, ValueError, "sizes must map each symbolic dimension, b, to its sizes; got c"),
        ("b, 64", range(1, 9), ValueError, "got range"),
        ("b, 64", {"b": range(9)}, ValueError, "all must be 1 or more"),
        ("b, 64", {"b": [1.5]}, TypeError, "each size of b must be an integer"),
        ("b, 64", {"b": range(1, 10**12)}, ValueError, "at most 65,536 combinations"),
        ("4, 64", {"b": [1]}, ValueError, "no argument has one"),
    ],
)
def test_wrong_sizes_are_refused(shape, sizes, error, words):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")
    with pytest.raises(error, match=words):
        jk.precompile(lambda x: jk.top_k(x, 2), x, sizes=sizes)


def test_a_function_still_gets_its_own_argument_called_sizes():
    seen = []
    jk.precompile(lambda x, sizes: seen.append(sizes), jnp.ones(2), sizes=(3, 4))
    jk.precompile(lambda x, **others: seen.append(others), jnp.ones(2), sizes={"a": 1})
    assert seen == [(3, 4), {"sizes": {"a": 1}}]
