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

from jax_kernels.jax import alignment, custom_call, partitioning, private, programs, symbolic
from jax_kernels.jax.backend import ArraySteps
from jax_kernels.jax.scope import Recorder, Scope, local_target
from jax_kernels.operations.core.backend import Shard
from jax_kernels.operations.core.decision import Conditions, KernelCall, Request, Verdict, choose_kernels, inside_plain
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import OperandType, Plan, Rules
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.choice import Choice, choose, refused
from jax_kernels.runtime.compile import pool
from jax_kernels.runtime.decisions import Contest, Decision, Explanation, listed
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Tunable, call_of

_UNDECIDED = "only XLA's compiler knows each device's part, and it needs a mesh of real devices, which may be CPUs"

bound_rules: dict[Operation, Rules] = {}


def _types_of(operands: Operands) -> Operands:
    return jax.tree.map(lambda x: OperandType(x.shape, x.dtype.name), operands)


def _trace_without_mesh(function: Callable[[Operands], object], types: Operands) -> None:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(function, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), types))


@dataclasses.dataclass(frozen=True)
class _ListingBackend(ArraySteps):
    """The backend that lists a plan's launches, and makes none."""

    launches: list[KernelCall]

    def launch(self, tunable: Tunable[Any], inputs: Sequence[jax.Array], options: Any) -> Results:
        call = call_of(inputs, options)
        self.launches.append(KernelCall(tunable, custom_call.describe(call)))
        return [self.zeros(x.shape, x.dtype) for x in tunable.results(call)]


def _list_launches(plan: Plan, types: Operands) -> list[KernelCall]:
    xp = _ListingBackend([])
    _trace_without_mesh(lambda operands: list(plan.run(xp, operands)), types)
    return xp.launches


@dataclasses.dataclass(frozen=True)
class LoweringBackend(ArraySteps):
    """The backend at the place where a call is being lowered.

    Attributes:
      devices: the number of devices that XLA partitions the call over, in ways that cannot be seen from here.
      mesh: those devices, if the call can be served on each of them.
      operands: the types of the primitive's operands.
      bind: makes the primitive's call again, from its operands and a `scope`. It is None within a plain version.
      warned: the operations that have given a FallbackWarning in this program.
    """

    scope: Scope
    is_cuda: bool
    platforms: tuple[str, ...]
    for_export: bool
    devices: int
    mesh: partitioning.Mesh | None
    operands: Sequence[jax.core.ShapedArray]
    bind: Callable[..., Results] | None
    warned: set[str]

    def target(self) -> Target | None:
        if not self.scope.target:
            return local_target()
        will_run_here = not self.for_export and self.scope.recorder is None
        return self.scope.target.on_this_host() if will_run_here else self.scope.target

    def _conditions(self) -> Conditions:
        target: Target | str = f"the kernels run on NVIDIA GPUs, and this is lowered for {', '.join(self.platforms)}"
        if self.is_cuda and self.scope.implementation != "xla":
            target = self.target() or "there is no GPU here; name one with jk.target or JAX_KERNELS_TARGET"
        # In a partly manual shard_map, XLA aborts on the steps around a launch that it splits by rows.
        may_split_rows = not (self.mesh and self.mesh.manual)
        return Conditions(target, self.scope.implementation, _list_launches, self.devices, may_split_rows)

    def _record(self, recorder: Recorder, decision: Decision, first: Choice | None) -> None:
        """Where XLA is expected to be faster than the kernel, the tuner is given the means to time both."""
        if self.bind and first and first.tunable.slower(first.call, first.target):
            decision = dataclasses.replace(decision, contest=Contest(first, self.operands, self.bind))
        recorder.append(decision)

    def _launch(self, name: str, verdict: Verdict, operands: Operands) -> Results:
        assert verdict.plan and verdict.first
        xp = _LaunchingBackend(self, name, verdict.first, verdict.plan.splits_rows and self.devices > 1)
        return list(verdict.plan.run(xp, operands))

    def _is_served_per_device(self, rules: Rules, types: Operands) -> bool:
        is_demanded = self.scope.implementation == "cute" and rules.merge is not None
        return rules.needs_kernels(types) or rules.runs_per_device or is_demanded

    def serve(self, operation: Operation, operands: Operands, options: Options) -> Results:
        """Gives an operation's results, from its kernels or from its plain version."""
        rules, types, recorder = bound_rules[operation], _types_of(operands), self.scope.recorder
        request = Request(rules, types, options, self._conditions())
        if request.gives_nothing:
            return [self.zeros(x.shape, x.dtype) for x in operation.result_types(operands, options)]
        verdict = request.decide()
        if verdict.reason and self.mesh and self._is_served_per_device(rules, types):
            return self._on_each_device(self.mesh, rules, operands, options)
        if recorder is None:
            request.enforce(verdict, self.warned)
        elif decision := request.describe(verdict):
            self._record(recorder, decision, verdict.first)
        if verdict.plan:
            return self._launch(operation.name, verdict, operands)
        with inside_plain(rules, types, self.scope.implementation) as implementation:
            scope = dataclasses.replace(self.scope, implementation=implementation)
            return list(rules.run_plain(dataclasses.replace(self, scope=scope), operands, options))

    def serve_kernel(self, tunable: Tunable[Any], inputs: Sequence[jax.Array], options: Any) -> Results:
        """Gives the results of a user's own kernel, which has no plain version."""
        plan = Plan(lambda xp, arrays: xp.launch(tunable, arrays, options))
        verdict = choose_kernels(lambda types: plan, _types_of(inputs), self._conditions())
        results = tunable.results(call_of(inputs, options))
        if self.scope.recorder is not None:
            outcome = verdict.reason or verdict.first or ""
            self.scope.recorder.append(
                Decision(tunable.name, listed(inputs), outcome, not verdict.plan, listed(results))
            )
        elif not verdict.plan:
            raise refused(tunable.name, verdict.reason)
        if verdict.plan:
            return self._launch(tunable.name, verdict, inputs)
        return [self.zeros(x.shape, x.dtype) for x in results]

    def _on_each_device(self, mesh: partitioning.Mesh, rules: Rules, operands: Operands, options: Options) -> Results:
        """Leaves the decision until XLA compiles the program, since only then is each device's part known."""
        operation, recorder, types = rules.operation, self.scope.recorder, listed(list(present(operands).values()))
        call = f"{operation.name}({types}, {options})"
        if recorder is not None and recorder.parts is None:
            recorder.append(Decision(operation.name, types, _UNDECIDED, awaits=call))
            return [self.zeros(x.shape, x.dtype) for x in operation.result_types(operands, options)]
        # `explain` compiles for this host, whichever GPU it is asked about.
        is_cuda = self.is_cuda or (recorder is not None and self.scope.target is not None)
        local = dataclasses.replace(self, devices=1, mesh=None, is_cuda=is_cuda)

        def on_part(shard: Shard, part: Operands) -> Results:
            scope = dataclasses.replace(self.scope, recorder=(decisions := Recorder()), target=local.target())
            dry = functools.partial(rules.on_part, dataclasses.replace(local, scope=scope), shard, options=options)
            results = jax.eval_shape(dry, part)
            if recorder is not None and recorder.parts is not None:
                recorder.parts.setdefault(call, {})[tuple(decisions)] = None
                return [self.zeros(x.shape, x.dtype) for x in results]
            pool.warm(each.kernel for each in Explanation(decisions).choices())
            return rules.on_part(local, shard, part, options)

        about = call, self.scope.implementation, self.is_cuda and self.target(), recorder is not None and uuid.uuid4()
        return partitioning.call(mesh, operation, operands, options, on_part, about)

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        inner = dataclasses.replace(self, bind=None)
        return inner.serve(operation, operation.aligned(self, operands, options), options)


@dataclasses.dataclass(frozen=True)
class _LaunchingBackend(ArraySteps):
    """The backend of a plan that has been accepted, so that each of its launches has a kernel."""

    outer: LoweringBackend
    name: str
    first: Choice
    splits_rows: bool

    def launch(self, tunable: Tunable[Any], inputs: Sequence[jax.Array], options: Any) -> Results:
        call, recorder = custom_call.describe(call_of(inputs, options)), self.outer.scope.recorder
        choice = choose(tunable, call, self.first.target)
        assert isinstance(choice, Choice), choice
        few = symbolic.ranges(choice, inputs)
        for each in (choice, *(each.choice for each in few)):
            if recorder is None and not kernel_cache.is_ready(*each.kernel):
                _compile_together(self.outer, each)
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


def _compile_together(xp: LoweringBackend, choice: Choice) -> None:
    """JAX lowers one call at a time. So at the first kernel that is missing, all that the program needs compile."""
    recorder, program = Recorder(), private.program_being_lowered()
    for equation in programs.equations(program) if program else ():
        if serve := _servers.get(equation.primitive):
            parameters = dict(equation.params)
            operands: list[Any] = [x.aval for x in equation.invars]
            scope = parameters.pop("scope")
            scope = dataclasses.replace(scope, recorder=recorder, target=dataclasses.replace(xp, scope=scope).target())
            mesh = operands[0].sharding.mesh
            devices = xp.devices if mesh.empty else math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
            other = dataclasses.replace(xp, scope=scope, devices=devices, operands=operands, mesh=None)
            _trace_without_mesh(functools.partial(serve, other, **parameters), operands)
    choices = [choice, *(decision.outcome for decision in recorder if isinstance(decision.outcome, Choice))]
    if error := pool.warm(each.kernel for each in choices).get(choice.launch.spec):
        raise KernelError(error)


def _guard(ctx: Any) -> alignment.Guard:
    """The guard of the program that is being lowered, which is made once for all its calls."""
    state, for_export = private.program_state(ctx), ctx.module_context.lowering_parameters.for_export
    if alignment.Guard not in state:
        state[alignment.Guard] = alignment.Guard.of(private.program_being_lowered(), for_export=for_export)
    return state[alignment.Guard]


def define(name: str, abstract: Callable[..., Any], serve: Callable[..., Any]) -> Any:
    """Makes a primitive with a `scope` parameter. To lower it, `serve(xp, operands, **other_parameters)` is traced."""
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
        devices, warned = _automatic_devices(ctx), private.program_state(ctx).setdefault(LoweringBackend, set())
        ctx, mesh = partitioning.prepared(ctx) if devices > 1 and not for_export else (ctx, None)
        xp = LoweringBackend(scope, is_cuda, platforms, for_export, devices, mesh, ctx.avals_in, bind, warned)
        first = len(scope.recorder or ())
        guard = _guard(ctx) if is_cuda and scope.implementation != "xla" else list
        lowered = mlir.lower_fun(lambda *arrays: guard(serve(xp, guard(arrays), **parameters)))(ctx, *operands)
        if scope.recorder is not None and scope.recorder.parts is None:
            for number in range(first, len(scope.recorder)):
                programs.mark(number)
        return lowered

    _servers[primitive] = serve
    cuda_lowerings[primitive] = functools.partial(lower, True)
    mlir.register_lowering(primitive, cuda_lowerings[primitive], platform="cuda")
    mlir.register_lowering(primitive, functools.partial(lower, False))
    return primitive
