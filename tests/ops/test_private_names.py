"""A version of JAX that lacks one of the private names that we use loses one feature, and says so."""

import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from jax_kernels.jax import private


def mesh():
    return jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])


def test_only_one_module_names_them():
    files = Path(jk.__file__).parent.rglob("*.py")
    naming = [file for file in files if re.search(r"jax\._src|jax\.experimental|jaxlib\.", file.read_text())]
    assert naming == [Path(private.__file__)]
    assert not re.search(r"^(from|import) (jax\._src|jax\.experimental|jaxlib)", naming[0].read_text(), re.M)


def test_automatic_sharding_names_what_is_missing(monkeypatch):
    monkeypatch.delattr("jax.experimental.custom_partitioning.SdyShardingRule")
    x = jnp.arange(48.0).reshape(2, 24)
    assert jk.top_k(x, 1)[1].tolist() == [[23], [23]]
    with pytest.raises(NotImplementedError, match=r"automatic sharding.* needs jax\..*SdyShardingRule"):
        jk.top_k(jax.device_put(x, NamedSharding(mesh(), P(None, "x"))), 3)


def test_accelerate_names_what_is_missing(monkeypatch):
    def select(x):
        return jax.lax.top_k(x, 2)[1]

    x, sharded = jnp.arange(8.0).reshape(2, 4), jax.shard_map(select, mesh=mesh(), in_specs=P("x"), out_specs=P("x"))
    # JAX itself needs the name, so it is hidden only from our lookup.
    resolve = pkgutil.resolve_name
    monkeypatch.setattr(pkgutil, "resolve_name", lambda path: resolve(path.replace("axis_env_nd", "renamed")))
    assert jk.accelerate(select)(x).tolist() == [[3, 2], [3, 2]]
    with pytest.raises(NotImplementedError, match=r"shard_map needs jax\._src\.core\.extend_axis_env_nd"):
        jk.accelerate(sharded)(x)
