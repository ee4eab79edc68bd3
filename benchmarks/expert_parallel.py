"""Times one device's share of an expert-parallel layer on one GPU, and estimates the layer's time on many.

    python benchmarks/expert_parallel.py    # compiles for an H100 if there is no GPU

The share is all that a device computes, with even routing: it packs its tokens, multiplies those that it receives, and
sums the partial results. The estimate adds the bytes that it receives, at the links' published rates, with no overlap.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from common import microseconds, precompiled_instead
from jax import lax

from jax_kernels.jax import binding
from jax_kernels.jax.exchange import Devices, Shares, exchange
from jax_kernels.operations.moe.definition import MOE, Operands, Options

TOKENS, CHOSEN, GPUS_IN_NODE = 4096, 8, 8
# The bytes a second into one H100: NVLink 4's, and those of one InfiniBand NDR port.
NVLINK, INFINIBAND = 450e9, 50e9


class Sizes(NamedTuple):
    width: int
    expert_width: int
    experts: int


MODELS = {"DeepSeek-V3": Sizes(7168, 2048, 256), "Qwen3-235B": Sizes(4096, 1536, 128)}


@dataclasses.dataclass(frozen=True)
class Alone(Devices):
    """Stands in for the other devices: this one computes what it would have sent to each, with its own experts."""

    size: int
    own_experts: int
    exchanged: list[int]  # the bytes of each all-to-all that was traced

    def count(self) -> int:
        return self.size

    def index(self) -> jax.Array:
        return jnp.int32(0)

    def all_to_all(self, x: jax.Array) -> jax.Array:
        self.exchanged.append(x.size * x.dtype.itemsize)
        if x.dtype == jnp.int32:
            x -= jnp.repeat(jnp.arange(self.size), len(x) // self.size)[:, None] * self.own_experts
        return lax.optimization_barrier(x)

    def largest(self, x: jax.Array) -> jax.Array:
        return x


def share(devices: Devices, operands: Operands) -> jax.Array:
    def on_device(received: Operands, capacity: int | None) -> Shares:
        return Shares([binding.run(MOE, received, Options("bfloat16", capacity=capacity), None)], [])

    return exchange(on_device, operands, devices).of_tokens[0].astype(jnp.bfloat16)


def training_share(devices: Devices, operands: Operands) -> object:
    floats = {name: getattr(operands, name) for name in ("x", "weights", "w_in", "w_out")}
    out, pull_back = jax.vjp(lambda floats: share(devices, operands._replace(**floats)), floats)
    return pull_back(out)


def random_layer(sizes: Sizes, own_experts: int) -> Operands:
    (d, n, groups), keys = sizes, iter(jax.random.split(jax.random.key(0), 4))

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape, jnp.bfloat16) / math.sqrt(shape[1] if len(shape) == 3 else 1)

    scores, experts = lax.top_k(jax.random.normal(next(keys), (TOKENS, groups)), CHOSEN)
    matrices = normal(own_experts, d, 2 * n), normal(own_experts, n, d)
    return Operands(normal(TOKENS, d), *matrices, experts, jax.nn.softmax(scores))


def link_seconds(exchanged: int, count: int) -> float:
    """A device's links inside its node and out of it work at the same time."""
    in_node = min(count, GPUS_IN_NODE)
    return exchanged / count * max((in_node - 1) / NVLINK, (count - in_node) / INFINIBAND)


def main() -> None:
    for name, sizes in MODELS.items():
        for count in (8, 64):
            devices = Alone((), count, sizes.experts // count, [])
            make = functools.partial(random_layer, sizes, devices.own_experts)
            steps = [functools.partial(step, devices) for step in (share, training_share)]
            if precompiled_instead(*((step, [jax.eval_shape(make)]) for step in steps)):
                continue
            layer = jax.jit(make)()
            forward, training = (time / 1e3 for time in microseconds(*((step, [layer]) for step in steps)))
            # The first round sends the tokens, their experts and their weights, and gets the results.
            links = 1e3 * link_seconds(sum(devices.exchanged[:4]), count)
            print(
                f"{name} on {count} GPUs: a share takes {forward:.2f} ms forward and {training:.2f} ms in training. "
                f"With the links, an estimated {forward + links:.1f} and {training + 2 * links:.1f} ms."
            )


if __name__ == "__main__":
    main()
