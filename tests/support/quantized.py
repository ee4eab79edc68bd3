"""Quantised arrays in NumPy, written from the documented formats, and a model of the kernel that multiplies them."""

import functools
import statistics
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jax_kernels.kernels.quantized.planning.arguments import QuantizeArguments, QuantizedGemmArguments
from jax_kernels.runtime.launch import unflatten
from tests.support import data, expressions, oracle
from tests.support.models import matrix, vector, view

FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"


def _normal_float():
    """NF4 as its paper defines it: evenly spaced quantiles of the normal distribution on each side of 0."""
    quantile, top = np.vectorize(statistics.NormalDist().inv_cdf), 0.9677083
    values = np.concatenate([-quantile(np.linspace(top, 0.5, 8)), quantile(np.linspace(0.5, top, 9)[1:])])
    return values / values.max()


NIBBLES = {
    "int4": np.array([*range(8), *range(-8, 0)], float),
    FP4: np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]),
    "nf4": _normal_float(),
}
# For each nibble of 16 stored bytes, which of the 32 entries it holds.
_ORDER = np.array([8 * j + 2 * t + h for t in range(4) for h in range(2) for j in range(4)])


def _unpack_nibbles(pairs):
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def _pack_nibbles(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def _per_entry(x, shape, block):
    """Repeats scales or zero points over their blocks, so that an array of this shape has one for each entry."""
    rows, columns = (
        np.arange(size) // (block_size or max(size, 1)) for size, block_size in zip(shape[-2:], block, strict=True)
    )
    return x[..., np.minimum(rows, x.shape[-2] - 1), :][..., np.minimum(columns, x.shape[-1] - 1)]


class Parts(NamedTuple):
    """A quantised array in the layout that a checkpoint has."""

    values: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None
    dtype: str
    block: tuple
    global_scale: np.ndarray | None = None
    order: np.ndarray | None = None

    @property
    def real(self):
        return self.dequantized()

    def dequantized(self, wide="float64"):
        """The real array, with its values rounded to a dtype before they are scaled, which changes only NF4's."""
        numbers = (
            NIBBLES[self.dtype][_unpack_nibbles(self.values)] if self.dtype in NIBBLES else oracle.wide(self.values)
        )
        numbers = oracle.wide(numbers.astype(wide))
        scales = self.scales.view(ml_dtypes.float8_e8m0fnu) if self.scales.dtype == np.uint8 else self.scales
        if self.zero_points is not None:
            numbers = numbers - _per_entry(oracle.wide(self.zero_points), numbers.shape, self.block)
        real = numbers * _per_entry(oracle.wide(scales), numbers.shape, self.block)
        if self.global_scale is not None:
            real = real * oracle.wide(self.global_scale)[..., None, None]
        if self.order is not None:
            real = np.take_along_axis(real, np.broadcast_to(np.argsort(self.order)[..., None, :], real.shape), -1)
        return real

    @property
    def stored(self):
        """The values in the kernels' order."""
        if self.dtype not in NIBBLES:
            return self.values
        codes = _unpack_nibbles(self.values)
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % 32)])
        return _pack_nibbles(codes.reshape(*codes.shape[:-1], -1, 32)[..., _ORDER].reshape(codes.shape))

    def made(self, api, convert=np.asarray):
        """The `Quantized` that a front end makes from these parts."""
        given = {name: convert(x) if isinstance(x, np.ndarray) else x for name, x in self._asdict().items()}
        return api.Quantized.from_parts(**given)


def parts(shape, dtype, block=(1, None), scales="float32", zero_points=None, seed=0):
    """Random parts in which any finite code may occur, scaled so that products with normal activations are near 1."""
    rng, (*batch, n, k) = np.random.default_rng(seed), shape
    values = rng.integers(0, 256, (*batch, n, k // 2 if dtype in NIBBLES else k), np.uint8)
    if dtype not in NIBBLES:
        values = np.where((values & 127 == 127) & (dtype == FP8), 0, values).astype(np.uint8).view(dtype)
    counts = (
        *batch,
        *(-(-size // block_size) if block_size else 1 for size, block_size in zip((n, k), block, strict=True)),
    )
    typical = 1 / (4 if dtype in NIBBLES else 80) / max(k, 1) ** 0.5
    factors = typical * 2 ** rng.uniform(-2, 1, counts)
    factors = factors.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8) if scales == "uint8" else factors.astype(scales)
    offsets = rng.integers(0 if zero_points == "uint8" else -8, 8, counts).astype(zero_points) if zero_points else None
    return Parts(values, factors, offsets, dtype, block)


# For each format, the arguments that `parts` takes after the shape.
FORMATS = {
    "fp8 rows": (FP8,),
    "fp8 blocks": (FP8, (128, 128)),
    "int8 rows with zero points": ("int8", (1, None), "bfloat16", "int8"),
    "int4 groups": ("int4", (1, 128)),
    "int4 groups with zero points": ("int4", (1, 64), "float16", "float32"),
    "mxfp4": (FP4, (1, 32), "uint8"),
    "blocks of 16": (FP4, (1, 16)),
}


def nvfp4(*shape, block=16, seed=0):
    """e2m1 values with e4m3 scales, and a global scale for each matrix."""
    given, rng = parts(shape, FP4, (1, block), seed=seed), np.random.default_rng(seed)
    factors = np.asarray(2 ** rng.uniform(-12, -10, shape[:-2]), np.float32)
    return given._replace(scales=(given.scales / factors[..., None, None]).astype(FP8), global_scale=factors)


def reordered(*shape, seed=0):
    """int4 as GPTQ has it with `desc_act`, and with another order for each matrix."""
    order = np.random.default_rng(seed).random((*shape[:-2], shape[-1])).argsort().astype(np.int32)
    return parts(shape, "int4", (1, 64), "float16", "int8", seed=seed)._replace(order=order)


# The parts of arrays in format 2, by their shape.
FORMAT_2 = {"nvfp4": nvfp4, "a global scale": functools.partial(nvfp4, block=32), "an order": reordered}


def activations(shape, dtype="bfloat16", seed=0):
    return data.normal(shape, dtype, seed=100 + seed)


def _dequantized_operand(static, operand, dtype, blocks, name, rows=slice(None)):
    assert operand.address % 16 == 0 and operand.columns * (2 if dtype in ("bfloat16", "float16") else 1) % 16 == 0
    if dtype in NIBBLES:
        codes = _unpack_nibbles(matrix(operand, np.uint8))
        values = _pack_nibbles(codes.reshape(*codes.shape[:-1], -1, 32)[..., np.argsort(_ORDER)].reshape(codes.shape))
    else:
        values = matrix(operand, dtype)[:, rows]
    if not blocks.arrays.scales:
        return oracle.wide(values)
    shape = operand.batch, blocks.rows, blocks.columns
    scales, zero_points, global_scale = blocks.arrays
    zero_points = view(zero_points, shape, static["zero_points_dtype"]) if zero_points else None
    global_scale = view(global_scale, shape[:1], np.float32) if global_scale else None
    scales = view(scales, shape, static[f"{name}_scales_dtype"])
    given = Parts(values, scales, zero_points, dtype, (blocks.block_rows, blocks.block_k), global_scale)
    real = given.dequantized(static["a_dtype"] if dtype == "nf4" else "float64")
    return real if static["b_k_major"] else oracle.wide(real.astype(static["a_dtype"]))


class Product:
    """The dequantised operands of a launch, and its result."""

    def __init__(self, static, args):
        product, self.static, self.args = args.ragged.product, static, args
        self.out = matrix(product.out, static["out_dtype"])
        rows = slice(None)
        if static["gathers_a"]:  # Rows of no expert hold any entry.
            rows = (view(args.entries, self.out.shape[1:2], np.int32) // args.experts_per_token).clip(
                0, product.a.rows - 1
            )
        a = _dequantized_operand(static, product.a, static["a_dtype"], args.a, "a", rows)
        b = _dequantized_operand(static, product.b, static["b_dtype"], args.b, "b")
        b = b if static["b_k_major"] else b.mT
        k, n, step = min(a.shape[2], b.shape[2]), self.out.shape[2], 1 + static["is_interleaved"]
        self.a, self.b, self.up, self.terms = a[..., :k], b[:, ::step][:, :n, :k], None, {"transpose_b": True}
        if static["gated"]:
            up = _dequantized_operand(
                static, product.b._replace(address=product.up), static["b_dtype"], args.b._replace(arrays=args.up), "b"
            )
            self.up = up[:, args.up_start :: step][:, :n, :k]
        for name in (name for name in ("a_scale", "b_scale", "bias") if f"{name}_dtype" in static):
            values = vector(getattr(product, name), static[f"{name}_dtype"])
            self.terms[name] = np.expand_dims(values, 2 if name == "a_scale" else 1)

    def pre_activations(self, group, rows):
        """Those of one group of a ragged product."""
        args, terms, n, step = self.args, dict(self.terms), self.out.shape[2], 1 + self.static["is_interleaved"]
        bias = up_bias = np.pad(terms.pop("bias", np.zeros((len(self.b), 1, n))), [(0, 0), (0, 0), (0, 2 * n)])
        if self.static["gated"] and args.up_bias:
            up_bias = vector(args.ragged.product.bias._replace(address=args.up_bias), self.static["bias_dtype"])
            up_bias = up_bias[:, None, args.up_start :]
        return [
            oracle.matmul(self.a[0, rows], w[group], **terms, bias=each[group, :, ::step][:, :n])
            for w, each in ((self.b, bias), (self.up, up_bias))
            if w is not None
        ]


@np.errstate(all="ignore")
def gemm_quantized(static, slots):
    args = unflatten(QuantizedGemmArguments, slots)
    call, ragged = Product(static, args), args.ragged
    a, out = call.a, call.out
    if not static["ragged"]:
        products = [oracle.matmul(a, w, **call.terms) for w in (call.b, call.up) if w is not None]
        out[:] = expressions.value(static["function"], *products)
        return
    if static["is_routed"]:
        edges = view(ragged.table, (ragged.groups + 3, 2), np.int32)[None, 1:-1, 0]
    else:
        sizes, rows_per_set = view(ragged.sizes, (ragged.sets, ragged.groups), np.int32), a.shape[1] // ragged.sets
        starts = view(ragged.starts, (ragged.sets, 1), np.int32) if ragged.starts else np.zeros((ragged.sets, 1), int)
        edges = (
            np.concatenate([starts, sizes], 1).clip(0).cumsum(1).clip(0, rows_per_set)
            + rows_per_set * np.arange(ragged.sets)[:, None]
        )
        out[:] = 0
    for number, rows in enumerate(map(slice, edges[:, :-1].flat, edges[:, 1:].flat)):
        out[0, rows] = expressions.value(static["function"], *call.pre_activations(number % len(call.b), rows))


@np.errstate(all="ignore")
def quantize(static, slots):
    args = unflatten(QuantizeArguments, slots)
    per_row = -(-args.k // 128)
    shape = args.blocks // per_row, args.k
    x = view(args.x, shape, static["dtype"]).astype(np.float32)
    scales = view(args.scales, (shape[0], per_row), np.float32)
    scales[:] = np.maximum.reduceat(abs(x), range(0, args.k, 128), 1) * np.float32(1 / 448)
    view(args.values, shape, FP8)[:] = (x / np.where(scales > 0, scales, 1).repeat(128, 1)[:, : args.k]).clip(-448, 448)


KERNELS = {"gemm_quantized": gemm_quantized, "quantize": quantize}
