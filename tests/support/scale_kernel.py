"""A tiny kernel, which can be told to misbehave while it is compiled."""

import dataclasses
import os
import pathlib
import time

from cutlass import Int32, cute


@dataclasses.dataclass(frozen=True)
class Scale:
    threads: int
    mood: str

    def __post_init__(self):
        if log := os.environ.get("SCALE_LOG"):
            pathlib.Path(log, f"{self.mood}-{os.getpid()}-{time.monotonic_ns()}").touch()
        mood = os.environ.get("SCALE_MOOD", self.mood)
        if mood == "fails":
            raise NotImplementedError("no such instruction")
        if mood == "hangs":
            time.sleep(600)
        if mood == "crashes":
            os._exit(9)

    @cute.kernel
    def kernel(self, x, out, size, factor):
        i = cute.arch.block_idx()[0] * self.threads + cute.arch.thread_idx()[0]
        if i < size:
            out[i] = x[i] * factor

    @cute.jit
    def __call__(self, stream, x, out, size, factor):
        grid = Int32((size + self.threads - 1) // self.threads)
        self.kernel(x, out, size, factor).launch(grid=(grid, 1, 1), block=(self.threads, 1, 1), stream=stream)
