"""The benchmark of `quantize` on activations, which is the format that it has a kernel for."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, normals
from jax_kernels.kernels.quantized.planning.quantize import BLOCK_LENGTH
from jax_kernels.operations.quantized.array import ACTIVATION_FORMAT, LARGEST_VALUE

_FP8 = ACTIVATION_FORMAT.dtype


def _ours(frontend: Any, x: Any, implementation: str | None) -> Any:
    return frontend.quantize(x, _FP8, block=ACTIVATION_FORMAT.block).leaves[:2]


def _xla(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    blocks = x.astype(jnp.float32).reshape(len(x), -1, BLOCK_LENGTH)
    scales = abs(blocks).max(-1) / LARGEST_VALUE[_FP8]
    return (blocks / scales[..., None]).astype(_FP8).reshape(x.shape), scales


def _with_torch(torch: Any, x: Any) -> Any:
    blocks = x.float().view(len(x), -1, BLOCK_LENGTH)
    scales = blocks.abs().amax(-1) / LARGEST_VALUE[_FP8]
    return (blocks / scales[..., None]).to(torch.float8_e4m3fn).view(x.shape), scales


def _case(workload: WorkloadView) -> Case:
    if workload["block"] != f"1x{BLOCK_LENGTH}" or workload["k"] % BLOCK_LENGTH:
        raise ValueError(
            f"quantize is timed in whole blocks of 1x{BLOCK_LENGTH}, got {workload['block']} and k={workload['k']}"
        )
    shape = workload["m"], workload["k"]
    return Case(
        lambda key: normals(key, [shape], workload["dtype"]), _ours, {"xla": _xla}, _with_torch, case.agree_by_norm
    )


BENCHMARK = Benchmark(
    sizes={"m": Setting(128, "rows"), "k": Setting(512, "depth")},
    options={
        "dtype": Setting("bfloat16", case.DTYPE_HELP),
        "weights": Setting(_FP8, f"only {_FP8}", (_FP8,)),
        "block": Setting(f"1x{BLOCK_LENGTH}", f"only 1x{BLOCK_LENGTH}"),
    },
    case=_case,
)
