"""How an operation is computed, differentiated and sharded. A front end binds these rules."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from jax_kernels.operations.core.arrays import broadcast_axes, summed_to
from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import Names, Operands, Operation, Options, Results, Step
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.choice import without_invariance
from jax_kernels.runtime.shapes import Tensor, is_empty
from jax_kernels.runtime.tunable import Array

Gradients = Mapping[str, Tensor]


@dataclasses.dataclass(frozen=True)
class OperandType(Array):
    """An operand as a plan sees it."""

    is_dense: bool = True  # whether it is contiguous and aligned
    pitch: int = 0  # the entries from one row to the next, if it is an aligned slice of one matrix's columns


class Plan(NamedTuple):
    """How kernels would serve a call. They do so only if they take every one of its launches.

    Attributes:
      run: makes the launches, with the array steps between them. Which they are must follow from the operands' types
        alone, so that a front end can list them all by running it on arrays that hold no data.
      copies: each operand that is copied first, and why.
      splits_rows: whether XLA may partition each launch along all but its last axis.
      varies_with_batch: why a row's bits may depend on the batch, whichever configurations the kernels have; or "".
    """

    run: Callable[[Backend, Operands], Results]
    copies: Sequence[str] = ()
    splits_rows: bool = False
    varies_with_batch: str = ""


class Producer(NamedTuple):
    """The call that gave an array."""

    operation: Operation
    operands: Operands
    options: Options


class Pullback(NamedTuple):
    """What a `vjp` rule is asked."""

    wanted: Names  # the operands to give gradients for
    cotangents: Results  # In torch, that of a result which went unused is None.
    results: Results
    # The call that gave the first cotangent, if it has only been traced and can still be fused.
    producer: Producer | None = None


Planner = Callable[[Operands, Options, int], Plan | str]
Merge = Callable[[Backend, Shard, Operands, Options], Results]
JvpRule = Callable[[Backend, Operands, Options, Operands], tuple[Results, Results]]
VjpRule = Callable[[Backend, Operands, Options, Pullback], Gradients]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rules:
    """The rules of one operation. Every function but `for_training` gets operands that are `aligned`.

    Attributes:
      plain: computes the results where no kernel serves. It is None where each front end brings its own.
      is_composite: whether the operation only fuses others, which `plain` calls. Then a call without a kernel is
        neither listed nor refused, since those others are, and `plain` is differentiated where a rule is missing.
      plan: from the operands' types, gives a Plan or the reason why no kernel serves. Its last argument is the number
        of devices that XLA partitions the call over, in ways that cannot be seen. It is None if there are no kernels.
      outruns_plain: whether the kernels are several times as fast as the plain version. If so, they also serve where
        XLA partitions the program automatically, and a call that they refuse gives a FallbackWarning.
      heeds_invariance: whether `batch_invariant` applies. It does not where every version gives the same bits, and to
        tangents and to sums over the batch.
      merge: gives the results from a device's part of the operands, where a split label is not simply a result's.
      runs_per_device: whether it needs `merge` under automatic sharding even without kernels, because XLA would gather
        the operands of its plain steps.
      jvp: from the operands' tangents, gives the results and their tangents, with None for zero. JAX transposes it for
        reverse mode.
      vjp: the transpose, with nothing conjugated. A gradient may have a wider dtype, and batch axes yet to be summed.
      saves: the operands and results whose values `vjp` reads.
      for_training: what torch calls in place of the operation if gradients will be taken. It is also given the operands
        that need one, or None where torch cannot tell which.
      training_options: where the operation is its own forward pass, gives its options if gradients will be taken.
    """

    operation: Operation
    plain: Step | None = None
    is_composite: bool = False
    plan: Planner | None = None
    outruns_plain: Callable[[Operands], bool] = lambda operands: True
    heeds_invariance: bool = True
    merge: Merge | None = None
    runs_per_device: bool = False
    jvp: JvpRule | None = None
    vjp: VjpRule | None = None
    saves: Collection[str] = ()
    for_training: Callable[[Backend, Operands, Options, Names | None], Results] | None = None
    training_options: Callable[[Backend, Operands, Options], Options] | None = None

    def with_plain(self, plain: Callable[..., Results] | None) -> "Rules":
        """These rules, with a front end's plain version if they have none of their own."""
        if self.plain:
            return self
        if not plain:
            raise TypeError(f"{self.operation.name} has no plain version of its own, so bind must be given one")
        return dataclasses.replace(self, plain=self.operation.adapted(plain))

    def run_plain(self, xp: Backend, operands: Operands, options: Options) -> Results:
        assert self.plain
        return self.plain(xp, operands, options)

    def implementation_for(self, given: str | None) -> str | None:
        """The `implementation` by which a call is served, given the one that it was made with."""
        return given if self.heeds_invariance else without_invariance(given)

    def needs_kernels(self, types: Operands) -> bool:
        """Whether a call would be several times slower without kernels."""
        return self.plan is not None and self.outruns_plain(types)

    def on_part(self, xp: Backend, shard: Shard, part: Operands, options: Options) -> list[Tensor]:
        """One device's part of the results, from its part of the operands."""
        labels = [label for label in self.operation.split_labels(part, options) if not label.startswith("...")]
        if self.merge and any(shard.count(label) > 1 for label in labels):
            results = self.merge(xp, shard, part, options)
        else:
            results = xp.call(self.operation, part, options)
        # A result that the call leaves empty is made anew, so that it is known to be the same on all devices.
        pairs = zip(results, self.operation.labels(part, options).results, strict=True)
        return [xp.zeros(x.shape, dtypes.of(x)) if "0" in labels else x for x, labels in pairs]

    def gradients(self, xp: Backend, operands: Operands, options: Options, pullback: Pullback) -> Gradients:
        """Calls `vjp`, and brings each gradient to the shape and dtype of its operand."""
        assert self.vjp
        found, fitted = self.vjp(xp, operands, options, pullback), {}
        for name in pullback.wanted:
            x, gradient = getattr(operands, name), found[name]
            if broadcast_axes(x.shape, gradient.shape):
                gradient = summed_to(xp.cast(gradient, dtypes.common(dtypes.of(gradient), dtypes.of(x))), x.shape)
            fitted[name] = gradient if gradient.dtype == x.dtype else xp.cast(gradient, dtypes.of(x))
        return fitted


def sum_over_devices(operation: Operation, shard: Shard, part: Operands, options: Options, shares: Results) -> Results:
    """For a merge: sums each result's shares over the split labels that the result lacks."""
    split = [label for label in operation.split_labels(part, options) if shard.count(label) > 1]
    return [
        x if is_empty(x.shape) else shard.sum(x, *(label for label in split if label not in labels))
        for x, labels in zip(shares, operation.labels(part, options).results, strict=True)
    ]


def merge_by_sum(operation: Operation) -> Merge:
    """The merge of an operation whose parts' results simply add up."""

    def merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
        return sum_over_devices(operation, shard, part, options, xp.call(operation, part, options))

    return merge
