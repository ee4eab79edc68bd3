"""Applies a function, or its VJP, to whole arrays in one pass. A thread owns eight neighbouring entries."""

import dataclasses
from typing import Any

from cutlass import Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.activation import arithmetic
from jax_kernels.kernels.activation.planning.arguments import ENTRIES_PER_THREAD, ActivationArguments

_THREADS = 256


@dataclasses.dataclass(frozen=True)
class Activation:
    function: str  # the text of its expression
    out_dtype: str
    x_dtype: str
    up_dtype: str | None = None
    cotangent_dtype: str | None = None

    def _apply(self, args: ActivationArguments, first: Int64) -> None:
        arrays = (self.x_dtype, args.x), (self.up_dtype, args.up)
        entries = list(zip(*(ptx.load_floats(dtype, x, first) for dtype, x in arrays if dtype), strict=True))
        results: list[list[Float32]]
        if self.cotangent_dtype:
            pairs = zip(entries, ptx.load_floats(self.cotangent_dtype, args.cotangent, first), strict=True)
            results = [arithmetic.value_and_gradients(self.function, inputs, g)[1] for inputs, g in pairs]
        else:
            results = [[arithmetic.value(self.function, inputs)] for inputs in entries]
        for address, values in zip((args.out, args.up_gradient), zip(*results, strict=True), strict=False):
            ptx.store_floats(self.out_dtype, address, first, list(values))

    @cute.kernel
    def kernel(self, args: ActivationArguments) -> None:
        first = (Int64(ptx.block()) * _THREADS + Int64(ptx.thread())) * ENTRIES_PER_THREAD
        if first < args.count:
            self._apply(args, first)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(ActivationArguments, arguments)
        blocks = Uint32(ptx.ceil_div(args.count, _THREADS * ENTRIES_PER_THREAD))
        ptx.name_kernel(self.kernel, "activation_gradients" if self.cotangent_dtype else "activation")
        self.kernel(args).launch(grid=(blocks, 1, 1), block=(_THREADS, 1, 1), stream=stream)
