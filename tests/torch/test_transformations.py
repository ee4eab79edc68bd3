"""Every operation under torch.func, forward mode, torch.compile and torch's modes, against ordinary JAX or torch."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounter
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import jax_kernels.torch as jkt
from jax_kernels.authoring import run_tunable
from jax_kernels.torch import launcher
from tests.ops.test_transformations import of_floats, stacked, tangent_of
from tests.support import scale
from tests.support.operations import OPERATIONS, SECOND_DERIVATIVE_TOLERANCE, assert_same, loss
from tests.torch.tensors import CALLS, tensor
from tests.torch.test_operations import Calls, arrays, every_operation, prepared, torch_loss


def values(results):
    return results[0] if isinstance(results, tuple | list) else results


def torch_tangent_of(op, function):
    def tangent(*inputs):
        partial, floats = of_floats(op, function, inputs)
        return func.jvp(partial, floats, tuple(torch.cos(3 * x) for x in floats))

    return tangent


@every_operation
def test_forward_mode(place, name):
    op, call, inputs = prepared(place, name)
    wanted = jax.jit(tangent_of(op, lambda *x: values(op.plain(*x))))(*op.make())
    assert_same(arrays(torch_tangent_of(op, lambda *x: values(call(*x)))(*inputs)), wanted)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, torch.cos(3 * x)) if i in op.floats else x for i, x in enumerate(inputs)]
        assert_same(arrays(tuple(forward_ad.unpack_dual(values(call(*duals))))), wanted)


@every_operation
def test_grad_and_second_derivatives(place, name):
    op, call, inputs = prepared(place, name)
    ours, plain = func.grad(lambda *x: torch_loss(call(*x)), op.floats), jax.grad(loss(op.plain), op.floats)
    assert_same(arrays(torch_tangent_of(op, ours)(*inputs)), jax.jit(tangent_of(op, plain))(*op.make()))
    again = func.grad(lambda *x: torch_loss(ours(*x)[-1]), op.floats)(*inputs)
    assert_same(
        arrays(again),
        jax.jit(jax.grad(loss(lambda *x: plain(*x)[-1]), op.floats))(*op.make()),
        SECOND_DERIVATIVE_TOLERANCE,
    )


@every_operation
def test_vmap_is_one_call(place, name):
    (op, call, _), count = prepared(place, name), len(OPERATIONS[name].inputs)
    for axes in [(0,) * count, *(tuple(-1 if j == i else None for j in range(count)) for i in range(count))]:
        inputs = stacked(op, axes)
        with Calls() as calls:
            got = func.vmap(call, axes)(*(tensor(x, place.device) for x in inputs))
        assert_same(arrays(got), jax.jit(jax.vmap(op.plain, axes))(*inputs))
        assert sum(operator.namespace == "jax_kernels" for operator, *_ in calls.seen) == 1


@every_operation
def test_gradients_inside_and_outside_vmap(place, name):
    op, call, _ = prepared(place, name)
    axes = (0, *[None] * (len(op.inputs) - 1))
    inputs = [tensor(x, place.device) for x in stacked(op, axes)]
    inside = func.vmap(func.grad(lambda *x: torch_loss(call(*x)), op.floats), axes)
    outside = func.grad(lambda *x: torch_loss(func.vmap(call, axes)(*x)), op.floats)
    plain = jax.vmap(jax.grad(loss(op.plain), op.floats), axes), jax.grad(loss(jax.vmap(op.plain, axes)), op.floats)
    assert_same(arrays((inside(*inputs), outside(*inputs))), [jax.jit(f)(*stacked(op, axes)) for f in plain])


FUNCTIONS = {
    "matmul": (lambda x: jkt.matmul(x, x.T, activation="silu"), lambda x: torch.nn.functional.silu(x @ x.T)),
    "gated": (
        lambda x: jkt.gated_matmul(x, x.T, x.T.sin()),
        lambda x: torch.nn.functional.silu(x @ x.T) * (x @ x.T.sin()),
    ),
    "top_k": (lambda x: jkt.top_k(x**3, 2)[0], lambda x: torch.topk(x**3, 2)[0]),
    "ragged": (lambda x: jkt.ragged_dot(x, x.T[None], group_sizes=torch.tensor([2])), lambda x: x @ x.T),
    "search": (lambda x: jkt.matmul_top_k(x, x + 1, 1)[0], lambda x: torch.topk(x @ (x + 1).T, 1)[0]),
    "wrap": (jkt.wrap(jax.jit(lambda x: jnp.sin(x) * x[0])), lambda x: torch.sin(x) * x[0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jacobians_nest_in_any_order(name):
    x = torch.tensor([[0.5, -1.0, 0.25], [1.5, 0.75, -0.5]])
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            torch.testing.assert_close(*(outer(inner(f))(x) for f in FUNCTIONS[name]), atol=1e-4, rtol=1e-4)


def test_the_ops_themselves_have_tangents_and_compile_under_grad():
    x, w = torch.ones(3), torch.ones(3, 2)

    def raw(x):
        return torch.ops.jax_kernels.matmul(x[None], w, *[None] * 4, "float32", None, 0, False, False, None, None)[0]

    assert func.jvp(raw, (x,), (x,))[1].tolist() == [3, 3]
    assert func.functionalize(raw)(x).tolist() == [3, 3]
    gradient = func.grad(lambda x: jkt.matmul(x, w).sum())
    assert torch.compile(gradient, fullgraph=True, backend="aot_eager")(x).tolist() == [2, 2, 2]


def test_a_users_kernel_refuses_a_tangent():
    with forward_ad.dual_level(), pytest.raises(ValueError, match="scale has no derivative"):
        run_tunable(scale.declare(), forward_ad.make_dual(torch.ones(4), torch.ones(4)))


@pytest.mark.parametrize("is_real", [(False, False), (True, False), (False, True)])
def test_complex_gradients_are_conjugated(is_real):
    a, b = (torch.randn(3, 3, dtype=torch.float64 if real else torch.complex128).requires_grad_() for real in is_real)
    functions = [
        lambda a, b: jkt.matmul(a, b, b_scale=0.5),
        lambda a, b: jkt.gated_matmul(a, b, b.T, activation=None),
        lambda a, b: jkt.ragged_dot(a, torch.stack([b, b.T]), group_sizes=torch.tensor([1, 2])),
    ]
    for function in functions:
        assert torch.autograd.gradcheck(function, (a, b), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, (a, b), fast_mode=True)


@pytest.mark.parametrize(
    ("name", "multiply_adds"),
    [
        ("top_k", 0),
        ("matmul", 16 * 64 * 128),
        ("batched matmul", 32 * 8 * 64 * 24),
        ("gated_matmul", 2 * 16 * 64 * 128),
        ("ragged_dot", 16 * 64 * 128),
        ("matmul_top_k", 16 * 1000 * 16),
    ],
)
def test_flops_are_counted(name, multiply_adds):
    op = OPERATIONS[name]
    inputs = [tensor(x).requires_grad_(i in op.floats) for i, x in enumerate(op.make())]
    with FlopCounterMode(display=False) as counter:
        out = CALLS[name](*inputs)
        assert counter.get_total_flops() == 2 * multiply_adds
        torch_loss(out).backward()
    assert counter.get_total_flops() == 2 * multiply_adds * (1 if "top_k" in name else 3)


SELECTIONS = {
    "top_k": (lambda x, k: jkt.top_k(x.T, k), lambda x, k: torch.topk(x.T, k)),
    "search": (lambda x, k: jkt.matmul_top_k(x[:2], x, k, bias=x[:, 0]), lambda x, k: (x[:2] @ x.T + x[:, 0]).topk(k)),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_one_graph_serves_every_k(name):
    torch.compiler.reset()
    (ours, plain), counter, x = SELECTIONS[name], CompileCounter(), torch.randn(40, 8)
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    for k in range(2, 14):
        torch.testing.assert_close(tuple(compiled(x, k)), tuple(plain(x, k)))
    assert counter.frame_count == 2  # The second k makes it symbolic.


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize("name", SELECTIONS)
def test_k_and_n_may_depend_on_the_data(name):
    torch.compiler.reset()
    x, keep = torch.randn(40, 8, requires_grad=True), torch.arange(40) % 3 > 0
    ours, plain = (lambda x, k, f=f: f(x[keep], k.item())[0] for f in SELECTIONS[name])
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for k in map(torch.tensor, (1, 5)):
        torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), x)) for out in (compiled(x, k), plain(x, k))))
    with pytest.raises(ValueError, match=r"k must be from 0 .* 26, got 30"):
        compiled(x, torch.tensor(30))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize("name", ["matmul", "batched matmul", "gated_matmul", "ragged_dot", "top_k with lengths"])
def test_the_rows_may_depend_on_the_data(name):
    torch.compiler.reset()
    op, keep = OPERATIONS[name], torch.arange(16) % 3 > 0
    inputs = [tensor(x).requires_grad_(i in op.floats) for i, x in enumerate(op.make())]

    def total(*inputs):
        kept = keep.nonzero()[:, 0]
        return torch_loss(CALLS[name](*(x[kept] if i in op.by_rows else x for i, x in enumerate(inputs))))

    both = torch.compile(total, fullgraph=True, backend="aot_eager")(*inputs), total(*inputs)
    assert_same(*(arrays(torch.autograd.grad(out, [inputs[i] for i in op.floats])) for out in both))


def test_a_default_device_keeps_the_fast_path(place, monkeypatch):
    op, call, inputs = prepared(place, "matmul")
    with torch.device(place.device):
        call(*inputs), call(*inputs)
        monkeypatch.setattr(launcher.BoundKernel, "__call__", None)
        monkeypatch.setattr(torch._ops.OpOverload, "__call__", None)
        got = call(*inputs)
        monkeypatch.undo()
        assert torch.empty(()).device == got.device
    assert_same(arrays(got), op.plain(*op.make()))
