"""Where a test runs.

`gpu` skips without one. `double` runs the GPU's lowering and launcher on the CPU, with NumPy for the kernels.
`pytest --precompile` runs the GPU tests on the double, to learn which kernels they need, and compiles those.
"""

import dataclasses
import os

import hypothesis
import jax
import pytest

from jax_kernels.jax import explain, scope
from jax_kernels.runtime.compile import pool, toolchain
from jax_kernels.runtime.target import Target, environment_target, parse_target
from tests.support import double as the_double

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--precompile", action="store_true", help="compile the GPU tests' kernels for an H100")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")
    if config.getoption("precompile"):
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


def pytest_sessionfinish(session):
    if session.config.getoption("precompile"):
        print("\n", pool.compile_many(the_double.specs, environment_target() or parse_target("h100")).checked())


@dataclasses.dataclass(frozen=True)
class Backend:
    target: Target | None
    implementation: str | None

    def needs(self, fn, *args):
        """Declares a program, for a test that the double cannot run. Call `or_skip` after the last."""
        if self.target == the_double.TARGET:
            the_double.specs.update(
                choice.launch.spec for choice in explain.list_decisions(fn, args, self.target).choices()
            )
        return self

    def or_skip(self):
        if self.target == the_double.TARGET:
            pytest.skip("its kernels are noted")


@pytest.fixture
def double():
    if scope.local_gpu():
        pytest.skip("the double stands in for the driver, and this host has a real one")
    the_double.install()
    the_double.launches.clear()
    with scope.targeting(the_double.TARGET):
        yield Backend(the_double.TARGET, "cute")


@pytest.fixture
def gpu(request):
    if request.config.getoption("precompile"):
        return request.getfixturevalue("double")
    target = scope.local_target()
    if not target or target.refusal:
        pytest.skip("needs an NVIDIA GPU from the A100 on")
    return Backend(target, "cute")


@pytest.fixture
def xla():
    return Backend(None, "xla")


@pytest.fixture(params=["xla", "double", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def on_cpu():
    """Keeps a test that relies on the CPU's paths, memory or precision there, on a host that has a GPU too."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def compiler():
    if not toolchain.installed_compiler():
        pytest.skip("needs nvidia-cutlass-dsl")


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
