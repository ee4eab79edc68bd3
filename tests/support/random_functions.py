"""Seeded random entry-wise functions, which run in JAX and in torch alike.

Each step keeps its values of a moderate size, and has a derivative of a moderate size, so that float32 is accurate.
"""

import random
import types

import jax
import jax.numpy as jnp
import jax.scipy.special

JAX = types.SimpleNamespace(
    **vars(jnp) | {"sigmoid": jax.nn.sigmoid, "erf": jax.scipy.special.erf, "erfc": jax.scipy.special.erfc},
    rsqrt=jax.lax.rsqrt,
)

# Each takes `jax.numpy` with a few more functions or `torch`, two arrays, and a number from 0.3 to 3.
_STEPS = [
    lambda xp, a, b, c: a + b,
    lambda xp, a, b, c: c - a,
    lambda xp, a, b, c: a * xp.tanh(b),
    lambda xp, a, b, c: a / (c + b * b),
    lambda xp, a, b, c: -a / c,
    lambda xp, a, b, c: xp.tanh(a) ** 3,
    lambda xp, a, b, c: (1 + a * a) ** (-c),
    lambda xp, a, b, c: (1 + xp.sigmoid(a)) ** xp.tanh(b),
    lambda xp, a, b, c: xp.minimum(a, b + c),
    lambda xp, a, b, c: xp.maximum(a, b - c),
    lambda xp, a, b, c: a.clip(-c, c + 1),
    lambda xp, a, b, c: xp.where(a > c, b, -a),
    lambda xp, a, b, c: xp.where((a <= c) & ~(b >= -c) | (a == 1e9), a, c),
    lambda xp, a, b, c: b * (a < c),
    lambda xp, a, b, c: xp.exp(-abs(a + c)),
    lambda xp, a, b, c: xp.expm1(xp.tanh(a)),
    lambda xp, a, b, c: xp.log(c + a * a),
    lambda xp, a, b, c: xp.log1p(a * a),
    lambda xp, a, b, c: xp.sqrt(c + a * a),
    lambda xp, a, b, c: xp.rsqrt(c + a * a),
    lambda xp, a, b, c: xp.erf(a / c),
    lambda xp, a, b, c: xp.erfc(a),
    lambda xp, a, b, c: xp.sigmoid(c * a) * b,
    lambda xp, a, b, c: a + xp.floor(b + c) - xp.ceil(b + c) + xp.round(xp.tanh(b) * c),
]
# So many functions together have each step at least once.
COUNT = -(-len(_STEPS) // 3)


def random_function(seed, xp):
    """A function of the gate and up. Half its steps are the next in the list, and the others are drawn."""

    def function(gate, up):
        generator, values = random.Random(seed), [gate, up]
        steps = [*(_STEPS[(3 * seed + i) % len(_STEPS)] for i in range(3)), *generator.choices(_STEPS, k=3)]
        generator.shuffle(steps)
        for step in steps:
            values.append(step(xp, values[-1], generator.choice(values[:-1]), generator.uniform(0.3, 3)))
        return values[-1] + 0.25 * values[3] * xp.tanh(gate) + up

    return function
