from collections.abc import Callable, Sequence
from typing import Any

initialize: object
execute: object
execute_streamless: object

class Kernel: ...

class Launches:
    """A step is a kernel, its slots, and for each pointer among them its slot, its buffer and an offset into that."""

    def __init__(self, steps: Sequence[tuple[Kernel, Sequence[int], Sequence[tuple[int, int, int]]]], /) -> None: ...
    def run(self, stream: int, addresses: Sequence[int], /) -> None: ...

class Signer:
    """Tells calls apart by each tensor's shape, strides, dtype, device and alignment, and by every other argument."""

    def __init__(
        self, tensors: Sequence[type], constants: Sequence[type], is_lazy: Callable[[Any], bool], /
    ) -> None: ...
    def sign(self, arguments: tuple[Any, ...], /) -> tuple[bytes, list[int]] | None:
        """Also gives the tensors' addresses. None unless each argument is of those very types, an int or a str."""

def set_runtime_path(path: str, /) -> None: ...
def load(name: str, digest: str, code: bytes, device: int, /) -> Kernel: ...
def read_dlpack(capsule: object, /) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, int, int, int, int, int]: ...
def device_of(pointer: int, /) -> int: ...
