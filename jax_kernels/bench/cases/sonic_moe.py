"""Times SonicMoE's layer, as a program of its own, because its tuner cannot share a process with JAX.

It takes a workload's settings as JSON. Its last line of output is a JSON list of the microseconds of device time, which
it measures in short bursts as jax_kernels/timing.py does, and the peak megabytes.
"""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

_ROUNDS, _CALLS, _REST_SECONDS = 3, 2, 0.02


def _microseconds(torch: Any, step: Callable[[], object]) -> float:
    time.sleep(_REST_SECONDS)
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_CALLS):
            step()
        torch.cuda.synchronize()
    return float(sum(event.self_device_time_total for event in profile.key_averages())) / _CALLS


def main(tokens: int, d: int, n: int, experts: int, k: int, dtype: str, backward: bool) -> list[float]:
    torch = importlib.import_module("torch")

    def normal(*shape: int, scale: float = 1) -> Any:
        return (torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") * scale).requires_grad_(backward)

    layer = importlib.import_module("sonicmoe").moe_TC_softmax_topk_layer
    stream = torch.cuda.current_stream().cuda_stream
    x, cotangent, router = normal(tokens, d), normal(tokens, d), normal(experts, d, scale=d**-0.5)
    w_in, w_out = normal(experts, 2 * n, d, scale=d**-0.5), normal(experts, d, n, scale=n**-0.5)

    def step() -> list[Any]:
        matrices = w_in.permute(1, 2, 0), None, w_out.permute(1, 2, 0), None
        out = layer(x, router, *matrices, k, stream, is_inference_mode_enabled=not backward)[0]
        return [out, *(torch.autograd.grad(out, (x, router, w_in, w_out), cotangent.detach()) if backward else ())]

    step()
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated() + sum(result.nbytes for result in step())
    megabytes = (torch.cuda.max_memory_allocated() - baseline_bytes) / 1e6
    return [statistics.median(_microseconds(torch, step) for _ in range(_ROUNDS)), megabytes]


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
