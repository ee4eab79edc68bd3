"""Weights, calls and tolerances that the tests of quantised products share."""

import functools

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from tests.support import layers, oracle
from tests.support.quantized import FORMATS, parts

EPS = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-19}


def weights(format_, *shape, seed=0):
    given = parts(shape, *FORMATS[format_], seed=seed)
    return given.made(jk), given.real


def linear(backend, **options):
    return functools.partial(jk.matmul, transpose_b=True, implementation=backend.implementation, **options)


def assert_near(got, wanted, roundings=1):
    assert got.shape == wanted.shape
    assert oracle.error(got, wanted) < roundings * EPS[got.dtype.name]


def layer_with(format_, experts, groups, n=96, d=160):
    (w_in, real_in), (w_out, real_out) = weights(format_, groups, 2 * n, d), weights(format_, groups, d, n, seed=1)
    given = layers.layer(experts, groups, d, n)._replace(w_in=real_in.mT, w_out=real_out.mT)
    return given, w_in, w_out


def placed(mesh, tree, spec):
    """An axis with one entry, or with too few, stays whole."""

    def place(x):
        own = [
            axis if axis and size % mesh.shape[axis] == 0 else None for axis, size in zip(spec, x.shape, strict=True)
        ]
        return jax.device_put(x, NamedSharding(mesh, P(*own)))

    return jax.tree.map(place, tree)
