"""The manual's examples, links, paths and generated parts, and the examples in docstrings."""

import doctest
import importlib
import importlib.util
import inspect
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels.authoring import run_tunable
from jax_kernels.bench.cases import BENCHMARKS
from jax_kernels.operations import OPERATIONS
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.target import parse_target
from tests.support import data, direct, hub, oracle, processes
from tests.support import double as the_double

PAGES = [processes.ROOT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/README.md")]
PAGES += sorted(processes.ROOT.glob("docs/*.md"))
on_every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(processes.ROOT)))


def examples(page, folder):
    """A page's program, and the part of it that needs a GPU. A block that begins with a file's name is that file."""
    anywhere, on_gpu = [], []
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        if name := re.match(r"# (\w+\.py)\n", block):
            (folder / name[1]).write_text(block)
        else:
            (on_gpu if block.startswith("# on a GPU") else anywhere).append(block)
    return "\n".join(anywhere), "\n".join(on_gpu)


@on_every_page
def test_the_manuals_examples_run(compiler, page, tmp_path, cache_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Examples save files.
    program, on_gpu = examples(page, tmp_path)
    compile(on_gpu, page.name, "exec")
    if "import torch" in program:
        pytest.importorskip("torch")
    if "nnx" in program:
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # flax may lag behind the newest jax.
    for name in re.findall(r"^# downloads (\S+)", program, re.M):
        hub.folder_or_skip(name)
    if program:
        processes.python(program, PYTHONPATH=str(tmp_path), JAX_PLATFORMS="cpu")


@on_every_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (link or page.name)
        assert linked.exists(), link
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@on_every_page
def test_the_source_files_and_folders_that_a_page_names_exist(page):
    """A page may leave out the start of a path."""
    folders = [processes.ROOT / name for name in ("jax_kernels", "ffi", "tests", "benchmarks", "docs")]
    paths = [path.as_posix() for folder in folders for path in (folder, *folder.rglob("*"))]
    named = re.findall(r"[` ]([\w/]+(?:\.py|\.cc|/))`", page.read_text())
    assert [name for name in named if not any(path.endswith("/" + name.rstrip("/")) for path in paths)] == []


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(processes.ROOT / "benchmarks")
    return importlib.import_module("publish")


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.syspath_prepend(processes.ROOT / "docs")
    return importlib.import_module("reference")


def test_the_generated_pages_are_current(reference, publish):
    assert reference.page() == reference.PAGE.read_text()
    assert all(publish.filled(page) == page.read_text() for page in publish.PAGES)


def test_a_quantised_job_is_shown_beside_a_bfloat16_one_of_the_same_sizes(publish):
    for job in (job for jobs in publish.SUMMARIES.values() for job in jobs if job.in_bfloat16):
        ours, theirs = (publish.row_at(place).workload for place in (job.place, job.in_bfloat16))
        assert (theirs.op, theirs["dtype"], theirs["weights"]) == (ours.op, "bfloat16", "")
        assert all(ours[size] == theirs[size] for size in BENCHMARKS[ours.op].sizes)


def test_the_manual_lists_every_row_on_which_a_peer_is_over_3_percent_faster(publish):
    # The sweep of products forces the kernels, and the tuner's output is not a record.
    names = {path.stem for path in publish.RESULTS.glob("*.json")} - {"matmul-sweep", "tuning"}
    rows = [(name, row) for name in names for row in publish.record(name).rows]
    behind = {(name, row.workload.name) for name, row in rows if row.speed_up and row.speed_up < 0.97}
    assert behind <= {job.place for job in publish.SUMMARIES["behind"]}


@pytest.mark.parametrize("front_end", ["jax_kernels", "jax_kernels.torch"])
def test_help_describes_every_argument_of_every_operation(reference, front_end):
    module = pytest.importorskip(front_end)
    for name in {*OPERATIONS, "dot_general", "einsum", "linear", "load_checkpoint"} & set(module.__all__):
        function = getattr(module, name)
        assert list(reference.sections(function)[1]) == list(inspect.signature(function).parameters)


@pytest.mark.parametrize("package", ["", ".torch", ".transformers", ".authoring", ".checkpoint_policies"])
def test_the_manual_has_every_public_name(package):
    module = jk.checkpoint_policies if "policies" in package else pytest.importorskip(f"jax_kernels{package}")
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in processes.ROOT.glob("docs/*.md"))))
    assert set(module.__all__) - words == set()


def test_rms_norm_from_the_manual(gpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rms_norm")
    examples(processes.ROOT / "docs/writing-a-kernel.md", folder)
    sys.path.append(str(folder))  # It stays, for the pool of --precompile.
    tunable, options = (module := importlib.import_module("rms_norm")).RMS_NORM, module.Options()
    x, weight = data.normal((67, 1000), "bfloat16"), data.normal((1000,), "bfloat16")
    call = direct.call_of([x, weight], options)
    choices = Choice(tunable, call, parse_target("h100"), tunable.default(call, None)).with_alternatives(True)
    the_double.specs.update(choice.launch.spec for choice in choices)
    gpu.or_skip()
    wanted = oracle.wide(x) / np.sqrt(np.mean(oracle.wide(x) ** 2, 1, keepdims=True) + 1e-6) * oracle.wide(weight)
    oracle.assert_rounded_once(
        jax.jit(lambda *inputs: run_tunable(tunable, *inputs, options=options))(x, weight), wanted
    )
    for choice in choices:
        oracle.assert_rounded_once(direct.launch(gpu.target, tunable, choice.config, [x, weight], options)[0], wanted)


def test_docstrings(compiler, cache_dir):
    names, modules = {"jax": jax, "jnp": jnp, "np": np, "jk": jk}, [jk]
    if importlib.util.find_spec("torch"):
        names |= {"torch": importlib.import_module("torch"), "jkt": importlib.import_module("jax_kernels.torch")}
        modules.append(names["jkt"])
    runner = doctest.DocTestRunner()
    for function in (getattr(module, name) for module in modules for name in module.__all__ if not name.isupper()):
        runner.run(doctest.DocTestParser().get_doctest(function.__doc__ or "", dict(names), function.__name__, None, 0))
    assert runner.failures == 0 < runner.tries
