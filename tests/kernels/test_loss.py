"""The kernels of linear_cross_entropy, in each kind of configuration, against float64."""

import dataclasses

import numpy as np
import pytest

from jax_kernels.kernels.gemm.planning.dense import Options as ProductOptions
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.loss.planning.tunables import (
    ACCUMULATING_GEMM,
    EXP_LOGITS,
    LABEL_ROWS,
    TABLE_GRADIENT,
    TOKENS_GRADIENT,
    Options,
    result_names,
)
from jax_kernels.runtime.tunable import call_of
from tests.kernels.test_gemm import CONFIGS, operands
from tests.support import data, direct, losses, oracle

KINDS = ["shared rows", "two strips", "ping-pong", "few rows"]


@np.errstate(invalid="ignore")
def check_exp_logits(gpu, name, given, options, bias=None, **by_token):
    x, table, labels, _ = given
    options = dataclasses.replace(options, has_bias=bias is not None, token_inputs=tuple(by_token))
    inputs = [x, table.T if options.transpose_table else table, bias, labels, *map(np.float32, by_token.values())]
    inputs = [each[None] for each in inputs if each is not None]
    call, logits = call_of(inputs, options), oracle.matmul(x, table.T)
    config = CONFIGS[name]
    if gpu.target.has_wgmma and config not in EXP_LOGITS.candidates(call, gpu.target):
        config = None
    results = direct.launch(gpu.target, EXP_LOGITS, config, inputs, options)
    got = {name: each[0] for name, each in zip(result_names(options), results, strict=True)}
    logits = logits if bias is None else logits + oracle.wide(bias)
    logits = options.soft_cap * np.tanh(logits / options.soft_cap) if options.is_capped else logits
    inverse = by_token.get("inverse_temperatures", np.ones(len(x)))[:, None]
    is_label, slack = (
        np.arange(len(table)) == labels[:, None],
        1e-5 * abs(logits[logits > -np.inf]).max() * inverse.max(),
    )
    others = np.where(is_label, -np.inf, logits)
    exp_logits = np.exp2(exponents := others * inverse / np.log(2) - got["shifts"][:, None])
    np.testing.assert_allclose(got["label_logits"], np.where(is_label, logits, 0).sum(1), atol=slack)
    np.testing.assert_allclose(got["exp_sums"], exp_logits.sum(1), rtol=slack, atol=1e-30)
    if options.gives_entropy:
        np.testing.assert_allclose(got["exponent_sums"], np.nansum(exp_logits * exponents, 1), rtol=slack, atol=slack)
    if options.gives_best:
        np.testing.assert_allclose(got["best_logits"], others.max(1), atol=slack)
        np.testing.assert_array_equal(got["best_columns"], others.argmax(1))
    if options.stores:
        factors = 1 - (logits / options.soft_cap) ** 2 if options.is_capped else 1
        if "slopes" in by_token:
            factors = factors * (by_token["intercepts"][:, None] + by_token["slopes"][:, None] * logits * inverse)
        wanted = np.where(exp_logits == 0, 0, exp_logits * factors)
        errors = np.abs(oracle.wide(got["exp_logits"][:, : len(table)]) - wanted).max(1)
        assert (errors <= (2**-8 + slack) * np.maximum(exp_logits, abs(wanted)).max(1) + 1e-30).all()
        assert not got["exp_logits"][:, len(table) :].any()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("stores", "dtype"), [(False, "bfloat16"), (True, "float16")])
def test_exp_logits(gpu, name, stores, dtype):
    for shape in [(1, 2, 8), (17, 73, 136), (300, 9001, 72), (1100, 520, 200)]:
        (given := losses.head(*shape, dtype)).labels[5::11] = shape[1]
        check_exp_logits(gpu, name, given, Options(False, stores, False, 0.0))


@pytest.mark.parametrize("name", KINDS)
def test_tiles_whose_shifts_differ_are_rescaled(gpu, name):
    for scale in (2, 60, 1e3):
        given = losses.head(140, 9001, 72, scale=scale)
        label_logit = (oracle.wide(given.x) * oracle.wide(given.table)[given.labels.clip(0)]).sum(1)
        check_exp_logits(gpu, name, given, Options(False, True, False, 0.0), references=label_logit)


@pytest.mark.parametrize("stores", [False, True])
def test_a_cap_and_a_transposed_table(gpu, stores):
    check_exp_logits(
        gpu, "shared rows", losses.head(300, 1000, 72, "float16", scale=6), Options(True, stores, True, 5.0)
    )


def masking_bias(n, dtype):
    """It rules out every third column, and a run of whole tiles."""
    bias = data.normal((n,), seed=3)
    bias[::3] = bias[300:900] = -np.inf
    return bias.astype(dtype)


@pytest.mark.parametrize("name", KINDS)
def test_the_statistics_of_logits_with_a_bias_and_a_temperature(gpu, name):
    options = Options(False, False, False, 0.0, gives_entropy=True, gives_best=True)
    for m, n, d in [(1, 2, 8), (17, 73, 136), (140, 9001, 72)]:
        given, inverse = losses.head(m, n, d), np.linspace(0.5, 20, m)
        given.table[n // 2 :], bias = given.table[: n - n // 2], masking_bias(n, "float32")  # Most maxima are tied.
        check_exp_logits(gpu, name, given, options, bias.round(), inverse_temperatures=inverse)


@pytest.mark.parametrize(("gives_entropy", "gives_best"), [(True, False), (False, True)])
def test_each_statistic_alone_under_a_cap(gpu, gives_entropy, gives_best):
    options = Options(False, False, True, 5.0, gives_entropy=gives_entropy, gives_best=gives_best)
    check_exp_logits(gpu, "shared rows", losses.head(70, 1000, 72), options, masking_bias(1000, "bfloat16"))


@pytest.mark.parametrize("name", KINDS)
def test_exponentials_are_stored_with_a_linear_factor(gpu, name):
    given, (intercepts, slopes) = losses.head(140, 1001, 72), data.normal((2, 140), seed=4)
    by_token = {"references": np.zeros(140), "inverse_temperatures": np.linspace(0.5, 4, 140)}
    by_token |= {"intercepts": intercepts, "slopes": slopes}
    check_exp_logits(gpu, name, given, Options(False, True, False, 0.0), masking_bias(1001, "float16"), **by_token)


# A transposed `a` needs tiles of 64 rows or more.
@pytest.mark.parametrize("config", [*map(CONFIGS.get, KINDS[:3]), Config(64, 64, 1)], ids=str)
def test_a_product_is_added_once_to_each_sum(gpu, config):
    for m, n, k in [(8, 8, 1), (136, 72, 17), (1096, 520, 200)]:
        (a, b), sums = operands(m, n, k, batches=(2, 2), transpose_a=True), data.normal((2, m, n), seed=2)
        options = ProductOptions("float32", transpose_a=True)
        (got,) = direct.launch(gpu.target, ACCUMULATING_GEMM, config, [a, b, np.array([k], np.int32), sums], options)
        assert oracle.error(got, sums + oracle.matmul(a.mT, b)) < 1e-5


@pytest.mark.parametrize("config", [None, *map(CONFIGS.get, KINDS[:3])], ids=str)
@pytest.mark.parametrize("count", [0, 128, 640, 700])
def test_the_gradients_read_only_the_tokens_that_count(gpu, config, count):
    by_logit, x, table = (data.normal((1, *shape), "bfloat16") for shape in [(700, 1096), (700, 264), (1096, 264)])
    by_logit[:, count:], x[:, count:], number = np.nan, np.nan, np.array([count], np.int32)
    (of_x,) = direct.launch(gpu.target, TOKENS_GRADIENT, config, [by_logit, table, number], ProductOptions("float32"))
    oracle.assert_rounded_once(of_x[0, :count], oracle.matmul(by_logit[0, :count], table[0]))
    options, sums = ProductOptions("float32", transpose_a=True), data.normal((1, 1096, 264))
    wanted = oracle.matmul(by_logit[:, :count].mT, x[:, :count])
    (stored,) = direct.launch(gpu.target, TABLE_GRADIENT, config, [by_logit, x, number], options)
    (added,) = direct.launch(gpu.target, ACCUMULATING_GEMM, config, [by_logit, x, number, sums], options)
    oracle.assert_rounded_once(stored, wanted)
    oracle.assert_rounded_once(added, sums + wanted)


@pytest.mark.parametrize(("m", "d"), [(1, 8), (100, 264), (3000, 72)])
def test_label_rows(gpu, m, d):
    (x, _, labels, factors), sums = losses.head(m, 50, d), data.normal((50, d), seed=2)
    order, wanted, counts = np.argsort(labels, kind="stable").astype(np.int32), oracle.wide(sums), labels >= 0
    (got,) = direct.launch(gpu.target, LABEL_ROWS, None, [sums, x, factors, labels[order], order], None)
    np.add.at(wanted, labels[counts], (factors[:, None] * oracle.wide(x))[counts])
    assert oracle.error(got, wanted) < 1e-6
