"""An operation as a JAX primitive, which is given to a kernel or to XLA when it is lowered."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
from jax.interpreters import mlir

from jax_kernels.ops import custom_call, programs
from jax_kernels.ops.scope import Decision, Recorder, Scope, local_target
from jax_kernels.runtime import cache, pool
from jax_kernels.runtime.choice import Choice, choose, refused
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Tunable


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a call is being lowered."""

    operation: str
    scope: Scope
    is_cuda: bool
    platforms: tuple[str, ...]
    devices: int  # that XLA partitions the call over, in ways that cannot be seen from here
    operands: Sequence[Any]  # their types
    results: Sequence[Any]
    for_export: bool

    def named(self, operation: str) -> "Site":
        return dataclasses.replace(self, operation=operation)

    def _record(self, outcome: Choice | str, transposed: Sequence[str], copies: Sequence[str]) -> None:
        is_error = isinstance(outcome, str) and self.scope.implementation == "cute"
        if self.scope.recorder is not None:
            operands, results = (
                ", ".join(f"{x.dtype.name}[{','.join(map(str, x.shape))}]" for x in types)
                for types in (self.operands, self.results)
            )
            made = tuple(copies) if isinstance(outcome, Choice) else ()
            decision = Decision(self.operation, operands, outcome, is_error, results, tuple(transposed), made)
            self.scope.recorder.append(decision)
        elif is_error:
            raise refused(self.operation, str(outcome))

    def _target(self) -> Target | None:
        if not self.scope.target:
            return local_target()
        will_run_here = not self.for_export and self.scope.recorder is None
        return self.scope.target.on_this_host() if will_run_here else self.scope.target

    def choose(
        self,
        tunable: Tunable[Any],
        inputs: Sequence[Any],
        options: Any,
        veto: str | None = None,
        *,
        transposed: Sequence[str] = (),
        copies: Sequence[str] = (),
    ) -> Choice | None:
        """The kernel for these inputs, or None where XLA is to serve. `veto` is a reason of the caller's own."""
        outcome: Choice | str
        if self.scope.implementation == "xla":
            outcome = "implementation='xla' was asked for"
        elif not self.is_cuda:
            outcome = f"the kernels run on NVIDIA GPUs, and this is lowered for {', '.join(self.platforms)}"
        elif not (target := self._target()):
            outcome = "there is no GPU here; name one with jk.target or JAX_KERNELS_TARGET"
        else:
            outcome = veto or choose(tunable, custom_call.describe(inputs, options), target, self.scope.implementation)
        self._record(outcome, transposed, copies)
        return outcome if isinstance(outcome, Choice) else None

    def launch(self, choice: Choice, inputs: Sequence[Any], row_axes: int = 0) -> list[jax.Array]:
        row_axes = row_axes if self.devices > 1 else 0
        if self.scope.recorder is None and not cache.is_ready(*choice.kernel):
            _compile_together(self, choice)
        return custom_call.emit(choice, inputs, row_axes=row_axes, dry=self.scope.recorder is not None)

    @property
    def partitioning_veto(self) -> str | None:
        """For a kernel whose operands XLA would gather to every device."""
        if self.devices == 1:
            return None
        return f"XLA partitions this over {self.devices} devices automatically; use shard_map or an explicit mesh"


def _automatic_devices(ctx: Any) -> int:
    """An operand that reaches a lowering is whole along every explicit axis, so those do not count."""
    context, meshes = ctx.module_context.axis_context, [aval.sharding.mesh for aval in ctx.avals_in]
    explicit = {axis: mesh.shape[axis] for mesh in meshes for axis in mesh.explicit_axes}
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(
            size for axis, size in context.mesh.shape.items() if axis not in {*context.manual_axes, *explicit}
        )
    return int(getattr(context, "num_devices", 1)) // math.prod(explicit.values()) or 1


# Each primitive's lowering for CUDA. Tests register these for the CPU.
cuda_lowerings: dict[Any, Callable[..., Any]] = {}
_servers: dict[Any, Callable[..., Any]] = {}


def _compile_together(site: Site, choice: Choice) -> None:
    """JAX lowers one call at a time. So at the first kernel that is missing, all that the program needs compile."""
    recorder = Recorder()
    for equation in programs.equations_being_lowered():
        if serve := _servers.get(equation.primitive):
            parameters = dict(equation.params)
            operands: list[Any] = [x.aval for x in equation.invars]
            scope = parameters.pop("scope")
            target = dataclasses.replace(site, scope=scope)._target()
            scope = dataclasses.replace(scope, recorder=recorder, target=target)
            mesh = operands[0].sharding.mesh
            devices = site.devices if mesh.empty else math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
            other = dataclasses.replace(site, scope=scope, devices=devices, operands=operands)
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                jax.eval_shape(functools.partial(serve, other, **parameters), *types)
    choices = [choice, *(decision.outcome for decision in recorder if isinstance(decision.outcome, Choice))]
    if error := pool.warm(each.kernel for each in choices).get(choice.launch.spec):
        raise KernelError(error)


def define(name: str, abstract: Callable[..., Any], serve: Callable[..., Any], *, multiple_results: bool) -> Any:
    """A primitive with a `scope` parameter. `serve(site, *operands, **other_parameters)` is traced to lower it."""
    primitive = jax.extend.core.Primitive(f"jax_kernels_{name}")
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(abstract)

    @functools.lru_cache(maxsize=1024)
    def jitted(**parameters: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, **parameters))

    @primitive.def_impl
    def eagerly(*operands: Any, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(**parameters)(*operands)

    def lower(is_cuda: bool, ctx: Any, *operands: Any, scope: Scope, **parameters: Any) -> Any:
        platforms = tuple(ctx.platforms or ctx.module_context.platforms)
        for_export = ctx.module_context.lowering_parameters.for_export
        site = Site(name, scope, is_cuda, platforms, _automatic_devices(ctx), ctx.avals_in, ctx.avals_out, for_export)
        first = len(scope.recorder or ())
        lowered = mlir.lower_fun(lambda *arrays: serve(site, *arrays, **parameters), multiple_results)(ctx, *operands)
        for number in range(first, len(scope.recorder or ())):
            programs.mark(number)
        return lowered

    _servers[primitive] = serve
    cuda_lowerings[primitive] = functools.partial(lower, True)
    mlir.register_lowering(primitive, cuda_lowerings[primitive], platform="cuda")
    mlir.register_lowering(primitive, functools.partial(lower, False))
    return primitive
