from collections.abc import Sequence

initialize: object
execute: object
execute_streamless: object

class Kernel:
    def launch(self, stream: int, slots: Sequence[int], /) -> None: ...

def set_runtime_path(path: str, /) -> None: ...
def load(name: str, digest: str, code: bytes, device: int, /) -> Kernel: ...
