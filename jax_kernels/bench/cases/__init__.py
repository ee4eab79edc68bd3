"""Each operation's benchmark, in a file named after it. A suite's keys and the command line's flags follow from it."""

import importlib

from jax_kernels.bench.case import Benchmark
from jax_kernels.operations import OPERATIONS

BENCHMARKS: dict[str, Benchmark] = {
    name: importlib.import_module(f"{__name__}.{name}").BENCHMARK for name in OPERATIONS
}
