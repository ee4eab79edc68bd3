import contextlib
import functools

import jax
import numpy as np
import pytest
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import jax_kernels.torch as jkt
from jax_kernels.authoring import run_tunable
from jax_kernels.operations.search import pipeline
from jax_kernels.runtime.tuning import results as tuning_results
from tests.support import data, oracle, scale
from tests.support import double as the_double
from tests.support.operations import OPERATIONS, assert_same, loss
from tests.torch.tensors import CALLS, array, tensor

every_operation = pytest.mark.parametrize("name", CALLS)


def prepared(place, name, gradients=False):
    op = OPERATIONS[name]
    inputs = [tensor(x, place.device).requires_grad_(gradients and i in op.floats) for i, x in enumerate(op.make())]
    return op, functools.partial(CALLS[name], implementation=place.implementation), inputs


def arrays(results):
    return [array(x) for x in jax.tree.leaves(results)]


def within(mode, call):
    def entered(*inputs):
        with mode():
            return call(*inputs)

    return entered


def torch_loss(results):
    out = (results[0] if isinstance(results, tuple) else results).float()
    return (torch.where(out.isfinite(), out, 0) + 1).square().sum()


@every_operation
@pytest.mark.parametrize("mode", [contextlib.nullcontext, BaseTorchFunctionMode], ids=["eager", "custom op"])
def test_results_and_gradients(place, name, mode):
    op, call, inputs = prepared(place, name, gradients=True)
    call = within(mode, call)
    with torch.inference_mode():
        assert_same(arrays(call(*inputs)), op.plain(*op.make()))
    gradients = torch.autograd.grad(torch_loss(call(*inputs)), [inputs[i] for i in op.floats])
    assert_same(arrays(gradients), jax.grad(loss(op.plain), op.floats)(*op.make()))


@every_operation
def test_any_strides_and_offset(place, name):
    op, call, inputs = prepared(place, name)
    views = {
        "transposed": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
        "sliced": lambda x: torch.stack([x, x], -1)[..., 0],
        "offset": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    }
    for view in views.values():
        assert_same(arrays(call(*map(view, inputs))), op.plain(*op.make()))
    expanded = [x[:1].expand(x.shape) if i in op.by_rows else x for i, x in enumerate(inputs)]
    assert_same(arrays(call(*expanded)), op.plain(*arrays(expanded)))
    empty = [x[:0] if i in op.by_rows else x for i, x in enumerate(inputs)]
    assert [x.shape for x in arrays(call(*empty))] == [x.shape for x in jax.tree.leaves(op.plain(*arrays(empty)))]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((operator, args, kwargs))
        return operator(*args, **kwargs or {})


@every_operation
def test_opcheck(place, name):
    _, call, inputs = prepared(place, name)
    with Calls() as calls:
        call(*inputs)
    ((operator, args, kwargs),) = [seen for seen in calls.seen if seen[0].namespace == "jax_kernels"]
    args = [x.detach().requires_grad_(x.is_floating_point()) if isinstance(x, torch.Tensor) else x for x in args]
    assert set(torch.library.opcheck(operator, args, kwargs).values()) == {"SUCCESS"}


@every_operation
def test_compile_with_dynamic_shapes(place, name):
    torch.compiler.reset()
    op, call, inputs = prepared(place, name, gradients=True)
    compiled = torch.compile(
        call, fullgraph=True, dynamic=True, backend="inductor" if place.device == "cuda" else "aot_eager"
    )
    for rows in (16, 5):
        some = [x[:rows] if i in op.by_rows else x for i, x in enumerate(inputs)]
        both = [(out, torch.autograd.grad(torch_loss(out), some[0])) for out in (compiled(*some), call(*some))]
        assert_same(*map(arrays, both))


def test_both_front_ends_use_the_same_kernels(double, on_double):
    for name, op in ((name, OPERATIONS[name]) for name in CALLS):
        the_double.specs.clear()
        for forget in tuning_results.on_change:  # An earlier row may have made the same launch.
            forget()
        CALLS[name](*map(tensor, op.make()), implementation="cute")
        from_torch = set(the_double.specs)
        the_double.specs.clear()
        double.needs(op.on(double), *op.make())
        assert from_torch == the_double.specs != set()


@pytest.mark.parametrize("dtype", data.TOP_K_DTYPES)
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_has_torchs_habits(place, dtype, largest):
    x = data.awkward_rows(700, dtype)
    values, indices = result = jkt.top_k(
        tensor(x.T, place.device), 300, 0, largest, True, implementation=place.implementation
    )
    assert (result.values is values, result.indices.dtype) == (True, torch.int64)
    np.testing.assert_array_equal(oracle.bits(array(values)), oracle.bits(np.take_along_axis(x.T, array(indices), 0)))
    with np.errstate(invalid="ignore"):
        positive = np.where(x != x, np.abs(x), x)
        wanted = oracle.top_k(positive.T, 300, 0, largest)
        is_number = wanted[0] == wanted[0]
        np.testing.assert_array_equal(array(values) == array(values), is_number)
    np.testing.assert_array_equal(array(indices)[is_number], wanted[1][is_number])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int64"])
def test_plain_top_k_of_long_rows_is_stable(dtype):
    x = (data.awkward_rows(5003, "float32")[[0, 3, 4, 5, 6, 7, 8, 9]] * 4).astype(dtype) + np.zeros((), dtype)
    stale, lengths = data.with_lengths(x, 20)
    for largest in (True, False):
        got = jkt.top_k(tensor(x), 20, largest=largest)
        assert got.indices.tolist() == oracle.top_k(x, 20, largest=largest)[1].tolist()
        got = jkt.top_k(tensor(stale), 20, largest=largest, lengths=tensor(lengths))
        assert got.indices.tolist() == oracle.top_k(x, 20, largest=largest, lengths=lengths)[1].tolist()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, BaseTorchFunctionMode], ids=["eager", "custom op"])
def test_unsorted_top_k_and_its_gradient(place, mode):
    x = data.normal((300, 20_000))
    leaf, wanted = tensor(x, place.device).requires_grad_(), oracle.top_k(x, 2000)
    with mode():
        values, indices = jkt.top_k(leaf, 2000, sorted=False, implementation=place.implementation)
    oracle.assert_selects_in_any_order((array(values), array(indices).astype("int32")), wanted)
    assert place.implementation == "xla" or (indices.diff() > 0).all()  # The kernel did not sort by value.
    (gradient,) = torch.autograd.grad(values.sum(), leaf)
    assert torch.equal(gradient, torch.zeros_like(leaf).scatter(1, indices, 1))


def test_top_k_of_a_scalar_and_along_another_dim(place):
    x = torch.arange(24.0, device=place.device).view(2, 3, 4)
    for _ in range(3):
        for given in ((x[1, 1, 1], 1, 0), (x, 2, 0), (x, 2, 1)):
            got = jkt.top_k(*given, implementation=place.implementation)
            torch.testing.assert_close(tuple(got), tuple(torch.topk(*given)), check_stride=True)


def test_unaligned_fp8_and_vectors(place):
    a, b = data.normal((2, 9, 100), "float8_e4m3fn"), data.normal((100, 37), "float8_e5m2")
    multiply = functools.partial(jkt.matmul, implementation=place.implementation)
    got = multiply(tensor(a, place.device), tensor(b, place.device), a_scale=0.5, out_dtype=torch.float32)
    oracle.assert_rounded_once(array(got), oracle.matmul(a, b, a_scale=0.5), 1e-3)
    v = data.normal((100,), "float16")
    oracle.assert_rounded_once(array(multiply(*[tensor(v, place.device)] * 2)), oracle.matmul(v, v))


def test_a_large_view_of_a_database_is_never_copied_whole(place, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_COPY_BYTES", 1000)
    op, call, (queries, database, bias) = prepared(place, "matmul_top_k")
    view = database.mT.contiguous().mT
    assert_same(arrays(call(queries, view, bias, implementation=None)), op.plain(*op.make()))
    refusal = jkt.explain(call, queries, view, bias, implementation="cute", target="h100")[0]
    assert refusal.is_error and "too large to copy, and is not contiguous" in refusal.outcome


def test_autocast(place):
    a, bias = torch.ones(8, 256, device=place.device), torch.full((8,), -255.75, device=place.device)
    with torch.autocast(place.device, torch.bfloat16):
        got = jkt.matmul(a, a.T, bias=bias, implementation=place.implementation)
    assert (got.dtype, got[0, 0].item()) == (torch.bfloat16, 0.25)


def test_a_users_kernel(place):
    x = tensor(scale.X, place.device)
    if place.implementation == "xla":
        with pytest.raises(ValueError, match=r"scale has no kernel .* tensors are on cpu"):
            run_tunable(scale.declare(), x)
    else:
        assert torch.equal(run_tunable(scale.declare(), x.T), 2.5 * x.T)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: jkt.top_k(x, 9), ValueError, "k must be from 0 .* got 9"),
        (lambda x: jkt.top_k(x, 1, 2), ValueError, "dim must be"),
        (lambda x: jkt.top_k(x.numpy(), 1), TypeError, "x must be a torch tensor, got ndarray"),
        (lambda x: jkt.top_k(x, 1, implementation="cute"), ValueError, "tensors are on cpu"),
        (lambda x: jkt.matmul(x, x.to("meta")), ValueError, "b must be on the device of a"),
        (lambda x: jkt.matmul(x, x, activation="gelu"), ValueError, "gelu_tanh"),
        (lambda x: jkt.matmul(x, x, out_dtype="float32"), TypeError, "out_dtype .* 'float32'"),
    ],
)
def test_wrong_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.zeros(4, 4))
