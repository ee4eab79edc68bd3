"""Grids of shapes between and around the suite's rows, to show where the speed drops sharply."""

import itertools

from jax_kernels.bench.workload import Workload, make_workload

# With more elements than this, `lax.top_k` takes seconds, and the plot shows nothing new.
_MAX_ELEMENTS = 1 << 26
_ROWS, _LENGTHS, _KS = (1, 37, 1000, 30000), (33, 500, 4097, 50257, 1000003), (1, 7, 50, 333, 4000, 30000)

# The (n, k) of each layer's matmul.
LAYERS = {
    "Llama-3-8B qkv": (6144, 4096),
    "Llama-3-8B out": (4096, 4096),
    "Llama-3-8B up": (14336, 4096),
    "Llama-3-8B down": (4096, 14336),
    "GPT-2 qkv": (2304, 768),
    "GPT-2 out": (768, 768),
    "GPT-2 up": (3072, 768),
    "GPT-2 down": (768, 3072),
}
_MS = (1, 8, 48, 128, 300, 768, 2048, 5000, 16384)


def sweep(op: str) -> list[Workload]:
    if op == "top_k":
        shapes = [(rows, n) for rows, n in itertools.product(_ROWS, _LENGTHS) if rows * n <= _MAX_ELEMENTS]
        return [make_workload(op, {"rows": rows, "n": n, "k": k}) for rows, n in shapes for k in (*_KS, n) if k <= n]
    if op == "matmul":
        layers = itertools.product(LAYERS.items(), _MS)
        return [make_workload(op, {"name": name, "m": m, "n": n, "k": k}) for (name, (n, k)), m in layers]
    return []
