"""Exact search over sentence embeddings, by inner product and by L2 distance, beside plain JAX.

    python benchmarks/semantic_search.py                    # needs transformers and torch, to embed the text
    python benchmarks/semantic_search.py --save inputs.npz  # also compiles for an H100 if there is no GPU
    python benchmarks/semantic_search.py --load inputs.npz  # needs neither

The model is sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0). The text is the first sentence of each
docstring in Python's standard library.
"""

import ast
import sys
import sysconfig
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import inputs_from, microseconds, pack_texts, precompiled_instead, unpack_texts

import jax_kernels as jk

MODEL, K, QUERIES = "sentence-transformers/all-MiniLM-L6-v2", 10, 1024
QUESTIONS = ["How do I delete a folder?", "wait until another thread is done", "shrink data to save space"]


def sentences() -> list[str]:
    root, found = Path(sysconfig.get_path("stdlib")), set()
    for file in root.rglob("*.py"):
        if not {"test", "tests", "site-packages", "idlelib", "lib2to3"} & set(file.relative_to(root).parts):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    found.add(" ".join(text.partition("\n\n")[0].split()).partition(". ")[0])
    return sorted(found, key=lambda text: (len(text), text))


def embed() -> dict[str, Any]:
    """Mean-pooled and not normalised, so that the two metrics differ."""
    import torch
    import transformers

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MODEL), transformers.AutoModel.from_pretrained(MODEL)
    texts, parts = QUESTIONS + sentences(), []
    for start in range(0, len(texts), 128):
        batch = tokenizer(texts[start : start + 128], padding=True, truncation=True, max_length=48, return_tensors="pt")
        with torch.no_grad():
            mask = batch.attention_mask[..., None]
            parts.append(((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy())
    return {"texts": pack_texts(texts), "vectors": np.concatenate(parts).astype(np.float16)}


def ours(queries: jax.Array, database: jax.Array, bias: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    return jk.matmul_top_k(queries, database, K, bias=bias, implementation="cute")


def plain(queries: jax.Array, database: jax.Array, bias: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    scores = jnp.matmul(queries, database.T, preferred_element_type=jnp.float32)
    return jax.lax.top_k(scores if bias is None else scores + bias, K)


def main() -> None:
    saved = inputs_from(__doc__, embed)
    texts, vectors = unpack_texts(saved["texts"]), jnp.asarray(saved["vectors"])
    queries, database, rows = vectors[:QUERIES], vectors[len(QUESTIONS) :], texts[len(QUESTIONS) :]
    bias = -0.5 * jnp.square(database.astype(jnp.float32)).sum(1)
    metrics = {"inner product": [queries, database], "L2": [queries, database, bias]}
    if precompiled_instead(*((ours, inputs) for inputs in metrics.values())):
        return
    for metric, inputs in metrics.items():
        (scores, indices), (their_scores, their_indices) = (jax.jit(search)(*inputs) for search in (ours, plain))
        if not np.allclose(scores, their_scores, atol=1e-4):
            sys.exit(f"The scores by {metric} differ from plain JAX's.")
        times, same = microseconds((ours, inputs), (plain, inputs)), np.mean(indices == their_indices)
        print(f"By {metric}, {len(queries)} queries in {len(database)} rows: {same:.2%} of the indices are JAX's.")
        print("  jax-kernels {:.1f} us, plain JAX {:.1f} us".format(*times))
        for question, best in zip(QUESTIONS, np.asarray(indices), strict=False):
            print(f"  {question!r} -> {rows[best[0]][:70]!r}")


if __name__ == "__main__":
    main()
