"""Which top-k algorithm serves a call, and with what sizes.

The inputs are x [..., n] and, optionally, int32 lengths [...]. Row counts only guide the choice: every
configuration is right for any count.
"""

import dataclasses
import math
from collections.abc import Iterator

from jax_kernels.authoring import Argument, Array, Call, Pointer, Scalar, Size, Target, Tunable
from jax_kernels.kernels.top_k import layout, order

MAX_K = 4096
# The lanes kernel keeps an index in 16 bits, and a list of this many keys in a lane's registers.
LANES_MAX_N, LANES_MAX_K = 1 << 15, 32
# What a symbolic row count is taken to be: a batch that is served well at either extreme.
UNKNOWN_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Options:
    k: int
    largest: bool = True
    fill_index: int = -1
    nan_is_largest: bool = False  # torch's order, in which a NaN's sign does not count


@dataclasses.dataclass(frozen=True)
class Config:
    method: str  # "lanes", or a method of chunks.py
    threads: int  # that share a row, in one block
    cluster: int = 1
    loads: int = 4  # vectors in flight for each thread
    table: int = 0  # maxima of a row in shared memory
    stored: int = 0  # maxima of a row in scratch, for "deep"
    float64: bool = False  # whether "lanes" compares 48-bit keys as doubles


def _power_of_two(least: float) -> int:
    return 1 << (max(1, math.ceil(least)) - 1).bit_length()


def _capacity(k: int) -> int:
    """Of a list. Normal data sends about 1.3 k elements to it, and an overflow costs only time."""
    return (min(2 * k, k + max(1024, k // 2)) + 64) // 2 * 2


def _vectors(call: Call) -> int:
    (x, *_) = call.inputs
    return -(-x.shape[-1] * order.BITS[x.dtype] // 128)


def _shared_bytes(call: Call, config: Config) -> int:
    return layout.shared_bytes(config.threads, _capacity(call.options.k), config.table)


def _stored(config: Config) -> int:
    return config.stored or config.table


def _refusal(call: Call, target: Target) -> str | None:
    x, k = call.inputs[0], call.options.k
    if x.dtype not in order.BITS:
        return f"no kernel selects among {x.dtype}; there are kernels for {', '.join(order.BITS)}"
    if x.shape[-1] is None or k is None:
        return "k or the length of the selected axis is symbolic"
    if k > MAX_K:
        return f"k = {k} is above {MAX_K}, the most that the kernels sort on chip"
    return None


def _default(call: Call, target: Target) -> Config:
    return Config("block", 256, table=1024)


def _candidates(call: Call, target: Target) -> Iterator[Config]:
    n, k, vectors = call.inputs[0].shape[-1], call.options.k, _vectors(call)
    bits = order.BITS[call.inputs[0].dtype]
    if k <= LANES_MAX_K and n <= 4096:
        for lanes in (1, 2, 4, 8, 16, 32):
            if n / 256 <= lanes <= max(1, n / 8):
                for float64 in (False, True)[: 1 + (bits == 32)]:
                    yield Config("lanes", lanes, float64=float64)
    whole = _power_of_two(vectors + 1)
    tables = [t for t in (1 << p for p in range(6, 16)) if min(4 * k, whole) <= t <= max(64, whole) and (t <= 16 * (n * k) ** 0.5) and (t >= (n * k) ** 0.5 / 8 or t >= 8192)]
    found = []
    for table in tables or [min(whole, 32768)]:
        for threads in (64, 128, 256, 512, 1024):
            if threads <= max(vectors, 64) and max(table / 64, k / 16) <= threads:
                found += [Config("block", threads, loads=loads, table=table) for loads in (4, 8)]
                if threads >= 256 and vectors >= 4096:
                    found += [Config("cluster", threads, c, table=table) for c in (2, 4, 8)]
                    found += [Config("split", threads, loads=loads, table=table) for loads in (4, 8)]
    if vectors >= 1 << 16:
        for stored in (8192, 16384, 32768, 65536, 131072):
            for table in (_power_of_two(max(512, 4 * k)), _power_of_two(max(2048, 8 * k))):
                if 4 * table <= stored <= vectors // 8:
                    found += [Config("deep", 1024, loads=loads, table=table, stored=stored) for loads in (4, 8)]
    yield from (c for c in found if _shared_bytes(call, c) <= target.shared_bytes)


def _results(call: Call) -> tuple[Array, Array]:
    x = call.inputs[0]
    shape = (*x.shape[:-1], call.options.k)
    return Array(shape, x.dtype), Array(shape, "int32")


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    bits = order.BITS[call.inputs[0].dtype]
    if config.method == "lanes":
        width = _power_of_two(call.options.k)
        return {"method": "lanes", "bits": bits, "width": width, "lanes": config.threads, "float64": config.float64}
    return {"method": config.method, "bits": bits, "threads": config.threads, "cluster": config.cluster, "loads": config.loads}


def _scratch(call: Call, config: Config) -> int:
    return 4 * _stored(config) if config.method in ("split", "deep") else 0


def _arguments(call: Call, config: Config, target: Target) -> list[Argument]:
    x, options, count = call.inputs[0], call.options, len(call.inputs)
    # A buffer that the call lacks is stood in for by x, and never read.
    unaligned = [Pointer(buffer, align=1) for buffer in (0, count - 1, count, count + 1)]
    arguments: list[Argument] = [*unaligned, count - 1, Size(0, 0, -1), x.shape[-1], options.k]
    arguments += order.order_constants(x.dtype, options.largest, options.nan_is_largest)
    arguments += (order.fill_bits(x.dtype, options.largest), options.fill_index)
    if config.method == "lanes":
        return arguments
    span = max(32 * config.loads, _power_of_two(_vectors(call)) // _stored(config))
    parts = -(-_vectors(call) // (span * layout.SPLIT_THREADS // 32))
    scratch = Pointer(count + 2 if _scratch(call, config) else 0, align=1)
    sizes = (_stored(config), config.table, _capacity(options.k), _shared_bytes(call, config))
    return [*arguments, scratch, *sizes, parts, 64 * target.sms]


TOP_K = Tunable(
    name="top_k",
    entry="jax_kernels.kernels.top_k.entry:top_k",
    results=_results,
    default=_default,
    candidates=_candidates,
    static=_static,
    arguments=_arguments,
    scratch=_scratch,
    refusal=_refusal,
    exact=True,
)
