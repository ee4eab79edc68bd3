"""A cache that is filled on one host, or by one user, and serves another."""

import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import pytest

import jax_kernels as jk
from jax_kernels.runtime import driver
from jax_kernels.runtime.cache import kernel_cache, key, store
from jax_kernels.runtime.compile import toolchain
from jax_kernels.runtime.compile.pool import compile_many
from jax_kernels.runtime.target import MACHINES, parse_target
from tests.runtime.test_cache import compiles  # noqa: F401
from tests.support import processes
from tests.support.scale import H100, spec


def test_host_code_is_for_the_baseline_cpu(tmp_path):
    """Every instruction of AVX and later has a name that starts with v."""
    if H100.machine != "x86_64":
        pytest.skip("needs a disassembler for x86_64")
    half = jk.explain(jk.matmul, *[jax.ShapeDtypeStruct((256, 256), "bfloat16")] * 2, target="h100")
    (tmp_path / "kernel.o").write_bytes(kernel_cache.get(*half[0].outcome.kernel).code)
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", tmp_path / "kernel.o"], text=True)
    assert "\tmov" in listing
    assert "\tv" not in listing


def test_each_machine_type_has_its_own_entry():
    entries = [kernel_cache.get(spec(), parse_target(f"h100-{machine}")) for machine in MACHINES]
    assert tuple(entry.machine for entry in entries) == MACHINES
    assert len({entry.key for entry in entries}) == 2
    assert parse_target("gh200").machine == "aarch64"


def test_the_compilers_variables_change_nothing_and_are_left_alone(tmp_path):
    program = """
        import os
        from cutlass.cutlass_dsl import CuTeDSL
        from jax_kernels.runtime.cache import kernel_cache
        from tests.support.scale import H100, spec
        settings = lambda: (dict(os.environ), repr(vars(CuTeDSL._get_dsl().envar)))
        before = settings()
        print(kernel_cache.get(spec(), H100).digest, settings() == before)
    """
    variables = {"CUTE_DSL_ENABLE_TVM_FFI": 1, "CUTE_DSL_DEBUG": 1, "CUTE_DSL_LINEINFO": 1, "CUTE_DSL_ARCH": "sm_80"}
    out = processes.python(program, JAX_KERNELS_CACHE_DIR=tmp_path / "other", **variables)
    assert out.splitlines()[-1] == f"{kernel_cache.get(spec(), H100).digest} True"


def test_the_compilers_builds_have_their_own_keys_and_runtimes(tmp_path, monkeypatch):
    for build in ("cu12", "cu13"):
        (tmp_path / "nvidia_cutlass_dsl" / build / "lib").mkdir(parents=True)
        (tmp_path / "nvidia_cutlass_dsl" / build / "lib" / "libcute_dsl_runtime.so").write_text(build)
    (tmp_path / "nvidia_cutlass_dsl" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvidia_cutlass_dsl", raising=False)
    monkeypatch.delenv("JAX_KERNELS_RUNTIME_LIBRARY", raising=False)
    keys = set()
    for version, build in (((12, 9), "cu12"), ((13, 0), "cu13"), (None, "cu13")):
        monkeypatch.setattr(driver, "cuda_version", lambda version=version: version)
        assert toolchain.runtime_library().read_text() == build
        keys.add(key.kernel_key(spec(), "sm_90a", str(toolchain.installed_compiler.__wrapped__())))
    assert len(keys) == 2


def test_a_host_without_the_compiler_finds_a_kernel_beside_those_of_other_compilers(cache_dir, monkeypatch):
    entry = kernel_cache.get(spec(), H100)
    for number in range(8):
        store.write(cache_dir, dataclasses.replace(entry, key=f"{number:064x}", compiler=f"4.{number}.0"))
    kernel_cache._memory.clear()
    monkeypatch.setattr(toolchain, "installed_compiler", lambda: None)
    assert kernel_cache.get(spec(), H100) == entry


def test_advice_on_a_miss_names_a_target_that_exists(monkeypatch):
    monkeypatch.setattr(toolchain, "installed_compiler", lambda: None)
    with pytest.raises(jk.KernelError, match="precompile --target h800-sm_90a-aarch64`"):
        kernel_cache.get(spec(), dataclasses.replace(H100, name="h800", machine="aarch64"))


def test_evicting_what_the_same_run_stored_is_a_failure(monkeypatch):
    monkeypatch.setenv("JAX_KERNELS_CACHE_MAX_BYTES", str(int(1.5 * len(kernel_cache.get(spec(), H100).to_bytes()))))
    compiled = compile_many([spec(32), spec(64)], H100, workers=1)
    assert compiled.built == (spec(64),)
    assert "raise JAX_KERNELS_CACHE_MAX_BYTES" in compiled.failed[spec(32)]


def test_sizes_have_units_and_are_checked_before_compiling(compiles, monkeypatch):  # noqa: F811
    sizes = [store.parse_size(text, "") for text in ("10G", "10 GiB", "10GB", "1.5k", "7")]
    assert sizes == [10 << 30, 10 << 30, 10**10, 1536, 7]
    monkeypatch.setenv("JAX_KERNELS_CACHE_MAX_BYTES", "-1")
    with pytest.raises(ValueError, match="JAX_KERNELS_CACHE_MAX_BYTES must be a size such as"):
        kernel_cache.get(spec(), H100)
    assert compiles() == 0


@pytest.fixture
def shared(monkeypatch):
    """A cache in a place that every user can reach."""
    if os.geteuid():
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        monkeypatch.setenv("JAX_KERNELS_CACHE_DIR", f"{folder}/cache")
        yield Path(folder, "cache")


# It imports and reads all that it needs first, because the interpreter may be in root's home folder.
AS_ANOTHER_USER = """
import os, sys, warnings
sys.modules["cutlass"] = None
from jax_kernels.cli import doctor
from jax_kernels.runtime.cache import folder, kernel_cache, key, store
from jax_kernels.runtime.compile import toolchain
from jax_kernels.runtime.tuning import results as tuning_results
from tests.support.scale import H100, Config, spec
key.source_digest("tests.support.scale_kernel"), toolchain.installed_compiler()
toolchain.runtime_library = lambda: None
warnings.simplefilter("error")
os.setgroups([]), os.setgid(4242), os.setuid(4242)
"""


def test_another_user_is_told_that_permission_is_denied(shared):
    digest = kernel_cache.get(spec(), H100).digest
    program = AS_ANOTHER_USER + "print(doctor._cache().status)\n"
    program += "try: print(kernel_cache.get(spec(), H100).digest)\nexcept Exception as error: print(error)"
    status, message = processes.python(program).splitlines()
    assert (status, "permission denied" in message, "chmod -R a+rX" in message) == ("fault", True, True)
    subprocess.run(["chmod", "-R", "a+rX", shared], check=True)
    assert processes.python(program).splitlines()[1] == digest


def test_a_group_writable_folder_serves_the_whole_group(shared):
    shared.mkdir()
    shutil.chown(shared, group=4242)
    shared.chmod(0o2770)
    entry = kernel_cache.get(spec(), H100)
    program = """
entry, root = kernel_cache.get(spec(), H100), folder.cache_folder()
with folder.locked(root, store.lock_name(entry.key)):
    store.write(root, entry)
tuning_results.write({"kernel": "scale"}, Config(), {})
print(entry.digest)
"""
    assert processes.python(AS_ANOTHER_USER + program) == entry.digest
    assert store.entry_path(shared, entry.key).stat().st_uid == 4242
