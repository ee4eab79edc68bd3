"""What the kernels of a mixture-of-experts layer do with their launch arguments, in NumPy."""

import itertools

import numpy as np

from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.moe.planning.arguments import (
    COLUMNS_PER_SUM,
    BiasGradientArguments,
    CombineArguments,
    ExpertGemmArguments,
    RouteArguments,
)
from jax_kernels.kernels.quantized.planning.arguments import (
    FewTokensArguments,
    QuantizedTrainingArguments,
    RoundingArguments,
)
from jax_kernels.runtime.launch import unflatten
from tests.support import expressions, oracle, quantized
from tests.support.models import matrix, vector, view


def moe_route(static, slots):
    args = unflatten(RouteArguments, slots)
    assert args.groups <= static["max_experts"]
    maps = routing.reference_maps(view(args.experts, (args.count,), f"int{static['index_bits']}"), args.groups)
    for name, array in maps._asdict().items():
        view(getattr(args, name), array.shape, np.int32)[:] = array


def moe_combine(static, slots):
    args = unflatten(CombineArguments, slots)
    rows = view(args.rows, (args.tokens, args.experts_per_token), np.int32)
    terms = oracle.wide(view(args.terms, (max(0, rows.max()) + 1, args.width), static["dtype"])[rows])
    weights = oracle.wide(view(args.weights, (*rows.shape, 1), static["weights_dtype"])) if args.weights else 1
    out = view(args.out, (args.tokens, args.width), static["out_dtype"])
    out[:] = np.where(rows[..., None] >= 0, terms * weights, 0).sum(1)


def _groups(tables, count):
    """Each expert's number, and its slice of the rows."""
    edges = view(tables, (count + 3, 2), np.int32)[1:-1, 0]
    return list(enumerate(itertools.starmap(slice, itertools.pairwise(edges))))


def _unsorted_groups(static, args, k, count):
    """Each chosen expert has a row for every token, at the place of the first entry that chooses it."""
    tokens = args.tokens
    assert tokens <= static["tile_m"]
    assert tokens * k <= 32
    experts = view(args.experts, (tokens * k,), f"int{static['index_bits']}").tolist()
    starts = {e: experts.index(e) * tokens for e in experts if 0 <= e < count}
    if args.rows:
        rows = [starts[e] + entry // k if e in starts else -1 for entry, e in enumerate(experts)]
        view(args.rows, (tokens * k,), np.int32)[:] = rows
    return [(e, slice(start, start + tokens)) for e, start in starts.items()]


def _parted(x, layout):
    return {"halves": np.split(x, 2, 1), "interleaved": [x[:, ::2], x[:, 1::2]], "ungated": [x]}[layout]


def moe_bias_gradient(static, slots):
    args = unflatten(BiasGradientArguments, slots)
    groups, out = _groups(args.tables, args.groups), view(args.out, (args.groups, args.width), np.float32)
    if not args.entries:
        terms = view(args.terms, (groups[-1][1].stop, args.width), static["dtype"])
        out[:] = [oracle.wide(terms[rows]).sum(0) for _, rows in groups]
        return
    tokens = oracle.wide(view(args.terms, (args.count // args.experts_per_token, args.width), static["dtype"]))
    weights = oracle.wide(view(args.weights, (args.count, 1), static["weights_dtype"]))
    sums = view(args.weight_gradient_sums, (args.count, -(-args.width // COLUMNS_PER_SUM)), np.float32)
    sums[:] = np.nan
    for (group, rows), bias in zip(groups, view(args.bias, out.shape, static["bias_dtype"]), strict=True):
        entries = view(args.entries, (rows.stop,), np.int32)[rows]
        terms = tokens[entries // args.experts_per_token]
        out[group] = (terms * weights[entries]).sum(0)
        sums[entries] = np.add.reduceat(terms * oracle.wide(bias), range(0, args.width, COLUMNS_PER_SUM), 1)


class _ExpertGemm:
    """The arrays of one of the layer's products. `groups` has each expert's number and its slice of the rows."""

    def __init__(self, static, slots):
        self.static, self.args, self.dtype = static, unflatten(ExpertGemmArguments, slots), static["a_dtype"]
        self.product = self.args.product
        assert all(x.columns % 8 == 0 and x.address % 16 == 0 for x in self.product[:3])
        self.out = matrix(self.product.out, self.dtype)
        if static["index_bits"]:
            self.groups = _unsorted_groups(static, self.args, self.args.experts_per_token, self.product.b.batch)
            self.entries, self.out[:] = None, np.nan
            return
        self.groups = _groups(self.args.tables, self.args.groups)
        self.entries = view(self.args.entries, (self.groups[-1][1].stop,), np.int32) if self.args.entries else None
        self.slots = view(slots, (self.groups[-1][1].stop,), np.int32) if (slots := self.args.training.slots) else None

    def bias(self, group, address=None):
        bias = self.product.bias._replace(address=address or self.product.bias.address)
        return oracle.wide(vector(bias, self.static["bias_dtype"])[group]) if self.static["bias_dtype"] else 0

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
    saved = [call.view_like_out(address) for address in (call.args.training.gate, call.args.training.up) if address]
    for array in saved:
        array[:] = np.nan  # They are undefined for an entry whose expert does not exist.
    for group, rows in call.groups:
        read, second = slice(None) if static["index_bits"] else rows, call.args.second_b
        first = call.multiply(group, read) + call.bias(group)
        if second:
            inputs = first, call.multiply(group, read, b=second) + call.bias(group, call.args.up_bias)
        else:
            inputs = _parted(first, static["layout"])
        call.out[0, rows] = expressions.value(static["function"], *inputs)
        for array, value in zip(saved, inputs, strict=False):
            array[call.slots[rows]] = value


def moe_down(static, slots):
    call = _ExpertGemm(static, slots)
    for group, rows in call.groups:
        second = (
            call.multiply(group, rows, call.args.second_a, call.args.second_b) if static["sums_two_products"] else 0
        )
        call.out[0, rows] = call.multiply(group, rows) + second + call.bias(group)


def _gate_backward(static, args, shape, groups, product, weighted=None):
    """Writes the gradients. `product` gives one expert's product, from its number and its slice of the rows."""
    (count, n), dtype = shape, static["a_dtype"]
    sums = view(args.weight_gradient_sums, (count, -(-n // COLUMNS_PER_SUM)), np.float32)
    if args.up_gradient:
        gradients = [view(address, shape, dtype) for address in (args.gate_gradient, args.up_gradient)]
    else:
        gradients = _parted(view(args.gate_gradient, (count, 2 * n if args.up else n), dtype), static["layout"])
    sums[:] = np.nan
    for group, rows in groups:
        entries = view(args.slots, (rows.stop,), np.int32)[rows]
        cotangent = oracle.wide(product(group, rows).astype(dtype))
        inputs = [view(address, shape, dtype)[entries] for address in (args.gate, args.up) if address]
        weights = oracle.wide(view(args.weights, (count, 1), static["weights_dtype"])[entries])
        activated = expressions.value(static["function"], *inputs)
        if weighted is not None:
            weighted[rows] = activated * weights
        sums[entries] = np.add.reduceat(cotangent * activated, range(0, n, COLUMNS_PER_SUM), 1)
        found = expressions.gradients(static["function"], cotangent * weights, *inputs)
        for array, gradient in zip(gradients, found, strict=True):
            array[rows] = gradient


def moe_gate_backward(static, slots):
    call = _ExpertGemm(static, slots)
    _gate_backward(static, call.args.training, call.out.shape[1:], call.groups, call.multiply, call.out[0])


def moe_quantized_gate_backward(static, slots):
    gemm, training = unflatten(QuantizedTrainingArguments, slots)
    call, groups = quantized.Product(static, gemm), _groups(gemm.ragged.table, gemm.ragged.groups)
    _gate_backward(static, training, call.out.shape[1:], groups, lambda *group: call.pre_activations(*group)[0])


def moe_quantized_saving_up(static, slots):
    gemm, training = unflatten(QuantizedTrainingArguments, slots)
    call = quantized.Product(static, gemm)
    saved = [
        view(address, call.out.shape[1:], static["a_dtype"]) for address in (training.gate, training.up) if address
    ]
    for array in saved:
        array[:] = np.nan
    for group, rows in _groups(gemm.ragged.table, gemm.ragged.groups):
        inputs = call.pre_activations(group, rows)
        call.out[0, rows] = expressions.value(static["function"], *inputs)
        for array, value in zip(saved, inputs, strict=True):
            array[view(training.slots, (rows.stop,), np.int32)[rows]] = value


def moe_quantized_rounding_up(static, slots):
    args = unflatten(RoundingArguments, slots)
    call = quantized.Product(static, args.gemm)
    wide, (_, count, n) = np.full(call.out.shape, np.nan, call.out.dtype), call.out.shape
    for group, rows in _groups(args.gemm.ragged.table, args.gemm.ragged.groups):
        wide[0, rows] = expressions.value(static["function"], *call.pre_activations(group, rows))
    quantized.quantize({"dtype": wide.dtype}, [wide.ctypes.data, args.values, args.scales, count * -(-n // 128), n])


def moe_quantized_few_tokens(static, slots):
    args = unflatten(FewTokensArguments, slots)
    call = quantized.Product(static, args.gemm)
    call.out[:] = np.nan
    for group, rows in _unsorted_groups(static, args, args.gemm.experts_per_token, len(call.b)):
        inputs = call.pre_activations(group, slice(None) if static["is_first"] else rows)
        call.out[0, rows] = expressions.value(static["function"], *inputs)


def moe_weight_gradient(static, slots):
    call = _ExpertGemm(static, slots)
    for group, rows in call.groups:
        call.out[group] = oracle.matmul(call.rows("a", rows).T, call.rows("b", rows))


KERNELS = {
    x.__name__: np.errstate(all="ignore")(x)
    for x in (
        moe_route,
        moe_combine,
        moe_up,
        moe_down,
        moe_gate_backward,
        moe_weight_gradient,
        moe_bias_gradient,
        moe_quantized_saving_up,
        moe_quantized_gate_backward,
        moe_quantized_few_tokens,
        moe_quantized_rounding_up,
    )
}
