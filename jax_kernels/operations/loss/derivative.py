"""The plain versions of the loss's JVP and gradients, on a flat call. core/derivatives.py names their operands."""

import functools

from jax_kernels.operations.core.arrays import product_rule, total
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Options, present
from jax_kernels.operations.loss import flat, plain, terms
from jax_kernels.operations.loss.definition import table_rows
from jax_kernels.operations.loss.terms import Terms
from jax_kernels.operations.matmul.derivative import gradient_of
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def _entropy_slopes(xp: Backend, softmax: plain.Softmax, lse: Tensor, entropy: Tensor) -> Tensor:
    """The derivative of `entropy_without_label` by each logit, divided by that logit's share of the softmax."""
    return (lse - softmax.shift - entropy)[..., None] - softmax.exponents(xp)


def _logits_without_label(xp: Backend, softmax: plain.Softmax) -> Tensor:
    """The logits other than the label's, with zero where their probability is zero."""
    return xp.where(softmax.exp_logits == 0, 0, softmax.exponents(xp) + softmax.shift[..., None])


def _tangents(xp: Backend, x: Operands, options: Options) -> Terms:
    softmax, x_tangent = plain.softmax(xp, x, options), terms.without_ignored(xp, x.labels, x.x_tangent)
    products = functools.partial(plain.products, xp, options=options)
    tangent = product_rule(products, (x.x, x.table), (x_tangent, x.table_tangent))
    tangent = total([tangent, plain.by_column(xp, x.bias_tangent)])
    tangent = xp.zeros((), "float32") if tangent is None else tangent
    tangent, found = softmax.through_logits(xp.broadcast(tangent, softmax.exp_logits.shape)), softmax.terms
    of_label = plain.at_labels(xp, tangent, x.labels)
    of_mean = tangent.sum(2) / tangent.shape[2] if options.label_smoothing else None
    if x.temperature_tangent is not None:
        rate = -x.temperature_tangent / x.temperature
        tangent = tangent + rate[..., None] * _logits_without_label(xp, softmax)
        of_label = of_label + rate * found.label_logit
        of_mean = None if of_mean is None else of_mean + rate * found.mean_logit
    weighted, of_entropy = softmax.exp_logits * tangent, None
    if options.entropy:
        slopes = _entropy_slopes(xp, softmax, found.lse_without_label, found.entropy_without_label)
        of_entropy = (weighted * slopes).sum(2) / softmax.exp_sum
    return terms.zero_if_ignored(xp, x.labels, Terms(weighted.sum(2) / softmax.exp_sum, of_label, of_entropy, of_mean))


def jvp(xp: Backend, x: Operands, options: Options) -> flat.Named:
    return plain.over_tokens(xp, x, options, lambda block, sums: (present(_tangents(xp, block, options)), sums))


def _logit_gradients(xp: Backend, x: Operands, options: Options) -> tuple[flat.Named, Tensor]:
    """Gives a block's terms and any gradient of its temperatures, and then the gradient of each product."""
    softmax = plain.softmax(xp, x, options)
    g, found = flat.term_cotangents(xp, x, softmax.terms, options), present(softmax.terms)
    factors = (g.lse_without_label / softmax.exp_sum)[..., None]
    if options.entropy:
        slopes = _entropy_slopes(xp, softmax, x.lse_without_label, x.entropy_without_label)
        factors = factors + (g.entropy_without_label / softmax.exp_sum)[..., None] * slopes
    of_others = softmax.exp_logits * factors
    if "temperature" in options.wanted:
        moments = [(of_others * _logits_without_label(xp, softmax)).sum(2), g.label_logit * softmax.terms.label_logit]
        moments.append(g.mean_logit * softmax.terms.mean_logit if options.label_smoothing else None)
        found["temperature_gradient"] = -total(moments) / x.temperature
    of_logits = xp.put_in_rows(of_others, x.labels, g.label_logit)
    if options.label_smoothing:
        of_logits = xp.added(of_logits, (g.mean_logit / of_logits.shape[2])[..., None])
    return found, softmax.through_logits(of_logits)


def _product_gradients(xp: Backend, x: Operands, options: Options, of_products: Tensor, sums: flat.Named) -> flat.Named:
    """Adds a block of tokens' wanted gradients of x and of the table to some sums."""
    (batch, _, d), wanted, product = x.x.shape, options.wanted, plain.product_options(options)
    is_bfloat16 = dtypes.of(x.x) == dtypes.of(x.table) == "bfloat16"
    if is_bfloat16:  # Both products read it, so it is rounded only once.
        of_products = xp.stored(xp.cast(of_products, "bfloat16"))

    def with_block(start: Tensor, block: Tensor, sums: flat.Named) -> tuple[flat.Named, flat.Named]:
        size, sums = block.shape[2 if options.transpose_table else 1], dict(sums)
        g = xp.block(of_products, start, size, 2)
        if is_bfloat16 and isinstance(x.table, QuantizedLeaves):
            block = xp.cast(block, "bfloat16")
        if "x" in wanted:
            share = gradient_of(xp, "a", g, x.x, block, "float32", product)
            sums["x_gradient"] = total([sums.get("x_gradient"), share])
        if "table" in wanted:
            like, so_far = xp.broadcast(xp.zeros((), dtypes.of(block)), (batch, size, d)), sums["table_gradient"]
            share = gradient_of(xp, "b", g, x.x, like, "float32", product._replace(transpose_b=True))
            sums["table_gradient"] = xp.with_block(so_far, xp.block(so_far, start, size, 1) + share, start, 1)
        return {}, sums

    if "table" in wanted and "table_gradient" not in sums:
        sums = sums | {"table_gradient": xp.zeros((batch, table_rows(x, options), d), "float32")}
    return plain.over_table(xp, x.x, x.table, options, with_block, sums, adds_to_table="table" in wanted)[1]


def gradients(xp: Backend, x: Operands, options: Options) -> flat.Named:
    """Gives the terms and the wanted gradients, for the VJP and for a sum that gives its own gradients."""

    def step(block: Operands, sums: flat.Named) -> tuple[flat.Named, flat.Named]:
        by_token, of_products = _logit_gradients(xp, block, options)
        if "bias" in options.wanted:
            sums = sums | {"bias_gradient": total([sums.get("bias_gradient"), of_products.sum(1)])}
        if "x" in options.wanted or "table" in options.wanted:
            sums = _product_gradients(xp, block, options, of_products, sums)
        if "x" in options.wanted:
            by_token["x_gradient"] = sums.pop("x_gradient")
        return by_token, sums

    return plain.over_tokens(xp, x, options, step)
