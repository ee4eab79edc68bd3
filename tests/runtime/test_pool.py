import concurrent.futures
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import jax
import pytest

import jax_kernels as jk
from jax_kernels.authoring import run_tunable
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.compile import client
from jax_kernels.runtime.compile.pool import compile_many
from tests.runtime.test_cache import compiles, wait_until  # noqa: F401
from tests.support import processes
from tests.support.scale import H100, Config, X, declare, spec


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def workers(tmp_path):
    return [int(name.split("-")[1]) for name in os.listdir(tmp_path / "log")]


def test_one_failure_does_not_stop_the_others(tmp_path):
    specs = [spec(mood="hangs"), spec(mood="fails"), spec(32), spec(mood="crashes"), spec(64), spec(32)]
    compiled = compile_many(specs, H100, workers=3, timeout=8)
    assert compiled.built == (spec(32), spec(64))
    assert all(kernel_cache.is_stored(each, H100) for each in compiled.built)
    for mood, words in (
        ("hangs", "did not compile in 8 s"),
        ("fails", "no such instruction"),
        ("crashes", "exit status 9"),
    ):
        assert f"kernel {spec(mood=mood)}" in compiled.failed[spec(mood=mood)]
        assert words in compiled.failed[spec(mood=mood)]
    assert re.search(r"scale_kernel.py:\d+, in __post_init__: raise", compiled.failed[spec(mood="fails")])
    assert os.getpid() not in workers(tmp_path)
    assert not any(map(is_alive, workers(tmp_path)))


def test_a_warm_run_starts_no_process(monkeypatch):
    kernel_cache.get(spec(), H100)
    monkeypatch.delattr(subprocess, "Popen")
    assert compile_many([spec()], H100).cached == (spec(),)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_caller(tmp_path, how):
    program = """
        import signal
        from jax_kernels.runtime.compile.pool import compile_many
        from tests.support.scale import H100, spec
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compile_many([spec(32, "hangs"), spec(64, "hangs")], H100, workers=2)
    """
    caller = processes.start(program)
    wait_until(lambda: len(workers(tmp_path)) == 2)
    pids = [*workers(tmp_path), os.getpgid(workers(tmp_path)[0])]
    caller.send_signal(how)
    caller.communicate(timeout=60)
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_script_needs_no_main_guard(tmp_path):
    script = (
        "import jax, jax_kernels as jk\nprint(jk.precompile(jk.top_k, jax.ShapeDtypeStruct((4, 64), 'float32'), 1))\n"
    )
    (tmp_path / "script.py").write_text(script)
    out = processes.python(
        "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", tmp_path / "script.py"
    )
    assert out == "1 compiled, 0 already cached, 0 failed"


def test_a_fork_while_another_thread_compiles(tmp_path):
    program = """
        import os, threading, time
        from jax_kernels.runtime.cache import kernel_cache
        from tests.support.scale import H100, spec
        threading.Thread(target=kernel_cache.get, args=(spec(mood="hangs"), H100), daemon=True).start()
        while not os.listdir(os.environ["SCALE_LOG"]):
            time.sleep(0.05)
        if not (child := os.fork()):
            os._exit(not kernel_cache.get(spec(), H100).code)
        print(os.waitpid(child, 0)[1])
    """
    assert processes.python(program) == "0"


def test_what_an_interpreter_prints_as_it_starts_is_harmless(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome to the cluster', flush=True)")
    program = """
        from jax_kernels.runtime.compile.pool import compile_many
        from tests.support.scale import H100, spec
        print(compile_many([spec(32), spec(64)], H100))
    """
    out = processes.python(program, PYTHONPATH=str(tmp_path))
    assert out.splitlines() == ["Welcome to the cluster", "2 compiled, 0 already cached, 0 failed"]


def test_a_killed_server_fails_its_kernels_at_once_and_is_replaced(tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as thread:
        compiled = thread.submit(compile_many, [spec(mood="hangs")], H100)
        wait_until(lambda: workers(tmp_path))
        os.kill(os.getpgid(workers(tmp_path)[0]), signal.SIGKILL)
        assert "server was killed" in compiled.result(60).failed[spec(mood="hangs")]
    wait_until(lambda: not any(map(is_alive, workers(tmp_path))))
    assert compile_many([spec()], H100).built == (spec(),)


@pytest.mark.parametrize("wrap", ["jit", "scan", "shard_map"])
def test_a_cold_jit_compiles_its_kernels_side_by_side(wrap, monkeypatch):
    meeting, real = threading.Barrier(2, timeout=60), client.compile_kernel
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(client, "compile_kernel", lambda *job: (meeting.wait(), real(*job))[1])

    def both(x):
        return run_tunable(declare(default=Config(64)), jax.jit(lambda x: run_tunable(declare(), x))(x))

    mesh, whole = jax.make_mesh((2,), "d", devices=jax.devices("cpu")[:2]), jax.P()
    program = {
        "jit": both,
        "scan": lambda x: jax.lax.scan(lambda x, _: (both(x), None), x, length=2),
        "shard_map": jax.shard_map(both, mesh=mesh, in_specs=whole, out_specs=whole),
    }[wrap]
    with jk.target("h100"):
        traced = jax.jit(program).trace(jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@jax_kernels_v1") == 2
