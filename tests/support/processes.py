"""Fresh interpreters, for what only a second process can show."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Leaves a process as a host is that has only the runtime library.
HIDE_COMPILER = "import sys; sys.modules['cutlass'] = None\n"


def environment(**changes):
    path = os.pathsep.join(filter(None, [str(ROOT), changes.pop("PYTHONPATH", None)]))
    merged = os.environ | {"PYTHONPATH": path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


def start(code, *arguments, **changes):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment(**changes), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, err[-1500:]
    return out.strip()


def python(code, *arguments, **changes):
    return finish(start(code, *arguments, **changes))
