"""batch_invariant, the one setting that both front ends read. Each turns it into a call's `implementation`."""

import contextlib
import os
import threading
from collections.abc import Iterator

import jax

from jax_kernels.runtime.choice import INVARIANT

_VARIABLE = "JAX_KERNELS_BATCH_INVARIANT"


def _from_environment() -> bool:
    if (value := os.environ.get(_VARIABLE, "")) not in ("", "0", "1"):
        raise ValueError(f"{_VARIABLE} must be 0 or 1, got {value!r}")
    return value == "1"


class _Setting(threading.local):
    """Whether this thread is under `batch_invariant`. torch.compile can read a thread-local, and guards on it."""

    is_on = _from_environment()


setting = _Setting()
# This is never read. It makes the setting a part of jit's cache key.
_jit_key = jax.make_user_context(setting.is_on)


@contextlib.contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """Inside the `with`, a row's results have the same bits in any batch, on one model of GPU.

    They depend neither on the other rows or their number, nor on tuning, nor on whether gradients are taken. Gradients
    themselves are not covered. On an NVIDIA GPU, a call that no kernel serves is then an error, unless it has
    `implementation="xla"`. The setting belongs to this thread, and is read when a call is traced.
    `JAX_KERNELS_BATCH_INVARIANT=1` turns it on for the whole process.

    >>> with jk.batch_invariant():
    ...     logits = jk.matmul(jnp.ones((8, 64), jnp.bfloat16), jnp.ones((64, 128), jnp.bfloat16))
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, got {enabled!r}")
    before, setting.is_on = setting.is_on, enabled
    try:
        with _jit_key(enabled):
            yield
    finally:
        setting.is_on = before


def applied_to(implementation: str | None) -> str | None:
    """The `implementation` of a call that is being traced, given the caller's."""
    return INVARIANT if setting.is_on and implementation != "xla" else implementation
