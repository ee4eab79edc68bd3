"""Functions as activations and gatings, in torch."""

import copy
import functools
import pickle

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import jax_kernels as jk
import jax_kernels.torch as jkt
from tests.ops.test_functions import ARGUMENTS
from tests.support import data, double, functions, oracle, random_functions
from tests.support.functions import KINDS
from tests.support.layers import routing
from tests.torch.tensors import array, tensor

NN = [
    *(
        "relu",
        "relu6",
        "sigmoid",
        "softplus",
        "softsign",
        "silu",
        "logsigmoid",
        "leaky_relu",
        "hardsigmoid",
        "hardswish",
    ),
    *("hardtanh", "elu", "celu", "selu", "gelu", "mish", "tanh", "tanhshrink", "softshrink", "hardshrink"),
]
FUNCTIONS = {name: getattr(functional, name) for name in NN} | {
    "threshold": lambda x: functional.threshold(x, 0.5, -3.0),
    "a module": torch.nn.GELU("tanh"),
    "in place": torch.nn.Sequential(torch.nn.Hardswish(inplace=True), torch.nn.ReLU(inplace=True)),
    "tensors of constants": lambda x: torch.where(x > 1, torch.full_like(x, 2), x * torch.tensor(3) + x.new_ones(())),
    "casts": lambda x: (x.float() * (x > 0).to(x.dtype)).double().type_as(x),
    "powers": lambda x: x.square() + 2 ** x.clamp(-9, 9) + (1 + x.abs()) ** -0.5 + (2 + x.abs()).log2(),
    "no dropout": torch.nn.Dropout().eval(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_torchs_functions_and_their_own_derivatives(name):
    function, x = FUNCTIONS[name], torch.tensor(ARGUMENTS, dtype=torch.float32, requires_grad=True)
    ours, theirs = jkt.linear(x, torch.eye(64), activation=function), function(x.clone())
    torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=1e-6)
    gradients = (torch.autograd.grad(out.sum(), x) for out in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("seed", range(random_functions.COUNT))
def test_random_functions_and_their_gradients(place, seed):
    x, g = (data.normal((130, 128), "bfloat16", seed=seed + i) for i in range(2))
    leaf, identity = tensor(x, place.device).requires_grad_(), torch.eye(128, device=place.device).bfloat16()
    gating = random_functions.random_function(seed, torch)
    out = jkt.gated_matmul(
        leaf, *identity.chunk(2), gating=gating, transpose_w=True, implementation=place.implementation
    )
    (gradient,) = torch.autograd.grad(out, leaf, tensor(g[:, :64], place.device))
    in_jax = random_functions.random_function(seed, random_functions.JAX)
    value, gradients = functions.value_and_gradients(in_jax, np.split(x, 2, 1), g[:, :64])
    for got, wanted in zip((out, gradient), (value, np.concatenate(gradients, 1)), strict=True):
        np.testing.assert_allclose(oracle.wide(array(got)), wanted, rtol=2**-8, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_elementwise_alone(device, dtype):
    x = torch.linspace(-9, 9, 8 * 1001, device=device).to(dtype).view(-1, 8).requires_grad_()
    ours, theirs = jkt.elementwise(functional.mish)(x), functional.mish(x)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, x, x.detach())] for out in (ours, theirs)))


def test_a_functions_backward_pass_is_one_launch(on_double):
    x, w = torch.ones(8, 16, dtype=torch.bfloat16, requires_grad=True), torch.ones(16, 16, dtype=torch.bfloat16)
    jkt.linear(x, w, activation=functional.mish, implementation="cute").sum().backward()
    assert [name for name, *_ in double.launches] == ["gemm", "gemm", "activation", "gemm"]


@pytest.mark.parametrize("name", ["gpt_oss", "openai_privacy_filter", "deepseek_v4", "nemotron_h"])
@pytest.mark.parametrize("tokens", [2, 150])
def test_each_kind_of_expert(place, name, tokens):
    kind, arrays = KINDS[name], functions.layer(KINDS[name], routing(tokens, 3, 6) - 1, 5)
    tensors = {key: tensor(x, place.device) for key, x in arrays.items()} | {
        "experts": tensor(arrays["experts"], place.device).long()
    }
    keywords = {key: jkt.elementwise(x) if callable(x) else x for key, x in kind.keywords(functional).items()}
    moe = functools.partial(jkt.moe, **tensors, **keywords, implementation=place.implementation)
    floats = {key: x.requires_grad_() for key, x in tensors.items() if key != "experts"}
    wanted = functions.exact(kind, arrays, arrays["x"], passes_at_limit=True)
    for _ in range(3):  # The later calls are replays.
        gradients = torch.autograd.grad(moe(), list(floats.values()), tensors["x"].detach())
        with torch.no_grad():
            out = moe(out_dtype=torch.float32)
        assert out.dtype == torch.float32
        functions.assert_near({"out": array(out), **dict(zip(floats, map(array, gradients), strict=True))}, wanted)


def experts_of(family):
    transformers = pytest.importorskip("transformers")
    models, sizes = transformers.models, {"hidden_size": 64, "num_experts_per_tok": 3}
    if family == "gpt_oss":
        config = transformers.GptOssConfig(**sizes, intermediate_size=48, num_local_experts=6)
        experts = models.gpt_oss.modeling_gpt_oss.GptOssExperts(config)
    elif family == "deepseek_v4":
        config = transformers.DeepseekV4Config(**sizes, moe_intermediate_size=48, n_routed_experts=6)
        experts = models.deepseek_v4.modeling_deepseek_v4.DeepseekV4Experts(config)
    else:
        config = transformers.NemotronHConfig(**sizes, moe_intermediate_size=48, n_routed_experts=6)
        experts = models.nemotron_h.modeling_nemotron_h.NemotronHExperts(config)
    config._experts_implementation = "eager"
    for seed, parameter in enumerate(experts.parameters()):
        parameter.data = tensor(data.normal(parameter.shape, seed=seed))
    return experts


def our_experts(family, own, *routed, **options):
    if family == "gpt_oss":

        def gating(gate, up):
            gate = gate.clamp(max=own.limit)
            return gate * torch.sigmoid(own.alpha * gate) * (up.clamp(-own.limit, own.limit) + 1)

        options |= {"layout": "interleaved", "b_in": own.gate_up_proj_bias, "b_out": own.down_proj_bias}
        return jkt.moe(*routed, own.gate_up_proj, own.down_proj, gating=gating, **options)
    if family == "deepseek_v4":

        def gating(gate, up):
            return own.act_fn(gate.clamp(max=own.limit)) * up.clamp(-own.limit, own.limit)

        return jkt.moe(*routed, own.gate_up_proj, own.down_proj, gating=gating, transpose_w=True, **options)
    options |= {"layout": "ungated", "transpose_w": True}
    return jkt.moe(*routed, own.up_proj, own.down_proj, activation=own.act_fn, **options)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4", "nemotron_h"])
def test_it_stands_in_for_transformers_own_experts(place, family):
    """The pre-activations have a deviation of 8, so a third of them reach a clamp."""
    dtype, tolerance = (torch.float32, 1e-5) if place.implementation == "xla" else (torch.bfloat16, 0.06)
    own = experts_of(family).to(place.device, dtype)
    x, weights = (
        tensor(data.normal(shape), place.device).to(dtype).requires_grad_() for shape in [(200, 64), (200, 3)]
    )
    experts = tensor(data.normal((200, 6)), place.device).topk(3).indices

    def with_gradients(out):
        return out, *torch.autograd.grad(out, [x, weights, *own.parameters()], x.detach())

    ours = with_gradients(our_experts(family, own, x, experts, weights, implementation=place.implementation))
    for got, theirs in zip(ours, with_gradients(own(x, experts, weights)), strict=True):
        assert oracle.error(array(got), oracle.wide(array(theirs))) < tolerance


class _ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return -2 * g


def _straight_through(x):
    with torch.no_grad():
        step = x.round() - x
    return x + step


def _in_place(x):
    x = x + 0
    x.mul_(3)
    return x


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("function", "value", "slope"),
    [
        (lambda x: _ReversedGradient.apply(x), 1.75, -2),
        (_straight_through, 2, 1),
        (_in_place, 5.25, 3),
        (torch.round, 2, 0),
    ],
)
def test_custom_derivatives_are_kept(compiled, function, value, slope):
    def layer(x):
        return jkt.matmul(x, torch.eye(1), activation=function)

    torch.compiler.reset()
    x = torch.tensor([1.75], requires_grad=True)
    out = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert (out.item(), torch.autograd.grad(out, x)[0].item()) == (value, slope)


def test_forward_mode_keeps_a_custom_derivative_beside_a_parameter():
    w = torch.ones(1, 1, requires_grad=True)
    with torch.autograd.forward_ad.dual_level():
        x = torch.autograd.forward_ad.make_dual(torch.tensor([1.75]), torch.ones(1))
        out = jkt.gated_matmul(x, w, w, gating=lambda gate, up: _straight_through(gate))
        assert torch.autograd.forward_ad.unpack_dual(out).tangent == 1


class _Clamped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.limit, self.activation = 2.0, torch.nn.ReLU()
        self.w = torch.nn.Parameter(torch.ones(1, 1))
        self.frozen = jkt.elementwise(self.gating)

    def gating(self, gate, up):
        return self.activation(gate).clamp(max=self.limit) * up

    def forward(self, x):
        gatings = self.gating, lambda gate, up: gate.clamp(max=self.limit) * up, self.frozen
        return torch.cat([jkt.gated_matmul(x, self.w, self.w, gating=gating) for gating in gatings])


@pytest.mark.parametrize("options", [None, {}, {"dynamic": True}])
def test_a_bare_function_follows_a_changed_constant_and_an_elementwise_does_not(options):
    torch.compiler.reset()
    module = _Clamped()
    call = module if options is None else torch.compile(module, fullgraph=True, backend="aot_eager", **options)
    for limit in (2.0, 3.0, 4.0, 2.0):
        module.limit = limit
        assert call(torch.tensor([5.0])).tolist() == [5 * limit, 5 * limit, 10]


def test_a_compiled_program_has_only_the_fused_op():
    graphs = []

    def keep(graph, inputs):
        graphs.append({str(node.target) for node in graph.graph.nodes if node.op == "call_function"})
        return graph

    torch.compiler.reset()
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    layer = torch.compile(lambda x: jkt.matmul(x, x, activation=functional.mish), fullgraph=True, backend=backend)
    torch.testing.assert_close(layer(torch.eye(2)), functional.mish(torch.eye(2)))
    assert graphs == [{"jax_kernels.matmul.default"}]


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    program = torch.export.export(_Clamped(), (torch.tensor([5.0]),), strict=strict)
    assert program.module()(torch.tensor([3.0])).tolist() == [6, 6, 6]


def test_an_elementwise_can_be_copied_and_pickled():
    frozen = _Clamped().frozen
    assert copy.deepcopy(frozen) == pickle.loads(pickle.dumps(frozen)) == frozen


def test_both_front_ends_give_a_function_one_forward_kernel():
    kind, types = KINDS["gpt_oss"], functions.layer(KINDS["gpt_oss"], routing(64, 2, 4), 4)
    in_jax = jk.explain(lambda arrays: jk.moe(**arrays, **kind.keywords(jax.nn)), types, target="h100")
    tensors = {name: tensor(x) for name, x in types.items()}
    in_torch = jkt.explain(lambda: jkt.moe(**tensors, **kind.keywords(functional)), target="h100")
    assert [x.launch.spec for x in in_jax.choices()] == [x.launch.spec for x in in_torch.choices()] != []


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_callers_modes_do_not_reach_the_tracing(context):
    with context():
        traced = jkt.elementwise(functional.softplus)
    assert traced == jkt.elementwise(functional.softplus)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (torch.sin, "its step sin"),
        (lambda x: x.bfloat16().float(), "its step to_copy in bfloat16"),
        (torch.nn.PReLU(), "a tensor that it closes over"),
    ],
)
def test_a_step_that_cannot_be_compiled_gives_the_right_result_and_a_warning(compiled, function, words):
    def layer(x):
        experts, weights, w = torch.zeros(3, 1, dtype=int), torch.ones(3, 1), torch.eye(4)[None]
        return jkt.moe(x, experts, weights, w, w, activation=function, layout="ungated") + jkt.linear(
            x, w[0], activation=function
        )

    torch.compiler.reset()
    x = tensor(data.normal((3, 4))).requires_grad_()
    with pytest.warns(jk.FallbackWarning, match=words):
        out = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    leaves = [x, *getattr(function, "parameters", list)()]
    torch.testing.assert_close(*([each, *torch.autograd.grad(each.sum(), leaves)] for each in (out, 2 * function(x))))


def test_dropout_is_not_taken_for_a_constant():
    with pytest.warns(jk.FallbackWarning):
        out = jkt.matmul(torch.ones(1000, 1), torch.ones(1, 1), activation=torch.nn.Dropout(0.01))
    assert 0 < (out == 0).sum() < 50


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(-1),
        lambda x: functional.rms_norm(x, x.shape[-1:]),
        lambda x: x.flip(0),
        lambda x: x.sin().cumsum(-1),
        lambda x: x - x[0],
        lambda x: x.T.reshape(x.shape),
        lambda x: x.sort().values,
        lambda x: x.roll(1),
        lambda x: x / x.max(),
        lambda x: x.tril(),
        lambda x: x[torch.tensor([1, 0])],
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.tensor(1.0),
    ],
)
def test_a_function_that_mixes_entries_is_refused(function):
    with pytest.raises(ValueError, match="activation must work entry by entry"):
        jkt.matmul(torch.eye(3), torch.eye(3), activation=function)


def test_a_function_that_breaks_the_graph_gives_the_right_result():
    def broken(x):
        x = x.clamp(max=1)
        torch._dynamo.graph_break()
        return 2 * x

    torch.compiler.reset()
    layer = torch.compile(lambda x: jkt.matmul(x, torch.eye(2), activation=broken), backend="aot_eager")
    with pytest.warns(jk.FallbackWarning, match="a step that torch.compile cannot trace"):
        assert layer(torch.tensor([0.25, 3.0])).tolist() == [0.5, 2]
