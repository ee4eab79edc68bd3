"""Writes checkpoints in the published formats with NumPy alone. Each writer gives the tensors and the real weight."""

import json

import numpy as np

from tests.support import quantized

_CODES = {"float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0", "bfloat16": "BF16", "bool": "BOOL"}


def write_file(file, tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, x in tensors.items():
        code = _CODES.get(x.dtype.name) or f"{x.dtype.kind.upper()}{8 * x.itemsize}"
        header[name] = {"dtype": code, "shape": x.shape, "data_offsets": [len(data), len(data) + x.nbytes]}
        data += x.tobytes()
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write(folder, tensors, quantization=None, files=1):
    """With several files, the tensors are dealt out in turn, so that a layer's are in different ones."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization} if quantization else {}))
    names = ["model.safetensors"] if files == 1 else [f"model-{i + 1}-of-{files}.safetensors" for i in range(files)]
    where = {name: names[i % files] for i, name in enumerate(tensors)}
    for file in names:
        write_file(folder / file, {name: x for name, x in tensors.items() if where[name] == file})
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return folder


def _words(codes, bits, columns=None):
    """Packs the last axis into int32. Field j of a word gets entry `columns[j]` of that word's run."""
    runs = codes.reshape(*codes.shape[:-1], -1, 32 // bits).astype(np.int64)
    fields = runs if columns is None else runs[..., columns]
    return (fields << bits * np.arange(32 // bits)).sum(-1).astype(np.uint32).view(np.int32)


def _integers(shape, bits, group, seed):
    rng, (*batch, n, k) = np.random.default_rng(seed), shape
    groups = (*batch, 1 if group == -1 else -(-k // group), n)
    scales = (rng.uniform(0.5, 1, groups) / 2**bits / 4).astype(np.float16)
    return rng.integers(0, 2**bits, (*batch, k, n)), rng.integers(0, 2**bits, groups), scales, rng


def awq(shape, group=32, seed=0):
    codes, zeros, scales, _ = _integers(shape, 4, group, seed)
    g_idx, columns = np.arange(shape[-1]) // group, [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": _words(codes, 4, columns), "qzeros": _words(zeros, 4, columns), "scales": scales}
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return tensors, config, ((codes - zeros[..., g_idx, :]) * scales[..., g_idx, :]).mT


def gptq(shape, bits=4, group=32, desc_act=False, sym=False, layout="gptq", seed=0):
    codes, zeros, scales, rng = _integers(shape, bits, group, seed)
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if sym else zeros
    g_idx = np.arange(shape[-1], dtype=np.int32) // (shape[-1] if group == -1 else group)
    g_idx = rng.permutation(g_idx) if desc_act else g_idx
    tensors = {
        "qweight": _words(codes.mT, bits).mT,
        "qzeros": _words((zeros - (layout == "gptq")) % 2**bits, bits),
        "scales": scales,
        "g_idx": np.broadcast_to(g_idx, (*shape[:-2], shape[-1])),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act, "sym": sym}
    return tensors, config | {"checkpoint_format": layout}, ((codes - zeros[..., g_idx, :]) * scales[..., g_idx, :]).mT


def fp8(shape, block=(128, 128), scales="float32", seed=0):
    given = quantized.parts(shape, quantized.FP8, block or (None, None), scales, seed=seed)
    stored = given.scales.view("float8_e8m0fnu") if scales == "uint8" else given.scales
    tensors = {"weight": given.values, "weight_scale_inv": stored if block else stored.reshape(shape[:-2])}
    return tensors | {"activation_scale": np.ones(1)}, {"quant_method": "fp8", "weight_block_size": block}, given.real


def fp4_in_int8(shape, seed=0):
    given = quantized.parts(shape, quantized.FP4, (1, 32), "uint8", seed=seed)
    tensors = {"weight": given.values.view(np.int8), "scale": given.scales.view("float8_e8m0fnu")}
    return tensors, {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}, given.real


def mxfp4(shape, seed=0):
    given = quantized.parts(shape, quantized.FP4, (1, 32), "uint8", seed=seed)
    tensors = {"weight_blocks": given.values.reshape(*shape[:-1], -1, 16), "weight_scales": given.scales}
    return tensors, {"quant_method": "mxfp4"}, given.real


WRITERS = {
    "awq": awq,
    "gptq": gptq,
    "gptq, symmetric": lambda shape: gptq(shape, sym=True),
    "gptq with desc_act": lambda shape: gptq(shape, desc_act=True),
    "gptq with a short last group": lambda shape: gptq(shape, group=128, desc_act=True),
    "gptq_v2 with one group": lambda shape: gptq(shape, group=-1, layout="gptq_v2"),
    "gptq with 8 bits": lambda shape: gptq(shape, bits=8),
    "fp8": fp8,
    "fp8 with e8m0": lambda shape: fp8(shape, scales="uint8"),
    "fp8 with one scale": lambda shape: fp8(shape, block=None),
    "fp4 in int8": fp4_in_int8,
    "mxfp4": mxfp4,
}


def named(module, tensors):
    return {f"{module}.{key}": x for key, x in tensors.items()}
