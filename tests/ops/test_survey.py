"""Which of a kernel and XLA serves a call, and how users find out."""

import functools
import threading

import jax
import jax.numpy as jnp
import pytest

import jax_kernels as jk
from jax_kernels.runtime.target import device_target
from tests.support import processes

X, HALF = jax.ShapeDtypeStruct((8, 8192), jnp.float32), jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)


@pytest.mark.parametrize(
    ("fn", "args", "target", "words"),
    [
        (jk.top_k, (X, 8), "H100", "top_k(float32[8,8192]) -> kernel top_k for h100, default"),
        (jk.top_k, (X, 8), "sm_86", "kernel top_k for sm_86"),
        (jk.top_k, (X, 8), "sm_75", "XLA: sm_75 is a GPU that jax-kernels does not know"),
        (jk.top_k, (X, 5000), "h100", "XLA: k = 5000 is above 4096"),
        (jk.top_k, (X.update(dtype=jnp.int8), 8), "h100", "XLA: no kernel selects among int8"),
        (functools.partial(jk.top_k, implementation="xla"), (X, 8), "h100", "XLA: implementation='xla'"),
        (
            jk.gated_matmul,
            (HALF,) * 3,
            "h200",
            "gated_matmul(bfloat16[512,512], bfloat16[512,512], bfloat16[512,512]) -> kernel gemm",
        ),
        (jk.top_k, (X, 1), "h100", "XLA: the best entry of a few short rows"),
        (jk.matmul, (HALF.update(shape=(300, 4096)), HALF.update(shape=(4096, 14336))), "h100", "XLA: our tiles fit"),
        (jk.matmul, (HALF.update(shape=(4096, 4096)),) * 2, "h100", "-> kernel gemm"),
        (jk.matmul, (HALF, HALF), "a100", "XLA: the GEMM kernel is for Hopper"),
        (jk.matmul, (HALF.update(dtype=jnp.float32),) * 2, "h100", "XLA: no kernel multiplies float32 by float32"),
        (
            functools.partial(jk.matmul, implementation="cute"),
            (HALF, HALF),
            "b200",
            "error: the GEMM kernel is for Hopper",
        ),
    ],
)
def test_explain(fn, args, target, words, cache_dir):
    assert words in str(jk.explain(fn, *args, target=target))
    assert not cache_dir.exists()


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

    assert "for a100" in str(jk.explain(inner, X, target="h100"))


def test_a_target_is_per_thread():
    seen = []
    with jk.target("a100"):
        thread = threading.Thread(target=lambda: seen.append(str(jk.explain(jk.top_k, X, 8))))
        thread.start()
        thread.join()
        assert "for a100" in str(jk.explain(jk.top_k, X, 8))
    assert "a100" not in seen[0]


def test_target_from_the_environment(monkeypatch):
    monkeypatch.setenv("JAX_KERNELS_TARGET", "L40S")
    assert "for l40s" in str(jk.explain(jk.top_k, X, 8))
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
