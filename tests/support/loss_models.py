"""What the kernels of linear_cross_entropy do with their launch arguments, in NumPy."""

import numpy as np

from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.kernels.loss.planning.arguments import HEADROOM, LOWEST, ExpLogitsArguments, LabelRowsArguments
from jax_kernels.runtime.launch import unflatten
from tests.support import oracle
from tests.support.models import matrix, product_of, view


@np.errstate(invalid="ignore")
def loss_exp_logits(static, slots):
    job = unflatten(ExpLogitsArguments, slots)
    logits, slopes, dtype = product_of(static, job.product), 1, static["a_dtype"]
    shape, cap = logits.shape[:2], np.array(job.soft_cap).astype(np.uint32).view(np.float32)
    assert logits.shape[2] == job.n
    if static["is_capped"]:
        logits = cap * np.tanh(logits / cap)
        slopes = 1 - (logits / cap) ** 2
    is_label = np.arange(job.n) == view(job.labels, (*shape, 1), np.int32)
    exponents = np.where(is_label, -np.inf, logits / np.log(2))
    shifts = np.ceil(np.fmax.reduce(exponents, 2)) - HEADROOM[dtype] * static["stores"]
    if static["has_references"]:
        shifts = np.fmax(shifts, np.floor(view(job.references, shape, np.float32) / np.log(2)))
    shifts = np.fmax(shifts, LOWEST)
    masses = np.exp2(exponents - shifts[..., None])
    found = shifts, masses.sum(2), np.where(is_label, logits, 0).sum(2)
    for address, each in zip((job.shifts, job.totals, job.picked), found, strict=True):
        view(address, shape, np.float32)[:] = each
    if static["stores"]:
        matrix(job.product.out, dtype)[:] = np.pad(masses * slopes, [(0, 0), (0, 0), (0, -job.n % 8)])


def gemm_accumulating(static, slots):
    product = unflatten(GemmArguments, slots)
    matrix(product.out, np.float32)[:] += product_of(static, product)


def loss_label_rows(static, slots):
    job = unflatten(LabelRowsArguments, slots)
    rows, order = (view(address, (job.tokens,), np.int32) for address in (job.rows, job.order))
    assert (np.diff(rows) >= 0).all()
    x = oracle.wide(view(job.x, (job.tokens, job.width), static["dtype"]))
    tokens, factors = order[rows >= 0], view(job.factors, (job.tokens, 1), np.float32)
    np.add.at(view(job.sums, (rows[-1] + 1, job.width), np.float32), rows[rows >= 0], factors[tokens] * x[tokens])


KERNELS = {kernel.__name__: kernel for kernel in (loss_exp_logits, gemm_accumulating, loss_label_rows)}
