"""What the whole-model programs share."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_kernels as jk
from jax_kernels import timing
from jax_kernels.jax import scope

Run = tuple[Any, Sequence[Any]]  # a function and its inputs


def inputs_from(usage: str | None, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Makes the inputs or loads them, and saves them, as the command line says."""
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--save", type=Path, help="write the inputs to this file")
    parser.add_argument("--load", type=Path, help="read the inputs from this file")
    arguments = parser.parse_args()
    inputs = dict(np.load(arguments.load)) if arguments.load else make()
    if arguments.save:
        np.savez_compressed(arguments.save, **inputs)
    return inputs


def pack_texts(texts: Sequence[str]) -> np.ndarray:
    return np.frombuffer("\0".join(text.replace("\0", "") for text in texts).encode(), np.uint8)


def unpack_texts(packed: np.ndarray) -> list[str]:
    return packed.tobytes().decode().split("\0")


def precompiled_instead(*runs: Run) -> bool:
    """Without a GPU, compiles the runs' kernels for an H100, and says so."""
    if scope.local_gpu():
        return False
    compiled = jk.precompile(
        lambda all_inputs: [f(*x) for (f, _), x in zip(runs, all_inputs, strict=True)], [x for _, x in runs]
    )
    print(f"There is no GPU here, so nothing was run. Kernels for an H100: {compiled}.")
    return True


def microseconds(*runs: Run) -> list[float]:
    def contender(function: Any, inputs: Sequence[Any]) -> timing.Contender:
        arrays, tree = jax.tree.flatten(list(inputs))
        return timing.Contender(
            jax.jit(function), [jax.tree.unflatten(tree, each) for each in timing.copies_beyond_l2(arrays)]
        )

    return timing.medians(timing.device_rounds([contender(*run) for run in runs]))
