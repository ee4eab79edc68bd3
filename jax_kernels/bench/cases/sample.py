"""The benchmark of `sample`: its inputs, and exact samplers in plain JAX and torch as its peers.

Random keys and sampling parameters have a value for each row. A peer may exploit that all rows have the same top_k,
which ours may not. Draws differ, so the check is that each of our tokens is at least as likely as the least likely one
that the peer keeps.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_kernels
from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, with_unstable_top_k
from jax_kernels.bench.cases.top_k import generate_rows

_LOGIT_STD = 3  # the standard deviation of the logits, under the distribution "normal"
UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_DTYPES = {int: "int32", float: "float32"}
_MIXED_REQUESTS: Sequence[dict[str, float]] = (
    {"top_p": 0.9},
    {"top_k": 50, "top_p": 0.9},
    {"temperature": 0},
    {"min_p": 0.05},
    {"top_k": 20},
    {},
)


def _parameters(workload: WorkloadView) -> dict[str, np.ndarray]:
    """Each row's temperature, and its value of every filter that any row uses."""
    requests = [
        {name: workload[name] for name in UNFILTERED} | overrides
        for overrides in (_MIXED_REQUESTS if workload["mixed"] else [{}])
    ]
    return {
        name: np.resize([request[name] for request in requests], workload["rows"]).astype(_DTYPES[type(default)])
        for name, default in UNFILTERED.items()
        if name == "temperature" or any(request[name] != default for request in requests)
    }


def filtered(
    logits: jax.Array, max_top_k: int, parameters: dict[str, jax.Array], **options: bool
) -> tuple[jax.Array, Any]:
    """The logprobs after temperature and filters, with -inf for what is dropped, and the token of each.

    The tokens are None if no filter needed a sort, so that the logprobs are still in the vocabulary's order.
    `max_top_k` is at least every row's top_k.
    """
    temperature, tokens = parameters["temperature"][:, None], None
    logprobs = jax.nn.log_softmax(logits.astype(jnp.float32) / jnp.where(temperature > 0, temperature, 1))
    if parameters.keys() & {"top_k", "top_p"}:
        logprobs, tokens = lax.top_k(logprobs, max_top_k, **options)
    if "top_k" in parameters:
        top_k = parameters["top_k"][:, None]
        logprobs = jnp.where((jnp.arange(max_top_k) < top_k) | (top_k <= 0), logprobs, -jnp.inf)
    if "top_p" in parameters:
        probabilities, top_p = jax.nn.softmax(logprobs), parameters["top_p"][:, None]
        logprobs = jnp.where((probabilities.cumsum(-1) - probabilities < top_p) | (top_p >= 1), logprobs, -jnp.inf)
    min_log_ratio = jnp.where(
        temperature > 0, jnp.log(parameters["min_p"][:, None]) if "min_p" in parameters else -jnp.inf, 0
    )
    return jnp.where(logprobs - logprobs.max(-1, keepdims=True) < min_log_ratio, -jnp.inf, logprobs), tokens


def drawn(keys: jax.Array, logprobs: jax.Array, tokens: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Draws a token for each row from the results of `filtered`, and gives the tokens and their logprobs."""
    positions, rows = jax.vmap(jax.random.categorical)(keys, logprobs), jnp.arange(len(logprobs))
    return positions if tokens is None else tokens[rows, positions], logprobs[rows, positions]


def _with_torch(torch: Any, logits: Any, max_top_k: int, parameters: dict[str, Any]) -> Any:
    temperature, tokens = parameters["temperature"][:, None], None
    logprobs = (logits.float() / temperature.where(temperature > 0, 1)).log_softmax(-1)
    if parameters.keys() & {"top_k", "top_p"}:
        logprobs, tokens = logprobs.topk(max_top_k) if max_top_k < logprobs.shape[1] else logprobs.sort(descending=True)
    if "top_k" in parameters:
        top_k = parameters["top_k"][:, None]
        logprobs = logprobs.masked_fill(
            (torch.arange(max_top_k, device=logprobs.device) >= top_k) & (top_k > 0), -math.inf
        )
    if "top_p" in parameters:
        probabilities = logprobs.softmax(-1)
        logprobs = logprobs.masked_fill(
            probabilities.cumsum(-1) - probabilities >= parameters["top_p"][:, None], -math.inf
        )
    if "min_p" in parameters:
        logprobs = logprobs.masked_fill(
            logprobs - logprobs.amax(-1, keepdim=True) < parameters["min_p"].log()[:, None], -math.inf
        )
    negative_gumbel = torch.empty_like(logprobs).exponential_().log_() * (temperature > 0)
    positions = (logprobs - negative_gumbel).argmax(-1, keepdim=True)
    return positions if tokens is None else tokens.gather(1, positions), logprobs.gather(1, positions)


def _case(workload: WorkloadView) -> Case:
    rows, n, parameters = workload["rows"], workload["n"], _parameters(workload)
    max_top_k = min(n, int(parameters["top_k"].max())) if parameters.get("top_k", np.zeros(1)).all() else n

    def by_name(values: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(parameters, values, strict=True))

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        logits = generate_rows(key, workload) * (_LOGIT_STD if workload["distribution"] == "normal" else 1)
        return [
            logits.astype(workload["dtype"]),
            jax.random.bits(key, (rows, 2)),
            *map(jnp.asarray, parameters.values()),
        ]

    def ours(frontend: Any, logits: Any, keys: Any, *values: Any, **options: Any) -> Any:
        if frontend is jax_kernels:
            return frontend.sample(keys, logits, **by_name(values), **options)
        return frontend.sample(
            logits, seeds=keys.view(logits.new_empty(0).long().dtype)[:, 0], **by_name(values), **options
        )

    def xla(logits: jax.Array, keys: jax.Array, *values: jax.Array, **options: bool) -> Any:
        return drawn(keys, *filtered(logits, max_top_k, by_name(values), **options))

    def bounds(logits: jax.Array, keys: jax.Array, *values: jax.Array) -> Any:
        """For each row, the vocabulary's last token and the lowest logprob that the filters keep."""
        logprobs, _ = filtered(logits, max_top_k, by_name(values))
        return jnp.full(rows, n - 1), logprobs.min(-1, where=logprobs > -jnp.inf, initial=0)

    def agrees(tokens: jax.Array, logprobs: jax.Array, last_token: jax.Array, min_logprob: jax.Array) -> jax.Array:
        return jnp.all((tokens >= 0) & (tokens <= last_token) & (logprobs >= min_logprob - 1e-3) & (logprobs <= 1e-6))

    return Case(
        make_inputs,
        ours,
        xla_peers=with_unstable_top_k(xla) if max_top_k < n else {"xla": xla},
        torch_peer=lambda torch, logits, keys, *values: _with_torch(torch, logits, max_top_k, by_name(values)),
        agrees=agrees,
        peak_bytes=40 * rows * n,
        reference=bounds,
    )


BENCHMARK = Benchmark(
    sizes={"rows": Setting(64, "rows"), "n": Setting(2048, "the vocabulary")},
    options={
        "dtype": Setting("float32", case.DTYPE_HELP),
        "distribution": Setting("normal", f"the data: {', '.join(case.DISTRIBUTIONS)}, or a .npy or .npz file"),
        **{name: Setting(default, f"every row's {name}") for name, default in UNFILTERED.items()},
        "mixed": Setting(False, "the rows take turns at being greedy, top-k, top-p, min-p and unfiltered"),
    },
    case=_case,
)
