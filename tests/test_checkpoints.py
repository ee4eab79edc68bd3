"""load_checkpoint, on folders that are written here."""

import codecs
import json
import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from jax_kernels.checkpoints.layer import Parts
from jax_kernels.checkpoints.rows import gathered
from tests.support import data, oracle, processes, quantized
from tests.support.checkpoints import WRITERS, awq, fp8, gptq, named, write
from tests.support.meshes import mesh_of

pytest.importorskip("safetensors")
PLAIN = {"norm.weight": data.normal((5,), "bfloat16"), "steps": np.array(3), "empty": np.zeros((0, 2), "float32")}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("shape", "files"), [((136, 192), 1), ((2, 8, 192), 3)], ids=["one file", "a stack in three"])
def test_each_format_stands_for_its_numbers_in_about_as_many_bytes(tmp_path, writer, shape, files):
    tensors, config, real = WRITERS[writer](shape)
    loaded = jk.load_checkpoint(write(tmp_path, PLAIN | named("mlp.up", tensors), config, files))
    assert loaded.keys() == {*PLAIN, "mlp.up.weight"}
    for name, x in PLAIN.items():
        np.testing.assert_array_equal(loaded[name], x)
    np.testing.assert_array_equal((w := loaded["mlp.up.weight"]).dequantize(), real.astype(np.float32))
    assert sum(x.nbytes for x in jax.tree.leaves(w)) < 1.05 * sum(x.nbytes for x in tensors.values())
    assert (w.order is None) == (not config.get("desc_act")) and not (config.get("sym") and w.zero_points is not None)


def test_g_idx_is_honoured_though_the_config_denies_desc_act(tmp_path):
    tensors, config, real = gptq((8, 64), desc_act=True)
    w = jk.load_checkpoint(write(tmp_path, named("up", tensors), config | {"desc_act": False}))["up.weight"]
    assert (
        oracle.error(jk.matmul(x := data.normal((3, 64)), w, transpose_b=True, precision="highest"), x @ real.T) < 1e-5
    )


@pytest.mark.parametrize("form", ["a BOM and CRLF", "UTF-16", "in text_config", "as AutoGPTQ saves it", "as a link"])
def test_folders_as_they_are_really_saved(tmp_path, form):
    tensors, config, real = gptq((8, 64))
    folder = write(tmp_path / "my model [é]", named("up", tensors), config)
    file, text = folder / "config.json", json.dumps({"quantization_config": config}, indent=1)
    if form == "a BOM and CRLF":
        file.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    elif form == "UTF-16":
        file.write_text(text, "utf-16")
    elif form == "in text_config":
        file.write_text(f'{{"text_config": {text}}}')
    elif form == "as a link":
        (folder / "model.safetensors").symlink_to((folder / "model.safetensors").rename(tmp_path / "blob"))
    else:
        file.write_text("{}")
        (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
        (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
        (folder / "._gptq_model-4bit-32g.safetensors").write_text("macOS")
    np.testing.assert_array_equal(jk.load_checkpoint(str(folder))["up.weight"].dequantize(), real.astype(np.float32))


def test_include_and_devices(tmp_path):
    tensors, config, real = fp8((256, 384))
    folder = write(tmp_path, PLAIN | named("a", tensors) | named("b", tensors), config)
    second, mesh = jax.devices("cpu")[1], mesh_of(AxisType.Explicit)
    assert {x.device for x in jax.tree.leaves(jk.load_checkpoint(folder, second))} == {second}
    specs = {"a.weight": P("y", None), "b.weight": P(None, "y")}
    loaded = jk.load_checkpoint(folder, lambda name: NamedSharding(mesh, specs[name]), include=specs.__contains__)
    assert {name: w.values.sharding.spec for name, w in loaded.items()} == specs
    for w in loaded.values():
        got = jk.matmul(x := data.normal((3, 384)), w, transpose_b=True, precision="highest")
        assert oracle.error(got, x @ real.T) < 1e-5


def test_it_holds_one_layer_at_a_time(tmp_path):
    tensors, config, _ = awq((512, 512))
    folder = write(tmp_path, {name: x for i in range(40) for name, x in named(i, tensors).items()}, config)
    jk.load_checkpoint(folder, include=lambda name: name == "0.weight")
    tracemalloc.start()
    jk.load_checkpoint(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * tensors["qweight"].nbytes


TENSORS, CONFIG, _ = gptq((8, 64), desc_act=True)


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        ({}, {"quant_method": "hqq"}, "quant_method is 'hqq', and must be 'awq' or"),
        ({}, {"bits": 3}, "bits is 3, and must be 4 or 8"),
        ({}, {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({}, {"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({}, {"quant_method": "bitsandbytes"}, "bnb_4bit_quant_type is 'fp4'"),
        ({}, {"group_size": "32"}, "group_size must be a positive integer"),
        ({}, {"group_size": 64}, r"up.qzeros must have shape \(1, 1\), got \(2, 1\)"),
        ({}, {"quant_method": "fp8"}, "up.qweight is part of a quantised layer, whose values are .* not in fp8's"),
        ({}, None, "up.qweight is part of a quantised layer, but the config names no format"),
        ({"scales": None}, {}, "cannot load up.weight: the checkpoint lacks up.scales"),
        ({"g_idx": None}, {}, "lacks up.g_idx"),
        ({"qweight": None}, {}, "up.qzeros is part of a quantised layer"),
        ({"g_idx": np.zeros(64, "int32")}, {}, "g_idx must put 32 columns in each group"),
        ({"qweight": np.zeros((8, 8), "int16")}, {}, "up.qweight must be int32, got int16"),
        ({"ids": np.array([2**40])}, {}, "cannot load up.ids: it holds integers that do not fit"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, tensors, config, words):
    kept = {name: x for name, x in (TENSORS | tensors).items() if x is not None}
    with pytest.raises(ValueError, match=words):
        jk.load_checkpoint(write(tmp_path, named("up", kept), None if config is None else CONFIG | config))


def test_fp8_without_its_scales_is_refused(tmp_path):
    tensors, config, _ = fp8((8, 64))
    with pytest.raises(ValueError, match=r"lacks up\.weight_scale_inv"):
        jk.load_checkpoint(write(tmp_path, {"up.weight": tensors["weight"]}, config))


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("model-2-of-2.safetensors", lambda text: text[:-1], "model-2-of-2.safetensors is damaged, incomplete"),
        ("model-2-of-2.safetensors", lambda text: b"version https://git-lfs", "or not a safetensors file"),
        ("model-2-of-2.safetensors", None, "model-2-of-2.safetensors"),
        ("model.safetensors.index.json", None, "must have model.safetensors or"),
        ("model.safetensors.index.json", lambda text: text.replace(b"model-2", b"../model-2"), "a file in its folder"),
        ("model.safetensors.index.json", lambda text: text.replace(b"model-2", b"model-1"), "lists steps in"),
        ("config.json", lambda text: text[:-1], "config.json is not JSON"),
        ("config.json", None, "config.json"),
    ],
)
def test_damaged_folders_are_refused_by_name(tmp_path, file, change, words):
    path = write(tmp_path, PLAIN, files=2) / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        jk.load_checkpoint(tmp_path)


def test_a_name_that_is_no_folder_goes_to_the_hub_unless_it_is_a_path(tmp_path, monkeypatch):
    asked, folder = [], write(tmp_path, PLAIN)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *args, **keys: asked.append((*args, keys)) or folder
    )
    assert jk.load_checkpoint("owner/name", revision="v1").keys() == PLAIN.keys()
    for path in (tmp_path / "absent", "./absent", tmp_path / "config.json"):
        with pytest.raises(OSError, match=r"there is no folder|is a file"):
            jk.load_checkpoint(path)
    assert [(name, keys["revision"]) for name, keys in asked] == [("owner/name", "v1")]


def test_jax_needs_no_torch(tmp_path):
    tensors, config, _ = fp8((8, 64))
    folder = str(write(tmp_path, named("up", tensors), config))
    program = f"import sys, jax_kernels as jk; print(*jk.load_checkpoint({folder!r}), 'torch' in sys.modules)"
    assert processes.python(program) == "up.weight False"


@pytest.mark.parametrize("global_scales", [(2.0, 2.0), (2.0, 0.5)])
def test_weights_are_stacked_and_joined_by_their_rows(global_scales):
    """Only the first has zero points. Two that differ in their global scales fold those into their scales."""
    given = [quantized.parts((6, 64), "int4", (1, 16), seed=seed) for seed in (0, 1)]
    sources = [
        Parts(x.values, x.scales.astype("float8_e4m3fn"), "int4", (1, 16), zero_points, np.array([scale], np.float32))
        for x, scale, zero_points in zip(given, global_scales, (np.ones((6, 4), np.int8), None), strict=True)
    ]
    real = np.concatenate([jk.Quantized.from_parts(**x._asdict()).dequantize() for x in sources])
    for rows in (np.arange(12).reshape(2, 6), np.arange(12).reshape(2, 6).T.ravel()):
        np.testing.assert_array_equal(
            jk.Quantized.from_parts(**gathered(sources, rows)._asdict()).dequantize(), real[rows]
        )
    with pytest.raises(ValueError, match="not quantised alike"):
        gathered([sources[0], sources[1]._replace(block=(1, 32))], np.arange(12))
    with pytest.raises(ValueError, match="g_idx differ"):
        gathered([sources[0], sources[1]._replace(order=np.arange(64)[::-1])], np.arange(12))
