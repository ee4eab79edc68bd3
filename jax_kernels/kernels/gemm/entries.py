"""What the compiler builds for each kind of product. The arguments are those that its plan lists."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cutlass import Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import epilogue, groups, schedule
from jax_kernels.kernels.gemm.kernel import Kernel, Launch, Matrix


def _address(pointer: Any) -> Int64:
    return Int64(pointer.toint())


def _parse(v: Kernel, arguments: Sequence[Any]) -> Launch:
    """The 24 arguments that every kind begins with."""
    shapes = [list(arguments[i : i + 3]) for i in (4, 7, 7, 10)]
    a, b, up, out = (Matrix(_address(pointer), shape) for pointer, shape in zip(arguments, shapes, strict=False))
    triples = [arguments[i : i + 3] for i in (13, 16, 19)]
    vectors = epilogue.Vectors(*(epilogue.Vector(_address(x), Uint32(count), Uint32(n)) for x, count, n in triples))
    work = schedule.Work(*map(Uint32, (*out.shape, a.shape[1 + v.a_k_major], b.shape[0], arguments[22])))
    return Launch(a, b, up, out, vectors, work, Uint32(arguments[23]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemm(Kernel):
    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self.launch("gemm", stream, _parse(self, arguments))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ragged(Kernel):
    @cute.kernel
    def tabulate(self, sizes: Int64, runs: schedule.Groups, rows: Uint32) -> None:
        groups.tabulate(self, sizes, runs, rows)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        launch, (sizes, table, sets, each) = _parse(self, arguments), arguments[24:]
        runs = schedule.Groups(_address(table), Uint32(each), Uint32(sets * (each + 1)))
        ptx.name_kernel(self.tabulate, "gemm_ragged_groups")
        self.tabulate(_address(sizes), runs, Uint32(launch.a.shape[1] // sets)).launch(
            grid=(1, 1, 1), block=(32, 1, 1), stream=stream
        )
        self.launch("gemm_ragged", stream, launch._replace(work=launch.work._replace(groups=runs)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summaries(Kernel):
    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        launch, table = _parse(self, arguments), _address(arguments[24])
        each = launch.work.n  # The maxima are the result.
        chunks = schedule.Chunks(Uint32(launch.b.shape[1]), each, table, each, table, table, table)
        work = launch.work._replace(n=each * self.chunk, chunks=chunks)
        self.launch("gemm_summaries", stream, launch._replace(work=work))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rescore(Kernel):
    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        launch, (count, each) = _parse(self, arguments), map(Uint32, arguments[28:])
        chosen, maxima, runners_up, columns = map(_address, arguments[24:28])
        chunks = schedule.Chunks(Uint32(launch.b.shape[1]), each, runners_up, count, chosen, maxima, columns)
        self.launch("gemm_rescore", stream, launch._replace(work=launch.work._replace(chunks=chunks)))
