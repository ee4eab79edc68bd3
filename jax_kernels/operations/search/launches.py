"""The plans of matmul_top_k and knn, which pass their operands to the search kernels (pipeline.py)."""

from collections.abc import Mapping
from typing import Any

from jax_kernels.kernels.search.planning.summaries import NARROW_DTYPES
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Options, Results, present
from jax_kernels.operations.core.rules import OperandType, Plan
from jax_kernels.operations.quantized import array
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.operations.search import pipeline
from jax_kernels.operations.search.definition import KnnOperands, KnnOptions, MatmulTopKOperands, MatmulTopKOptions


def _plan(types: Mapping[str, Any], options: Options, metric: str | None, bias_name: str) -> Plan | str:
    """Plans either search, or says why no kernel serves it.

    `types` has the operands under the kernels' names, and `bias_name` is what the operation calls the bias. The kernels
    take a quantised database as its values and a scale for each row.
    """
    inputs, database = dict(types), types["database"]
    if isinstance(database, QuantizedLeaves):
        if not database.is_scaled_by_rows:
            return "the kernels search a quantised database of int8 or fp8, with no zero points and one scale in a row"
        inputs["database"] = OperandType(database.shape, database.values.dtype, database.values.is_dense)
        inputs["scales"] = OperandType((*database.shape[:-1], 1), "float32")
    if inputs["database"].dtype in NARROW_DTYPES:  # The caller's norms may be from before it was quantised.
        inputs.pop("norms", None)
    strided = [name for name, operand in inputs.items() if not operand.is_dense]
    search = pipeline.search_for(inputs, strided, options.k, metric, options.index_dtype, inputs["database"].pitch)
    if isinstance(search, str):
        return search.replace("the bias", f"the {bias_name}")

    def run(xp: Backend, x: Operands) -> Results:
        arrays = {name: getattr(x, bias_name if name == "bias" else name) for name in types}
        if isinstance(x.database, QuantizedLeaves):
            arrays |= {
                "database": x.database.values,
                "scales": array.float32_scales(xp, array.with_single_row_blocks(xp, x.database).scales),
            }
        return search.run(xp, arrays)[:2]

    return Plan(run, search.prepared.copies(inputs))


def plan_matmul_top_k(types: MatmulTopKOperands, options: MatmulTopKOptions, devices: int) -> Plan | str:
    return _plan(present(types), options, None, "bias")


def plan_knn(types: KnnOperands, options: KnnOptions, devices: int) -> Plan | str:
    """Plans knn. The kernels use the caller's norms only where the proof (kernels/search/exact.py) covers them.

    It allows for no more than float32's rounding in the norms, and for cosines not even for underflow.
    """
    takes_norms = types.norms and types.norms.dtype in ("float32", "float64") and options.metric != "cosine"
    operands = present(types if takes_norms else types._replace(norms=None))
    return _plan(
        {"bias" if name == "mask" else name: x for name, x in operands.items()}, options, options.metric, "mask"
    )
