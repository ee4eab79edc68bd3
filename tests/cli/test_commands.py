import dataclasses
import errno
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels import cli
from jax_kernels.bench import case, run, table
from jax_kernels.bench.record import load_record
from jax_kernels.bench.workload import load_suite
from jax_kernels.jax import scope
from jax_kernels.runtime import driver
from jax_kernels.runtime.cache import kernel_cache, store
from jax_kernels.runtime.cache.folder import TEMPORARY_PREFIX
from tests.support import processes
from tests.support.scale import H100, spec

SMALL = "top_k --rows 4 --n 64 --k 1".split()
SUITE = 'top_k = [{ name = "mine [bold]$x$", rows = 4, n = 64, k = 1, dtype = "BF16" }]\n'
SUITE += "[[matmul]]\nm = 2\nn = 8\nk = 8\n"


@pytest.fixture
def command(capsys, monkeypatch, cache_dir):
    def invoke(*words):
        monkeypatch.setattr(sys, "argv", ["jax-kernels", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return invoke


@pytest.fixture
def quick(monkeypatch):
    """A host with no GPU, on which nothing is compiled."""
    if scope.local_gpu():
        pytest.skip("is about a host without a GPU")
    monkeypatch.setenv("JAX_KERNELS_CACHE", "0")


def test_version_and_help(command):
    assert (
        processes.python("import runpy; runpy.run_module('jax_kernels')", "--version")
        == f"jax-kernels {jk.__version__}"
    )
    for name in ("bench", "precompile", "tune", "cache"):
        assert f"jax-kernels {name} " in command(name, "--help")[1].partition("Examples:")[2]


def test_bench_without_a_gpu_compiles_and_says_what_it_did(compiler, command, cache_dir):
    if scope.local_gpu():
        pytest.skip("is about a host without a GPU")
    status, out, _ = command("bench", *SMALL)
    assert (status, len(store.entry_files(cache_dir))) == (0, 1)
    assert all(words in out for words in ("There is no GPU here", "1 compiled", "XLA path on this CPU", "speed-up"))


def test_a_quantised_product_is_timed_beside_the_same_in_16_bits(quick, command, tmp_path):
    extras = {"matmul": "", "gated_matmul": "", "ragged_dot": ", groups = 2"}
    rows = [f'{op} = [{{ m = 4, n = 16, k = 64, weights = "int8"{extra} }}]' for op, extra in extras.items()]
    (tmp_path / "suite.toml").write_text("\n".join(rows))
    status, out, _ = command("bench", "--suite", tmp_path / "suite.toml", "--peers", "narrow", "--json")
    assert (status, ["narrow" in row["microseconds"] for row in json.loads(out)["rows"]]) == (0, [True, True, False])


def test_every_operation_is_checked_and_timed(quick, command, tmp_path):
    names = ["sample-1", "bias-gelu", "fp8-8k", "swiglu", "experts-8", "lm-head"]
    status, out, _ = command("Bench", *names, "--json", "-o", tmp_path / "run.json", "--plot", tmp_path / "run.png")
    record = load_record(tmp_path / "run.json")
    assert (status, json.loads(out)["versions"]["jax-kernels"]) == (0, jk.__version__)
    assert [row.workload.name for row in record.rows if row.speed_up] == [f"{name} (shrunk)" for name in names]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_the_torch_front_end_has_host_times(quick, command):
    pytest.importorskip("torch")
    status, out, _ = command("bench", *SMALL, "--frontend", "torch", "--json")
    (row,) = json.loads(out)["rows"]
    assert (status, set(row["host_microseconds"])) == (0, {"ours", "torch", "empty op"})


def test_a_wrong_result_fails_the_run(quick, command, monkeypatch):
    monkeypatch.setattr(case, "is_near", lambda *_: False)
    status, out, _ = command("bench", "matmul", "-m", 2, "-n", 8, "-k", 8)
    assert (status, "the result differs from XLA's" in out) == (1, True)


def test_an_interrupted_run_keeps_its_rows(quick, command, monkeypatch, tmp_path):
    def first_only(workload, *rest):
        if not workload.name.startswith("route-128"):
            raise KeyboardInterrupt
        return measure(workload, *rest)

    measure = run._measure
    monkeypatch.setattr(run, "_measure", first_only)
    assert command("bench", "route-128", "route-256", "-o", tmp_path / "run.json")[0] == 1
    assert [row.error for row in load_record(tmp_path / "run.json").rows] == [None, "interrupted"]


def test_a_row_too_large_for_the_card_is_skipped(quick, command, monkeypatch):
    def full(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 TB")

    monkeypatch.setattr(run, "_measure", full)
    status, out, _ = command("bench", *SMALL)
    assert (status, "skipped: RESOURCE_EXHAUSTED" in out) == (0, True)


def test_a_row_that_ran_out_of_memory_beside_others_is_compiled_again(quick, command, monkeypatch):
    failures, alone = [RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 16 GiB")], run._compile

    def crowded(*arguments):
        if failures:
            raise failures.pop()
        return alone(*arguments)

    monkeypatch.setattr(run, "_compile", crowded)
    (row,) = json.loads(command("bench", *SMALL, "--json")[1])["rows"]
    assert ("ours" in row["microseconds"], row["notes"], failures) == (True, [], [])


def test_flashlib_is_no_peer_for_a_large_k(tmp_path):
    (suite := tmp_path / "s.toml").write_text("".join(f"[[knn]]\nm = 2\nn = 512\nd = 8\nk = {k}\n" for k in (128, 129)))
    assert [list(row.case().libraries) for row in load_suite(suite)] == [["flashlib"], []]


def test_compare(quick, command, tmp_path):
    record = json.loads(command("bench", *SMALL, "--json")[1])
    for earlier, status in ((1e9, 0), (1e-3, 1)):
        record["rows"][0]["microseconds"]["ours"] = earlier
        (tmp_path / "old.json").write_text(json.dumps(record))
        assert command("bench", *SMALL, "--compare", tmp_path / "old.json")[0] == status


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_suites_as_people_save_them(tmp_path, encoding, ending):
    (tmp_path / "suite.toml").write_text(SUITE, encoding, newline=ending)
    shapes = [workload.shape for workload in load_suite(tmp_path / "suite.toml")]
    assert shapes == ["rows=4 n=64 k=1 bfloat16", "m=2 n=8 k=8 bfloat16"]


def test_a_suite_in_another_encoding_is_refused_by_name(tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE, "utf-16")
    with pytest.raises(ValueError, match=r"suite\.toml.*utf-8"):
        load_suite(tmp_path / "suite.toml")


def test_names_stay_text(quick, command, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    out = command("bench", "--suite", tmp_path / "suite.toml", "--plot", tmp_path / "run.svg")[1]
    assert "mine [bold]$x$" in out
    assert "mine [bold]$x$" in (tmp_path / "run.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench topk --rows 4 --n 8", "missing k"),
        ("bench top_k --rows 4 --n 8 --k 9", "k must be at most n = 8, got 9"),
        ("bench matmul --m 100000000000000000000 --n 8 --k 8", "m must be at most 2**31 - 1"),
        ("precompile matmul --n 8 --k 8 --batch-sizes 3000000000 --target h100", "must be at most 2**31 - 1"),
        ("precompile moe --tokens 1000000000 --experts 1000000000 -d 2048 -n 768 -k 8 --target h100", "1 TB"),
        ("precompile moe --tokens 1000000000 --experts 8 -d 8 -n 8 -k 8 --target h100", "fewer than 2**31 entries"),
        ("bench sort", "unknown operation 'sort'"),
        ("bench top_k --dtype float12", "unknown dtype 'float12'; did you mean"),
        ("bench matmul --distribution sorted", "--distribution applies to none"),
        ("bench --suite SUITE", "suite.toml: top_k row 1: unknown top_k key 'row'; did you mean 'rows'?"),
        ("bench --suite nowhere.toml", "nowhere.toml"),
        ("bench --compare SUITE", "is not a benchmark record"),
        ("bench -o nowhere/run.json", "--output must name a file in a folder that exists"),
        ("precompile --target h1000", "--target must be one of"),
        ("cache burn", "the action must be one of"),
    ],
)
def test_bad_input_gets_one_line(command, tmp_path, words, message):
    (tmp_path / "suite.toml").write_text(SUITE.replace("rows", "row"))
    status, _, err = command(*(tmp_path / "suite.toml" if word == "SUITE" else word for word in words.split()))
    assert (status, err.count("\n"), message in err) == (2, 1, True)


def test_precompile(compiler, command):
    outs = [command("precompile", *SMALL, "--target", "A100")[1] for _ in range(2)]
    assert ("a100: 1 compiled" in outs[0], "0 compiled, 1 already cached" in outs[1]) == (True, True)
    assert (
        "XLA serves these there: 64x64x64"
        in command(
            "precompile", "matmul", "--m", "64", "--n", "64", "--k", "64", "--dtype", "float32", "--target", "a100"
        )[1]
    )


def test_precompile_for_a_range_of_batch_sizes(compiler, command):
    shape = "matmul --n 256 --k 256 --target h100".split()
    assert command("precompile", *shape, "--batch-sizes", "1..3, 9-10,24")[0] == 0
    assert all("0 compiled" in command("precompile", *shape, "--m", m)[1] for m in (2, 10, 24))
    for wrong, words in (("8..1", "must be sizes from 1 up"), ("a", "got 'a'"), ("1..999999999", "at most 65,536")):
        status, _, err = command("precompile", *shape, "--batch-sizes", wrong)
        assert (status != 0, words in " ".join(err.split())) == (True, True)


def test_cache_lists_verifies_prunes_and_spares_other_files(compiler, command, cache_dir):
    good, bad = (store.entry_path(cache_dir, kernel_cache.get(spec(threads), H100).key) for threads in (32, 64))
    shutil.copytree(Path(__file__).parents[1] / "stored" / "tuning", cache_dir / "tuning")
    for mine in ("notes.txt", "kernels/notes.kernel", "locks/my.lock"):
        (cache_dir / mine).write_text("mine")
    kept = [*cache_dir.glob("tuning/*"), *cache_dir.rglob("notes.*"), cache_dir / "locks/my.lock"]
    assert "scale(mood=fine, threads=32)" in command("cache")[1]
    bad.write_bytes(bad.read_bytes()[:-1])
    status, out, _ = command("cache", "verify", "--json")
    assert (status, [entry["fault"] for entry in json.loads(out)["entries"]]) == (1, ["its checksum is wrong"])
    assert (command("cache", "prune")[0], good.exists(), bad.exists()) == (0, True, False)
    for folder in ("kernels", "tuning"):
        (cache_dir / folder / f"{TEMPORARY_PREFIX}killed").write_text("half")
    assert (command("cache", "clear")[0], good.exists()) == (0, False)
    assert not list(cache_dir.rglob(f"{TEMPORARY_PREFIX}*"))
    assert all(file.exists() for file in kept)


def test_doctor(compiler, command, monkeypatch):
    status, out, _ = command("doctor", "--json")
    assert (status, [row["check"] for row in json.loads(out)]) == (
        0,
        ["GPU", "driver", "compiler", "runtime library", "cache"],
    )
    monkeypatch.setenv("JAX_KERNELS_RUNTIME_LIBRARY", "/nowhere.so")
    status, out, _ = command("doctor")
    assert (status, "set JAX_KERNELS_RUNTIME_LIBRARY" in out) == (1, True)


def test_record_format_1_still_opens():
    (row,) = load_record(Path(__file__).parents[1] / "stored" / "record-1.json").rows
    assert (row.workload.shape, row.ours, round(row.speed_up, 2)) == ("rows=16384 n=128 k=8 float32", 6.64, 3.58)


@pytest.mark.parametrize(
    ("peers", "speed_up", "must"),
    [
        ({"xla": 40, "torch": 30, "quack": 10}, "1.00", "2"),
        ({"xla": 40, "unstable": 19, "quack": 50}, "1.90", "2 missed"),
        ({"quack": 10}, "1.00", None),
    ],
)
def test_a_must_is_judged_against_xla_and_torch(peers, speed_up, must):
    record = load_record(Path(__file__).parents[1] / "stored" / "record-1.json")
    workload = dataclasses.replace(record.rows[0].workload, must=2)
    row = dataclasses.replace(record.rows[0], workload=workload, microseconds={"ours": 10, **peers})
    (cells,) = table.cells(dataclasses.replace(record, rows=(row,)), "top_k")
    assert (cells["speed-up"], cells.get("must")) == (speed_up, must)


def test_a_record_may_lack_an_optional_key(tmp_path):
    record = json.loads((Path(__file__).parents[1] / "stored" / "record-1.json").read_text())
    del record["rows"][0]["workload"]["settings"]["length"]
    (tmp_path / "old.json").write_text(json.dumps(record))
    (row,) = load_record(tmp_path / "old.json").rows
    assert (row.workload.shape, row.workload["length"]) == ("rows=16384 n=128 k=8 float32", 0)


def _fail(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


NO_ROOM = {
    "No space left": lambda patch, root: patch.setattr(os, "fchmod", _fail(errno.ENOSPC)),
    "Read-only": lambda patch, root: patch.setattr(tempfile, "mkstemp", _fail(errno.EROFS)),
    "File exists": lambda patch, root: root.write_text("mine"),
    "MAX_BYTES allows 1,024": lambda patch, root: patch.setenv("JAX_KERNELS_CACHE_MAX_BYTES", "1k"),
}


@pytest.mark.filterwarnings("ignore::jax_kernels.CacheWarning")
@pytest.mark.parametrize("cause", NO_ROOM)
def test_precompile_fails_if_it_stores_nothing(compiler, command, cache_dir, monkeypatch, cause):
    NO_ROOM[cause](monkeypatch, cache_dir)
    status, out, err = command("precompile", *SMALL, "--target", "h100")
    assert (status, "0 compiled, 0 already cached, 1 failed" in out, cause in err) == (1, True, True)


def test_doctor_reports_an_old_driver_and_a_wrong_setting(command, monkeypatch):
    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 4))
    monkeypatch.setenv("JAX_KERNELS_CACHE_MAX_BYTES", "-1")
    status, out, _ = command("doctor", "--json")
    found = {row["check"]: row["found"] for row in json.loads(out)}
    assert (status, "CUDA 12.8 or later" in found["driver"], "got '-1'" in found["cache"]) == (1, True, True)


LOGITS = np.arange(256, dtype=np.float32).reshape(4, 64)
SAVED = {
    "float32.npy": lambda path: np.save(path, LOGITS),
    "bfloat16.npy": lambda path: np.save(path, LOGITS.astype("bfloat16")),
    "one.npz": lambda path: np.savez_compressed(path, logits=LOGITS),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_logits_are_found_beside_their_suite(quick, command, tmp_path, name):
    SAVED[name](tmp_path / name)
    (tmp_path / "suite.toml").write_text(f'top_k = [{{ rows = 4, n = 64, k = 1, distribution = "{name}" }}]')
    (workload,) = load_suite(tmp_path / "suite.toml")
    np.testing.assert_array_equal(workload.saved_array(), LOGITS)
    assert command("bench", "--suite", tmp_path / "suite.toml")[0] == 0


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [
        ("--distribution", "empty.npy", "cannot be read as an array"),
        ("--distribution", "two.npz", "it must hold one array, and holds a, b"),
        ("--compare", "old.json", "must be numbers, got '6.64'"),
    ],
)
def test_files_are_checked_before_the_first_compile(command, tmp_path, cache_dir, flag, name, message):
    (tmp_path / "empty.npy").touch()
    np.savez(tmp_path / "two.npz", a=LOGITS, b=LOGITS)
    record = json.loads((Path(__file__).parents[1] / "stored" / "record-1.json").read_text())
    record["rows"][0]["microseconds"]["ours"] = "6.64"
    (tmp_path / "old.json").write_text(json.dumps(record))
    status, _, err = command("bench", *SMALL, flag, tmp_path / name)
    assert (status, name in err, message in err, cache_dir.exists()) == (2, True, True, False)
