"""Orders that a run would break only now and then, so they are checked in the plans and in the machine code."""

import jax
import pytest

import jax_kernels as jk
from jax_kernels.runtime.launch import flatten
from tests.support.machine_code import instructions

X, ROWS = jax.ShapeDtypeStruct((16, 256), "bfloat16"), jax.ShapeDtypeStruct((100_000, 256), "bfloat16")
PROGRAMS = {
    "matmul": (jk.matmul, X, jax.ShapeDtypeStruct((256, 256), "bfloat16")),
    "short rows": (lambda x: jk.top_k(x, 4), X),
    "a long row": (lambda x: jk.top_k(x, 50), jax.ShapeDtypeStruct((1, 1 << 24), "float32")),
    "a sample sort": (lambda x: jk.top_k(x, 9000), jax.ShapeDtypeStruct((1, 1 << 20), "float32")),
    "matmul_top_k": (lambda *x: jk.matmul_top_k(*x, 10), X, ROWS),
    "knn": (lambda *x: jk.knn(*x, 10), X, ROWS),
}


def triggers_early(choice, functions):
    """Whether the last of a launch's kernels lets the next one start before it ends."""
    arguments = dict(flatten(choice.tunable.arguments(choice.call, choice.config, choice.target)))
    is_switched_off = any(name.endswith("leads") and not value for name, value in arguments.items())
    return all(
        any("PREEXIT" in line and not (is_switched_off and line.startswith("@")) for line in lines)
        for lines in functions
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_our_own_kernels_may_start_early(compiler, name, tmp_path):
    choices = jk.explain(*PROGRAMS[name], target="h100").choices()
    code = [instructions(choice, tmp_path) for choice in choices]
    assert list(map(triggers_early, choices, code)) == [True] * (len(choices) - 1) + [False]
    for lines in (lines for functions in code for lines in functions):
        wait = next(i for i, line in enumerate(lines) if "ACQBULK" in line)
        assert not [line for line in lines[:wait] if "LDG" in line]


@pytest.mark.parametrize("name", ["widened weights", "a search's norms"])
def test_loads_from_a_stage_are_fenced_before_tma_overwrites_it(compiler, name, tmp_path):
    w = jax.eval_shape(lambda w: jk.quantize(w, "int4", block=(1, 128)), ROWS)
    program = (lambda x, w: jk.matmul(x, w, transpose_b=True), X, w) if name == "widened weights" else PROGRAMS["knn"]
    (lines,) = instructions(jk.explain(*program, target="h100").choices()[0], tmp_path)
    waits = [i for i, line in enumerate(lines) if "TRYWAIT" in line]
    copies = [i for i, line in enumerate(lines) if "UTMALDG" in line]
    assert copies
    for copy in copies:
        wait = max(i for i in waits if i < copy)
        assert any("FENCE.VIEW.ASYNC" in line for line in lines[wait:copy])
