"""Traces an entry-wise torch function, and the derivative that autograd gives it, to an expression.

The function runs on small tensors on the CPU, and a dispatch mode follows its ATen ops. That happens in a thread of its
own, where none of the caller's modes, transforms, hooks and autocast apply.
"""

import concurrent.futures
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jax_kernels.expressions import terms
from jax_kernels.expressions.function import CannotCompile, Function, checked
from jax_kernels.expressions.terms import COTANGENT, INPUTS, Node, Term, step
from jax_kernels.expressions.text import to_text
from jax_kernels.operations.activation import functions
from jax_kernels.operations.activation.functions import TRACED_SHAPE, EntryWise
from jax_kernels.torch import private

CLOSED_OVER = "a tensor that it closes over, in place of a Python number"


class Outcome(NamedTuple):
    """The text of a traced function's expression, or else None and the step that no kernel can be compiled with."""

    text: str | None
    unsupported: str = ""


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    x = x if min is None else step("max", x, min)
    return x if max is None else step("min", x, max)


def _divide(a: Term, b: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode:
        raise CannotCompile(f"its step div with rounding_mode={rounding_mode!r}")
    return step("div", a, b)


def _round(x: Term, decimals: Term = 0.0) -> Term:
    if decimals:
        raise CannotCompile("its step round with decimals")
    return step("round", x)


def _shrink_backward(cotangent: Term, x: Term, limit: Term) -> Term:
    return step("select", step("le", step("abs", x), limit), 0.0, cotangent)


def _gelu(approximate: str) -> str:
    return "gelu_tanh" if approximate == "tanh" else "gelu_exact"


_SAME_NAME = (
    *("neg", "abs", "floor", "ceil", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc"),
    *("mul", "pow", "lt", "le", "eq", "relu", "silu"),
)
_RENAMED = {
    **{"sigmoid": "logistic", "minimum": "min", "maximum": "max", "clamp_max": "min", "clamp_min": "max"},
    **{f"{kind}_{name}": name for kind in ("logical", "bitwise") for name in ("and", "or", "not")},
    "where": "select",
}
# These leave each entry as it is. `_Recorder` checks that none of them changes the number of entries.
_IDENTITIES = (
    "alias",
    "detach",
    "clone",
    "_to_copy",
    "view",
    "_unsafe_view",
    "expand",
    "squeeze",
    "unsqueeze",
    "convert_element_type",
    "broadcast_in_dim",
)
# For each op, a function of its arguments, with terms in place of its tensors and numbers.
_RULES: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(step, name) for name in _SAME_NAME},
    **{name: functools.partial(step, ours) for name, ours in _RENAMED.items()},
    **dict.fromkeys(_IDENTITIES, lambda x, *_, **__: x),
    "add": lambda a, b, alpha=1.0: step("add", a, step("mul", b, alpha)),
    "sub": lambda a, b, alpha=1.0: step("sub", a, step("mul", b, alpha)),
    "rsub": lambda a, b, alpha=1.0: step("sub", b, step("mul", a, alpha)),
    "div": _divide,
    "reciprocal": lambda x: step("div", 1.0, x),
    "exp2": lambda x: step("exp", step("mul", x, terms.constant(math.log(2)))),
    "log2": lambda x: step("mul", step("log", x), terms.constant(1 / math.log(2))),
    "log10": lambda x: step("mul", step("log", x), terms.constant(1 / math.log(10))),
    "round": _round,
    "gt": lambda a, b: step("lt", b, a),
    "ge": lambda a, b: step("le", b, a),
    "ne": terms.not_equal,
    "isnan": lambda x: terms.not_equal(x, x),
    **dict.fromkeys(("sign", "sgn"), lambda x: step("sub", step("lt", 0.0, x), step("lt", x, 0.0))),
    "clamp": _clamp,
    "masked_fill": lambda x, mask, value: step("select", mask, value, x),
    **dict.fromkeys(("hardshrink_backward", "softshrink_backward"), _shrink_backward),
    "silu_backward": lambda cotangent, x: step("silu_vjp", x, cotangent),
    "gelu": lambda x, approximate="none": step(_gelu(approximate), x),
    "gelu_backward": lambda cotangent, x, approximate="none": step(f"{_gelu(approximate)}_vjp", x, cotangent),
}
# These read only the shape of a tensor, and fill their result with one number.
_FILLS = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero")
# An op that has an argument with one of these names works along an axis.
_AXIS_ARGUMENTS = {"dim", "dims", "dim0", "normalized_shape", "diagonal", "stride"}
# These ops have no such argument, and still mix entries.
_MIXING = (
    "t",
    "index",
    "take",
    "mm",
    "bmm",
    "addmm",
    "mv",
    "dot",
    "native_group_norm",
    "native_batch_norm",
    "_local_scalar_dense",
)
_UNKNOWN = step("abs", INPUTS[0])  # It stands for an unsupported step's result, so that the rest can be checked.


def _tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, tuple | list):
        return [x for value in values for x in _tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


class _Recorder(private.DispatchMode):
    """Keeps a term for each tensor's storage, so that views share it. It goes on past an unsupported step."""

    def __init__(self, arity: int) -> None:
        super().__init__()
        self.arity = arity
        self.terms: dict[torch.UntypedStorage, Term] = {}
        self.unsupported: list[str] = []

    def input(self, term: Term) -> Tensor:
        x = torch.ones(TRACED_SHAPE, dtype=torch.float32)
        self.terms[x.untyped_storage()] = term
        return x.requires_grad_(term != COTANGENT)

    def term(self, x: Any) -> Any:
        """The term of a tensor or a number. Any other argument of an op stays as it is."""
        if isinstance(x, Tensor):
            return self.terms[x.untyped_storage()]
        return terms.constant(x) if isinstance(x, int | float) else x

    def _is_known(self, x: Tensor) -> bool:
        return type(x) is Tensor and x.untyped_storage() in self.terms

    def _step(self, name: str, result: Tensor, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Term:
        if name not in _RULES:
            raise CannotCompile(f"its step {name}")
        # `where` only chooses between its inputs, so it rounds nothing in any dtype.
        if result.dtype not in (torch.bool, torch.float32, torch.float64) and name != "where":
            raise CannotCompile(f"its step {name.strip('_')} in {str(result.dtype).removeprefix('torch.')}")
        term = _RULES[name](*map(self.term, arguments), **{key: self.term(x) for key, x in keywords.items()})
        return terms.as_condition(term) if result.dtype == torch.bool else terms.as_number(term)

    def _record(self, op: Any, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Runs an op that has no decomposition and changes no tensor, and notes the terms of its results."""
        tensors = _tensors_in([arguments, list(keywords.values())])
        varies = name not in _FILLS and any(map(self._varies, tensors))
        output = op(*arguments, **keywords)
        for result in _tensors_in(output):
            if varies and result.numel() != math.prod(TRACED_SHAPE):
                raise functions.mixes_entries(self.arity, name)
            is_uniform = not varies and (result.numel() == 1 or result.unique().numel() == 1)
            try:
                if is_uniform and torch.Tag.nondeterministic_seeded not in op.tags:
                    term: Term = terms.constant(result.flatten()[0].item())
                else:
                    term = self._step(name, result, arguments, keywords)
            except CannotCompile as error:
                self.unsupported.append(str(error))
                term = _UNKNOWN if varies else math.nan
            self.terms[result.untyped_storage()] = term
        return output

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, keywords = op.overloadpacket.__name__, kwargs or {}
        if name == "lift_fresh":  # It hands over the tensor that `torch.tensor` has just made.
            self.terms[args[0].untyped_storage()] = 0.0
        if not all(map(self._is_known, _tensors_in([args, list(keywords.values())]))):
            raise CannotCompile(CLOSED_OVER)
        if op.namespace not in ("aten", "prims") or "out" in keywords:
            raise CannotCompile(f"its step {op}")
        if "empty" in name:  # Its entries are never read, but would not be all alike.
            output = op(*args, **keywords).zero_()
            self.terms[output.untyped_storage()] = 0.0
            return output
        varies = name not in _FILLS and bool(args) and any(map(self._varies, _tensors_in(args[0])))
        if varies and name not in _IDENTITIES and (name in _MIXING or _AXIS_ARGUMENTS & private.argument_names(op)):
            raise functions.mixes_entries(self.arity, name)
        if name == "copy_":
            self.terms[args[0].untyped_storage()] = self.term(args[1])
            return op(*args, **keywords)
        if name.endswith("_") and not name.startswith("__") and name != "detach_":
            if not hasattr(torch.ops.aten, name[:-1]):
                raise CannotCompile(f"its step {name}")
            with self:
                return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **keywords))
        if name in _RULES or name in _FILLS or not any(map(self._varies, _tensors_in(args))):
            return self._record(op, name, args, keywords)
        return self._decompose(op, name, args, keywords)

    def _varies(self, x: Tensor) -> bool:
        return isinstance(self.term(x), Node)

    def _decompose(self, op: Any, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Follows an op through torch's own decomposition of it into simpler ops, if there is one."""
        count_before = len(self.unsupported)
        with self:
            output = private.decompose(op, arguments, keywords)
        if output is NotImplemented:
            return self._record(op, name, arguments, keywords)
        if self.unsupported[count_before:]:  # The user knows this op, and not those that it is made of.
            self.unsupported[count_before:] = [f"its step {name}"]
        return output


def _trace(function: EntryWise, arity: int) -> Function:
    recorder = _Recorder(arity)
    inputs, cotangent = list(map(recorder.input, INPUTS[:arity])), recorder.input(COTANGENT)

    def check_steps() -> None:
        if recorder.unsupported:
            raise CannotCompile(recorder.unsupported[0])

    with recorder:
        try:
            result = function(*(x.clone() for x in inputs))  # It may change its inputs, which no leaf allows.
        except Exception as error:
            error.add_note(functions.tracing_note(arity))
            raise
        functions.check_result(arity, result, Tensor)
        result = result.float().clone()
        check_steps()
        try:
            gradients = (
                torch.autograd.grad(result, inputs, cotangent, allow_unused=True) if result.requires_grad else ()
            )
        except ValueError as error:  # A derivative may go through views where the function itself does not.
            raise CannotCompile("a derivative that does not work entry by entry") from error
        check_steps()
    found = [0.0 if x is None else recorder.term(x) for x in gradients or [None] * arity]
    return checked(Function(arity, recorder.term(result), tuple(found)))


def trace(function: EntryWise, arity: int) -> Outcome:
    """Traces a function of `arity` tensors, with its derivative. It raises ValueError for one that mixes entries."""
    functions.check_callable(function, arity)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            return Outcome(to_text(thread.submit(_trace, function, arity).result()))
        except CannotCompile as error:
            return Outcome(None, str(error))
