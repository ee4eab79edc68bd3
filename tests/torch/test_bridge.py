import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jax_kernels as jk
import jax_kernels.torch as jkt


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu").or_skip()
        if not torch.cuda.is_available():
            pytest.skip("needs a build of torch for CUDA")
    return request.param


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "float8_e4m3fn", "bool"])
def test_memory_is_shared_both_ways(device, dtype):
    x = torch.ones(4, 1, 32, device=device).to(getattr(torch, dtype))
    there = jkt.to_jax(x)
    back = jkt.to_torch(there)
    assert jk.probe(x) == jk.probe(there) == jk.probe(back)
    assert (jk.probe(x).pointer, there.dtype) == (x.data_ptr(), np.dtype(dtype))


def test_views_that_jax_cannot_take_are_copied(device):
    x = torch.arange(64.0, device=device, requires_grad=True).view(8, 8)
    for view in (x, x.T, x[:, ::2], x.flatten()[1:], x[:1].expand(3, 8), x[:0], x[1, 1]):
        np.testing.assert_array_equal(jax.jit(jnp.negative)(jkt.to_jax(view)), -view.detach().cpu().numpy())
        assert jk.probe(view).shape == view.shape


def test_what_would_lose_bits_is_refused():
    with pytest.raises(TypeError, match="float64, which JAX would narrow"):
        jkt.to_jax(torch.zeros(3, dtype=torch.float64))


def test_the_source_lives_as_long_as_its_import_and_no_longer(device):
    x = torch.full((1 << 16,), 7.0, device=device)
    storage = weakref.ref(x.untyped_storage())
    there = jkt.to_jax(x)
    back = jkt.to_torch(there + 1)
    del x
    gc.collect()
    clutter = [(torch.zeros(1 << 16, device=device), jnp.zeros(1 << 16)) for _ in range(8)]
    assert (float(there.min()), back.min().item(), len(clutter)) == (7, 8, 8)
    del there
    gc.collect()
    assert storage() is None


def test_streams_are_ordered(gpu):
    gpu.or_skip()
    x, side, plus_one = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream(), jax.jit(lambda x: x + 1)
    plus_one(jkt.to_jax(x)).block_until_ready()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        x.fill_(3)
        there = plus_one(jkt.to_jax(x))
        back = jkt.to_torch(there)
        torch.cuda._sleep(10**9)
        total = back.sum()
        del there, back
        clutter = [jnp.full(1 << 20, 9.0) for _ in range(8)]  # It would take the memory that torch has yet to read.
    torch.cuda.synchronize()
    assert (total.item(), len(clutter)) == (4 << 20, 8)


def test_wrap_gives_gradients(device):
    @jax.jit
    def function(inputs, picks, *, power):
        total = inputs["x"] + inputs["y"]
        return {"picked": total[picks] ** power, "best": jnp.argmax(total)}

    x, y = (torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True) for _ in range(2))
    for _ in range(2):
        out = jkt.wrap(function)({"x": x, "y": y}, torch.tensor([0, 2], device=device), power=2)
        out["picked"].sum().backward()
    assert (out["picked"].tolist(), out["best"].item(), out["best"].requires_grad) == ([4, 36], 2, False)
    assert x.grad.tolist() == y.grad.tolist() == [8, 0, 24]


def test_wrap_notices_an_overwritten_residual(device):
    out = jkt.wrap(jnp.exp)(torch.ones(64, device=device, requires_grad=True))
    out.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_wrap_never_donates_a_tensor(device, needs_gradient):
    donating = jax.jit(lambda x: x + 1, donate_argnums=0)
    for function in (donating, lambda x: donating(x)):
        x = torch.ones(1024, device=device, requires_grad=needs_gradient)
        assert (jkt.wrap(function)(x).unique().item(), x.unique().item()) == (2, 1)


def test_wrap_has_tangents(device):
    x = torch.ones(3, device=device)
    assert torch.func.jvp(jkt.wrap(jax.jit(lambda x: x @ jnp.ones((3, 2)))), (x,), (x,))[1].tolist() == [3, 3]
    with torch.autograd.forward_ad.dual_level():
        best, index = jkt.wrap(lambda x: jk.top_k(x, 1, implementation="xla"))(
            torch.autograd.forward_ad.make_dual(x, 2 * x)
        )
        assert (torch.autograd.forward_ad.unpack_dual(best).tangent.item(), index.item()) == (2, 0)
