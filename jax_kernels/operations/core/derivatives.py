"""The fused derivative, in which the backward pass is an operation of its own and so can have kernels.

It consists of three operations beside the primal one, and of the rules that tie them together.

- The forward pass gives the primal results, and then residuals. It may be the primal operation itself.
- The JVP takes the operands, the residuals and the operands' tangents. It has no kernels. It is an operation so that
  JAX's reverse mode, which transposes it, arrives at the VJP.
- The VJP takes the operands, the residuals and the cotangents, and gives a gradient for each differentiable operand.
  One that is not wanted is empty. torch's autograd calls it directly.

Their operands, axes and sharding all follow from the primal operation's, so a new operand is declared only there.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

from jax_kernels.operations.core.arrays import drop_batch_axes, insert_batch_axes, summed_labels, varying_rank
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import (
    Names,
    Operands,
    Operation,
    Options,
    Results,
    Signature,
    Step,
    extended,
    present,
)
from jax_kernels.operations.core.rules import Gradients, Merge, Planner, Pullback, Rules, VjpRule, merge_by_sum
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor

# From the operands, the options, the residuals and a pullback of the forward pass's results, it gives the gradients.
Backward = Callable[[Backend, Operands, Options, Results, Pullback], Gradients]

# What the VJP's options have beyond the primal operation's.
_VJP_OPTIONS = {
    "wanted": (Names, ()),  # the operands to give gradients for
    "summed": (int, 0),  # how many batch axes the weights lack, over which their gradients are summed
    "transposed_gradients": (Names, ()),  # the gradients that are to have their last two axes swapped
}


def primal_name(name: str) -> str:
    """The operand that one of the JVP's operands is, or is the tangent of."""
    return name.removesuffix("_tangent")


def _optional_tensors(names: Names) -> dict[str, tuple[object, object]]:
    return dict.fromkeys(names, (Tensor, None))


def vjp_of_plain(plain: Step) -> VjpRule:
    """A VJP rule that differentiates a plain version. Only a second derivative in torch needs it."""

    def vjp(xp: Backend, operands: Operands, options: Options, pullback: Pullback) -> Gradients:
        def function(wanted: Gradients) -> Results:
            return plain(xp, operands._replace(**wanted), options)

        return xp.vjp(function, {name: getattr(operands, name) for name in pullback.wanted}, pullback.cotangents)

    return vjp


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FusedDerivative:
    """Makes the JVP and the VJP of an operation.

    Attributes:
      primal: the operation that is differentiated.
      forward: the forward pass, which has the same operands and options. Its first results are the primal ones.
      residuals: the names of the forward pass's results that the derivative reads.
      constant_results: the primal operation's last results, which have no derivative.
      checkpoint_name: the name by which a policy of `jax.checkpoint` can save those, if they have one.
      differentiable: the operands that have tangents and gradients.
      weights: those of them that all rows of a call share. Under vmap, the VJP sums their gradients itself.
      gradient_dtype: the dtype of the VJP's results, if not that of each operand.
      follows_layout: whether the VJP can give a gradient in the layout that its operand has in memory.
      vjp_options: any further options of the VJP, each with its type and its default.
      vjp_products: the VJP's multiply-adds, as a multiple of the primal operation's.
    """

    primal: Operation
    forward: Operation
    residuals: Names = ()
    constant_results: Names = ()
    checkpoint_name: str | None = None
    differentiable: Names
    weights: Names = ()
    gradient_dtype: str | None = None
    follows_layout: bool = False
    vjp_options: Mapping[str, tuple[object, object]] = dataclasses.field(default_factory=dict)
    vjp_products: int = 2

    @property
    def varying_results(self) -> Names:
        """The primal operation's results that have tangents."""
        return tuple(name for name in self.primal.results if name not in self.constant_results)

    def primal_operands(self, operands: Operands) -> Operands:
        """The primal operation's operands among those of the JVP or the VJP."""
        return self.primal.operands(*operands[: len(self.primal.operands._fields)])

    def primal_options(self, options: Options) -> Options:
        """The primal operation's options among those of the VJP."""
        return self.primal.options(*options[: len(self.primal.options._fields)])

    def _forward_labels(self, operands: Operands, options: Options) -> dict[str, list[str]]:
        """The labels of the forward pass's operands and results, by name."""
        signature = self.forward.signature(self.primal_operands(operands), options)
        labels = {**signature.operands, **dict(zip(self.forward.results, signature.results, strict=True))}
        return {name: list(each) for name, each in labels.items()}

    def _derived(self, suffix: str, **fields: object) -> Operation:
        name, part_of = f"{self.primal.name}_{suffix}", self.primal.public_name
        return Operation(name=name, part_of=part_of, typical_integers=self.primal.typical_integers, **fields)  # type: ignore[arg-type]

    @functools.cached_property
    def jvp(self) -> Operation:
        """The JVP, which takes the primal operands, the residuals, and a `<name>_tangent` for each that is not zero."""

        def axes(operands: Operands, options: Options) -> Signature:
            labels = self._forward_labels(operands, options)
            named = {name: labels[primal_name(name)] for name in operands._fields if primal_name(name) in labels}
            return Signature(named, [labels[name] for name in self.varying_results])

        def with_tangents(names: Names) -> Names:
            return (*names, *(f"{name}_tangent" for name in names if name in self.differentiable))

        added = (*self.residuals, *(f"{name}_tangent" for name in self.differentiable))
        return self._derived(
            "tangent",
            operands=extended(self.primal.operands, "JvpOperands", _optional_tensors(added)),
            options=self.primal.options,
            results=self.varying_results,
            axes=axes,
            dtypes=lambda operands, options: self.primal.dtypes(operands, options)[: len(self.varying_results)],
            transposes={option: with_tangents(names) for option, names in self.primal.transposes.items()},
            work=self.primal.work,
        )

    def _vjp_axes(self, operands: Operands, options: Options) -> Signature:
        summed, labels = summed_labels(options.summed), self._forward_labels(operands, options)
        labels = {name: each if name in self.weights else [*summed, *each] for name, each in labels.items()}
        labels |= {f"{name}_cotangent": labels[name] for name in self.forward.results}

        def gradient(name: str) -> list[str]:
            if name not in options.wanted:
                return ["0"]
            if name not in options.transposed_gradients:
                return labels[name]
            *leading, rows, columns = labels[name]
            return [*leading, columns, rows]

        return Signature(labels, [gradient(name) for name in self.differentiable])

    def _vjp_dtypes(self, operands: Operands, options: Options) -> list[str]:
        arrays = (getattr(operands, name) for name in self.differentiable)
        return [self.gradient_dtype or dtypes.of(operands[0] if x is None else x) for x in arrays]

    def _vjp_separable(self, operands: Operands, options: Options) -> str:
        """The gradients can be computed apart along the labels that only the rows have."""
        labels, primal = self._forward_labels(operands, options), self.primal_operands(operands)
        of_weights = {label for name in self.weights for label in labels[name]}
        of_rows = [label for label in self.primal.separable(primal, options).split() if label not in of_weights]
        return " ".join([*summed_labels(options.summed), *of_rows])

    def _vjp_work(self, operands: Operands, sizes: Mapping[str, Extent]) -> Extent:
        summed = set(summed_labels(len(sizes)))
        rows = math.prod(size for label, size in sizes.items() if label in summed)
        others = {label: size for label, size in sizes.items() if label not in summed}
        return self.vjp_products * rows * self.primal.work(operands, others)

    @functools.cached_property
    def vjp(self) -> Operation:
        """The VJP, which takes the primal operands, the residuals, and a `<name>_cotangent` for each forward result.

        Only a second derivative gives cotangents to residuals that are not primal results.
        """

        def split(options: Options) -> str:
            return self.primal.split_order(options).replace("...", " ".join(["...", *summed_labels(options.summed)]))

        with_cotangents = (name for name in self.forward.results if name not in self.constant_results)
        added = (*self.residuals, *(f"{name}_cotangent" for name in with_cotangents))
        return self._derived(
            "gradients",
            operands=extended(self.primal.operands, "VjpOperands", _optional_tensors(added)),
            options=extended(self.primal.options, "VjpOptions", {**_VJP_OPTIONS, **self.vjp_options}),
            results=tuple(f"{name}_gradient" for name in self.differentiable),
            axes=self._vjp_axes,
            dtypes=self._vjp_dtypes,
            transposes=self.primal.transposes,
            split=split,
            separable=self._vjp_separable,
            work=self._vjp_work,
        )

    def tangents(
        self, xp: Backend, operands: Operands, options: Options, residuals: Results, tangents: Operands
    ) -> Results:
        """Calls the JVP. `tangents` has a field for each differentiable operand."""
        given = (getattr(tangents, name) for name in self.differentiable)
        return xp.call(self.jvp, self.jvp.operands(*operands, *residuals, *given), options)

    def _transposed_gradients(self, xp: Backend, operands: Operands, options: Options) -> Names:
        """The gradients whose operands lie in memory with their last two axes swapped, by an option or as a view."""
        if not self.follows_layout:
            return ()
        found: Names = ()
        for option, names in self.primal.transposes.items():
            if getattr(options, option) != xp.is_transposed(getattr(operands, names[0])):
                found += names
        return found

    def _cotangents(self, xp: Backend, operands: Operands, options: Options, given: Results) -> dict[str, Tensor]:
        """The VJP's cotangents by name. A primal result has one unless it is constant, or this call leaves it empty."""
        found, labels = dict(zip(self.forward.results, given, strict=False)), self._forward_labels(operands, options)
        for name, like in zip(self.primal.results, self.primal.result_types(operands, options), strict=True):
            if name in self.constant_results or "0" in labels[name]:
                found.pop(name, None)
            elif found[name] is None:
                found[name] = xp.zeros(like.shape, like.dtype)
        return {f"{name}_cotangent": x for name, x in found.items()}

    def gradients(
        self, xp: Backend, operands: Operands, options: Options, residuals: Results, pullback: Pullback
    ) -> Gradients:
        """Calls the VJP. The last batch axes along which the weights do not vary are summed over, as rows are.

        The operands may be the JVP's, whose tangents then count too, because each needs a gradient of its own shape.
        """
        primal = self.primal_operands(operands)
        rank = len(self.primal.labels(primal, options).batch)
        kept = varying_rank((x for name, x in present(operands).items() if primal_name(name) in self.weights), rank)
        weights = {name: drop_batch_axes(x, kept, rank) for name, x in present(primal).items() if name in self.weights}
        cotangents = self._cotangents(xp, primal, options, pullback.cotangents)
        transposed = self._transposed_gradients(xp, primal, options)
        results = xp.call(
            self.vjp,
            self.vjp.operands(*primal._replace(**weights), *residuals, **cotangents),
            self.vjp.options(*options, pullback.wanted, rank - kept, transposed),
        )
        found = {}
        for name, gradient in zip(self.differentiable, results, strict=True):
            if name in pullback.wanted:
                gradient = insert_batch_axes(gradient, kept, rank) if name in self.weights else gradient
                is_swapped = (name in transposed) != (name in self.primal.transposed(options))
                found[name] = gradient.mT if is_swapped else gradient
        return found

    def _residuals_in(self, results: Results, operands: Operands, options: Options) -> Results:
        """The residuals among the forward pass's results, with None for any that this call leaves empty."""
        labels = self._forward_labels(operands, options)
        return [None if "0" in labels[name] else results[self.forward.results.index(name)] for name in self.residuals]

    def jvp_rules(self, plain: Step, backward: Backward | None = None) -> Rules:
        """The rules of the JVP, whose transpose is the VJP, or else a backward pass made of other operations."""

        def transpose(xp: Backend, operands: Operands, options: Options, pullback: Pullback) -> Gradients:
            residuals = [getattr(operands, name) for name in self.residuals]
            primal = pullback._replace(wanted=tuple(map(primal_name, pullback.wanted)))
            found = (backward or self.gradients)(xp, operands, options, residuals, primal)
            return {name: found[primal_name(name)] for name in pullback.wanted}

        return Rules(operation=self.jvp, plain=plain, is_composite=True, heeds_invariance=False, vjp=transpose)

    def vjp_rules(self, plain: Step, *, plan: Planner | None = None, merge: Merge | None = None) -> Rules:
        """The rules of the VJP. With kernels, torch keeps its operands, so that those serve under `torch.func` too."""
        return Rules(
            operation=self.vjp,
            plain=plain,
            is_composite=True,
            plan=plan,
            merge=merge or merge_by_sum(self.vjp),
            runs_per_device=True,
            vjp=vjp_of_plain(plain) if plan else None,
            saves=self.vjp.operands._fields if plan else (),
        )

    def differentiated(self, rules: Rules, backward: Backward | None = None) -> Rules:
        """The rules of the primal operation or of the forward pass, with this derivative added."""
        count, pull_back = len(self.primal.results), backward or self.gradients

        def jvp(xp: Backend, operands: Operands, asked: Options, tangents: Operands) -> tuple[Results, Results]:
            options = rules.training_options(xp, operands, asked) if rules.training_options else asked
            results = xp.call(self.forward, operands, options)
            residuals = self._residuals_in(results, operands, options)
            if self.checkpoint_name:
                residuals = [None if x is None else xp.named(x, self.checkpoint_name) for x in residuals]
            of_varying = self.tangents(xp, operands, options, residuals, tangents)
            if options != asked:  # What only the backward pass needs is none of the caller's results.
                pairs = zip(results, self.primal.result_types(operands, asked), strict=True)
                results = [x if tuple(x.shape) == like.shape else xp.zeros(like.shape, like.dtype) for x, like in pairs]
            return results[:count], [*of_varying, *[None] * len(self.constant_results)]

        def vjp(xp: Backend, operands: Operands, options: Options, pullback: Pullback) -> Gradients:
            return pull_back(xp, operands, options, self._residuals_in(pullback.results, operands, options), pullback)

        def recomputing_vjp(xp: Backend, operands: Operands, options: Options, pullback: Pullback) -> Gradients:
            """Runs the forward pass again, for a call that kept no residuals, as in an exported program."""
            return vjp(xp, operands, options, pullback._replace(results=xp.call(self.forward, operands, options)))

        def for_training(xp: Backend, operands: Operands, options: Options, wanted: Names | None) -> Results:
            return xp.call(self.forward, operands, options)[:count]

        fields = self.primal.operands._fields
        if rules.operation is not self.forward:
            return dataclasses.replace(rules, jvp=jvp, vjp=recomputing_vjp, saves=fields, for_training=for_training)
        # A separate forward pass has no JVP rule, since its residuals need tangents too. Its plain version gives those.
        own_jvp = jvp if self.forward is self.primal else None
        return dataclasses.replace(rules, jvp=own_jvp, vjp=vjp, saves=(*fields, *self.residuals))
