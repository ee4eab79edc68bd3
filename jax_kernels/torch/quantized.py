"""quantize and Quantized on torch tensors, and the ops that take one."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from jax_kernels.operations.core.operation import Operation
from jax_kernels.operations.quantized import array as quantized
from jax_kernels.operations.quantized import format_code, stacks
from jax_kernels.operations.quantized import parts as quantized_parts
from jax_kernels.operations.quantized import quantize as rounding
from jax_kernels.operations.quantized.array import LEAVES, Block, Format, QuantizedBase, QuantizedLeaves
from jax_kernels.operations.quantized.operation import QUANTIZED_OPERATIONS, lost_gradient
from jax_kernels.torch import binding, launcher, private, replay
from jax_kernels.torch.custom_op import TorchBackend

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Quantized(QuantizedBase, torch.nn.Module):
    """Stands for a real tensor [..., n, k] that equals `(values - zero_points) * scales`, with a scale for each block.

    `jkt.quantize` and `from_parts` make one. It stands as a weight in `linear`, and with their transposing flag set in
    `matmul`, `gated_matmul`, `ragged_dot` and `moe`. It also stands as a search's database. It gets no gradient. Its
    tensors are in an order that suits the kernels, so use `parts` to read them.

    It is a module, whose buffers are `values`, `scales`, `zero_points`, `global_scale`, `order` and `format_code`. So
    as an attribute of another module it is in that one's `state_dict`, and moves with it. A change of dtype leaves it
    as it is.
    """

    # Whether it was made from a tensor that needs a gradient, which a product cannot pass on to that tensor.
    _hides_gradient = False

    def __init__(
        self,
        values: Tensor,
        scales: Tensor,
        zero_points: Tensor | None,
        format: Format,
        global_scale: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.format = format
        # A pytree's leaves need not be tensors, which `register_buffer` would demand.
        self._buffers.update(
            values=values, scales=scales, zero_points=zero_points, global_scale=global_scale, order=order
        )
        self._buffers["format_code"] = self._format_code() if isinstance(values, Tensor) else None

    def _format_code(self) -> Tensor:
        """The encoded format, filled on the device because a CUDA graph could not capture a copy from the host."""
        return torch.full((), format_code.encode(self.format), dtype=torch.int64, device=self.device)

    @classmethod
    def from_parts(
        cls,
        values: Tensor,
        scales: Tensor,
        *,
        dtype: torch.dtype | str,
        block: Block,
        zero_points: Tensor | None = None,
        global_scale: Tensor | float | None = None,
        order: Tensor | None = None,
    ) -> "Quantized":
        """From a checkpoint's tensors, as they are.

        Args:
          values: [..., n, k] in `dtype`. For 4 bits, uint8 [..., n, k / 2] or [..., n, blocks, bytes], with the low
            half of each byte first, and int4 in two's complement.
          scales: an entry for each block, as floating-point numbers, or as e8m0 or its bits in uint8.
          dtype: float8_e4m3fn, int8, int4, uint4, float4_e2m1fn or nf4. Codes of uint4 and their zero points are
            stored as int4, with 8 taken from both.
          block: the rows and the entries along k that share a scale. None is the whole axis.
          zero_points: an entry for each block.
          global_scale: one number, or one for each matrix, which multiplies the scales. Those may then stay in e4m3.
          order: [k] or [..., k] integers. Column j of the other parts is column `order[j]` of the array.
        """
        if isinstance(global_scale, int | float) and isinstance(values, Tensor):
            global_scale = values.new_full((), global_scale, dtype=torch.float32)
        given = dict(zip(LEAVES, (values, scales, zero_points, global_scale, order), strict=True))
        launcher.check_tensors({name: x for name, x in given.items() if x is not None or name in LEAVES[:2]})
        if order is not None and not (order.is_meta or order.is_floating_point() or private.is_traced()):
            quantized_parts.check_order(order.cpu().numpy())
        parts: dict[str, Any] = {name: x.detach() if isinstance(x, Tensor) else None for name, x in given.items()}
        leaves = QuantizedLeaves(format=quantized.format_of(dtype, block, takes_unsigned=True), **parts)
        return _as_module(quantized_parts.from_parts(TorchBackend(values.device, None), leaves), [values, scales])

    @classmethod
    def stack(cls, arrays: Iterable["Quantized"]) -> "Quantized":
        """Joins arrays of one shape and format along a new first axis, as `torch.stack` does."""
        members = list(arrays)
        device = getattr(members[0], "device", None) if members else None
        joined = _as_module(stacks.stacked(TorchBackend(device or torch.device("cpu"), None), members, Quantized))
        joined._hides_gradient = any(x._hides_gradient for x in members)
        return joined

    def __getitem__(self, index: object) -> "Quantized":
        """Indexes the leading axes. The result shares its memory with this one where a tensor's would."""
        part = _sharing_leaves(stacks.indexed(self, index))
        part._hides_gradient = self._hides_gradient
        return part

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
          leaves: `values`, `scales` and any of `zero_points`, `global_scale` and `order`, by name or in that order.
          dtype: that of the tensor that was saved. So are `block` and `shape`.
        """
        launcher.check_tensors(named := quantized_parts.named_leaves(leaves))
        return _as_module(
            quantized_parts.from_leaves(named, quantized.format_of(dtype, block, takes_unsigned=True), shape)
        )

    @property
    def dtype(self) -> torch.dtype | str:
        """The dtype of the values, or "nf4"."""
        if self.format.dtype == "nf4":
            return "nf4"
        return getattr(torch, self.format.dtype.replace("e2m1fn", "e2m1fn_x2"))  # torch's fp4 dtype is a packed pair.

    @property
    def ndim(self) -> int:
        return int(self._buffers["values"].ndim)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, *args: Any, **kwargs: Any) -> "Quantized":
        """A new Quantized on a device. The arguments are those of `Module.to`, and a dtype among them is ignored."""
        moved = Quantized(**self.__getstate__())
        moved._hides_gradient = self._hides_gradient
        return torch.nn.Module.to(moved, *args, **kwargs)

    def parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The values, the scales, and the zero points or None, in the form that `from_parts` takes."""
        return quantized_parts.parts(TorchBackend(self.device, None), self)

    def dequantize(self) -> Tensor:
        """The tensor that it stands for, in float32."""
        quantized.check_fit(self, "this Quantized")
        return quantized.dequantize(TorchBackend(self.device, None), self)

    def forward(self) -> "Quantized":
        """Gives a new Quantized of the same leaves. An offloaded one has leaves only while it is being called."""
        return _sharing_leaves(self)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, dtype={self.format.dtype}, block={self.block}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the leaves, but keeps their dtypes. A module moves and casts its children through this method.

        `fn` is given the leaves viewed as integers, which few casts touch.
        """
        for name, leaf in self.named_leaves.items():
            moved = fn(bits := leaf.view(_INTEGER_OF_SIZE[leaf.itemsize]))
            self._buffers[name] = moved.view(leaf.dtype) if moved.dtype == bits.dtype else leaf.to(moved.device)
        self._buffers["format_code"] = self._format_code()
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        """Loads the leaves, but refuses another format, and other dtypes, which torch would convert.

        The last of torch's further arguments, `rest`, is the list of error messages.
        """
        saved_code, own_code = state_dict.get(f"{prefix}format_code"), format_code.encode(self.format)
        mismatches = []  # pairs that describe what was saved and what this Quantized has
        if saved_code is not None and not saved_code.is_meta and int(saved_code) != own_code:
            mismatches.append((format_code.describe(int(saved_code)), format_code.describe(own_code)))
        for name in LEAVES:
            saved, leaf = state_dict.get(prefix + name), self._buffers[name]
            if f"{prefix}values" in state_dict and _describe_leaf(saved) != _describe_leaf(leaf):
                mismatches.append((f"{_describe_leaf(saved)} {name}", f"{_describe_leaf(leaf)} {name}"))
        if not mismatches:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        saved_text, own_text = mismatches[0]
        rest[-1].append(f"the saved Quantized {prefix[:-1]} has {saved_text}, and this one has {own_text}.")

    def __getstate__(self) -> dict[str, Any]:
        """Gives the state to pickle. Saved files hold its keys, so they must not change."""
        return dict(zip(self.format.leaf_names, self.leaves, strict=True), format=self.format)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Quantized.__init__(self, **state)


def _describe_leaf(leaf: Tensor | None) -> str:
    return "no" if leaf is None else str(leaf.dtype)


def _flatten(x: Quantized) -> tuple[dict[str, Tensor], str]:
    """Gives the leaves, and a text with the format. From version 2 on, that also names the leaves."""
    leaves, text = x.named_leaves, x.format.pytree_text
    return leaves, " ".join([text, *leaves]) if x.format.version > 1 else text


def _unflatten(leaves: Iterable[Tensor], text: str) -> Quantized:
    format_text, *names = text.split()
    named: dict[str, Any] = {"zero_points": None} | dict(zip(names or LEAVES, leaves, strict=False))
    return Quantized(format=Format.parse(format_text), **named)


# Saved files hold the import paths of these two classes, and the name of the pytree node.
torch.serialization.add_safe_globals([Quantized, Format])
private.register_pytree(Quantized, _flatten, _unflatten, "jax_kernels.Quantized")


def _is_differentiated(tensors: Sequence[Tensor | None]) -> bool:
    needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return needs_gradient or launcher.has_tangents(tensors)


def _sharing_leaves(x: QuantizedBase) -> Quantized:
    """Makes a new Quantized that shares the leaves of another quantised array."""
    return Quantized(x.values, x.scales, x.zero_points, x.format, x.global_scale, x.order)


def _as_module(x: QuantizedLeaves, sources: Sequence[Tensor] = ()) -> Quantized:
    """Makes a Quantized of some leaves, and notes whether the tensors that they came from are being differentiated."""
    module = _sharing_leaves(x.mapped(Tensor.contiguous))
    module._hides_gradient = _is_differentiated(sources)
    return module


def quantize(x: Tensor, dtype: torch.dtype | str, *, block: Block = (1, None)) -> Quantized:
    """Rounds x to the nearest numbers of 8 or 4 bits, with a float32 scale for each block.

    A scale maps its block's largest magnitude to the dtype's largest: 448, 127, 7, 6 or 1. No gradient passes through
    it: a quantised weight is frozen, and a product by quantised activations that need a gradient is an error.

    Args:
      x: `[..., n, k]` floats.
      dtype: float8_e4m3fn, int8, int4, float4_e2m1fn or nf4.
      block: the rows and the entries along k that share a scale. None is the whole axis. The last block may be short.

    Returns:
      A Quantized of the same shape.

    >>> w = jkt.quantize(torch.tensor([[7.0, 1.2], [-0.5, 0.0]]), "int4")
    >>> jkt.matmul(torch.ones(2, dtype=torch.bfloat16), w, transpose_b=True).tolist()
    [8.0, -0.5]
    """
    launcher.check_tensors({"x": x})
    leaves = rounding.quantize(TorchBackend(x.device, None), x.detach(), quantized.format_of(dtype, block))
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
        leaves, formats = variant.flattened(arguments[:array_count], _detached_leaves)
        return replay.call(body, *leaves, formats, *arguments[array_count:])

    return call


def _would_lose_gradient(x: Quantized) -> bool:
    return (x._hides_gradient and private.may_differentiate()) or _is_differentiated(x.leaves)


def _detached_leaves(x: Quantized) -> list[Tensor | None]:
    """All of `LEAVES`, detached from autograd. They are read from the buffers, since a module's attributes are slow."""
    buffers = x._buffers
    return [leaf.detach() if (leaf := buffers[name]) is not None and leaf.requires_grad else leaf for name in LEAVES]


binding.bind(rounding.RULES)
