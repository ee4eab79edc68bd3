"""quantize and Quantized on torch tensors, and the ops that take one."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from jax_kernels.operations import quantized
from jax_kernels.operations.quantized import Block, Format, Stored
from jax_kernels.operations.variants import Variant
from jax_kernels.torch import binding, launcher, private, shortcut
from jax_kernels.torch.custom_op import Step, Torch


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized(Stored):
    """Stands for a real tensor [..., n, k] that equals `(values - zero_points) * scales`, with a scale for each block.

    `jkt.quantize` and `from_parts` make one. It stands as a weight in `linear`, and with their transposing flag set in
    `matmul`, `gated_matmul`, `ragged_dot` and `moe`. It also stands as a search's database. It gets no gradient. Its
    tensors are in an order that suits the kernels, so use `parts` to read them. `torch.save` and `torch.load` take it.
    """

    @classmethod
    def from_parts(
        cls,
        values: Tensor,
        scales: Tensor,
        *,
        dtype: torch.dtype | str,
        block: Block,
        zero_points: Tensor | None = None,
    ) -> "Quantized":
        """From a checkpoint's tensors, as they are.

        Args:
          values: [..., n, k] in `dtype`. For 4 bits, uint8 [..., n, k / 2] or [..., n, blocks, bytes], with the low
            half of each byte first, and int4 in two's complement.
          scales: an entry for each block, as floating-point numbers, or as e8m0 or its bits in uint8.
          dtype: float8_e4m3fn, int8, int4 or float4_e2m1fn.
          block: the rows and the entries along k that share a scale. None is the whole axis.
          zero_points: an entry for each block.
        """
        zeros = {} if zero_points is None else {"zero_points": zero_points}
        launcher.check_tensors({"values": values, "scales": scales, **zeros})
        parts = [None if x is None else x.detach() for x in (values, scales, zero_points)]
        return _made(quantized.from_parts(Torch(values.device, None), parts, quantized.format_of(dtype, block)))

    @property
    def dtype(self) -> torch.dtype:
        """Of the values."""
        return getattr(torch, self.format.dtype.replace("e2m1fn", "e2m1fn_x2"))

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, device: torch.device | str | int) -> "Quantized":
        return self.mapped(lambda x: x.to(device=device))

    def parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The values, the scales, and the zero points or None, in the form that `from_parts` takes."""
        return quantized.parts(Torch(self.device, None), self)

    def dequantize(self) -> Tensor:
        """The tensor that it stands for, in float32."""
        quantized.check_fit(self, "this Quantized")
        return quantized.dequantize(Torch(self.device, None), self)


# Saved files hold these names.
torch.serialization.add_safe_globals([Quantized, Format])
private.register_pytree(
    Quantized,
    lambda x: ([leaf for leaf in x.leaves if leaf is not None], x.format.text),
    lambda leaves, text: Quantized(leaves[0], leaves[1], leaves[2] if leaves[2:] else None, Format.parse(text)),
    "jax_kernels.Quantized",
)


def _made(x: Stored) -> Quantized:
    return Quantized(*x.leaves, x.format).mapped(Tensor.contiguous)


def quantize(x: Tensor, dtype: torch.dtype | str, *, block: Block = (1, None)) -> Quantized:
    """Rounds x to the nearest numbers of 8 or 4 bits, with a float32 scale for each block.

    A scale maps its block's largest magnitude to the dtype's largest: 448, 127, 7 or 6. No gradient passes through it.

    Args:
      x: `[..., n, k]` floats.
      dtype: float8_e4m3fn, int8, int4 or float4_e2m1fn.
      block: the rows and the entries along k that share a scale. None is the whole axis. The last block may be short.

    Returns:
      A Quantized of the same shape.

    >>> w = jkt.quantize(torch.tensor([[7.0, 1.2], [-0.5, 0.0]]), "int4")
    >>> jkt.matmul(torch.ones(2, dtype=torch.bfloat16), w, transpose_b=True).tolist()
    [8.0, -0.5]
    """
    launcher.check_tensors({"x": x})
    return _made(quantized.quantize(Torch(x.device, None), x.detach(), quantized.format_of(dtype, block)))


def bind(variant: Variant, options: str, results: str = "Tensor", plain: Step | None = None) -> binding.Binding:
    """Registers the op. `options` is its schema's part for the operation's own."""
    kind = variant.operands
    tensors = ", ".join(f"Tensor{'?' * (name in kind._field_defaults)} {name}" for name in kind._fields)
    schema = f"({tensors}, {options}, str formats, str? implementation) -> {results}"
    return binding.Binding(variant, schema, plain and variant.lifted(plain))


def public(
    variant: Variant, autocast: Collection[str] = (), pack: Callable[..., Any] = lambda x: x
) -> Callable[..., Any]:
    """A function of the arguments that the operation's own body takes, of which some are Quantized."""
    body, count = binding.public(variant, autocast, pack), len(variant.base.arguments or variant.base.operands._fields)

    def call(*arguments: Any) -> Any:
        arrays = [x.mapped(Tensor.detach) if _is_trained(x) else x for x in arguments[:count]]
        leaves, formats = variant.flattened(arrays)
        return shortcut.call(body, *leaves, formats, *arguments[count:])

    return call


def _is_trained(x: object) -> bool:
    return isinstance(x, Quantized) and any(leaf is not None and leaf.requires_grad for leaf in x.leaves)
