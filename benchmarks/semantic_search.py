"""Exact search over float32 sentence embeddings, beside plain JAX: in an Index, as a kNN graph, and as k-means.

    python benchmarks/semantic_search.py                    # needs transformers and torch, to embed the text
    python benchmarks/semantic_search.py --save inputs.npz  # also compiles for an H100 if there is no GPU
    python benchmarks/semantic_search.py --load inputs.npz  # needs neither

The model is sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0). The text is the sentences of the docstrings in
Python's standard library. Every result is checked against float64.
"""

import ast
import functools
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import inputs_from, microseconds, pack_texts, precompiled_instead, unpack_texts

import jax_kernels as jk
from jax_kernels.jax import custom_call, scope
from jax_kernels.jax.backend import ArrayBackend
from jax_kernels.operations.core.rules import OperandType
from jax_kernels.operations.index import launches
from jax_kernels.operations.index.definition import INDEX_SEARCH
from jax_kernels.operations.search import pipeline
from jax_kernels.operations.search.definition import KnnOptions
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.tunable import Array, Tunable, call_of

MODEL, K, QUERIES, CLUSTERS = "sentence-transformers/all-MiniLM-L6-v2", 10, 1024, 256
QUESTIONS = ["How do I delete a folder?", "wait until another thread is done", "shrink data to save space"]
_MOST_STEPS = 500


def sentences() -> list[str]:
    root, found = Path(sysconfig.get_path("stdlib")), set[str]()
    for file in root.rglob("*.py"):
        if not {"test", "tests", "site-packages", "idlelib", "lib2to3"} & set(file.relative_to(root).parts):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    found.update(each for part in text.split("\n\n") for each in " ".join(part.split()).split(". "))
    return sorted((text for text in found if 12 <= len(text) <= 160), key=lambda text: (len(text), text))


def embed() -> dict[str, Any]:
    """Mean-pooled and not normalised, so that the metrics differ."""
    import torch
    import transformers

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MODEL), transformers.AutoModel.from_pretrained(MODEL)
    texts, parts = QUESTIONS + sentences(), []
    for start in range(0, len(texts), 128):
        batch = tokenizer(texts[start : start + 128], padding=True, truncation=True, max_length=48, return_tensors="pt")
        with torch.no_grad():
            mask = batch.attention_mask[..., None]
            parts.append(((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy())
    return {"texts": pack_texts(texts), "vectors": np.concatenate(parts)}


def ours(queries: Any, database: Any, filters: dict[str, Any], *, k: int, metric: str) -> Any:
    if isinstance(database, jk.Index):
        return database.search(queries, k, implementation="cute", **filters)
    return jk.knn(queries, database, k, metric=metric, implementation="cute", **filters)


def all_scores(xp: Any, queries: Any, database: Any, filters: dict[str, Any], metric: str) -> Any:
    """With the best largest. L2 is expanded into a product, and leaves out the queries' own norms."""
    scores, squares = queries @ database.T, (database * database).sum(1)
    scores = scores - squares / 2 if metric == "l2" else scores / squares**0.5 if metric == "cosine" else scores
    is_allowed = filters["mask"] if "mask" in filters else xp.arange(len(database)) != filters.get("exclude", -1)
    return xp.where(is_allowed, scores, -xp.inf)


def plain(queries: Any, database: Any, filters: dict[str, Any], *, k: int, metric: str) -> Any:
    with jax.default_matmul_precision("highest"):
        return jax.lax.top_k(all_scores(jnp, queries, database, filters, metric), k)


class _Launching(ArrayBackend):
    def launch(self, tunable: Tunable[Any], inputs: Sequence[jax.Array], options: Any) -> list[jax.Array]:
        call, target = call_of(inputs, options), scope.local_target()
        assert target
        return custom_call.emit(Choice(tunable, call, target, tunable.default(call, target)), inputs)


def rows_scored(queries: Any, database: Any, filters: dict[str, Any], *, k: int, metric: str) -> jax.Array:
    """For each query, the rows that were scored again in float32. The kernels count them, and knn drops the count."""
    if isinstance(database, jk.Index):
        arrays = (
            queries,
            database.rows,
            filters.get("mask"),
            filters.get("exclude"),
            None,
            *jax.tree.leaves(database)[1:],
        )
        x = INDEX_SEARCH.aligned(
            _Launching(), INDEX_SEARCH.operands(*arrays), options := KnnOptions(k, "int32", metric)
        )
        of_index = launches.search_for(jax.tree.map(lambda x: OperandType(x.shape, x.dtype.name), x), options)
        assert isinstance(of_index, pipeline.Search)
        return of_index.run(_Launching(), launches.pipeline_operands(x))[2]
    operands = {"queries": queries, "database": database}
    operands |= {"bias": filters["mask"][None]} if "mask" in filters else filters
    search = pipeline.search_for(
        {key: Array(x.shape, x.dtype.name) for key, x in operands.items()}, (), k, metric, "int32"
    )
    assert isinstance(search, pipeline.Search)
    return search.run(_Launching(), operands)[2]


def report(title: str, inputs: Sequence[Any], k: int, metric: str) -> np.ndarray:
    """Checks and times one search, and gives its indices."""
    mine, theirs, count = (jax.jit(functools.partial(f, k=k, metric=metric)) for f in (ours, plain, rows_scored))
    with_rows = [inputs[0], getattr(inputs[1], "rows", inputs[1]), inputs[2]]
    indices, (queries, database, filters) = np.asarray(mine(*inputs).indices), jax.device_get(with_rows)
    exact = all_scores(np, queries.astype(np.float64), database.astype(np.float64), filters, metric)
    best = -np.sort(np.partition(-exact, k - 1)[:, :k])
    if not np.allclose(np.take_along_axis(exact, indices, 1), best, rtol=1e-6, atol=1e-5):
        sys.exit(f"{title}: the neighbours are not those of float64.")
    times, scored = microseconds((mine, inputs), (theirs, with_rows)), count(*inputs)
    print(f"{title}: {len(queries)} queries, {len(database)} rows, k = {k}. The neighbours are those of float64.")
    print("  jax-kernels {:.1f} us, plain JAX {:.1f} us".format(*times))
    print(f"  Rows scored again for a query: {scored.mean():.1f} on average, {scored.max()} at most.")
    return indices


@jax.jit
def k_means(points: jax.Array, centres: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Lloyd's steps, until no point changes its cluster. It gives the centres and the number of steps."""

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        centres, steps, labels, _ = state
        found = ours(points, centres, {}, k=1, metric="l2").indices[:, 0]
        members = jax.nn.one_hot(found, len(centres), axis=0)
        sums, sizes = jnp.matmul(members, points, precision="highest"), members.sum(1, keepdims=True)
        return jnp.where(sizes > 0, sums / sizes, centres), steps + 1, found, jnp.any(found != labels)

    start: tuple[jax.Array, ...] = centres, jnp.int32(0), jnp.full(len(points), -1), jnp.bool_(True)
    centres, steps, *_ = jax.lax.while_loop(lambda state: state[3] & (state[1] < _MOST_STEPS), step, start)
    return centres, steps


def main() -> None:
    saved = inputs_from(__doc__, embed)
    texts, vectors = unpack_texts(saved["texts"])[len(QUESTIONS) :], jnp.asarray(saved["vectors"])
    database = vectors[len(QUESTIONS) :]
    queries = jnp.concatenate([vectors[: len(QUESTIONS)], database[:: len(database) // QUERIES]])[:QUERIES]
    centres, is_prose = database[:: len(database) // CLUSTERS][:CLUSTERS], np.array(["(" not in x for x in texts])
    searches: dict[str, tuple[list[Any], int, str]] = {
        f"An Index by {metric}, among sentences without brackets": (
            [queries, jk.Index(database, metric), {"mask": jnp.array(is_prose)}],
            K,
            metric,
        )
        for metric in ("l2", "cosine", "dot")
    }
    itself = {"exclude": jnp.arange(len(database))[:, None]}
    searches["A graph without self-matches"] = [database, database, itself], K, "l2"
    runs = [(functools.partial(ours, k=k, metric=metric), inputs) for inputs, k, metric in searches.values()]
    if precompiled_instead(*runs, (k_means, [database, centres])):
        return
    for title, search in searches.items():
        indices = report(title, *search)
        for question, best in zip(QUESTIONS * (search[2] == "cosine"), indices, strict=False):
            print(f"  {question!r} -> {texts[best[0]][:70]!r}")
    centres, steps = k_means(database, centres)
    if steps == _MOST_STEPS:
        sys.exit(f"k-means did not converge in {steps} steps.")
    report(f"The assignment once k-means has converged, in {steps} steps", [database, centres, {}], 1, "l2")


if __name__ == "__main__":
    main()
