"""jkt.explain and jkt.precompile, which list and compile the kernels that a torch function would run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jax_kernels.runtime.compile.pool import Compiled
from jax_kernels.runtime.decisions import Explanation
from jax_kernels.runtime.target import Target, environment_target, parse_target
from jax_kernels.torch import launcher


def _to_meta(x: Tensor) -> Tensor:
    """A meta tensor that is laid out as x is, and whose gradient never reaches x."""
    if (real := torch.func.debug_unwrap(x)) is x:
        extent = x.untyped_storage().nbytes() // x.itemsize
        meta = torch.empty(extent, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), x.storage_offset())
        return torch.nn.Parameter(meta) if x.requires_grad else meta.detach()  # torch.func forbids `requires_grad_`.
    # torch.func has wrapped a real tensor. The wrapper has no storage, and an operation on it keeps its transforms.
    if x.requires_grad or not real.requires_grad:
        return x.to("meta")
    return torch.empty_like(x, device="meta") + torch.nn.Parameter(torch.empty((), dtype=x.dtype, device="meta"))


class _MetaMode(TorchFunctionMode):
    """Gives every torch function meta tensors in place of real ones, so that nothing is computed or changed."""

    def __init__(self) -> None:
        super().__init__()
        # Each real tensor and its meta tensor, by the real one's id. Keeping it alive stops that id from being reused.
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def stand_in(self, x: Any) -> Any:
        """Replaces tensors and devices by meta ones, in lists and tuples too. A tensor always gets the same one."""
        if type(x) in (list, tuple):
            return type(x)(map(self.stand_in, x))
        if not isinstance(x, Tensor) or x.is_meta:
            return torch.device("meta") if isinstance(x, torch.device) else x
        if id(x) not in self.stand_ins:
            self.stand_ins[id(x)] = x, _to_meta(x)
        return self.stand_ins[id(x)][1]

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, named = self.stand_in(list(args)), {name: self.stand_in(x) for name, x in (kwargs or {}).items()}
        if function in (Tensor.cuda, Tensor.cpu):
            return args[0]
        if function is Tensor.to:
            args = ["meta" if isinstance(x, str) else x for x in args]
        if named.get("device") is not None:
            named["device"] = "meta"
        return function(*args, **named)


def local_target() -> Target | str:
    """The target of torch's current GPU, or the reason why there is none."""
    if not torch.cuda.is_available():
        return "torch has no GPU here; name one with target or JAX_KERNELS_TARGET"
    return launcher.target_of(torch.device("cuda", torch.cuda.current_device()))


def list_decisions(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], target: Target | str
) -> Explanation:
    """Lists how each call in `fn` would be served on a target, by running `fn` on meta tensors."""
    dry_run, mode = launcher.DryRun(target, [], set()), _MetaMode()
    args, kwargs = mode.stand_in(list(args)), {name: mode.stand_in(x) for name, x in kwargs.items()}
    token = launcher.recording.set(launcher.Recording(torch.device("cuda"), [], dry_run))
    try:
        with mode, torch.compiler.set_stance("force_eager"):
            fn(*args, **kwargs)
    finally:
        launcher.recording.reset(token)
    return Explanation(dry_run.decisions)


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None, **kwargs: Any) -> Explanation:
    """For each call in `fn(*args, **kwargs)`, its kernel, or why plain torch serves it. It needs no GPU.

    `fn` runs on meta tensors, which also stand in for the parameters and any other tensors that it reads. So nothing is
    compiled or computed, and `fn` cannot read a tensor's values. A backward pass is listed if `fn` makes one.
    It prints as a short line for each call, and its `details()` has all that is known of each launch.

    Args:
      args: tensors on any device, or other values. So are `kwargs`.
      target: a GPU, as `jk.target` names it. By default, that of `JAX_KERNELS_TARGET`, or else torch's current one.

    >>> print(jkt.explain(jkt.top_k, torch.zeros(2, 64, dtype=torch.int8), 5, target="h100"))  # doctest: +ELLIPSIS
    top_k(int8[2,64]) -> torch: no kernel selects among int8; ...
    """
    if target is None:
        return list_decisions(fn, args, kwargs, environment_target() or local_target())
    return list_decisions(fn, args, kwargs, parse_target(target))


def precompile(
    fn: Callable[..., Any], *args: Any, target: str | None = "h100", candidates: bool = False, **kwargs: Any
) -> Compiled:
    """Fills the cache with the kernels that `fn(*args, **kwargs)` needs, as `explain` finds them. It needs no GPU.

    For a range of batch sizes, let `fn` loop over them. It raises `KernelError` unless all kernels are in the cache at
    the end.

    Args:
      target: the GPU to compile for. None means what it does for `explain`.
      candidates: also compile all that `jkt.autotune` may try.

    >>> logits = torch.empty(64, 50257, device="meta")
    >>> jkt.precompile(lambda: [jkt.top_k(logits[:rows], 50) for rows in (63, 64)]).failed
    {}
    """
    return explain(fn, *args, target=target, **kwargs).compiled(candidates)
