import dataclasses
import importlib.util

import pytest

from tests.support import double as the_double

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@dataclasses.dataclass(frozen=True)
class Place:
    device: str
    implementation: str | None


def _place(backend, monkeypatch):
    import torch

    from jax_kernels.runtime.tuning import results as tuning_results
    from jax_kernels.torch import launcher

    if backend.target == the_double.TARGET:
        monkeypatch.setattr(launcher, "target_of", lambda device: the_double.TARGET)
        monkeypatch.setattr(launcher, "current_stream", lambda device: 0)
    is_real = backend.target not in (None, the_double.TARGET)
    if is_real and not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    yield Place("cuda" if is_real else "cpu", backend.implementation)
    for forget in tuning_results.on_change:
        forget()


@pytest.fixture
def place(backend, monkeypatch):
    """Where tensors go, on each backend. The double takes CPU tensors."""
    yield from _place(backend, monkeypatch)


@pytest.fixture(params=["xla", pytest.param("gpu", marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def device(request, monkeypatch):
    """For calls with `implementation=None`, so that kernels serve where they can."""
    for each in _place(request.getfixturevalue(request.param), monkeypatch):
        yield each.device


@pytest.fixture
def on_double(double, monkeypatch):
    yield from _place(double, monkeypatch)


@pytest.fixture
def planned(monkeypatch):
    """A list that gets each kernel that is launched by a plan, and not by a replay."""
    from jax_kernels.torch.launcher import BoundKernel

    kernels, launch = [], BoundKernel.__call__

    def recording_launch(kernel, *inputs):
        kernels.append(kernel)
        return launch(kernel, *inputs)

    monkeypatch.setattr(BoundKernel, "__call__", recording_launch)
    return kernels
