"""Each top-k algorithm, forced in turn, bit for bit against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_kernels.kernels.top_k.planning import sample_sort as sample_sort_tunables
from jax_kernels.kernels.top_k.planning.heuristic import Config, next_power_of_two
from jax_kernels.kernels.top_k.planning.tunables import TOP_K, Options
from jax_kernels.operations.top_k.launches import launch_sample_sort
from tests.support import data, direct, oracle

CHUNKS = {
    "warp": lambda table: Config("block", 32, loads=8, table=table),
    "block": lambda table: Config("block", 256, table=table),
    "cluster": lambda table: Config("cluster", 512, 4, table=table),
    "split": lambda table: Config("split", 1024, table=table),
    "deep": lambda table: Config("deep", 1024, table=table, stored=4 * table),
}
FILTERS = {
    "filter": Config("filter", 512, table=2048, prefetches=True),
    "filter in a cluster": Config("filter", 1024, 4, table=1024),
    "unsorted": Config("filter", 256, table=4096),
}
LANES = {"lanes": Config("lanes", 4), "lanes as doubles": Config("lanes", 16, float64=True)}
SHORT = [(1, 1), (7, 1), (7, 3), (7, 6), (7, 7), (33, 3), (33, 32), (256, 8), (1001, 13)]
LONG = [(1, 1), (7, 6), (33, 33), (4096, 32), (3001, 3000), (50257, 3), (50257, 50), (131072, 2048), (200003, 4096)]
ANY_K = [(50257, 8000), (50257, 50256), (50257, 50257), (600_001, 300_000)]
FOR_LONG_ROWS = [*CHUNKS, *FILTERS, "buckets"]
METHODS = [*LANES, *FOR_LONG_ROWS]
CASES = [(name, n, k) for name in LANES for n, k in SHORT] + [(name, n, k) for name in FOR_LONG_ROWS for n, k in LONG]
CASES += [("buckets", n, k) for n, k in ANY_K]


def check(gpu, method, x, k, lengths=None, offset=0, **options):
    inputs, own = [x] if lengths is None else [x, lengths], Options(k, sorted=method != "unsorted", **options)
    if method == "buckets":
        got = launch_sample_sort(direct.NumPy(gpu.target, offset), inputs, own)
    else:
        config = LANES.get(method) or FILTERS.get(method) or CHUNKS[method](max(64, next_power_of_two(4 * k)))
        config = Config("lanes", config.threads) if config.float64 and x.itemsize == 2 else config
        got = direct.launch(gpu.target, TOP_K, config, inputs, own, offset)
    compare = oracle.assert_selects if own.sorted else oracle.assert_selects_in_any_order
    compare(got, oracle.top_k(x, k, lengths=lengths, **options))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("method", "n", "k"), CASES)
def test_hard_cases(gpu, method, n, k, dtype):
    x = data.awkward_rows(n, dtype)
    check(gpu, method, x, k)
    stale, lengths = data.with_lengths(x, k)
    check(gpu, method, stale, k, lengths, offset=x.itemsize, fill_index=n)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", data.TOP_K_DTYPES)
@pytest.mark.parametrize("method", METHODS)
def test_every_dtype_in_both_directions(gpu, method, dtype, largest):
    n, k = (300, 8) if method in LANES else (9001, 100)
    x = data.awkward_rows(n, dtype)
    check(gpu, method, x, k, largest=largest)
    check(gpu, method, x, k, data.with_lengths(x, k)[1], largest=largest)


@pytest.mark.parametrize("method", METHODS)
def test_more_rows_than_a_grid_has_in_y(gpu, method):
    check(gpu, method, data.normal((66_000, 9)), 3)


@pytest.mark.parametrize("method", ["warp", "split", "deep"])
def test_chunks_longer_than_a_warps_loads(gpu, method):
    check(gpu, method, np.concatenate([data.awkward(kind, (1, 3_000_001), "float32") for kind in data.KINDS[:4]]), 10)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("method", FILTERS)
def test_rows_whose_samples_mislead_the_filter(gpu, method, dtype):
    """Long runs of one value make the sample a small one, so many guesses are too high and many too low."""
    check(gpu, method, np.repeat(data.normal((200, 4096), dtype), 16, axis=1), 2000)


@pytest.mark.parametrize("k", [5000, 40_000])
@pytest.mark.parametrize("shift", [-100, 100], ids=["a bucket overflows", "the buckets run out"])
def test_rows_whose_samples_mislead_the_sample_sort(gpu, shift, k):
    x = data.normal((2, 200_000))
    (sampled,) = direct.launch(
        gpu.target, sample_sort_tunables.ROW_SAMPLES, None, [np.arange(200_000, dtype="uint32")], Options(k)
    )
    x[:, sampled] += shift
    check(gpu, "buckets", x, k)


@pytest.mark.parametrize("method", METHODS)
@given(st.data())
def test_any_input(gpu, method, draws):
    n = draws.draw(st.integers(8, 2000 if method in LANES else 40_000))
    k = draws.draw(st.integers(5, 8) if method in LANES else st.integers(1, min(n, 4096)))
    dtype, seed = draws.draw(st.sampled_from(data.TOP_K_DTYPES)), draws.draw(st.integers(0, 2**30))
    x = data.awkward(draws.draw(st.sampled_from(data.KINDS)), (draws.draw(st.integers(1, 9)), n), dtype, seed)
    lengths = np.random.default_rng(seed).integers(-2, n + 3, len(x), np.int32) if draws.draw(st.booleans()) else None
    check(gpu, method, x, k, lengths, x.itemsize * draws.draw(st.integers(0, 7)), largest=draws.draw(st.booleans()))
