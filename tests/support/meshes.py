"""Meshes of the 8 CPU devices, and what a compiled program sends between them."""

import math
import re

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))


def place(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


def row_specs(op):
    return [P(("x", "y")) if i in op.by_rows else P() for i in range(len(op.inputs))]


def elements(shape):
    return math.prod(int(size) for size in shape.split(",") if size)


def collectives(function, *inputs):
    """The kind of each, and the elements in its result."""
    text = jax.jit(function).lower(*inputs).compile().as_text()
    found = re.findall(
        r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(", text
    )
    return [(kind, sum(map(elements, re.findall(r"\[(.*?)\]", types)))) for types, kind in found]
