"""Tests name Hopper's tilings. On a card that multiplies with mma.sync, each stands for its nearest kind there."""

import dataclasses

from jax_kernels.kernels.gemm.planning.dense import GEMM
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.quantized.planning.tunables import QUANTIZED


def ported(config, tunable, call, target):
    """The tiling for a target. K is cut into slices where Hopper splits it, and short steps stand for multicast."""
    if target.has_wgmma or not isinstance(config, Config) or not config.is_asynchronous:
        return config
    takes_slices = tunable in (GEMM, QUANTIZED) and not {"up", "sizes", "tables"} & set(call.options.extras)
    tiling = dataclasses.replace(
        config,
        arch=target.features.name,
        consumers=1 if config.pingpong else config.consumers,
        pingpong=False,
        cluster_m=1,
        cluster_n=1,
        split_k=1,
        slices=config.slices * config.split_k if takes_slices else 1,
        keeps_a=False,
        uses_mma_sync=False,
        epilogue_buffers=tunable.default(call, target).epilogue_buffers,
    )
    if tiling.consumers == 3:
        tiling = dataclasses.replace(tiling, consumers=2, **{"tile_n" if tiling.swapped else "tile_m": 128})
    if tunable is not QUANTIZED and (config.cluster_m > 1 or tiling.stages < 2):
        return dataclasses.replace(tiling, step_bytes=64)
    return tiling
