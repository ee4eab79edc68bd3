"""The torch implementation of `Backend` (operations/core/backend.py), the array functions that operations use."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true
from torch.nn import functional

from jax_kernels.expressions.function import Arithmetic
from jax_kernels.operations.core.backend import Backend, Conventions
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.launch import MAX_ALIGNMENT
from jax_kernels.runtime.shapes import Shape, is_empty, is_one
from jax_kernels.torch import arithmetic, launcher, private


def _with_axis_size(shape: Shape, axis: int, size: int) -> list[int]:
    return [size if i == axis % len(shape) else other for i, other in enumerate(shape)]


def _saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts floats to int64 as XLA converts to an integer dtype: clamped to its range, and with zero for NaN."""
    limits, x = torch.iinfo(dtype), x.double().nan_to_num(0)
    upper = min(limits.max, 2**63 - 1)
    return torch.where(x >= upper, upper, x.clamp(min=limits.min).long())


def _may_overwrite(x: Tensor) -> bool:
    """Whether nothing traces or differentiates the steps on a tensor, so that they can write their results in place."""
    return type(x) is Tensor and not (private.is_traced() or private.may_have_tangents() or x.requires_grad)


@dataclasses.dataclass
class ArrayBackend(Backend):
    """The array functions that all torch backends share. New tensors are made on `device`."""

    device: torch.device

    conventions: ClassVar[Conventions] = Conventions(
        index_dtype="int64",
        nan_order="largest",
        axis_keyword="dim",
        selects_in_scalars=True,
        selects_in_fp8=False,
        has_symbolic_ints=True,
        fuses_steps=False,
    )
    smaller: ClassVar[Any] = staticmethod(min)
    broadcast: ClassVar[Any] = staticmethod(torch.broadcast_to)
    concatenate: ClassVar[Any] = staticmethod(torch.cat)
    where: ClassVar[Any] = staticmethod(torch.where)
    exp: ClassVar[Any] = staticmethod(torch.exp)
    log: ClassVar[Any] = staticmethod(torch.log)
    tanh: ClassVar[Any] = staticmethod(torch.tanh)
    softplus: ClassVar[Any] = staticmethod(functional.softplus)

    def is_on_accelerator(self) -> bool:
        return self.device.type != "cpu"

    def holds(self, condition: Any) -> bool:
        return bool(guard_or_true(condition))

    def argsort(self, x: Tensor) -> Tensor:
        return x.argsort(stable=True)

    def count_up_to(self, ascending: Tensor, limits: Tensor) -> Tensor:
        return torch.searchsorted(ascending, limits, right=True)

    def magnitude(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        magnitudes = x.detach().abs().nan_to_num(0, 0)
        peak = (magnitudes.sum if is_empty(x.shape) else magnitudes.amax)(tuple(axes), keepdim=True)
        return torch.where(peak > 0, peak / (2 * peak.frexp().mantissa), 1)

    def is_symbolic(self, value: object) -> bool:
        return isinstance(value, torch.SymInt)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if x.dtype == (torch_dtype := getattr(torch, dtype)):
            return x
        x = x.real if x.dtype.is_complex and not torch_dtype.is_complex else x
        if x.is_floating_point() and dtypes.is_integer(dtype):
            x = _saturating_cast(x, torch_dtype)
        return x.to(torch_dtype)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def argmax(self, x: Tensor) -> Tensor:
        return x.argmax(-1).int()

    def added(self, x: Tensor, term: Tensor) -> Tensor:
        return x.add_(term) if _may_overwrite(x) and _may_overwrite(term) else x + term

    def largest(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.amax(tuple(axes), keepdim=True)

    def moveaxis(self, x: Tensor, source: Sequence[int], destination: Sequence[int]) -> Tensor:
        return x.movedim(tuple(source), tuple(destination))

    def zeros(self, shape: Shape, dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=self.device)

    def exponentials(self, x: Tensor, lowest: float) -> tuple[Tensor, Tensor, Tensor]:
        shift = x.amax(-1, keepdim=True).clamp(min=lowest)
        shifted = x.sub_(shift).exp_() if _may_overwrite(x) else (x - shift).exp()
        return shift[..., 0], shifted, shifted.sum(-1)

    def times(self, x: Tensor, factor: Tensor, dtype: str) -> Tensor:
        if private.is_traced() or private.may_differentiate() or type(x) is not Tensor:
            return self.cast(x * factor, dtype)
        return torch.mul(x, factor, out=torch.empty_like(x, dtype=getattr(torch, dtype)))

    def vjp(self, function: Callable[[Any], Sequence[Tensor]], x: Any, cotangents: Sequence[Tensor | None]) -> Any:
        def used_results(x: Any) -> list[Tensor]:
            return [result for result, g in zip(function(x), cotangents, strict=True) if g is not None]

        return torch.func.vjp(used_results, x)[1]([g for g in cotangents if g is not None])[0]

    def arithmetic(self, like: Tensor) -> Arithmetic[Tensor]:
        return Arithmetic(arithmetic.STEPS, lambda value: like.new_full((), value))

    def fresh(self, x: Tensor, dtype: str) -> Tensor:
        return x.clone() if dtypes.of(x) == dtype else self.cast(x, dtype)

    def counts(self, x: Tensor) -> Tensor:
        return x if x.dtype == torch.int32 else x.long().clamp(0, 2**31 - 1).int()

    def dense(self, x: Tensor) -> Tensor:
        return launcher.dense(x, MAX_ALIGNMENT)

    def span(self, x: Tensor) -> Tensor:
        return x.as_strided(((x.shape[-2] - 1) * x.stride(-2) + x.shape[-1],), (1,))

    def stored(self, x: Tensor) -> Tensor:
        return x

    def is_transposed(self, x: Tensor) -> bool:
        return not x.is_contiguous() and x.mT.is_contiguous()

    def pad(self, x: Tensor, rows: int, columns: int) -> Tensor:
        if x.itemsize == 1 and x.is_floating_point():  # fp8 cannot be padded as it is.
            return self.pad(x.view(torch.uint8), rows, columns).view(x.dtype)
        return functional.pad(x, (0, columns, 0, rows))

    def take(self, x: Tensor, positions: Tensor, axis: int) -> Tensor:
        dtype, needs_gradient = dtypes.of(x), x.requires_grad and torch.is_grad_enabled()
        # `gather` supports few of the fp8 and unsigned dtypes, so they are gathered as signed integers.
        if (dtypes.is_fp8(dtype) or dtype.startswith("uint")) and not needs_gradient:
            return self.bitcast(self.take(self.bitcast(x, f"int{8 * x.itemsize}"), positions, axis), dtype)
        shape = torch.broadcast_shapes(_with_axis_size(x.shape, axis, 1), positions.shape)
        return x.expand(_with_axis_size(shape, axis, x.shape[axis])).gather(axis, positions.expand(shape))

    def put(self, x: Tensor, positions: Tensor, values: Tensor, axis: int) -> Tensor:
        scatter = x.scatter_ if _may_overwrite(x) and _may_overwrite(values) else x.scatter
        return scatter(axis, positions.expand(values.shape), values)

    def put_in_rows(self, x: Tensor, columns: Tensor, values: Tensor | float) -> Tensor:
        positions = columns.long().clamp(0, x.shape[-1] - 1)[..., None]
        entries = torch.where(positions[..., 0] == columns, values, self.take(x, positions, -1)[..., 0])
        return self.put(x, positions, entries[..., None], -1)

    def scatter(self, terms: Tensor, positions: Tensor, axis: int, size: int) -> Tensor:
        # torch.compile fails on a cotangent's size if the data decides it, so sizes come from the positions.
        shape = [terms.shape[i] if is_one(extent) else extent for i, extent in enumerate(positions.shape)]
        return terms.new_zeros(_with_axis_size(shape, axis, size)).scatter_add(axis, positions.expand(shape), terms)

    def add_rows(self, terms: Tensor, positions: Tensor, n: int) -> Tensor:
        """Adds terms into rows in the same order on every run, by a function that is deterministic on the device.

        `index_put` sorts on a GPU and uses atomic additions on the CPU, and `index_add` does the opposite.
        """
        *batch, _, d = terms.shape
        first_rows = torch.arange(math.prod(batch), device=positions.device).reshape(*batch, 1) * n
        flat_positions, terms = (positions + first_rows).flatten(), terms.flatten(0, -2)
        zeros = terms.new_zeros(first_rows.numel() * n, d)
        if terms.is_cuda:
            sums = zeros.index_put_((flat_positions,), terms, accumulate=True)
        else:
            sums = zeros.index_add_(0, flat_positions, terms)
        return sums.view(*batch, n, d)

    def block(self, x: Tensor, start: int, size: int, axis: int) -> Tensor:
        return x.narrow(axis, min(start, x.shape[axis] - size), size)

    def window(self, x: Tensor, blocks: Mapping[int, tuple[int, int]]) -> Tensor:
        for axis, (start, size) in blocks.items():
            x = self.block(x, start, size, axis)
        return x

    def with_block(self, x: Tensor, block: Tensor, start: int, axis: int) -> Tensor:
        # torch.func cannot write a block that it maps over into an array that it does not.
        if private.is_transformed():
            start = min(start, x.shape[axis] - block.shape[axis])
            return x.slice_scatter(block, axis, start, start + block.shape[axis])
        self.block(x, start, block.shape[axis], axis).copy_(block)
        return x

    def loop(self, first: int, stop: int, step: Callable[[int, Any], Any], state: Any) -> Any:
        return functools.reduce(lambda state, number: step(number, state), range(first, stop), state)

    def repeat(self, count: Tensor, most: int, step: Callable[[int, Any], Any], state: Any) -> Any:
        if count.is_meta or launcher.dry_run():  # There is no data, and all steps make the same calls.
            return self.loop(0, min(most, 1), step, state)
        is_capturing = count.is_cuda and torch.cuda.is_current_stream_capturing()
        return self.loop(0, most if is_capturing else int(count), step, state)
