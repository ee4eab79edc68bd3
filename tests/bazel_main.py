"""Runs pytest under `bazel test`, on the extension that Bazel built."""

import sys

if __name__ == "__main__":
    del sys.path[0]  # This folder, whose `torch` is not torch.
    import pytest

    from jax_kernels import _ffi

    assert _ffi.__file__.endswith("/_ffi.so"), f"{_ffi.__file__} is an installed copy"
    sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
