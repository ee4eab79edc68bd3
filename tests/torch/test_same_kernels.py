"""Both front ends launch the same kernels, whichever gradients are wanted."""

import collections
import functools
import itertools

import jax
import pytest

import jax_kernels as jk
import jax_kernels.torch as jkt
from tests.support import data
from tests.support import double as the_double
from tests.support.operations import OPERATIONS, Operation, loss
from tests.torch.tensors import CALLS, tensor
from tests.torch.test_operations import torch_loss

HALF = "bfloat16"


def _paired_moe(front_end, x, experts, weights, gate, up, w_out):
    return front_end.moe(x, experts, weights, (gate, up), w_out, transpose_w=True)


def _quantised_moe(front_end, x, experts, weights):
    convert = tensor if front_end is jkt else jax.numpy.asarray
    w_in, w_out = (front_end.quantize(convert(data.normal((4, n, 64))), "int4", block=(1, 32)) for n in (128, 64))
    return front_end.moe(x, experts, weights, w_in, w_out, transpose_w=True)


def _mean_loss(front_end, x, table, labels, weights):
    return front_end.linear_cross_entropy(x, table, labels, weights=weights)


_TOKENS = OPERATIONS["moe"].inputs[:3]
_FURTHER = {
    "moe with a pair": (_paired_moe, (*_TOKENS, ((4, 24, 64), HALF), ((4, 24, 64), HALF), ((4, 64, 24), HALF))),
    "quantised moe": (_quantised_moe, _TOKENS),
    "mean loss": (_mean_loss, OPERATIONS["linear_cross_entropy"].inputs),
}
ROWS = {name: (OPERATIONS[name], call) for name, call in CALLS.items()} | {
    name: (Operation(functools.partial(call, jk), None, inputs), functools.partial(call, jkt))
    for name, (call, inputs) in _FURTHER.items()
}


def launched():
    names = collections.Counter(name for name, *_ in the_double.launches)
    the_double.launches.clear()
    return names


@pytest.mark.parametrize("name", ROWS)
def test_every_subset_of_gradients_takes_the_same_kernels(on_double, name):
    operation, call = ROWS[name]
    arrays = operation.make()
    for count in range(1, len(operation.floats) + 1):
        for wanted in itertools.combinations(operation.floats, count):
            jax.block_until_ready(jax.jit(jax.value_and_grad(loss(operation.ours), wanted))(*arrays))
            in_jax = launched()
            out = call(*(tensor(x).requires_grad_(i in wanted) for i, x in enumerate(arrays)))
            torch_loss(out[0] if isinstance(out, tuple) else out).backward()
            assert in_jax
            # Behind a fused activation, JAX keeps the float32 product, and torch computes it again.
            assert launched() == in_jax + collections.Counter(gemm=name == "fused matmul"), wanted
