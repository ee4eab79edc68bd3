import os
import signal
import subprocess
from pathlib import Path

import pytest

from jax_kernels.runtime import cache
from jax_kernels.runtime.pool import compile_many
from tests.runtime.test_cache import compiles, wait_until  # noqa: F401
from tests.support import processes
from tests.support.scale import H100, spec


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
    assert all(cache.is_stored(each, H100) for each in compiled.built)
    for mood, words in (
        ("hangs", "did not compile in 8 s"),
        ("fails", "no such instruction"),
        ("crashes", "exit status 9"),
    ):
        assert f"kernel {spec(mood=mood)}" in compiled.failed[spec(mood=mood)]
        assert words in compiled.failed[spec(mood=mood)]
    assert os.getpid() not in workers(tmp_path)
    assert not any(map(is_alive, workers(tmp_path)))


def test_a_warm_run_starts_no_process(monkeypatch):
    cache.get(spec(), H100)
    monkeypatch.delattr(subprocess, "Popen")
    assert compile_many([spec()], H100).cached == (spec(),)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_caller(tmp_path, how):
    program = """
        import signal
        from jax_kernels.runtime.pool import compile_many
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
