"""Lowers a primitive, which is when its call is given to kernels or to XLA."""

import dataclasses
import functools
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
from jax.interpreters import mlir

from jax_kernels.jax import alignment, custom_call, partitioning, programs, symbolic
from jax_kernels.jax.backend import ArraySteps
from jax_kernels.jax.scope import Recorder, Scope, local_target
from jax_kernels.operations import fallback
from jax_kernels.operations.operation import Operands, Operation, Options, Plan, Results, Type, present
from jax_kernels.runtime.backend import Shard, is_empty
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.choice import Choice, choose, refused
from jax_kernels.runtime.compile import pool
from jax_kernels.runtime.decisions import Contest, Decision, Explanation, listed
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Tunable, call_of

Plain = Callable[["Site", Operands, Options], Results]

_UNDECIDED = "only XLA's compiler knows each device's part, and it needs a mesh of real devices, which may be CPUs"

plain_versions: dict[Operation, Plain] = {}


@dataclasses.dataclass(frozen=True)
class Site(ArraySteps):
    """The backend where a call is being lowered."""

    scope: Scope
    is_cuda: bool
    platforms: tuple[str, ...]
    devices: int  # that XLA partitions the call over, in ways that cannot be seen from here
    for_export: bool
    operands: Sequence[Any]  # their types
    results: Sequence[Any]
    bind: Callable[..., Results] | None  # makes the same call again, from its operands and a `scope`
    mesh: partitioning.Mesh | None  # It is set where the call can be served on each of several devices.
    warned: set[str]  # the operations that have given a FallbackWarning in this program

    def _target(self) -> Target | None:
        if not self.scope.target:
            return local_target()
        will_run_here = not self.for_export and self.scope.recorder is None
        return self.scope.target.on_this_host() if will_run_here else self.scope.target

    def _decide(self, planner: Callable[[], Plan | str]) -> tuple[Plan, Target] | str:
        """A plan and its target, or the reason why none is put to the kernels."""
        if self.scope.implementation == "xla":
            return "implementation='xla' was asked for"
        if not self.is_cuda:
            return f"the kernels run on NVIDIA GPUs, and this is lowered for {', '.join(self.platforms)}"
        if not (target := self._target()):
            return "there is no GPU here; name one with jk.target or JAX_KERNELS_TARGET"
        if isinstance(plan := planner(), str):
            return plan
        # XLA gathers the operands of other kernels. In a partly manual shard_map it aborts on the steps around these.
        if self.devices > 1 and (not plan.splits_rows or (self.mesh and self.mesh.manual)):
            return f"XLA partitions this over {self.devices} devices automatically; use shard_map or an explicit mesh"
        return plan, target

    def attempt(
        self,
        name: str,
        planner: Callable[[], Plan | str],
        operands: Operands,
        transposed: Sequence[str] = (),
        *,
        is_optional: bool = False,
    ) -> Results | None:
        """The kernels' results, or None where XLA is to serve. An optional call that finds no kernel is not noted."""
        decision = Decision(name, listed(self.operands), "", False, listed(self.results), tuple(transposed))
        if isinstance(decided := self._decide(planner), str):
            reason = decided
        else:
            (plan, target), tunable = decided, decided[0].tunable
            call = custom_call.describe(plan.call)
            outcome, forced = (choose(tunable, call, target, how) for how in (self.scope.implementation, "cute"))
            if self.bind and isinstance(forced, Choice) and tunable.slower(call, target):
                decision = dataclasses.replace(decision, contest=Contest(forced, self.operands, self.bind))
            if isinstance(outcome, Choice):
                self._record(dataclasses.replace(decision, outcome=outcome, copies=tuple(plan.copies)))
                return plan.run(_Launching(self, name, outcome, plan.splits_rows and self.devices > 1), operands)
            reason = outcome
        if not is_optional:
            self._record(dataclasses.replace(decision, outcome=reason, is_error=self.scope.implementation == "cute"))
        return None

    def _record(self, decision: Decision) -> None:
        if self.scope.recorder is not None:
            self.scope.recorder.append(decision)
        elif decision.is_error:
            raise refused(decision.operation, str(decision.outcome))

    def serve(self, operation: Operation, operands: Operands, options: Options) -> Results:
        results, named = operation.results(operands, options), present(operands)
        if all(is_empty(x.shape) for x in results):
            return [self.zeros(x.shape, x.dtype) for x in results]
        types = operation.operands(**{name: Type(x.shape, x.dtype.name) for name, x in named.items()})
        transposed = [name for name in operation.transposed(options) if name in named]
        planner = functools.partial(operation.plan, types, options, self.devices)
        is_whole = not is_empty(*(x.shape for x in named.values()))
        is_demanded = self.scope.implementation == "cute" and operation.merge
        is_wanted = operation.outruns_plain(types) or operation.needs_parts or is_demanded
        mesh = self.mesh if is_whole and is_wanted else None
        is_optional = bool(operation.unfused or mesh)
        if found := is_whole and self.attempt(operation.name, planner, operands, transposed, is_optional=is_optional):
            return list(found)
        if mesh:
            return self._on_each_device(mesh, operation, operands, options)
        if is_whole:
            self._warn(operation, types, options)
        with fallback.only_once(operation, types):
            if operation.unfused:
                return list(operation.unfused(self, operands, options))
            # Demanding a kernel is about this operation, and not about others that its plain version calls.
            scope = dataclasses.replace(
                self.scope, implementation="xla" if self.scope.implementation == "xla" else None
            )
            return list(plain_versions[operation](dataclasses.replace(self, scope=scope), operands, options))

    def _warn(self, operation: Operation, types: Operands, options: Options) -> None:
        def refusal(types: Operands) -> str | None:
            decided = self._decide(functools.partial(operation.plan, types, options, self.devices))
            if isinstance(decided, str):
                return decided
            return decided[0].tunable.why_not(custom_call.describe(decided[0].call), decided[1])

        if self.is_cuda and self.scope.implementation is None and self.scope.recorder is None and self._target():
            fallback.warn(operation, types, refusal, self.warned)

    def _on_each_device(
        self, mesh: partitioning.Mesh, operation: Operation, operands: Operands, options: Options
    ) -> Results:
        """Leaves the decision until XLA compiles the program, since only then is each device's part known."""
        recorder, call = self.scope.recorder, f"{operation.name}({listed(self.operands)}, {options})"
        if recorder is not None and recorder.parts is None:
            recorder.append(Decision(operation.name, listed(self.operands), _UNDECIDED, awaits=call))
            return [self.zeros(x.shape, x.dtype) for x in operation.results(operands, options)]
        # A survey compiles for this host, whichever GPU it is asked about.
        is_cuda = self.is_cuda or (recorder is not None and self.scope.target is not None)
        site = dataclasses.replace(self, devices=1, mesh=None, is_cuda=is_cuda)

        def on_part(shard: Shard, part: Operands) -> Results:
            scope = dataclasses.replace(self.scope, recorder=(decisions := Recorder()), target=site._target())
            dry = functools.partial(operation.on_part, dataclasses.replace(site, scope=scope), shard, options=options)
            results = jax.eval_shape(dry, part)
            if recorder is not None and recorder.parts is not None:
                recorder.parts.setdefault(call, {})[tuple(decisions)] = None
                return [self.zeros(x.shape, x.dtype) for x in results]
            pool.warm(each.kernel for each in Explanation(decisions).choices())
            return operation.on_part(site, shard, part, options)

        about = call, self.scope.implementation, self.is_cuda and self._target(), recorder is not None and uuid.uuid4()
        return partitioning.call(mesh, operation, operands, options, on_part, about)

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        operands = operation.aligned(self, operands, options)
        types = list(present(operands).values()), operation.results(operands, options)
        inner = dataclasses.replace(self, operands=types[0], results=types[1], bind=None)
        return inner.serve(operation, operands, options)


@dataclasses.dataclass(frozen=True)
class _Launching(ArraySteps):
    """The backend of a plan that has been accepted."""

    site: Site
    name: str
    first: Choice
    splits_rows: bool

    def launch(self, tunable: Tunable[Any], inputs: Sequence[jax.Array], options: Any) -> Results:
        call, recorder = custom_call.describe(call_of(inputs, options)), self.site.scope.recorder
        if isinstance(choice := choose(tunable, call, self.first.target, "cute"), str):
            raise refused(self.name, choice)
        few = symbolic.ranges(choice, inputs)
        for each in (choice, *(each.choice for each in few)):
            if recorder is None and not kernel_cache.is_ready(*each.kernel):
                _compile_together(self.site, each)
            if recorder is not None and each != self.first:
                recorder.append(Decision(self.name, listed(inputs), each))
        row_axes = inputs[0].ndim - 1 if self.splits_rows else 0
        emit = functools.partial(custom_call.emit, inputs=inputs, row_axes=row_axes, dry=recorder is not None)
        return symbolic.switch(emit, few, choice, inputs[0])


def _automatic_devices(ctx: Any) -> int:
    """An operand that reaches a lowering is whole along every explicit axis, so those do not count."""
    context, meshes = ctx.module_context.axis_context, [aval.sharding.mesh for aval in ctx.avals_in]
    explicit = {axis: mesh.shape[axis] for mesh in meshes for axis in mesh.explicit_axes}
    if isinstance(context, mlir.SPMDAxisContext):
        known = {*context.manual_axes, *explicit}
        return math.prod(size for axis, size in context.mesh.shape.items() if axis not in known)
    return int(getattr(context, "num_devices", 1)) // math.prod(explicit.values()) or 1


# Each primitive's lowering for CUDA. Tests register these for the CPU.
cuda_lowerings: dict[Any, Callable[..., Any]] = {}
_servers: dict[Any, Callable[..., Any]] = {}


def _compile_together(site: Site, choice: Choice) -> None:
    """JAX lowers one call at a time. So at the first kernel that is missing, all that the program needs compile."""
    recorder, program = Recorder(), programs.being_lowered()
    for equation in programs.equations(program) if program else ():
        if serve := _servers.get(equation.primitive):
            parameters = dict(equation.params)
            operands: list[Any] = [x.aval for x in equation.invars]
            scope = parameters.pop("scope")
            target = dataclasses.replace(site, scope=scope)._target()
            scope = dataclasses.replace(scope, recorder=recorder, target=target)
            mesh = operands[0].sharding.mesh
            devices = site.devices if mesh.empty else math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
            other = dataclasses.replace(site, scope=scope, devices=devices, operands=operands, mesh=None)
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                jax.eval_shape(functools.partial(serve, other, **parameters), *types)
    choices = [choice, *(decision.outcome for decision in recorder if isinstance(decision.outcome, Choice))]
    if error := pool.warm(each.kernel for each in choices).get(choice.launch.spec):
        raise KernelError(error)


def _guard(ctx: Any) -> alignment.Guard:
    """The guard of the program that is being lowered. It is made once, and kept with the program's other lowerings."""
    kept, for_export = ctx.module_context.cached_primitive_lowerings, ctx.module_context.lowering_parameters.for_export
    if alignment.Guard not in kept:
        kept[alignment.Guard] = alignment.Guard.of(programs.being_lowered(), for_export=for_export)
    return kept[alignment.Guard]


def define(name: str, abstract: Callable[..., Any], serve: Callable[..., Any]) -> Any:
    """A primitive with a `scope` parameter. `serve(site, *operands, **other_parameters)` is traced to lower it."""
    primitive = jax.extend.core.Primitive(f"jax_kernels_{name}")
    primitive.multiple_results = True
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
        bind = functools.partial(primitive.bind, **parameters)
        devices, warned = _automatic_devices(ctx), ctx.module_context.cached_primitive_lowerings.setdefault(Site, set())
        ctx, mesh = partitioning.prepared(ctx) if devices > 1 and not for_export else (ctx, None)
        site = Site(scope, is_cuda, platforms, devices, for_export, ctx.avals_in, ctx.avals_out, bind, mesh, warned)
        first = len(scope.recorder or ())
        guard = _guard(ctx) if is_cuda and scope.implementation != "xla" else list
        lowered = mlir.lower_fun(lambda *arrays: guard(serve(site, *guard(arrays), **parameters)))(ctx, *operands)
        if scope.recorder is not None and scope.recorder.parts is None:
            for number in range(first, len(scope.recorder)):
                programs.mark(number)
        return lowered

    _servers[primitive] = serve
    cuda_lowerings[primitive] = functools.partial(lower, True)
    mlir.register_lowering(primitive, cuda_lowerings[primitive], platform="cuda")
    mlir.register_lowering(primitive, functools.partial(lower, False))
    return primitive
