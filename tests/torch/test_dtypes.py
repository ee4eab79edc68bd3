"""One table holds JAX and torch to the same results in every dtype. The values are small integers, so all is exact."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jax_kernels as jk
import jax_kernels.torch as jkt
from jax_kernels.runtime.tunable import dtype_name
from tests.support import data, oracle
from tests.torch.tensors import array, tensor

DTYPES = [
    *("bool", "int8", "uint8", "int16", "int32", "uint32", "int64"),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64", "complex64"),
]
SIZES = np.array([2, 0, 3], np.int32)
# Each takes a front end, a [6, 16], b [3, 16, 8], and a function that gives the keyword for a result's dtype.
TABLE = {
    "matmul": lambda m, a, b, out: m.matmul(a, b),
    "into int32": lambda m, a, b, out: m.matmul(a, b, **out("int32")),
    "scaled": lambda m, a, b, out: m.matmul(a, b, a_scale=0.5, **out("float32")),
    "gated_matmul": lambda m, a, b, out: m.gated_matmul(a, b[0], b[1], activation=None),
    "ragged_dot": lambda m, a, b, out: m.ragged_dot(a, b, group_sizes=SIZES if m is jk else tensor(SIZES, a.device)),
    "matmul_top_k": lambda m, a, b, out: m.matmul_top_k(a, b[0].T, 3),
    "knn": lambda m, a, b, out: m.knn(a, b[0].T, 3),
    "top_k": lambda m, a, b, out: m.top_k(a, 5),
}


def is_refused(name, dtype):
    if dtype == "complex64":
        return name in ("into int32", "scaled", "matmul_top_k", "knn", "top_k")
    return name == "top_k" and dtype.startswith("float8")


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_front_ends_agree(device, dtype):
    peak = 100 if "int" in dtype else 2
    a, b = (
        np.random.default_rng(0).integers(0 if dtype[0] == "u" else -peak, peak + 1, shape)
        for shape in ((6, 16), (3, 16, 8))
    )
    a, b = ((x + 1j * x[::-1] if dtype == "complex64" else x).astype(dtype) for x in (a, b))
    rows = {name: row for name, row in TABLE.items() if not is_refused(name, dtype)}
    with jax.enable_x64(dtype.endswith("64")):
        wanted = jax.jit(
            lambda a, b: {name: row(jk, a, b, lambda x: {"preferred_element_type": x}) for name, row in rows.items()}
        )(a, b)
    for name, row in rows.items():
        got = row(jkt, tensor(a, device), tensor(b, device), lambda x: {"out_dtype": getattr(torch, x)})
        for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted[name]), strict=True):
            assert dtype_name(mine.dtype) == theirs.dtype.name or "top_k" in name or name == "knn", name
            np.testing.assert_array_equal(mine.tolist(), np.asarray(theirs).tolist(), name)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64"])
def test_xla_is_given_no_mixed_product_of_integers_on_a_gpu(dtype):
    x = jax.ShapeDtypeStruct((8, 8), dtype)
    with jax.enable_x64(dtype == "int64"):
        traced = jax.jit(lambda x: jk.matmul(x, x, a_scale=0.5, preferred_element_type="float32")).trace(x)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "[HIGHEST, HIGHEST] : (tensor<8x8xf32>, tensor<8x8xf32>)" in text


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_integer_sums_are_exact(device, dtype):
    limits, out = np.iinfo(dtype), "int64" if dtype == "int64" else "int32"
    a = np.random.default_rng(0).integers(limits.min, limits.max, (3, 50), dtype, endpoint=True)
    x, wanted = tensor(a, device), a.astype(out) @ a.T.astype(out)
    assert jkt.matmul(x, x.T, out_dtype=getattr(torch, out)).tolist() == wanted.tolist()
    sizes = torch.tensor([3], device=device)
    assert jkt.ragged_dot(x, x.T[None], group_sizes=sizes, out_dtype=getattr(torch, out)).tolist() == wanted.tolist()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint32], ids=str)
@pytest.mark.parametrize("search", [jkt.matmul_top_k, jkt.knn])
def test_the_queries_gradient_in_a_dtype_that_torch_cannot_gather(device, search, dtype):
    queries = tensor(data.normal((3, 16), "bfloat16"), device).requires_grad_()
    rows = tensor(np.round(abs(data.normal((50, 16), seed=1))), device)
    got, wanted = (torch.autograd.grad(search(queries, x, 5)[0].sum(), queries) for x in (rows.to(dtype), rows))
    torch.testing.assert_close(got, wanted)


def test_autocast_does_not_round_the_sums(device):
    ones, sizes = torch.ones(1, 257, device=device), torch.tensor([1], device=device)
    with torch.autocast(device, torch.bfloat16):
        options = {"out_dtype": torch.float32, "implementation": "xla"}
        assert jkt.ragged_dot(ones, ones.T[None], group_sizes=sizes, **options).item() == 257
        assert jkt.matmul(ones, ones.T, **options).item() == 257
        assert jkt.matmul_top_k(ones, ones, 1, implementation="xla").values.item() == 257


@pytest.mark.parametrize("scales", ["scalar", "columns", "rows"])
@pytest.mark.parametrize(("scale", "cotangent"), [(2.0**-14, 2.0**-12), (2.0**10, 2.0**10)])
def test_scales_keep_float16_gradients_in_range(place, scales, scale, cotangent):
    entry = 256.0 if scale < 1 else 2.0**-12
    x, w = np.full((8, 64), entry, "float16"), np.full((64, 64), entry, "float8_e4m3fn" if scale < 1 else "float16")
    name, shape = {"scalar": ("b_scale", ()), "columns": ("b_scale", (64,)), "rows": ("a_scale", (8, 1))}[scales]
    factor, how = np.full(shape, scale, "float32"), {"implementation": place.implementation}
    out, pull_back = jax.vjp(lambda x, w: jk.matmul(x, w, **{name: factor}, **how), x, w)
    inputs = [tensor(each, place.device).requires_grad_() for each in (x, w)]
    theirs = jkt.matmul(*inputs, **{name: tensor(factor, place.device)}, **how)
    found = torch.autograd.grad(theirs, inputs, torch.full_like(theirs, cotangent))
    for dx, dw in (pull_back(jnp.full_like(out, cotangent)), map(array, found)):
        assert set(oracle.wide(dx).flat) == {64 * entry * scale * cotangent}
        assert set(oracle.wide(dw).flat) == {8 * entry * scale * cotangent} or scale < 1


def test_a_float32_cotangent_need_not_fit_float16(place):
    x, how = np.full((8, 8), 256.0, "float16"), {"implementation": place.implementation}
    sizes, t = np.array([8], np.int32), tensor(x, place.device).requires_grad_()
    for ours in (jk.matmul, lambda a, b, **options: jk.ragged_dot(a, b[None], sizes, **options)):
        out, pull_back = jax.vjp(lambda a, f=ours: f(a, x, preferred_element_type="float32", **how), x)
        assert set(oracle.wide(pull_back(jnp.full_like(out, 2.0**-27))[0]).flat) == {2.0**-16}
    how |= {"out_dtype": torch.float32}
    w, sizes = t.detach(), tensor(sizes, place.device)
    for out in (jkt.matmul(t, w, **how), jkt.ragged_dot(t, w[None], group_sizes=sizes, **how)):
        assert torch.autograd.grad(out, t, torch.full_like(out, 2.0**-27))[0].unique().tolist() == [2.0**-16]


def test_operands_whose_last_axis_has_one_entry(place):
    a, b = data.normal((2, 2, 33, 1), "bfloat16"), data.normal((2, 1, 33, 33), "bfloat16")
    inputs = [tensor(x, place.device).requires_grad_() for x in (a, b)]
    jkt.matmul(*inputs, transpose_a=True, implementation=place.implementation).sum().backward()
    wanted = oracle.wide(b).sum(-1, keepdims=True), oracle.wide(a).sum(1, keepdims=True)
    for x, exact in zip(inputs, wanted, strict=True):
        oracle.assert_rounded_once(array(x.grad), np.broadcast_to(exact, x.shape))


@pytest.mark.parametrize("precision", ["none", "tf32"])
def test_a_search_is_float32_and_leaves_torchs_settings_alone(device, monkeypatch, precision):
    monkeypatch.setattr(torch.backends, "fp32_precision", precision)
    database = torch.ones(512, 64, device=device) + torch.arange(512, device=device)[:, None] * 2.0**-17
    queries = torch.eye(64, device=device)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda _: jkt.matmul_top_k(queries, database, 1).indices.unique().item(), range(8)))
    assert (found, torch.backends.cuda.matmul.fp32_precision) == ([511] * 8, precision)
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_a_boolean_bias_is_refused():
    for module, x in ((jk, jnp.ones((2, 2))), (jkt, torch.ones(2, 2))):
        sizes = {"group_sizes": (x[0, :1] > 0) * 2}
        for call in (
            functools.partial(module.matmul, x, x, bias=x[0] > 0),
            functools.partial(module.matmul_top_k, x, x, 1, bias=x > 0),
            functools.partial(module.ragged_dot, x, x[None], bias=x[:1] > 0, **sizes),
        ):
            with pytest.raises(TypeError, match=r"got bool. To filter, pass where\(keep, 0, -inf\)"):
                call()


@pytest.mark.parametrize(
    ("query_dtype", "dtype", "query"),
    [
        ("int32", "int32", 1_700_000_000),
        ("int32", "int32", -(2**31)),
        ("int32", "int32", -10),
        ("uint32", "uint32", 2**32 - 100),
        ("float32", "int32", 1_700_000_000),
        ("float32", "int32", -10.25),
        ("int32", "int64", 2**31 - 10),
        ("int64", "int64", 1_700_000_000 * 10**9),
    ],
)
def test_distances_between_large_integers_are_exact(device, query_dtype, dtype, query):
    queries, rows = np.array([[query]], query_dtype), np.array([[int(query) + gap] for gap in (50, 20, 1)], dtype)
    wanted = [[(gap + int(query) - query) ** 2 for gap in (1, 20, 50)]], [[2, 1, 0]]
    with jax.enable_x64(dtype == "int64"):
        assert tuple(x.tolist() for x in jk.knn(queries, rows, 3)) == wanted
    assert tuple(x.tolist() for x in jkt.knn(tensor(queries, device), tensor(rows, device), 3)) == wanted
