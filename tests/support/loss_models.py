"""What the kernels of linear_cross_entropy do with their launch arguments, in NumPy."""

import numpy as np

from jax_kernels.kernels.loss.planning.arguments import (
    HEADROOM,
    LOWEST,
    LOWEST_EXPONENT,
    CountedGemmArguments,
    ExpLogitsArguments,
    LabelRowsArguments,
)
from jax_kernels.runtime.launch import unflatten
from tests.support import oracle
from tests.support.models import matrix, product_of, vector, view


def _count(address):
    return int(view(address, (1,), np.int32)[0])


@np.errstate(invalid="ignore")
def loss_exp_logits(static, slots):
    args = unflatten(ExpLogitsArguments, slots)
    logits, factors, dtype = product_of(static, args.product), 1, static["a_dtype"]
    shape, cap = logits.shape[:2], np.array(args.soft_cap).astype(np.uint32).view(np.float32)
    assert logits.shape[2] == args.n
    given = {name: view(getattr(args.inputs, name), (*shape, 1), np.float32) for name in static["token_inputs"].split()}
    if static["is_capped"]:
        logits = cap * np.tanh(logits / cap)
        factors = 1 - (logits / cap) ** 2
    is_label = np.arange(args.n) == view(args.labels, (*shape, 1), np.int32)
    others = np.where(is_label, -np.inf, logits)
    exponents = others * given.get("inverse_temperatures", 1) / np.log(2)
    shifts = np.ceil(np.fmax.reduce(exponents, 2)) - (HEADROOM[dtype] if static["stores_exp_logits"] else 0)
    if "references" in given:
        shifts = np.fmax(shifts, np.floor(given["references"][..., 0] / np.log(2)))
    shifts = np.fmax(shifts, LOWEST)
    exp_logits = np.exp2(exponents := exponents - shifts[..., None])
    exponents = np.fmax(exponents, LOWEST_EXPONENT)
    results = {
        args.shifts: shifts,
        args.exp_sums: exp_logits.sum(2),
        args.label_logits: np.where(is_label, logits, 0).sum(2),
    }
    if static["gives_entropy"]:
        results[args.statistics.exponent_sums] = (exp_logits * exponents).sum(2)
    if static["gives_best"]:
        results[args.statistics.best_logits] = np.fmax.reduce(others, 2, initial=-np.inf)
        view(args.statistics.best_columns, shape, np.int32)[:] = np.fmax(others, -np.inf).argmax(2)
    count = _count(args.count) if args.count else shape[1]
    for address, result in results.items():
        view(address, shape, np.float32)[:] = np.where(np.arange(shape[1]) < count, result, np.nan)
    if "slopes" in given:
        factors = factors * (given["intercepts"] + given["slopes"] * (exponents + shifts[..., None]) * np.log(2))
    if static["stores_exp_logits"]:
        matrix(args.product.out, dtype)[:] = np.pad(exp_logits * factors, [(0, 0), (0, 0), (0, -args.n % 8)])
        matrix(args.product.out, dtype)[:, count:] = np.nan


def _over_tokens(static, product, count):
    a, b = (matrix(x, static["a_dtype"])[:, :count] for x in product[:2])
    scale = vector(product.a_scale, np.float32)[..., None] if "a_scale_dtype" in static else 1
    return oracle.matmul(a.mT, b) * scale


def gemm_accumulating(static, slots):
    product, count = unflatten(CountedGemmArguments, slots)
    matrix(product.out, np.float32)[:] += _over_tokens(static, product, _count(count))


def loss_table_gradient(static, slots):
    product, count = unflatten(CountedGemmArguments, slots)
    matrix(product.out, np.float32)[:] = _over_tokens(static, product, _count(count))


@np.errstate(invalid="ignore")
def loss_tokens_gradient(static, slots):
    product, count = unflatten(CountedGemmArguments, slots)
    out, count = matrix(product.out, np.float32), _count(count)
    out[:] = np.nan
    out[0, :count] = product_of(static, product)[0, :count]


def loss_label_rows(static, slots):
    args = unflatten(LabelRowsArguments, slots)
    rows, order = (view(address, (args.tokens,), np.int32) for address in (args.rows, args.order))
    assert (np.diff(rows) >= 0).all()
    x = oracle.wide(view(args.x, (args.tokens, args.width), static["dtype"]))
    tokens, factors = order[rows >= 0], view(args.factors, (args.tokens, 1), np.float32)
    np.add.at(view(args.sums, (rows[-1] + 1, args.width), np.float32), rows[rows >= 0], factors[tokens] * x[tokens])


KERNELS = {
    kernel.__name__: kernel
    for kernel in (loss_exp_logits, loss_tokens_gradient, loss_table_gradient, gemm_accumulating, loss_label_rows)
}
