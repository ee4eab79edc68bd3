"""jk.einsum and jk.dot_general with a Quantized operand."""

import jax
import numpy as np
import pytest

import jax_kernels as jk
from tests.support import oracle
from tests.support.quantized import activations
from tests.support.quantized_products import assert_near, weights

SIZES = {"b": 2, "t": 5, "d": 128, "e": 3, "f": 16, ".": 2}


@pytest.mark.parametrize(
    "subscripts", ["btd,fd->btf", "d,fd", "dt,fd->ft", "btd,efd->btef", "ted,efd->etf", "...d,fd->...f"]
)
def test_einsum_in_either_order_and_its_gradient(backend, subscripts):
    inputs, arrow, out = subscripts.partition("->")
    x_shape, w_shape = ([SIZES[label] for label in labels] for labels in inputs.split(","))
    x, (w, real) = activations(x_shape), weights("int4 groups", *w_shape)
    wanted, swapped = np.einsum(subscripts, oracle.wide(x), real), ",".join(inputs.split(",")[::-1]) + arrow + out
    assert_near(jk.einsum(swapped, w, x, implementation=backend.implementation), wanted)
    got, pull_back = jax.vjp(lambda x: jk.einsum(subscripts, x, w, implementation=backend.implementation), x)
    assert_near(got, wanted)
    g = activations(got.shape, seed=1)
    exact = jax.vjp(lambda x: jax.numpy.einsum(subscripts, x, real, precision="highest"), x.astype("float32"))[1]
    assert_near(pull_back(g)[0], oracle.wide(exact(g.astype("float32"))[0]), 2)


def test_dot_general_with_a_batch(backend):
    x, (w, real) = activations((128, 3, 5)), weights("fp8 rows", 3, 16, 128)
    options = {"preferred_element_type": "float32", "implementation": backend.implementation}
    got = jk.dot_general(w, x, (([2], [0]), ([0], [1])), **options)
    assert_near(got, np.einsum("efd,det->eft", real, oracle.wide(x)), 2)


def test_other_contractions_are_refused():
    x, (w, _) = activations((128, 128)), weights("int4 groups", 128, 128)
    for subscripts in ("td,df->tf", "fd,fd->f", "td,fd->t", "dd,fd->f"):
        with pytest.raises(ValueError, match="contracted along its last axis and no other"):
            jk.einsum(subscripts, x, w)
    for call in (lambda: jk.einsum("td,fd->tf", w, w), lambda: jk.einsum("td,fd,fe->te", x, w, x)):
        with pytest.raises(TypeError, match="only one other operand"):
            call()
    with pytest.raises(ValueError, match="contracted dimension, got 64 and 128"):
        jk.einsum("td,fd->tf", x[:, :64], w)
