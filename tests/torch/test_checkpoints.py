"""jkt.load_checkpoint, and checkpoints that compressed-tensors and bitsandbytes write themselves."""

import json

import numpy as np
import pytest
import torch

import jax_kernels as jk
import jax_kernels.torch as jkt
from tests.support import data
from tests.support.checkpoints import WRITERS, named, write
from tests.torch.tensors import array, tensor

safetensors = pytest.importorskip("safetensors.torch")


@pytest.mark.parametrize("writer", WRITERS)
def test_each_format(tmp_path, device, writer):
    tensors, config, real = WRITERS[writer]((2, 8, 192))
    plain = {"norm": data.normal((5,), "bfloat16"), "steps": np.array(2**40), "empty": np.zeros((0, 2), "float32")}
    loaded = jkt.load_checkpoint(write(tmp_path, plain | named("up", tensors), config, 2), lambda name: device)
    assert {x.device.type for x in loaded.values()} == {device}
    np.testing.assert_array_equal(array(loaded.pop("up.weight").dequantize()), real.astype(np.float32))
    assert all(torch.equal(x.cpu(), tensor(plain[name])) for name, x in loaded.items())


def assert_loads_to(folder, state, config, wanted, rtol=0.0):
    safetensors.save_file({name: x.contiguous() for name, x in state.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    for load, convert in ((jk.load_checkpoint, np.asarray), (jkt.load_checkpoint, array)):
        loaded = load(folder)
        assert {name for name in loaded if not name.endswith("bias")} == wanted.keys()
        for name, w in wanted.items():
            np.testing.assert_allclose(convert(loaded[name].dequantize()), w.float(), rtol=rtol)


def calibrated(scheme_names):
    """Linear layers with those schemes, which have the scales that compressed-tensors finds for their weights."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 136) for _ in scheme_names))
    targets = [["Linear"], ["re:^1$"], ["2"]]
    groups = {
        f"group_{i}": quantization.preset_name_to_scheme(name, targets[i])
        if isinstance(name, str)
        else quantization.QuantizationScheme(targets=targets[i], weights=name)
        for i, name in enumerate(scheme_names)
    }
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups=groups))
    for layer in model.requires_grad_(False):
        args, shape = layer.quantization_scheme.weights, layer.weight_scale.shape
        if args.strategy == "block":
            low, high = -(peaks := torch.rand(shape) / 20 + 0.04), peaks
        else:
            low, high = (layer.weight + 0.02).reshape(*shape, -1).aminmax(dim=-1)
        global_scale = getattr(layer, "weight_global_scale", None)
        if global_scale is not None:
            global_scale.copy_(quantization.utils.generate_gparam(low.min(), high.max()))
        scale, zero_point = quantization.utils.calculate_qparams(low, high, args, global_scale)
        layer.weight_scale.copy_(scale)
        layer.weight_zero_point.copy_(zero_point)
    return model


@pytest.mark.parametrize(
    "schemes",
    [
        *([name] for name in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")),
        *([name] for name in ("NVFP4", "NVFP4A16", "MXFP4A16")),
        [{"num_bits": 8, "strategy": "channel", "symmetric": False}],
        [{"num_bits": 4, "strategy": "tensor", "symmetric": False}],
        ["W4A16", "FP8_DYNAMIC", "W8A16"],
    ],
    ids=str,
)
def test_compressed_tensors_own_files_load_to_its_own_weights(tmp_path, schemes):
    model = calibrated(schemes)
    compressor = pytest.importorskip("compressed_tensors").ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(tmp_path)
    state, config = dict(model.state_dict()), json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    state = {name: x.clone() for name, x in state.items()}
    compressor.decompress_model(model)
    wanted = {f"{i}.weight": layer.weight.detach() for i, layer in enumerate(model)}
    # It decodes NVFP4 in bfloat16.
    assert_loads_to(tmp_path, state, config, wanted, 2**-7 if "NVFP4" in str(schemes) else 1e-7)


def test_a_g_idx_beside_compressed_tensors_packed_integers(tmp_path):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    codes, scales = torch.randint(-8, 8, (8, 64), dtype=torch.int8), torch.rand(8, 2)
    g_idx = torch.randperm(64, dtype=torch.int32) // 32
    parts = {"packed": helpers.pack_to_int32(codes, 4), "scale": scales, "shape": torch.tensor([8, 64]), "g_idx": g_idx}
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    state = {f"up.weight_{name}": x for name, x in parts.items()}
    assert_loads_to(tmp_path, state, config, {"up.weight": codes * scales[:, g_idx]})
    with pytest.raises(ValueError, match="has a transform_config"):
        assert_loads_to(tmp_path, state, config | {"transform_config": {"config_groups": {"u": {}}}}, {})


@pytest.mark.parametrize(
    ("k", "is_nested", "storage"), [(256, False, "uint8"), (256, True, "bfloat16"), (96, True, "uint8")]
)
def test_bitsandbytes_own_files_load_to_its_own_weights(tmp_path, k, is_nested, storage):
    bnb = pytest.importorskip("bitsandbytes")
    options = {"quant_type": "nf4", "compress_statistics": is_nested, "quant_storage": getattr(torch, storage)}
    layer = torch.nn.Sequential(bnb.nn.Linear4bit(k, 200, **options)).to("cpu")
    wanted = bnb.functional.dequantize_4bit(layer[0].weight.data, layer[0].weight.quant_state)
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    assert_loads_to(tmp_path, layer.state_dict(), config, {"0.weight": wanted}, 1e-6)
