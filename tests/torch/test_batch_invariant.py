"""batch_invariant in torch: eagerly, in replays, under torch.compile and in the backward pass."""

import pytest
import torch

import jax_kernels.torch as jkt
from tests.support import data
from tests.support import double as the_double
from tests.torch.tensors import tensor


def router(x, w):
    return jkt.matmul(x, w, transpose_b=True, out_dtype=torch.float32)


def inputs(m, device="cpu"):
    return [tensor(data.normal(shape, "bfloat16", seed=i), device) for i, shape in enumerate([(m, 4096), (128, 4096)])]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_each_call_follows_the_setting(on_double, monkeypatch, is_compiled):
    promoted, real = [], the_double.KERNELS["gemm"]
    monkeypatch.setitem(
        the_double.KERNELS, "gemm", lambda static, slots: promoted.append(static["may_promote"]) or real(static, slots)
    )
    function, settings = (
        torch.compile(router, backend="aot_eager", fullgraph=True) if is_compiled else router,
        [False] * 3 + [True] * 3 + [False],
    )
    for is_on in settings:
        with jkt.batch_invariant(is_on):
            function(*inputs(16))
    assert promoted == [not is_on for is_on in settings]


def test_the_backward_pass_keeps_its_usual_kernels():
    def step(x, w):
        with jkt.batch_invariant():
            router(x, w).sum().backward()

    forward, *backward = jkt.explain(step, *(x.requires_grad_() for x in inputs(8192)), target="h100").choices()
    assert forward.target.is_batch_invariant and backward and not any(x.target.is_batch_invariant for x in backward)


def test_a_call_that_no_kernel_serves_is_refused(on_double):
    x, w = (each.float() for each in inputs(8))
    with jkt.batch_invariant(), pytest.raises(ValueError, match="matmul cannot be batch invariant"):
        router(x, w)


@pytest.mark.gpu
def test_a_row_has_the_same_bits_in_any_batch(gpu):
    gpu.or_skip()
    x, w = inputs(8192, "cuda")
    with jkt.batch_invariant():
        whole = router(x, w)
        assert all(torch.equal(router(x[m : 2 * m], w), whole[m : 2 * m]) for m in (1, 8, 17, 200, 1024))
