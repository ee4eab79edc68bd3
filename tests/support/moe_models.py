"""What the kernels of a mixture-of-experts layer do with their launch arguments, in NumPy."""

import itertools

import numpy as np

from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.moe.planning.arguments import (
    COLUMNS_PER_SUM,
    CombineArguments,
    ExpertGemmArguments,
    RouteArguments,
)
from jax_kernels.runtime.launch import unflatten
from tests.support import oracle
from tests.support.models import matrix, view


def moe_route(static, slots):
    args = unflatten(RouteArguments, slots)
    assert args.groups <= static["max_experts"]
    maps = routing.reference_maps(view(args.experts, (args.count,), f"int{static['index_bits']}"), args.groups)
    for name, array in maps._asdict().items():
        view(getattr(args, name), array.shape, np.int32)[:] = array


def moe_combine(static, slots):
    args = unflatten(CombineArguments, slots)
    rows = view(args.rows, (args.tokens, args.experts_per_token), np.int32)
    terms = oracle.wide(view(args.terms, (rows.size, args.width), static["dtype"])[rows])
    weights = oracle.wide(view(args.weights, (*rows.shape, 1), static["weights_dtype"])) if args.weights else 1
    out = view(args.out, (args.tokens, args.width), static["out_dtype"])
    out[:] = np.where(rows[..., None] >= 0, terms * weights, 0).sum(1)


class _ExpertGemm:
    """The arrays of one of the layer's products. `groups` has each expert's number and its slice of the rows."""

    def __init__(self, static, slots):
        self.static, self.args, self.dtype = static, unflatten(ExpertGemmArguments, slots), static["a_dtype"]
        self.product = self.args.product
        assert all(x.columns % 8 == 0 and x.address % 16 == 0 for x in self.product[:3])
        self.out = matrix(self.product.out, self.dtype)
        edges = view(self.args.tables, (self.args.groups + 3, 2), np.int32)[1:-1, 0]
        self.groups = list(enumerate(itertools.starmap(slice, itertools.pairwise(edges))))
        self.entries = view(self.args.entries, (edges[-1],), np.int32) if self.args.entries else None

    def rows(self, name, rows, address=None):
        """Some rows of operand "a" or "b", gathered if the kernel gathers it. `address` replaces its own."""
        operand = getattr(self.product, name)
        whole = matrix(operand._replace(address=address or operand.address), self.dtype)[0]
        return whole[self.entries[rows] // self.args.experts_per_token if self.static[f"gathers_{name}"] else rows]

    def multiply(self, group, rows, a=None, b=None):
        """One expert's product. `a` and `b` are addresses that replace those of the operands."""
        weights = matrix(self.product.b._replace(address=b or self.product.b.address), self.dtype)[group]
        return oracle.matmul(self.rows("a", rows, a), weights, transpose_b=self.static["b_k_major"])

    def view_like_out(self, address, width_factor=1):
        return view(address, (self.out.shape[1], width_factor * self.out.shape[2]), self.dtype)


def moe_up(static, slots):
    call = _ExpertGemm(static, slots)
    if static["saves_pre_activations"]:
        for address in (call.args.gate, call.args.up):
            call.view_like_out(address)[:] = np.nan  # They are undefined for an entry whose expert does not exist.
    for group, rows in call.groups:
        first, second = call.multiply(group, rows), call.args.second_b
        gate, up = (first, call.multiply(group, rows, b=second)) if second else np.split(first, 2, 1)
        call.out[0, rows] = oracle.ACTIVATIONS[static["activation"]](gate) * up
        if static["saves_pre_activations"]:
            for address, value in ((call.args.gate, gate), (call.args.up, up)):
                call.view_like_out(address)[call.entries[rows]] = value


def moe_down(static, slots):
    call = _ExpertGemm(static, slots)
    for group, rows in call.groups:
        second = (
            call.multiply(group, rows, call.args.second_a, call.args.second_b) if static["sums_two_products"] else 0
        )
        call.out[0, rows] = call.multiply(group, rows) + second


def moe_gate_backward(static, slots):
    call = _ExpertGemm(static, slots)
    args, (_, count, n) = call.args, call.out.shape
    sums = view(args.weight_gradient_sums, (count, -(-n // COLUMNS_PER_SUM)), np.float32)
    if args.up_gradient:
        gradients = [call.view_like_out(address) for address in (args.gate_gradient, args.up_gradient)]
    else:
        gradients = np.split(call.view_like_out(args.gate_gradient, 2), 2, 1)
    sums[:] = np.nan
    for group, rows in call.groups:
        entries, cotangent = call.entries[rows], oracle.wide(call.multiply(group, rows).astype(call.dtype))
        gate, up = (oracle.wide(call.view_like_out(address)[entries]) for address in (args.gate, args.up))
        weights = oracle.wide(view(args.weights, (count, 1), static["weights_dtype"])[entries])
        activated = oracle.ACTIVATIONS[static["activation"]](gate) * up
        call.out[0, rows] = activated * weights
        sums[entries] = np.add.reduceat(cotangent * activated, range(0, n, COLUMNS_PER_SUM), 1)
        gradients[0][rows], gradients[1][rows] = oracle.gate_gradients(
            cotangent * weights, gate, up, static["activation"]
        )


def moe_weight_gradient(static, slots):
    call = _ExpertGemm(static, slots)
    for group, rows in call.groups:
        call.out[group] = oracle.matmul(call.rows("a", rows).T, call.rows("b", rows))


KERNELS = {
    x.__name__: np.errstate(all="ignore")(x)
    for x in (moe_route, moe_combine, moe_up, moe_down, moe_gate_backward, moe_weight_gradient)
}
