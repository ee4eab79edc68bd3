"""A jkt.Quantized as an attribute of a module."""

import copy
import io

import pytest
import torch

import jax_kernels.torch as jkt
from tests.support import data
from tests.support.quantized import FORMAT_2, FORMATS, FP8
from tests.torch.tensors import tensor
from tests.torch.test_quantized import weights

every_format = pytest.mark.parametrize("format_", FORMATS)
X = tensor(data.normal((3, 256), "bfloat16"))


class Layer(torch.nn.Module):
    def __init__(self, w):
        super().__init__()
        self.w, self.bias = w, torch.nn.Parameter(torch.ones(w.shape[0]))

    def forward(self, x):
        return jkt.linear(x, self.w, self.bias)


def layer(format_, seed=0):
    return Layer(weights(format_, 16, 256, seed=seed)[0])


@every_format
@pytest.mark.parametrize("assign", [False, True])
def test_it_is_saved_and_loaded_with_its_module(format_, assign):
    safetensors = pytest.importorskip("safetensors.torch")
    saved, other = layer(format_), layer(format_, 1).to("meta" if assign else "cpu")
    state = safetensors.load(safetensors.save(saved.state_dict()))
    assert state.keys() - {"w.zero_points"} == {"bias", "w.values", "w.scales", "w.format_code"}
    other.load_state_dict(state, assign=assign)
    assert torch.equal(other(X), saved(X))


def test_version_1_of_the_format_code():
    w = jkt.quantize(torch.ones(2, 40), "int4", block=(None, 16))
    assert int(w.state_dict()["format_code"]) == 1_02_24_0000000_0000016


def test_loading_refuses_another_format():
    def made(dtype="int4", block=(1, 128), **changes):
        parts = dict(zip(("values", "scales", "zero_points"), jkt.quantize(X, dtype, block=block).parts(), strict=True))
        return Layer(jkt.Quantized.from_parts(**parts | changes, dtype=dtype, block=block))

    newer = made().state_dict() | {"w.format_code": made().w.format_code + 2 * 10**18}
    states = {
        r"has float4_e2m1fn in blocks of \(1, 128\).* this one has int4": made("float4_e2m1fn").state_dict(),
        r"has int4 in blocks of \(1, 130\)": made(block=(1, 130)).state_dict(),
        "has torch.uint8 scales, and this one has torch.float32": made(scales=torch.ones(3, 2).byte()).state_dict(),
        "has torch.float32 zero_points, and this one has no": made(zero_points=torch.ones(3, 2)).state_dict(),
        "has format 3, which this release does not read": newer,
    }
    for words, state in states.items():
        with pytest.raises(RuntimeError, match=words):
            (target := made()).load_state_dict(state, strict=False)
        assert torch.equal(target(X), made()(X))


@every_format
def test_it_moves_with_its_module_and_keeps_its_dtypes(device, format_):
    model = layer(format_)
    before = model.w.dequantize()
    for change in (model.half, model.double, lambda: model.type(torch.bfloat16), lambda: model.to(device, torch.half)):
        change()
        assert torch.equal(model.w.dequantize().cpu(), before)
    assert {x.device.type for x in model.buffers()} == {device}
    code = int(model.w.format_code)
    assert int(model.to("meta").to_empty(device=device).w.format_code) == code


def test_its_own_to_gives_a_new_one_and_a_deep_copy_shares_nothing():
    model = layer("fp8 blocks")
    assert (model.w.to("meta").device.type, model.w.device.type) == ("meta", "cpu")
    (twin := copy.deepcopy(model)).w.scales.zero_()
    assert model.w.dequantize().any()
    assert not twin.w.dequantize().any()


def test_a_module_that_holds_one_compiles_and_exports():
    model = layer("int4 groups with zero points")
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(X), model(X))
    assert torch.equal(torch.export.export(model, (X,)).module()(X), model(X))


def test_from_leaves_and_unsigned_codes():
    w = jkt.Quantized.from_parts(torch.tensor([[0x98]]).byte(), torch.ones(1), dtype=torch.uint4, block=(1, None))
    again = jkt.Quantized.from_leaves(w.state_dict(), dtype="uint4", block=(1, None), shape=(1, 2))
    assert w.dequantize().tolist() == again.dequantize().tolist() == [[8, 9]]


def test_leaves_that_are_joined_inside_a_block_are_refused():
    half = jkt.quantize(torch.ones(224, 256), FP8, block=(128, 128))
    joined = torch.utils._pytree.tree_map(lambda leaf: torch.cat([leaf, leaf]), half)
    with pytest.raises(ValueError, match=r"b has blocks of \(128, 128\), and was cut or joined inside one"):
        jkt.linear(X, joined)


def test_a_gradient_through_quantised_activations_is_refused():
    x, w = X.clone().requires_grad_(), jkt.quantize(torch.ones(8, 256, requires_grad=True), FP8)

    def product(x):
        return jkt.matmul(jkt.quantize(x, FP8), w, transpose_b=True)

    for call in (lambda: product(x), lambda: torch.func.jvp(product, (X,), (X,))):
        with pytest.raises(TypeError, match=r"no gradient passes through it.*detach"):
            call()
    with torch.no_grad():
        wanted = product(x)
    assert torch.equal(product(x.detach()), wanted)
    jkt.linear(x, w).sum().backward()
    assert x.grad.all()


@pytest.mark.parametrize("make", FORMAT_2.values(), ids=FORMAT_2)
def test_format_2_is_saved_moved_and_exported(make):
    safetensors, file = pytest.importorskip("safetensors.torch"), io.BytesIO()
    saved, other = (Layer(make(16, 256, seed=seed).made(jkt, tensor)) for seed in (0, 1))
    other.load_state_dict(state := safetensors.load(safetensors.save(saved.state_dict())))
    assert int(state["w.format_code"]) // 10**18 == 2
    torch.save(saved.w, file)
    loaded = Layer(torch.load(io.BytesIO(file.getvalue())))
    for each in (other, loaded, torch.export.export(saved, (X,)).module(), Layer(saved.w.to("cpu", torch.float16))):
        assert torch.equal(each(X), saved(X))
    with pytest.raises(RuntimeError, match="in format 2"):
        layer("int4 groups").load_state_dict(state, strict=False)
