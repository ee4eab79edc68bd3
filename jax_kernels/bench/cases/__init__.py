"""A file for each operation, named as it is. The keys of a suite and the command line's flags follow from these."""

import importlib

from jax_kernels.bench.case import Benchmark
from jax_kernels.operations import OPERATIONS

BENCHMARKS: dict[str, Benchmark] = {
    name: importlib.import_module(f"{__name__}.{name}").BENCHMARK for name in OPERATIONS
}
