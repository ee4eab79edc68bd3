"""The declaration of scale_kernel.py, which multiplies by 2.5."""

import dataclasses

import numpy as np

from jax_kernels.authoring import Pointer, Size, Tunable
from jax_kernels.runtime.target import parse_target
from tests.support.direct import call_of

X = np.arange(12, dtype=np.float32).reshape(3, 4)
H100 = parse_target("h100")


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int = 128
    mood: str = "fine"


def declare(module="tests.support.scale_kernel", default=None, candidates=()):
    return Tunable(
        name="scale",
        entry=f"{module}:Scale",
        results=lambda call: call.inputs,
        default=lambda call, target: default or Config(),
        candidates=lambda call, target: [default or Config(), *candidates],
        static=lambda call, config: dataclasses.asdict(config),
        arguments=lambda call, config, target: [Pointer(0, "float32"), Pointer(1, "float32"), Size(0), 2.5],
    )


def spec(threads=128, mood="fine", module="tests.support.scale_kernel"):
    return declare(module).launch(call_of([X], None), Config(threads, mood), H100).spec
