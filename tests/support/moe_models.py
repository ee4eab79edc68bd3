"""What the kernels of a mixture-of-experts layer do with their launch arguments, in NumPy."""

import itertools

import numpy as np

from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.moe.planning.arguments import (
    SUMMED_COLUMNS,
    CombineArguments,
    ExpertGemmArguments,
    RouteArguments,
)
from jax_kernels.runtime.launch import unflatten
from tests.support import oracle
from tests.support.models import matrix, view


def moe_route(static, slots):
    job = unflatten(RouteArguments, slots)
    assert job.groups <= static["capacity"]
    maps = routing.maps_of(view(job.experts, (job.count,), f"int{static['bits']}"), job.groups)
    for name, found in maps._asdict().items():
        view(getattr(job, name), found.shape, np.int32)[:] = found


def moe_combine(static, slots):
    job = unflatten(CombineArguments, slots)
    rows = view(job.rows, (job.tokens, job.experts_per_token), np.int32)
    terms = oracle.wide(view(job.terms, (rows.size, job.width), static["dtype"])[rows])
    weights = oracle.wide(view(job.weights, (*rows.shape, 1), static["weights_dtype"])) if job.weights else 1
    out = view(job.out, (job.tokens, job.width), static["out_dtype"])
    out[:] = np.where(rows[..., None] >= 0, terms * weights, 0).sum(1)


class _Call:
    def __init__(self, static, slots):
        self.static, self.given, self.dtype = static, unflatten(ExpertGemmArguments, slots), static["a_dtype"]
        self.product = self.given.product
        assert all(x.columns % 8 == 0 and x.address % 16 == 0 for x in self.product[:3])
        self.out = matrix(self.product.out, self.dtype)
        edges = view(self.given.tables, (self.given.groups + 3, 2), np.int32)[1:-1, 0]
        self.groups = list(enumerate(itertools.starmap(slice, itertools.pairwise(edges))))
        self.entries = view(self.given.entries, (edges[-1],), np.int32) if self.given.entries else None

    def rows(self, name, rows, address=None):
        given = getattr(self.product, name)
        whole = matrix(given._replace(address=address or given.address), self.dtype)[0]
        return whole[self.entries[rows] // self.given.experts_per_token if self.static[f"gathers_{name}"] else rows]

    def times(self, group, rows, a=None, b=None):
        weights = matrix(self.product.b._replace(address=b or self.product.b.address), self.dtype)[group]
        return oracle.matmul(self.rows("a", rows, a), weights, transpose_b=self.static["b_k_major"])

    def like_out(self, address, times=1):
        return view(address, (self.out.shape[1], times * self.out.shape[2]), self.dtype)


def moe_up(static, slots):
    call = _Call(static, slots)
    for address in (call.given.gate, call.given.up) * static["saves_pre_activations"]:
        call.like_out(address)[:] = np.nan  # They are undefined for an entry whose expert does not exist.
    for group, rows in call.groups:
        first, second = call.times(group, rows), call.given.second_b
        gate, up = (first, call.times(group, rows, b=second)) if second else np.split(first, 2, 1)
        call.out[0, rows] = oracle.ACTIVATIONS[static["activation"]](gate) * up
        for address, value in ((call.given.gate, gate), (call.given.up, up)) * static["saves_pre_activations"]:
            call.like_out(address)[call.entries[rows]] = value


def moe_down(static, slots):
    call = _Call(static, slots)
    for group, rows in call.groups:
        second = call.times(group, rows, call.given.second_a, call.given.second_b) if static["is_sum"] else 0
        call.out[0, rows] = call.times(group, rows) + second


def moe_gate_backward(static, slots):
    call = _Call(static, slots)
    given, (_, count, n) = call.given, call.out.shape
    sums = view(given.sums, (count, -(-n // SUMMED_COLUMNS)), np.float32)
    if given.up_gradient:
        gradients = [call.like_out(address) for address in (given.gate_gradient, given.up_gradient)]
    else:
        gradients = np.split(call.like_out(given.gate_gradient, 2), 2, 1)
    sums[:] = np.nan
    for group, rows in call.groups:
        entries, g = call.entries[rows], oracle.wide(call.times(group, rows).astype(call.dtype))
        gate, up = (oracle.wide(call.like_out(address)[entries]) for address in (given.gate, given.up))
        weights = oracle.wide(view(given.weights, (count, 1), static["weights_dtype"])[entries])
        activated = oracle.ACTIVATIONS[static["activation"]](gate) * up
        call.out[0, rows] = activated * weights
        sums[entries] = np.add.reduceat(g * activated, range(0, n, SUMMED_COLUMNS), 1)
        gradients[0][rows], gradients[1][rows] = oracle.gate_gradients(g * weights, gate, up, static["activation"])


def moe_weight_gradient(static, slots):
    call = _Call(static, slots)
    for group, rows in call.groups:
        call.out[group] = oracle.matmul(call.rows("a", rows).T, call.rows("b", rows))


KERNELS = {
    x.__name__: np.errstate(all="ignore")(x)
    for x in (moe_route, moe_combine, moe_up, moe_down, moe_gate_backward, moe_weight_gradient)
}
