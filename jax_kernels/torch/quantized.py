"""quantize and Quantized on torch tensors, and the ops that take one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from jax_kernels.operations.core.operation import Operation
from jax_kernels.operations.quantized import array as quantized
from jax_kernels.operations.quantized.array import LEAVES, Block, Format, QuantizedBase, QuantizedLeaves
from jax_kernels.operations.quantized.operation import QUANTIZED_OPERATIONS, lost_gradient
from jax_kernels.torch import binding, launcher, private, replay
from jax_kernels.torch.custom_op import TorchBackend

# A state_dict holds the format as one int64, whose decimal digits are these fields, from the highest down.
_FIELD_DIGITS = {"version": 1, "dtype": 2, "padding": 2, "block rows": 7, "block length": 7}
# A dtype is stored as its position here, so a new one goes at the end.
_DTYPES = ("float8_e4m3fn", "int8", "int4", "float4_e2m1fn")
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _encode_format(format_: Format) -> int:
    """Packs a format into the integer that a state_dict holds. A block size of None is stored as 0."""
    code, fields = 0, (format_.version, _DTYPES.index(format_.dtype), format_.padding, *format_.block)
    for field, digits in zip(fields, _FIELD_DIGITS.values(), strict=True):
        code = code * 10**digits + min(field or 0, 10**digits - 1)
    return code


def _describe_format_code(code: int) -> str:
    fields = {}
    for name, digits in reversed(_FIELD_DIGITS.items()):
        code, fields[name] = divmod(code, 10**digits)
    if fields["version"] != quantized.VERSION or fields["dtype"] >= len(_DTYPES):
        return f"format {fields['version']}, which this release does not read"
    block = fields["block rows"] or None, fields["block length"] or None
    return f"{_DTYPES[fields['dtype']]} in blocks of {block}, with {fields['padding']} entries of padding"


class Quantized(QuantizedBase, torch.nn.Module):
    """Stands for a real tensor [..., n, k] that equals `(values - zero_points) * scales`, with a scale for each block.

    `jkt.quantize` and `from_parts` make one. It stands as a weight in `linear`, and with their transposing flag set in
    `matmul`, `gated_matmul`, `ragged_dot` and `moe`. It also stands as a search's database. It gets no gradient. Its
    tensors are in an order that suits the kernels, so use `parts` to read them.

    It is a module, whose buffers are `values`, `scales`, `zero_points` and `format_code`. So as an attribute of another
    module it is in that one's `state_dict`, and moves with it. A change of dtype leaves it as it is.
    """

    # Whether it was made from a tensor that needs a gradient, which a product cannot pass on to that tensor.
    _hides_gradient = False

    def __init__(self, values: Tensor, scales: Tensor, zero_points: Tensor | None, format: Format) -> None:
        super().__init__()
        self.format = format
        # A pytree's leaves need not be tensors, which `register_buffer` would demand.
        self._buffers.update(values=values, scales=scales, zero_points=zero_points)
        self._buffers["format_code"] = self._format_code() if isinstance(values, Tensor) else None

    def _format_code(self) -> Tensor:
        """The encoded format, filled on the device because a CUDA graph could not capture a copy from the host."""
        return torch.full((), _encode_format(self.format), dtype=torch.int64, device=self.device)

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
          dtype: float8_e4m3fn, int8, int4, uint4 or float4_e2m1fn. Codes of uint4 and their zero points are stored as
            int4, with 8 taken from both.
          block: the rows and the entries along k that share a scale. None is the whole axis.
          zero_points: an entry for each block.
        """
        zeros = {} if zero_points is None else {"zero_points": zero_points}
        launcher.check_tensors({"values": values, "scales": scales, **zeros})
        parts = [None if x is None else x.detach() for x in (values, scales, zero_points)]
        format_ = quantized.format_of(dtype, block, takes_unsigned=True)
        return _as_module(quantized.from_parts(TorchBackend(values.device, None), parts, format_), [values, scales])

    @classmethod
    def from_leaves(
        cls,
        leaves: Mapping[str, Tensor] | Sequence[Tensor | None],
        *,
        dtype: torch.dtype | str,
        block: Block,
        shape: Sequence[int],
    ) -> "Quantized":
        """From the leaves of a Quantized that was saved, as its `state_dict` has them.

        Args:
          leaves: `values`, `scales` and perhaps `zero_points`, by those names or in that order.
          dtype: that of the tensor that was saved. So are `block` and `shape`.
        """
        launcher.check_tensors(named := quantized.named_leaves(leaves))
        return _as_module(quantized.from_leaves(named, quantized.format_of(dtype, block, takes_unsigned=True), shape))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values."""
        return getattr(torch, self.format.dtype.replace("e2m1fn", "e2m1fn_x2"))

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, *args: Any, **kwargs: Any) -> "Quantized":
        """A new Quantized on a device. The arguments are those of `Module.to`, and a dtype among them is ignored."""
        moved = Quantized(*self.leaves, self.format)
        moved._hides_gradient = self._hides_gradient
        return torch.nn.Module.to(moved, *args, **kwargs)

    def parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The values, the scales, and the zero points or None, in the form that `from_parts` takes."""
        return quantized.parts(TorchBackend(self.device, None), self)

    def dequantize(self) -> Tensor:
        """The tensor that it stands for, in float32."""
        quantized.check_fit(self, "this Quantized")
        return quantized.dequantize(TorchBackend(self.device, None), self)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, dtype={self.format.dtype}, block={self.block}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the leaves, but keeps their dtypes. A module moves and casts its children through this method.

        `fn` is given the leaves viewed as integers, which few casts touch.
        """
        for name, leaf in zip(LEAVES, self.leaves, strict=True):
            if leaf is not None:
                moved = fn(bits := leaf.view(_INTEGER_OF_SIZE[leaf.itemsize]))
                self._buffers[name] = moved.view(leaf.dtype) if moved.dtype == bits.dtype else leaf.to(moved.device)
        self._buffers["format_code"] = self._format_code()
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        """Loads the leaves, but refuses another format, and other dtypes, which torch would convert.

        The last of torch's further arguments, `rest`, is the list of error messages.
        """
        saved_code, own_code = state_dict.get(f"{prefix}format_code"), _encode_format(self.format)
        mismatches = []  # pairs that describe what was saved and what this Quantized has
        if saved_code is not None and not saved_code.is_meta and int(saved_code) != own_code:
            mismatches.append((_describe_format_code(int(saved_code)), _describe_format_code(own_code)))
        for name, leaf in zip(LEAVES, self.leaves, strict=True):
            saved = state_dict.get(prefix + name)
            if f"{prefix}values" in state_dict and _describe_leaf(saved) != _describe_leaf(leaf):
                mismatches.append((f"{_describe_leaf(saved)} {name}", f"{_describe_leaf(leaf)} {name}"))
        if not mismatches:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        saved_text, own_text = mismatches[0]
        rest[-1].append(f"the saved Quantized {prefix[:-1]} has {saved_text}, and this one has {own_text}.")

    def __getstate__(self) -> dict[str, Any]:
        """Gives the state to pickle. Saved files hold its keys, so they must not change."""
        return dict(zip(LEAVES, self.leaves, strict=True), format=self.format)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Quantized.__init__(self, **state)


def _describe_leaf(leaf: Tensor | None) -> str:
    return "no" if leaf is None else str(leaf.dtype)


# Saved files hold the import paths of these two classes, and the name of the pytree node.
torch.serialization.add_safe_globals([Quantized, Format])
private.register_pytree(
    Quantized,
    LEAVES,
    lambda x: ([leaf for leaf in x.leaves if leaf is not None], x.format.pytree_text),
    lambda leaves, text: Quantized(leaves[0], leaves[1], leaves[2] if leaves[2:] else None, Format.parse(text)),
    "jax_kernels.Quantized",
)


def _is_differentiated(tensors: Sequence[Tensor | None]) -> bool:
    needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return needs_gradient or launcher.has_tangents(tensors)


def _as_module(x: QuantizedLeaves, sources: Sequence[Tensor] = ()) -> Quantized:
    """Makes a Quantized of some leaves, and notes whether the tensors that they came from are being differentiated."""
    module = Quantized(*x.mapped(Tensor.contiguous).leaves, x.format)
    module._hides_gradient = _is_differentiated(sources)
    return module


def quantize(x: Tensor, dtype: torch.dtype | str, *, block: Block = (1, None)) -> Quantized:
    """Rounds x to the nearest numbers of 8 or 4 bits, with a float32 scale for each block.

    A scale maps its block's largest magnitude to the dtype's largest: 448, 127, 7 or 6. No gradient passes through it:
    a quantised weight is frozen, and a product by quantised activations that need a gradient is an error.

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
    leaves = quantized.quantize(TorchBackend(x.device, None), x.detach(), quantized.format_of(dtype, block))
    return _as_module(leaves, [x])


def public_body(
    operation: Operation, autocast: Collection[str] = (), pack: Callable[..., Any] = lambda x: x
) -> Callable[..., Any]:
    """Makes a public function's body for calls in which some arrays are Quantized. It calls `replay.call` itself."""
    variant, array_count = QUANTIZED_OPERATIONS[operation.name], len(operation.arguments or operation.operands._fields)
    body = binding.public_body(variant, autocast, pack)

    def call(*arguments: Any) -> Any:
        first = arguments[0]
        if isinstance(first, Quantized) and variant.takes_quantized_activations and _would_lose_gradient(first):
            raise lost_gradient(variant.arguments[0], "quantise its detach(), or run under torch.no_grad()")
        arrays = [_detached_leaves(x) if isinstance(x, Quantized) else x for x in arguments[:array_count]]
        variant.check_given(arrays)
        leaves, formats = variant.flattened(arrays)
        return replay.call(body, *leaves, formats, *arguments[array_count:])

    return call


def _would_lose_gradient(x: Quantized) -> bool:
    return (x._hides_gradient and private.may_differentiate()) or _is_differentiated(x.leaves)


def _detached_leaves(x: Quantized) -> QuantizedLeaves:
    """The leaves of a Quantized, detached from autograd. Each is read from the module only once."""
    buffers = x._buffers
    return QuantizedLeaves(
        _detached(buffers["values"]), _detached(buffers["scales"]), _detached(buffers["zero_points"]), x.format
    )


def _detached(leaf: Tensor | None) -> Tensor | None:
    return leaf.detach() if leaf is not None and leaf.requires_grad else leaf
