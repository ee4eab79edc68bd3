from collections.abc import Callable, Sequence
from typing import Any

initialize: object
execute: object
execute_streamless: object

class Kernel: ...

# A kernel, its slots, and for each pointer among them its slot, its buffer and an offset into that.
_Step = tuple[Kernel, Sequence[int], Sequence[tuple[int, int, int]]]

class Launches:
    def __init__(self, steps: Sequence[_Step], /) -> None: ...
    def run(self, stream: int, addresses: Sequence[int], /) -> None: ...

class Replay:
    """Launches whose buffers are the inputs, and then a new `allocate(*allocation)` for each allocation."""

    def __init__(self, steps: Sequence[_Step], allocations: Sequence[tuple[Any, ...]], tensor: type, /) -> None: ...
    def run(self, allocate: Callable[..., Any], stream: int, addresses: list[int], /) -> list[Any]: ...

class Signer:
    """Tells calls apart by each tensor's shape, strides, dtype, device and alignment, and by the other arguments."""

    def __init__(
        self,
        tensors: Sequence[type],
        constants: Sequence[type],
        numbers: Sequence[type],
        is_lazy: Callable[[Any], bool],
        /,
    ) -> None: ...
    def sign(self, arguments: tuple[Any, ...], /) -> tuple[bytes, list[int], bool] | None:
        """The signature, the tensors' addresses, and whether any requires a gradient.

        An argument of one of the `numbers` types is no part of the signature. Its value stands among the addresses,
        as an int or as the bits of a float32. The answer is None unless each argument is of those very types,
        an int or a str.
        """

def set_runtime_path(path: str, /) -> None: ...
def load(name: str, digest: str, code: bytes, device: int, /) -> Kernel: ...
def read_dlpack(capsule: object, /) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, int, int, int, int, int]: ...
def device_of(pointer: int, /) -> int: ...
