"""Lowers our primitives. That is the point at which each call is given either to kernels or to XLA."""

import dataclasses
import functools
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
from jax.interpreters import mlir

from jax_kernels.jax import alignment, collectives, custom_call, partitioning, private, programs, symbolic
from jax_kernels.jax.backend import ArrayBackend
from jax_kernels.jax.meshes import Shard
from jax_kernels.jax.scope import Recorder, Scope, current, local_target
from jax_kernels.operations.core.decision import Conditions, KernelCall, Request, Verdict, choose_kernels, inside_plain
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import OperandType, Plan, Rules
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.choice import INVARIANT, Choice, choose, no_kernel_error
from jax_kernels.runtime.compile import pool
from jax_kernels.runtime.decisions import Collective, Decision, Explanation, format_types
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.shapes import Extent
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Tunable, call_of

_UNDECIDED_REASON = (
    "only XLA's compiler knows each device's part, and it needs a mesh of real devices, which may be CPUs"
)

bound_rules: dict[Operation, Rules] = {}  # the rules of each operation that `binding.bind` has registered


def _types_of(operands: Operands) -> Operands:
    return jax.tree.map(lambda x: OperandType(x.shape, x.dtype.name), operands)


def _trace_without_mesh(function: Callable[[Operands], object], types: Operands) -> None:
    """Traces a function for its side effects, on operands of these types and outside any mesh."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(function, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), types))


@dataclasses.dataclass(frozen=True)
class _ListingBackend(ArrayBackend):
    """The backend that lists a plan's launches, and makes none."""

    launches: list[KernelCall]

    def launch(self, tunable: Tunable[Any], inputs: Sequence[jax.Array], options: Any) -> Results:
        call = call_of(inputs, options)
        self.launches.append(KernelCall(tunable, custom_call.without_symbolic_sizes(call)))
        return self.zeros_of(tunable.results(call))


def _list_launches(plan: Plan, types: Operands) -> list[KernelCall]:
    xp = _ListingBackend([])
    _trace_without_mesh(lambda operands: list(plan.run(xp, operands)), types)
    return xp.launches


def _collectives_of_part(operation: Operation, program: jax.extend.core.Jaxpr, shard: Shard) -> list[Collective]:
    """The collectives in the program of one device's part, without those that only unread results need."""
    sizes = {axis: jax.lax.axis_size(axis) for split in shard.splits.values() for axis in split}
    used = [name not in partitioning.strategies[operation].unread_results for name in operation.results]
    return collectives.in_program(program, sizes, operation.public_name, used)


@dataclasses.dataclass(frozen=True)
class LoweringBackend(ArrayBackend):
    """The backend that is used while a call is lowered. It decides between kernels and the plain version.

    Attributes:
      scope: the settings that the call was traced under.
      is_cuda: whether this is the primitive's lowering for CUDA.
      platforms: the platforms that the call is lowered for.
      for_export: whether the program is lowered by `jax.export`.
      devices: the number of devices that XLA partitions the call over, in ways that cannot be seen from here.
      mesh: the mesh of those devices, if the call can be served on each of them.
      operand_types: the types of the primitive's operands.
      rebind: binds the primitive again, given an `implementation` and its operands. It is None for a call that a
        plain version makes.
      warned: the operations that have given a FallbackWarning in this program.
    """

    scope: Scope
    is_cuda: bool
    platforms: tuple[str, ...]
    for_export: bool
    devices: int
    mesh: partitioning.Mesh | None
    operand_types: Sequence[jax.core.ShapedArray]
    rebind: Callable[..., Results] | None
    warned: set[str]

    def target(self) -> Target | None:
        """The GPU to choose kernels for: the one that the scope names, or else this host's, if it has one."""
        if not self.scope.target:
            return local_target()
        will_run_here = not self.for_export and self.scope.recorder is None
        return self.scope.target.on_this_host() if will_run_here else self.scope.target

    def _conditions(self) -> Conditions:
        target: Target | str = f"the kernels run on NVIDIA GPUs, and this is lowered for {', '.join(self.platforms)}"
        if self.is_cuda and self.scope.implementation != "xla":
            target = self.target() or "there is no GPU here; name one with jk.target or JAX_KERNELS_TARGET"
        # In a partly manual shard_map, XLA aborts on the array operations around a launch that it splits by rows.
        may_split_rows = not (self.mesh and self.mesh.manual)
        return Conditions(target, self.scope.implementation, _list_launches, self.devices, may_split_rows)

    def has_kernels(self, operation: Operation, types: Operands, options: Options) -> bool:
        return Request(bound_rules[operation], types, options, self._conditions()).decide().plan is not None

    def is_on_accelerator(self) -> bool:
        return "cpu" not in self.platforms

    def loop(self, first: int, stop: Extent, step: Callable[[jax.Array, Any], Any], state: Any) -> Any:
        """Inside `shard_map`, the state has to vary over the mesh as the operands do, even if it begins as zeros."""
        manual_axes = set(jax.sharding.get_abstract_mesh().manual_axes)
        axes = {axis for x in self.operand_types for axis in x.manual_axis_type.varying} & manual_axes

        def varying(x: jax.Array) -> jax.Array:
            missing = tuple(sorted(axes - jax.typeof(x).manual_axis_type.varying))
            return jax.lax.pcast(x, missing, to="varying") if missing else x

        return super().loop(first, stop, step, jax.tree.map(varying, state))

    def _launch(self, name: str, verdict: Verdict, operands: Operands) -> Results:
        assert verdict.plan and verdict.first
        xp = _LaunchingBackend(self, name, verdict.first, verdict.plan.splits_rows and self.devices > 1)
        return list(verdict.plan.run(xp, operands))

    def _is_served_per_device(self, rules: Rules, types: Operands) -> bool:
        is_demanded = self.scope.implementation in ("cute", INVARIANT) and rules.merge is not None
        return rules.needs_kernels(types) or rules.runs_per_device or is_demanded

    def serve(self, operation: Operation, operands: Operands, options: Options) -> Results:
        """Gives an operation's results, from its kernels or from its plain version."""
        rules, types, recorder = bound_rules[operation], _types_of(operands), self.scope.recorder
        if (implementation := rules.implementation_for(self.scope.implementation)) != self.scope.implementation:
            return dataclasses.replace(self, scope=self.scope.using(implementation)).serve(operation, operands, options)
        request = Request(rules, types, options, self._conditions())
        if request.gives_nothing:
            return self.zeros_of(operation.result_types(operands, options))
        verdict = request.decide()
        if verdict.reason and self.mesh and self._is_served_per_device(rules, types):
            return self._on_each_device(self.mesh, rules, operands, options)
        if recorder is None:
            request.enforce(verdict, self.warned)
        elif decision := request.describe(verdict):
            comparison = self.rebind and request.comparison(verdict, self.operand_types, self.rebind)
            recorder.append(dataclasses.replace(decision, comparison=comparison))
        if verdict.plan:
            return self._launch(operation.name, verdict, operands)
        with inside_plain(rules, types, self.scope.implementation) as implementation:
            inner = dataclasses.replace(self, scope=self.scope.using(implementation))
            return list(rules.run_plain(inner, operands, options))

    def serve_kernel(self, tunable: Tunable[Any], inputs: Sequence[jax.Array], options: Any) -> Results:
        """Gives the results of a user's own kernel, which has no plain version."""
        plan = Plan(lambda xp, arrays: xp.launch(tunable, arrays, options))
        verdict = choose_kernels(lambda types: plan, _types_of(inputs), self._conditions())
        results = tunable.results(call_of(inputs, options))
        if self.scope.recorder is not None:
            outcome = verdict.reason or verdict.first or ""
            self.scope.recorder.append(
                Decision(tunable.name, format_types(inputs), outcome, not verdict.plan, format_types(results))
            )
        elif not verdict.plan:
            raise no_kernel_error(tunable.name, verdict.reason)
        if verdict.plan:
            return self._launch(tunable.name, verdict, inputs)
        return self.zeros_of(results)

    def _on_each_device(self, mesh: partitioning.Mesh, rules: Rules, operands: Operands, options: Options) -> Results:
        """Serves a call on each device's part of the operands, under automatic sharding.

        The decision is left until XLA compiles the program, since only then is each device's part known.
        """
        operation, recorder = rules.operation, self.scope.recorder
        types = format_types(list(present(operands).values()))
        call_text = f"{operation.name}({types}, {options})"
        if recorder is not None and recorder.per_device is None:
            recorder.append(Decision(operation.name, types, _UNDECIDED_REASON, pending_call=call_text))
            return self.zeros_of(operation.result_types(operands, options))
        # `explain` compiles for this host, whichever GPU it is asked about.
        is_cuda = self.is_cuda or (recorder is not None and self.scope.target is not None)
        device_backend = dataclasses.replace(self, devices=1, mesh=None, is_cuda=is_cuda)
        compute_part = functools.partial(partitioning.strategies[operation].on_part, rules)

        def on_part(reshards: Sequence[Collective], shard: Shard, part: Operands) -> Results:
            # A dry run finds the kernels that this part needs, so that they can be listed, or compiled in parallel.
            decisions = Recorder()
            scope = dataclasses.replace(self.scope, recorder=decisions, target=device_backend.target())
            dry_run = dataclasses.replace(device_backend, scope=scope)
            trace = jax.make_jaxpr(lambda arrays: compute_part(dry_run, shard, arrays, options), return_shape=True)
            program, results = trace(part)
            if recorder is not None and recorder.per_device is not None:
                sent = (*reshards, *_collectives_of_part(operation, program.jaxpr, shard))
                recorder.per_device.setdefault(call_text, {})[tuple(decisions), sent] = None
                return self.zeros_of(results)
            pool.warm(choice.kernel for choice in Explanation(decisions).choices())
            return compute_part(device_backend, shard, part, options)

        target = self.target() if self.is_cuda else False
        # A recorded program must miss JAX's compilation cache, or XLA would never call `on_part`.
        nonce = uuid.uuid4() if recorder is not None else False
        cache_key = call_text, self.scope.implementation, target, nonce
        return partitioning.call(mesh, operation, operands, options, on_part, cache_key)

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        inner = dataclasses.replace(self, rebind=None)
        return inner.serve(operation, operation.aligned(self, operands, options), options)


@dataclasses.dataclass(frozen=True)
class _LaunchingBackend(ArrayBackend):
    """The backend that runs a plan which has been accepted, so that each of its launches has a kernel.

    Attributes:
      outer: the backend of the call that the plan serves.
      name: the name of that call's operation.
      first_choice: the choice for the plan's first launch, which the call's own decision has recorded already.
      splits_rows: whether XLA may partition each launch along all but its last axis.
    """

    outer: LoweringBackend
    name: str
    first_choice: Choice
    splits_rows: bool

    def launch(self, tunable: Tunable[Any], inputs: Sequence[jax.Array], options: Any) -> Results:
        call, recorder = custom_call.without_symbolic_sizes(call_of(inputs, options)), self.outer.scope.recorder
        choice = choose(tunable, call, self.first_choice.target)
        assert isinstance(choice, Choice), choice
        row_ranges = symbolic.row_ranges(choice, inputs)
        for needed in (choice, *(row_range.choice for row_range in row_ranges)):
            if recorder is None and not kernel_cache.is_ready(*needed.kernel):
                _compile_program_kernels(self.outer, needed)
            if recorder is not None and needed != self.first_choice:
                recorder.append(Decision(self.name, format_types(inputs), needed, is_further_launch=True))
        row_axes = inputs[0].ndim - 1 if self.splits_rows else 0
        emit = functools.partial(custom_call.emit, inputs=inputs, row_axes=row_axes, is_dry_run=recorder is not None)
        return symbolic.switch(emit, row_ranges, choice, inputs[0])


def _bind_again(primitive: Any, parameters: dict[str, Any], implementation: str, *operands: Any) -> Results:
    return primitive.bind(*operands, **parameters | {"scope": current(implementation)})


def _automatic_device_count(ctx: Any) -> int:
    """The number of devices that XLA may partition a call over.

    Manual axes do not count. Nor do explicit axes, because an operand that reaches a lowering is whole along them.
    """
    context, meshes = ctx.module_context.axis_context, [aval.sharding.mesh for aval in ctx.avals_in]
    explicit = {axis: mesh.shape[axis] for mesh in meshes for axis in mesh.explicit_axes}
    if isinstance(context, mlir.SPMDAxisContext):
        known = {*context.manual_axes, *explicit}
        return math.prod(size for axis, size in context.mesh.shape.items() if axis not in known)
    return max(1, int(getattr(context, "num_devices", 1)) // math.prod(explicit.values()))


# Each primitive's lowering for CUDA. Tests register these for the CPU.
cuda_lowerings: dict[Any, Callable[..., Any]] = {}
# The `serve` function that each primitive was defined with.
_serve_functions: dict[Any, Callable[..., Any]] = {}


def _compile_program_kernels(xp: LoweringBackend, choice: Choice) -> None:
    """Compiles the kernel of `choice`, and in parallel all other kernels that the program being lowered needs.

    JAX lowers one call at a time, so they would otherwise compile one after another. Only a failure of the kernel of
    `choice` is raised here.
    """
    recorder, program = Recorder(), private.program_being_lowered()
    for equation in programs.equations(program) if program else ():
        if serve := _serve_functions.get(equation.primitive):
            parameters = dict(equation.params)
            operands: list[Any] = [x.aval for x in equation.invars]
            scope = parameters.pop("scope")
            scope = dataclasses.replace(scope, recorder=recorder, target=dataclasses.replace(xp, scope=scope).target())
            mesh = operands[0].sharding.mesh
            devices = xp.devices if mesh.empty else math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
            recording_backend = dataclasses.replace(xp, scope=scope, devices=devices, operand_types=operands, mesh=None)
            _trace_without_mesh(functools.partial(serve, recording_backend, **parameters), operands)
    choices = [choice, *(decision.outcome for decision in recorder if isinstance(decision.outcome, Choice))]
    if error := pool.warm(needed.kernel for needed in choices).get(choice.launch.spec):
        raise KernelError(error)


def _alignment_guard(ctx: Any) -> alignment.Guard:
    """The alignment guard of the program that is being lowered, which is made once for all its calls."""
    state, for_export = private.program_state(ctx), ctx.module_context.lowering_parameters.for_export
    if alignment.Guard not in state:
        state[alignment.Guard] = alignment.Guard.of(private.program_being_lowered(), for_export=for_export)
    return state[alignment.Guard]


def define(name: str, abstract_eval: Callable[..., Any], serve: Callable[..., Any]) -> Any:
    """Makes a primitive with a `scope` parameter. To lower it, `serve(xp, operands, **other_parameters)` is traced."""
    primitive = jax.extend.core.Primitive(f"jax_kernels_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_eval)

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
        rebind = functools.partial(_bind_again, primitive, parameters)
        devices, warned = _automatic_device_count(ctx), private.program_state(ctx).setdefault(LoweringBackend, set())
        ctx, mesh = partitioning.prepare_context(ctx) if devices > 1 and not for_export else (ctx, None)
        xp = LoweringBackend(scope, is_cuda, platforms, for_export, devices, mesh, ctx.avals_in, rebind, warned)
        recorded_before = len(scope.recorder or ())
        # Where no kernel can serve, `list` passes the arrays on without barriers.
        guard = _alignment_guard(ctx) if is_cuda and scope.implementation != "xla" else list
        lowered = mlir.lower_fun(lambda *arrays: guard(serve(xp, guard(arrays), **parameters)))(ctx, *operands)
        if scope.recorder is not None and scope.recorder.per_device is None:
            for number in range(recorded_before, len(scope.recorder)):
                programs.insert_marker(number)
        return lowered

    _serve_functions[primitive] = serve
    cuda_lowerings[primitive] = functools.partial(lower, True)
    mlir.register_lowering(primitive, cuda_lowerings[primitive], platform="cuda")
    mlir.register_lowering(primitive, functools.partial(lower, False))
    return primitive
