"""With the real compiler, and real processes where they matter."""

import concurrent.futures
import errno
import os
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

import filelock
import pytest

import jax_kernels as jk
from jax_kernels.runtime.cache import folder, kernel_cache, key, store
from jax_kernels.runtime.cache.entry import Entry
from jax_kernels.runtime.target import parse_target
from tests.support import processes
from tests.support.scale import H100, spec

GET = """
import sys
from jax_kernels.runtime.cache import kernel_cache
from tests.support.scale import H100, spec
print(kernel_cache.get(spec(), H100).digest, bool(sys.modules.get("cutlass")))
"""


@pytest.fixture(autouse=True)
def compiles(compiler, cache_dir, tmp_path, monkeypatch):
    """A function that counts the compiles so far, in any process."""
    (tmp_path / "log").mkdir()
    monkeypatch.setenv("SCALE_LOG", str(tmp_path / "log"))
    monkeypatch.setattr(kernel_cache, "_memory", {})
    monkeypatch.setattr(folder, "_warned", set())
    return lambda: len(os.listdir(tmp_path / "log"))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_second_process_compiles_nothing(compiles, cache_dir):
    digest = kernel_cache.get(spec(), H100).digest
    assert processes.python(GET, PYTHONHASHSEED=7) == f"{digest} False"
    assert compiles() == 1
    assert cache_dir.stat().st_mode & 0o777 == 0o700


def test_a_host_without_the_compiler(cache_dir, tmp_path):
    digest = kernel_cache.get(spec(), H100).digest
    shutil.copytree(cache_dir, tmp_path / "copy")
    bare = processes.HIDE_COMPILER + GET
    assert processes.python(bare, JAX_KERNELS_CACHE_DIR=tmp_path / "copy") == f"{digest} False"
    with pytest.raises(
        AssertionError, match=r"scale\(mood=fine, threads=64\) .* `jax-kernels precompile --target h100`"
    ):
        processes.python(bare.replace("spec()", "spec(64)"))
    (tmp_path / "other.so").write_bytes(b"another build")
    with pytest.raises(AssertionError, match=r"other\.so is not that compiler's runtime library"):
        processes.python(bare, JAX_KERNELS_RUNTIME_LIBRARY=tmp_path / "other.so")


def test_16_processes_miss_at_once_and_the_first_is_killed(compiles, cache_dir):
    holder = processes.start(GET, SCALE_MOOD="hangs")
    wait_until(lambda: compiles() == 1)
    race = """
        import multiprocessing, os, signal, sys, time
        from jax_kernels.runtime.cache import kernel_cache
        from jax_kernels.runtime.compile import object_file
        from tests.support.scale import H100, spec
        def get(_):
            return kernel_cache.get(spec(), H100).digest
        with multiprocessing.get_context("fork").Pool(16) as pool:
            digests = pool.map_async(get, range(16), 1)
            time.sleep(1)
            os.kill(int(sys.argv[1]), signal.SIGKILL)
            print(len(set(digests.get())))
    """
    try:
        assert processes.python(race, holder.pid) == "1"
    finally:
        holder.kill()
        holder.communicate()
    assert compiles() == 2
    assert [store.load(file.path).spec for file in store.entry_files(cache_dir)] == [spec()]


def test_a_process_killed_while_it_writes_leaves_no_entry(cache_dir):
    die = "import os\nreal = os.replace\n"
    die += "os.replace = lambda a, b: os.kill(os.getpid(), 9) if '.kernel' == str(b)[-7:] else real(a, b)\n"
    writer = processes.start(die + GET)
    writer.communicate()
    assert (writer.returncode, store.entry_files(cache_dir)) == (-signal.SIGKILL, [])
    (partial,) = (cache_dir / "kernels").iterdir()
    os.utime(partial, (0, 0))
    entry = kernel_cache.get(spec(), H100)
    assert list((cache_dir / "kernels").iterdir()) == [store.entry_path(cache_dir, entry.key)]


def _flip(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "flipped bit": _flip,
    "folder": lambda path: (path.unlink(), (path / "inner").mkdir(parents=True)),
    "open to all": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(compiles, cache_dir, damage):
    path = store.entry_path(cache_dir, kernel_cache.get(spec(), H100).key)
    DAMAGE[damage](path)
    kernel_cache._memory.clear()
    assert kernel_cache.get(spec(), H100) == store.load(path)
    assert compiles() == 2


def _raising(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


TROUBLE = {
    "read-only": lambda patch: [
        patch.setattr(owner, name, _raising(errno.EROFS))
        for owner, name in [(os, "utime"), (folder.tempfile, "mkstemp"), (filelock.FileLock, "acquire")]
    ],
    "full": lambda patch: patch.setattr(os, "fchmod", _raising(errno.ENOSPC)),
    "no locks": lambda patch: patch.setattr(filelock.FileLock, "acquire", _raising(errno.ENOLCK)),
}


@pytest.mark.parametrize("trouble", TROUBLE)
def test_a_troubled_cache_warns_once_and_still_serves(compiles, cache_dir, monkeypatch, trouble):
    kernel_cache.get(spec(), H100)
    kernel_cache._memory.clear()
    TROUBLE[trouble](monkeypatch)
    with pytest.warns(jk.CacheWarning) as caught:
        assert all(kernel_cache.get(spec(threads), H100).code for threads in (128, 32, 64))
    assert (len(caught), compiles()) == (1, 3)
    assert not list(cache_dir.rglob(folder.TEMPORARY_PREFIX + "*"))


def test_no_home_folder(monkeypatch):
    for name in ("JAX_KERNELS_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    with pytest.warns(jk.CacheWarning, match="no home folder") as caught:
        assert kernel_cache.get(spec(), H100).code
    assert len(caught) == 1


def test_a_folder_open_to_all_is_not_loaded_from(compiles, cache_dir):
    kernel_cache.get(spec(), H100)
    cache_dir.chmod(0o777)
    with pytest.warns(jk.CacheWarning, match="any user may write"):
        kernel_cache.get(spec(), H100)
    assert compiles() == 2


def test_the_cache_can_be_turned_off(cache_dir, monkeypatch):
    monkeypatch.setenv("JAX_KERNELS_CACHE", "0")
    with warnings.catch_warnings(action="error", category=jk.CacheWarning):
        assert kernel_cache.get(spec(), H100).code
    assert not cache_dir.exists()


def test_the_least_recently_used_go(cache_dir, monkeypatch):
    first, second = (kernel_cache.get(spec(threads), H100) for threads in (32, 64))
    for age, entry in enumerate((first, second)):
        os.utime(store.entry_path(cache_dir, entry.key), (age, age))
    kernel_cache._memory.clear()
    kernel_cache.get(spec(32), H100)
    monkeypatch.setenv("JAX_KERNELS_CACHE_MAX_BYTES", str(int(2.5 * len(first.to_bytes()))))
    third = kernel_cache.get(spec(96), H100)
    assert {file.path.stem for file in store.entry_files(cache_dir)} == {first.key, third.key}


def test_a_warm_hit_lists_no_folder(monkeypatch):
    """So it costs the same with 10,000 entries as with 10."""
    entry = kernel_cache.get(spec(), H100)
    kernel_cache._memory.clear()
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, _raising(errno.EIO))
    assert kernel_cache.get(spec(), H100) == entry
    monkeypatch.undo()


def test_threads_get_their_own_targets():
    targets = [parse_target(name) for name in ("a100", "h100", "b200", "l40s")]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda target: kernel_cache.get(spec(), target), targets))
    from jax_kernels.runtime.compile.object_file import compile_kernel

    assert [entry.code for entry in entries] == [compile_kernel(spec(), target.arch) for target in targets]
    assert len({entry.code for entry in entries}) == 4


KEY = """
from jax_kernels.runtime.cache.key import kernel_key
from tests.support.scale import spec
print(kernel_key(spec(module="pack.kernel"), "sm_90a", "4.9.0"))
"""


def test_the_key_follows_the_source_and_not_the_host(tmp_path):
    files = {
        "pack/__init__.py": "",
        "pack/kernel.py": "import numpy, nearby\nfrom . import (\n  helper,\n)\n",
        "pack/helper.py": "def late():\n    from .deep import x\n",
        "pack/deep.py": "x = 1\n",
        "pack/unrelated.py": "",
        "nearby.py": "",
    }

    def start(place, edited=None, ending="\n", **changes):
        for name, text in files.items():
            (tmp_path / place / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / place / name).write_text(text + "y = 2\n" * (name == edited), newline=ending)
        return processes.start(KEY, PYTHONPATH=str(tmp_path / place), **changes)

    same = [start("a"), start("b", "pack/unrelated.py", "\r\n", PYTHONHASHSEED=3)]
    others = [start(str(i), name) for i, name in enumerate(["pack/kernel.py", "pack/deep.py", "nearby.py"])]
    same, others = ({processes.finish(process) for process in group} for group in (same, others))
    assert (len(same), len(same | others)) == (1, 4)
    assert (
        len({key.kernel_key(spec(), *rest) for rest in [("sm_90a", "4.9.0"), ("sm_80", "4.9.0"), ("sm_90a", "4.9.1")]})
        == 3
    )


def test_the_key_is_the_same_in_every_python(tmp_path, monkeypatch):
    (tmp_path / "fixed.py").write_text("x = 1\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert key.kernel_key(spec(module="fixed"), "sm_90a", "4.9.0", "x86_64")[:16] == "e97b93c9710940ba"


def test_format_1_still_opens():
    stored = Path(__file__).parents[1] / "stored"
    entry = Entry.from_bytes((stored / "entry-1.kernel").read_bytes())
    assert (entry.spec, entry.arch, entry.compiler, entry.code) == (spec(), "sm_90a", "4.9.0", b"object\ncode")
