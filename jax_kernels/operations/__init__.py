"""Each operation, with no framework in it.

An operation is a folder, whose files have the same roles in each:

- definition.py says what it is: its operands and options, its checks, its axes and its results' dtypes.
- plain.py computes it without its own kernels, as far as both front ends can share that.
- launches.py plans its kernels.
- derivative.py differentiates it.
- sharding.py, if there is one, computes it from each device's part of the operands.
- quantized.py, if there is one, has what differs where an operand is a Quantized.

The folder's __init__.py puts those together as `Rules` (core/rules.py), which each front end binds with one call.
"""

from jax_kernels.operations.gated_matmul.definition import GATED_MATMUL
from jax_kernels.operations.loss.definition import LOSS
from jax_kernels.operations.matmul.definition import MATMUL
from jax_kernels.operations.moe.definition import MOE
from jax_kernels.operations.quantized.quantize import QUANTIZATION
from jax_kernels.operations.ragged_dot.definition import RAGGED_DOT
from jax_kernels.operations.sample.definition import SAMPLE
from jax_kernels.operations.search.definition import KNN, MATMUL_TOP_K
from jax_kernels.operations.top_k.definition import TOP_K

# The operations that both front ends have a public function for, by that function's name.
OPERATIONS = {
    operation.name: operation
    for operation in (TOP_K, SAMPLE, MATMUL, GATED_MATMUL, RAGGED_DOT, MOE, MATMUL_TOP_K, KNN, LOSS, QUANTIZATION)
} | {"linear_logprobs": LOSS}
