"""The search and its results. Kernels run on the double, and times are made up."""

import concurrent.futures
import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels import timing
from jax_kernels.authoring import compile_many, precompile_many, run_tunable, tune
from jax_kernels.jax import scope
from jax_kernels.jax.tune import DeviceBench
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.tuning import results as tuning_results
from jax_kernels.runtime.tuning import tuner
from tests.support import data, oracle, processes
from tests.support import double as the_double
from tests.support.direct import call_of
from tests.support.scale import H100, Config, X, declare

CALL = call_of([X], None)


class MadeUp:
    """A bench on which each thread count takes a given time."""

    def __init__(self, times):
        self.times, self.timed = times, []

    def agrees(self, choice):
        return choice.config.mood != "wrong"

    def time(self, choice):
        self.timed.append(choice.config)
        return self.times[choice.config.threads]


def run_search(tunable, bench, how="all", budget=600):
    return tuner.tune_call(Choice(tunable, CALL, H100, Config()), lambda _: bench, how, budget)


def test_every_mix_of_cold_and_warm_layers(compiler, cache_dir):
    tunable, times = declare(candidates=[Config(64)]), {128: [9.0] * 3, 64: [5.0] * 3}
    run_search(tunable, MadeUp(times))
    for memory, disk, memo in itertools.product([True, False], repeat=3):
        if not memory:
            kernel_cache._memory.clear()
        for name in ["kernels"] * (not disk) + ["tuning"] * (not memo):
            shutil.rmtree(cache_dir / name, ignore_errors=True)
        bench = MadeUp(times)
        tuned = run_search(tunable, bench)
        assert (tuned.choice.config, tuned.gain, len(bench.timed)) == (Config(64), 1.8, 0 if memo else 2)
        assert kernel_cache.is_stored(tuned.choice.launch.spec, H100)


def test_failing_and_wrong_candidates_cannot_win(compiler, cache_dir):
    candidates = [Config(32, "fails"), Config(32, "wrong"), Config(64)]
    tuned = run_search(declare(candidates=candidates), MadeUp({128: [9.0], 64: [5.0], 32: [1.0]}))
    assert tuned.choice.config == Config(64)
    assert "no such instruction" in tuned.rejected[candidates[0]]
    assert "results differ" in tuned.rejected[candidates[1]]


@pytest.fixture
def instant(double, cache_dir, monkeypatch):
    """Nothing is compiled, and `timed` says how long each launch takes."""
    monkeypatch.setattr(scope, "local_target", lambda: the_double.TARGET)
    monkeypatch.setattr(timing, "copies_beyond_l2", lambda arrays: [arrays])
    yield lambda timed: monkeypatch.setattr(DeviceBench, "time", lambda _, choice: timed(choice.config))
    for forget in tuning_results.on_change:
        forget()


@pytest.mark.parametrize("rounds", [[9.95, 9.95, 9.95], [8.0, 9.0, 11.0], [12.0] * 3])
def test_a_gain_within_the_noise_leaves_the_default(instant, rounds):
    instant(lambda config: rounds if config.threads == 64 else [10.0] * 3)
    assert not tune(declare(candidates=[Config(64)]), X).choice.is_tuned


def test_descent_tries_fewer_than_all_and_a_budget_stops_it(instant, cache_dir):
    tunable = declare(
        candidates=[Config(threads, mood) for threads in (32, 64, 96) for mood in ("fine", "a", "b", "c", "wrong")]
    )
    instant(lambda config: [config.threads + 20.0 * (config.mood != "b") - 100 * (config.mood == "wrong")])
    assert tune(tunable, X, budget=0).timed == 1
    descended = tune(tunable, X)
    assert descended.choice.config == Config(32, "b")
    assert descended.timed < tune(tunable, X, search="all").timed == 13


def test_winners_are_used_at_once_and_by_nearby_shapes(instant):
    x = data.normal((40, 3000))
    select = jax.jit(lambda x: jk.top_k(x, 20))
    select(x)
    instant(lambda config: [1.0 if config.threads == 32 else 2.0])
    (tuned,) = jk.autotune(select, x)
    the_double.specs.clear()
    oracle.assert_selects(select(x), oracle.top_k(x, 20))
    assert the_double.specs == {tuned.choice.launch.spec}
    assert "tuned Config(method='" in jk.explain(select, x[:33, :2900]).details()
    assert "-> kernel top_k (tuned)" in str(jk.explain(select, x[:33, :2900]))
    assert "default Config" in jk.explain(select, x[:3]).details()


def test_a_winner_that_is_no_longer_valid_is_ignored(cache_dir):
    tuning_results.write(tuning_results.result_key(declare(), CALL, H100), Config(64), {})
    assert tuning_results.tuned(declare(candidates=[Config(64)]), CALL, H100) == Config(64)
    assert tuning_results.tuned(declare(), CALL, H100) is None
    (file,) = (cache_dir / "tuning").iterdir()
    file.write_text(json.dumps({"format": 3}))
    with pytest.warns(jk.CacheWarning, match="format 3"):
        assert tuning_results.tuned(declare(candidates=[Config(64)]), CALL, H100) is None


def test_format_1_still_opens(cache_dir):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "tuning", cache_dir / "tuning")
    assert tuning_results.tuned(declare(candidates=[Config(64)]), CALL, H100) == Config(64)


def test_concurrent_writers_lose_nothing(cache_dir):
    writer = """
        import sys
        from jax_kernels.runtime.tuning import results as tuning_results
        from tests.support.scale import Config
        for number in range(50):
            tuning_results.write({"kernel": "scale", "writer": sys.argv[1], "number": number}, Config(), {})
    """
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: processes.python(writer, name), "abc"))
    assert sum(bool(tuning_results.read_file(file)) for file in (cache_dir / "tuning").iterdir()) == 150


def test_authors_compile_and_precompile(compiler, cache_dir):
    tunable = declare(candidates=[Config(64)])
    assert len(precompile_many(tunable, [[X], [X[:2]]], candidates=True).built) == 2
    compiled = compile_many(tunable, [Config(64), Config(mood="fails")], X)
    assert (len(compiled.cached), len(compiled.failed)) == (1, 1)


def test_tuning_on_the_gpu(gpu, tmp_path, monkeypatch):
    tunable = declare(candidates=[Config(32), Config(1024)], default=Config(1))
    x = np.ones((2048, 2048), np.float32)
    for config in tunable.candidates(None, None):
        np.testing.assert_array_equal(run_tunable(declare(default=config), X), 2.5 * X)
    gpu.or_skip()
    shutil.copytree(kernel_cache.cache_folder(), tmp_path / "cache", ignore=shutil.ignore_patterns("tuning", "locks"))
    monkeypatch.setenv("JAX_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    first, second = tune(tunable, x), tune(tunable, x)
    assert (first.timed, first.rejected, second) == (3, {}, first)
    np.testing.assert_array_equal(run_tunable(tunable, x), 2.5 * x)


@dataclasses.dataclass(frozen=True)
class Settings:
    factor: int = 1


@dataclasses.dataclass(frozen=True)
class LaterSettings(Settings):
    added: tuple = ()


@dataclasses.dataclass(frozen=True)
class LaterConfig(Config):
    added: bool = False


def test_a_result_outlives_new_fields_that_have_defaults(cache_dir):
    tuning_results.write(tuning_results.result_key(declare(), call_of([X], Settings(2)), H100), Config(64), {})
    later = declare(candidates=[LaterConfig(64, added=True), LaterConfig(64)])
    found = [
        tuning_results.tuned(later, call_of([X], options), H100)
        for options in (LaterSettings(2), LaterSettings(2, (1,)), LaterSettings(3))
    ]
    assert found == [LaterConfig(64), None, None]


@pytest.mark.parametrize(("ours", "served_by"), [(5.0, "-> kernel top_k"), (9.99, "-> XLA"), (20.0, "-> XLA")])
def test_a_result_overrules_the_expectation_that_xla_is_faster(instant, monkeypatch, ours, served_by):
    def rounds(contenders):
        for contender in contenders:
            oracle.assert_selects(contender.call(*contender.copies[0]), oracle.top_k(contender.copies[0][0], 1))
        return [[ours], [10.0]]

    x = data.normal((8, 8192))
    assert "-> XLA" in str(jk.explain(jk.top_k, x, 1))
    instant(lambda config: [1.0])
    monkeypatch.setattr(timing, "device_rounds", rounds)
    (tuned,) = jk.autotune(jk.top_k, x, 1, budget=0)
    assert (tuned.beats_framework, served_by in str(jk.explain(jk.top_k, x, 1))) == (ours == 5, True)
