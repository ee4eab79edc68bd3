"""Imports point one way, those inside functions too."""

import ast
from pathlib import Path

import pytest

import jax_kernels as jk
from tests.support import processes

PACKAGE = Path(jk.__file__).parent
FRAMEWORKS = {"jax", "torch", "cutlass"}
# What each part may import, of the frameworks and of the package. None may import `authoring` or the package's root.
ALLOWED = {
    "runtime": {"cutlass", "._ffi"},
    "expressions": set(),
    "kernels": {"cutlass", ".runtime", ".expressions"},
    "operations": {".runtime", ".expressions", ".kernels"},
    "transformers": {"torch", ".torch", ".checkpoints", ".runtime"},
    "checkpoints": {".operations"},
    "jax": {"jax", ".runtime", ".expressions", ".operations", ".checkpoints", ".invariance", ".timing"},
    "torch": {
        "torch",
        ".runtime",
        ".expressions",
        ".operations",
        ".checkpoints",
        ".invariance",
        ".bridge",
        ".wrapping",
        ".timing",
    },
}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parts_imported(file):
    for first, *rest in (name.split(".") for name in imported(file)):
        if first in (*FRAMEWORKS, "jax_kernels"):
            yield first if first in FRAMEWORKS else "." + "".join(rest[:1])


@pytest.mark.parametrize("part", ALLOWED)
def test_imports_point_one_way(part):
    files, allowed = list((PACKAGE / part).rglob("*.py")), ALLOWED[part] | {f".{part}"}
    assert files
    assert [(file.name, name) for file in files for name in parts_imported(file) if name not in allowed] == []


def test_the_benchmarks_import_neither_the_command_line_nor_torch_nor_the_compiler():
    assert not {".cli", "torch", "cutlass"} & {
        x for file in PACKAGE.glob("bench/**/*.py") for x in parts_imported(file)
    }


def test_the_gemm_knows_nothing_of_the_search():
    assert not [name for file in PACKAGE.glob("kernels/gemm/**/*.py") for name in imported(file) if ".search" in name]


def _module(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)


def test_nothing_outside_the_gemms_architectures_imports_from_inside_them():
    folder = "jax_kernels.kernels.gemm.arch."
    outside = [file for file in PACKAGE.rglob("*.py") if not _module(file).startswith(folder)]
    assert [(_module(file), name) for file in outside for name in imported(file) if name.startswith(folder)] == []


@pytest.mark.parametrize("family", ["gemm", "gating", "moe", "loss", "quantized", "search"])
def test_the_products_use_hoppers_instructions_only_through_the_architecture(family):
    files = [file for file in PACKAGE.glob(f"kernels/{family}/**/*.py") if "arch" not in file.parts]
    assert files
    assert [_module(file) for file in files for name in imported(file) if "ptx.sm90" in name] == []


def test_no_file_in_a_planning_folder_imports_the_compiler():
    files = list(PACKAGE.glob("kernels/**/planning/*.py"))
    program = "\n".join(f"import {_module(file)}" for file in files) + "\nimport sys; print('cutlass' in sys.modules)"
    assert files
    assert processes.python(program) == "False"
