"""The search's error bound (kernels/search/exact.py) holds in a model of every generation's tensor cores.

test_filter.py checks it on the card itself.
"""

import ml_dtypes
import numpy as np
import pytest

from jax_kernels.kernels.search.planning.scoring import error_bounds
from tests.support import data, oracle, tensor_cores
from tests.support.tensor_cores import GENERATIONS, Generation

# The proof also claims to hold for groups of four TF32 products, and terms as short as a float32.
MODELS = GENERATIONS | {"the coarsest allowed": Generation(16, 23)}
every_width = pytest.mark.parametrize("d", [8, 72, 2048])
every_dtype = pytest.mark.parametrize(
    ("query_dtype", "database_dtype"),
    [("float32", "float32"), ("float32", "bfloat16"), ("bfloat16", "bfloat16"), ("float16", "float16")],
)


def hard_rows(d, dtype):
    """Rows for both operands. Cauchy-Schwarz is tight for a row and itself, so the bound has least room there."""
    normal, info = data.normal((4, d)).astype(np.float64), ml_dtypes.finfo(dtype)
    # After a product of 1, each of these loses nearly the whole last place of one generation or another.
    small = np.sqrt(2.0 ** -np.arange(22, 27))[:, None] * (1 - 2**-7)
    small_after_large = np.where(np.arange(d) == 0, 1, small)
    # Every fourth product is twice as large, and leaves a bit that the truncation of the sum drops.
    odd_sums = small_after_large * np.where(np.arange(d) % 4 == 1, 2**0.5, 1)
    # TF32 truncates the first by the most that it can, and bfloat16 rounds the second so.
    changed_the_most = np.full((2, d), [[1 + 2**-10 - 2**-23], [1 + 2**-8]])
    # A subnormal times 2**15 sets an exponent that is far above every product.
    subnormals = np.full((2, d), [[1], [2**info.nmant - 1]]) * float(info.smallest_subnormal)
    one_large = np.where(np.arange(d) == 0, 2**15, 0.99)
    spread = normal * 2.0 ** np.random.default_rng(d).integers(-24, 8, normal.shape)
    underflowing = abs(normal) * float(info.smallest_normal) ** 0.5 / 2**8
    rows = [normal, abs(normal), spread, small_after_large, odd_sums, changed_the_most, subnormals, one_large]
    return np.vstack([*rows, underflowing]).astype(dtype)


def largest_share_of_the_bound(generation, query_dtype, database_dtype, d):
    """The first pass's largest error, over the part of the bound that steps 1, 2, 4 and 5 of the proof give it."""
    queries, database = hard_rows(d, query_dtype), hard_rows(d, database_dtype)
    products = tensor_cores.dot(generation, queries.astype(database_dtype)[:, None], database)
    errors = abs(products - oracle.search_scores(queries, database, "dot"))
    margin = 2.0**-28 if database_dtype == "float16" else 2.0**-100
    query_norms, row_norms = (np.sqrt(np.square(oracle.wide(x)).sum(1) + margin) for x in (queries, database))
    error, _ = error_bounds(query_dtype, database_dtype, d)
    # Step 3 keeps this for the exact score and for the norms.
    reserved = (d + d / 8 + 64) * 2.0**-24
    assert error > reserved
    return (errors / np.outer(query_norms, row_norms)).max() / (error - reserved)


@pytest.mark.parametrize("name", MODELS)
@every_dtype
@every_width
def test_the_bound_holds(name, query_dtype, database_dtype, d):
    assert largest_share_of_the_bound(MODELS[name], query_dtype, database_dtype, d) <= 1


@every_dtype
def test_the_hard_rows_would_break_half_the_bound(query_dtype, database_dtype):
    assert largest_share_of_the_bound(MODELS["the coarsest allowed"], query_dtype, database_dtype, 2048) > 0.5


@pytest.mark.parametrize(("name", "kept"), [("ampere and ada", 0), ("hopper and blackwell", 4)])
def test_the_model_drops_what_is_below_a_generations_last_place(name, kept):
    """Four products of 2**-25 follow a product of 1. Together they make the last bit of a float32."""
    a, b = (np.array([1, *[small] * 4, 0, 0, 0], "float16") for small in (2**-12, 2**-13))
    assert tensor_cores.dot(GENERATIONS[name], a, b) == 1 + kept * 2**-25
