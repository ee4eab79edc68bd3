"""The definition of each operation, with no framework in it. operation.py says what a definition consists of."""

from jax_kernels.operations.gated_matmul import GATED_MATMUL
from jax_kernels.operations.knn import KNN
from jax_kernels.operations.linear_cross_entropy import LOSS
from jax_kernels.operations.matmul import MATMUL
from jax_kernels.operations.matmul_top_k import MATMUL_TOP_K
from jax_kernels.operations.moe import MOE
from jax_kernels.operations.ragged_dot import RAGGED_DOT
from jax_kernels.operations.sample import SAMPLE
from jax_kernels.operations.top_k import TOP_K

OPERATIONS = {
    operation.name: operation
    for operation in (TOP_K, SAMPLE, MATMUL, GATED_MATMUL, RAGGED_DOT, MOE, MATMUL_TOP_K, KNN, LOSS)
}
