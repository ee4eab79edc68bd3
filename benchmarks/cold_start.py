"""Times a cold start: the pool on 15 GEMM kernels, and the first call of a jitted function that needs several.

Each is timed in a fresh process with an empty cache, so the time includes starting the compiler. It needs the
compiler, and runs the function only if there is a GPU.
"""

import os
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp

import jax_kernels as jk
from jax_kernels.jax import scope
from jax_kernels.runtime.choice import compile_choices

POOL_KERNELS = 15


def pool() -> str:
    x = jax.ShapeDtypeStruct((512, 4096), jnp.bfloat16)
    (choice,) = jk.explain(jk.matmul, x, x, transpose_b=True, implementation="cute", target="h100").choices()
    choices = list({each.launch.spec: each for each in choice.with_alternatives(candidates=True)}.values())[
        :POOL_KERNELS
    ]
    start = time.perf_counter()
    compiled = compile_choices(choices).checked()
    return f"the pool: {compiled}, in {time.perf_counter() - start:.1f} s"


def step(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, table: jax.Array) -> jax.Array:
    hidden = jk.matmul(jk.gated_matmul(x, gate, up), down)
    return jk.top_k(jk.matmul(hidden, table, transpose_b=True), 50)[0].astype(jnp.float32).sum()


def first_call() -> str:
    shapes = [(256, 1024), (1024, 4096), (1024, 4096), (4096, 1024), (32000, 1024)]
    inputs = jax.block_until_ready([jnp.ones(shape, jnp.bfloat16) for shape in shapes])
    train = jax.jit(jax.value_and_grad(step, (0, 1, 2, 3, 4)))
    start = time.perf_counter()
    if scope.local_gpu():
        jax.block_until_ready(train(*inputs))
    else:
        with jk.target("h100"):
            train.trace(*inputs).lower(lowering_platforms=("cuda",))
    seconds = time.perf_counter() - start
    kernels = {choice.launch.spec for choice in jk.explain(train, *inputs, target="h100").choices()}
    return f"a training step's first call: {len(kernels)} kernels, in {seconds:.1f} s"


if __name__ == "__main__" and sys.argv[1:]:
    print({"pool": pool, "first_call": first_call}[sys.argv[1]]())
elif __name__ == "__main__":
    print(f"{len(os.sched_getaffinity(0))} cores", flush=True)
    for part in ("pool", "first_call"):
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"JAX_KERNELS_CACHE_DIR": cache}
            subprocess.run([sys.executable, __file__, part], env=environment, check=True)
