"""jkt.sample."""

import functools

import jax
import numpy as np
import pytest
import torch

import jax_kernels as jk
import jax_kernels.torch as jkt
from tests.support import data, oracle, sampling
from tests.support.sampling import EXTREMES, LEVEL, REQUESTS
from tests.torch.tensors import array, tensor

ROW = 3 * data.normal((2500,))
LOGITS = 3 * data.normal((len(REQUESTS), 2500))


def on(place):
    return functools.partial(jkt.sample, implementation=place.implementation)


def parameters(requests, device):
    """top_k is int64, as torch makes it."""
    return {name: torch.tensor(x.tolist(), device=device) for name, x in sampling.parameters(requests).items()}


@pytest.mark.parametrize("kind", REQUESTS)
def test_the_distribution(place, kind):
    torch.manual_seed(0)
    tokens = on(place)(tensor(ROW, place.device).expand(2000, -1), **REQUESTS[kind]).tokens
    assert tokens.dtype == torch.int64
    assert oracle.fit(array(tokens), oracle.sampled(ROW, **REQUESTS[kind])[0]) > LEVEL


@pytest.mark.parametrize("source", ["one seed", "seeds", "offsets"])
def test_neighbouring_seeds_and_offsets_are_independent(place, source):
    counting, logits = torch.arange(5000, device=place.device), tensor(ROW[:30], place.device).expand(5000, -1)
    given = {"one seed": {"seeds": 7, "offsets": 3}, "seeds": {"seeds": counting}}
    given["offsets"] = {"seeds": torch.zeros_like(counting), "offsets": counting}
    assert oracle.fit(array(on(place)(logits, **given[source]).tokens), oracle.sampled(ROW[:30])[0]) > LEVEL


@pytest.mark.parametrize("kind", sampling.KINDS)
def test_awkward_rows_and_extreme_parameters(place, kind):
    logits = np.broadcast_to(sampling.awkward_row(kind, 3000, "bfloat16"), (len(EXTREMES), 3000))
    got = on(place)(tensor(logits, place.device), **parameters(EXTREMES, place.device))
    sampling.assert_kept(logits, EXTREMES, *map(array, got))


def test_a_top_k_beyond_int32_keeps_all(place):
    top_k = torch.tensor([2**32 + 1, -(2**32) + 1], device=place.device).repeat(100)
    tokens = on(place)(torch.zeros(200, 50, device=place.device), top_k=top_k).tokens
    assert tokens[::2].any() and tokens[1::2].any()


def test_a_seed_and_an_offset_give_the_same_token_in_any_batch(place):
    rows, logits = torch.arange(200, device=place.device), tensor(LOGITS, place.device).repeat(20, 1)
    together = on(place)(
        logits, **parameters([*REQUESTS.values()] * 20, place.device), seeds=rows * 3, offsets=rows + 1
    )
    for i, request in enumerate(REQUESTS.values(), 30):
        assert on(place)(logits[i], **request, seeds=3 * i, offsets=i + 1).tokens == together.tokens[i]


@pytest.mark.parametrize("offset", [-1, 2**31, 2**40 + 5])
def test_numbers_of_any_size_and_numpys_are_taken_as_tensors_are(place, offset):
    draw = functools.partial(on(place), torch.zeros(8, 1000, device=place.device), seeds=2**64 - 1)
    wanted = draw(offsets=torch.tensor(offset, device=place.device), top_k=900, top_p=0.5).tokens
    assert torch.equal(draw(offsets=offset, top_k=np.int64(900), top_p=np.float32(0.5)).tokens, wanted)


def test_manual_seed_and_generators(place):
    draw = functools.partial(on(place), torch.zeros(8, 1000, device=place.device), top_p=0.9)
    runs, generator = [], torch.Generator(place.device)
    for _ in range(2):
        torch.manual_seed(5)
        generator.manual_seed(6)
        runs.append([draw(generator=source).tokens.tolist() for source in (None, None, generator, generator)])
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs[0]))) == 4


def test_a_replay_takes_new_numbers(place, planned):
    logits, seeds = tensor(ROW[None], place.device), torch.zeros(1, dtype=torch.int64, device=place.device)
    for step in range(12):
        request = {"temperature": step / 2, "top_k": 1 + step, "top_p": 1 - step / 20, "min_p": step / 50}
        got = on(place)(logits, **request, seeds=seeds, offsets=step)
        sampling.assert_kept(ROW[None], [request], *map(array, got))
        offsets = torch.tensor([step], device=place.device)
        assert (
            got.tokens == on(place)(logits, **parameters([request], place.device), seeds=seeds, offsets=offsets).tokens
        )
    assert len(planned) == 2 * (place.implementation == "cute")


def test_the_last_position_of_a_models_logits(place):
    logits, seeds = tensor(LOGITS, place.device).view(2, -1, len(ROW))[:, -1], torch.arange(4, device=place.device)[::2]
    draw = functools.partial(on(place), temperature=torch.tensor(3.0, device=place.device).half())
    assert torch.equal(draw(logits, seeds=seeds).tokens, draw(logits.contiguous(), seeds=seeds.int()).tokens)


def test_compile_vmap_and_autograd(place):
    torch.compiler.reset()
    logits, seeds = tensor(LOGITS, place.device).requires_grad_(), torch.arange(len(LOGITS), device=place.device)

    def draw(logits, seeds):
        return on(place)(logits, temperature=1.5, top_k=300, top_p=0.9, seeds=seeds)

    wanted, compiled = draw(logits, seeds), torch.compile(draw, fullgraph=True, backend="aot_eager")
    assert not wanted.logprobs.requires_grad
    assert torch.equal(compiled(logits, seeds).tokens, wanted.tokens)
    assert torch.equal(torch.vmap(draw)(logits, seeds).tokens, wanted.tokens)
    assert not torch.equal(compiled(logits, None).tokens, compiled(logits, None).tokens)


def test_a_graph_replays_with_new_parameters_and_new_randomness(gpu):
    gpu.needs(functools.partial(jk.sample, implementation="cute"), jax.random.key(0), LOGITS).or_skip()
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    requests, logits = list(REQUESTS.values()), tensor(LOGITS, "cuda")
    given, graph, generator = parameters(requests, "cuda"), torch.cuda.CUDAGraph(), torch.Generator("cuda")
    graph.register_generator_state(generator)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = [jkt.sample(logits, **given, generator=source, implementation="cute") for source in (None, generator)]
    drawn = []
    for step in range(100):
        if step % 50 == 0:
            torch.manual_seed(1)
            generator.manual_seed(2)
        requests = requests[1:] + requests[:1]
        for name, x in parameters(requests, "cuda").items():
            given[name].copy_(x)
        graph.replay()
        for got in results:
            sampling.assert_kept(LOGITS, requests, *map(array, got))
            drawn.append(tuple(got.tokens.tolist()))
    assert drawn[:100] == drawn[100:]
    assert len(set(drawn)) == 100


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a torch tensor, got list"),
        ({"temperature": float("nan")}, ValueError, "temperature must not be NaN"),
        ({"temperature": torch.ones(4, 1)}, ValueError, r"temperature must be a scalar, .* got \(4, 1\)"),
        ({"top_k": 0.9}, TypeError, "top_k must be an integer, got 0.9"),
        ({"top_p": "0.9"}, TypeError, "top_p must be a torch tensor, got str"),
        ({"min_p": torch.ones(4, device="meta")}, ValueError, "min_p must be on the device of logits"),
        ({"seeds": torch.ones(4)}, TypeError, "seeds must hold integers"),
        ({"seeds": torch.arange(3)}, ValueError, r"seeds must be a scalar, .* got \(3,\)"),
        ({"offsets": 3}, ValueError, "they need seeds"),
        ({"seeds": 3, "generator": torch.Generator()}, ValueError, "not both"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        jkt.sample(**{"logits": torch.zeros(4, 9)} | arguments)


def test_a_requests_tokens_do_not_depend_on_its_place(place):
    logits, seeds = torch.zeros(3, 8, 1000, device=place.device), torch.tensor([[5], [6], [7]], device=place.device)
    together, alone = (
        jkt.sample(logits[rows], seeds=seeds[rows], implementation=place.implementation).tokens
        for rows in (slice(None), slice(2, None))
    )
    assert torch.equal(together[2], alone[0])
    assert len(together.unique()) > 20
