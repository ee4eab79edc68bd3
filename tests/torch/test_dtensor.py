"""Every operation on DTensors, in two processes."""

import functools

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._pytree import tree_map_only

import jax_kernels.torch as jkt
from tests.support import losses, processes
from tests.support.operations import OPERATIONS, assert_same
from tests.torch.tensors import CALLS, tensor
from tests.torch.test_operations import arrays, torch_loss


def results_and_gradients(name, inputs):
    out = CALLS[name](*inputs)
    whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in (out if isinstance(out, tuple) else [out])]
    gradients = torch.autograd.grad(torch_loss(whole[0]), [x for x in inputs if x.requires_grad])
    return arrays([*whole, *(x.full_tensor() if hasattr(x, "full_tensor") else x for x in gradients)])


def along(mesh, axis, x):
    return distribute_tensor(x, mesh, [Shard(axis) if x.shape[axis] > 1 else Replicate()])


def check_everything(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for name, op in ((name, OPERATIONS[name]) for name in CALLS):
        inputs = [tensor(x).requires_grad_(i in op.floats) for i, x in enumerate(op.make())]
        wanted = results_and_gradients(name, inputs)
        by_rows = [Shard(0) if i in op.by_rows else Replicate() for i in range(len(inputs))]
        for placements in (by_rows, [Shard(x.ndim - 1) if x.ndim else Replicate() for x in inputs]):
            placed = [distribute_tensor(x.detach(), mesh, [p]) for x, p in zip(inputs, placements, strict=True)]
            with CommDebugMode() as collectives:
                CALLS[name](*placed)
            assert collectives.get_total_counts() == 0 or placements is not by_rows or not op.is_separable, name
            assert_same(results_and_gradients(name, [x.requires_grad_(x.is_floating_point()) for x in placed]), wanted)

    x = torch.arange(64.0).view(8, 8) * torch.tensor([1, -1.5]).repeat_interleave(4)
    a, b = distribute_tensor(x, mesh, [Shard(1)]), distribute_tensor(x.abs(), mesh, [Shard(0)])
    assert jkt.matmul(a, b).placements == (Partial(),)
    assert torch.equal(jkt.matmul(a, b, activation="relu").full_tensor(), (x @ x.abs()).relu())
    for dtype, block, axis in ((torch.int8, (1, None), 0), (torch.int8, (1, None), 1), (torch.int4, (1, 32), 0)):
        w, tokens = jkt.quantize(x.repeat(1, 8), dtype, block=block), x.repeat(1, 8) / 64
        placed = tree_map_only(torch.Tensor, functools.partial(along, mesh, axis), w)
        out = jkt.matmul(distribute_tensor(tokens, mesh, [Replicate()]), placed, transpose_b=True)
        torch.testing.assert_close(out.full_tensor(), tokens @ w.dequantize().T)
    head = [tensor(each) for each in losses.head()[:3]]
    placed = [
        distribute_tensor(each, mesh, [p]) for each, p in zip(head, (Shard(0), Replicate(), Shard(0)), strict=True)
    ]
    means = [
        jkt.linear_cross_entropy(x.requires_grad_(), w.requires_grad_(), labels) for x, w, labels in (placed, head)
    ]
    got, wanted = ([mean, *torch.autograd.grad(mean, own[:2])] for mean, own in zip(means, (placed, head), strict=True))
    assert_same(arrays([each.full_tensor() for each in got]), arrays(wanted))
    seeds, request = torch.arange(8), {"temperature": 50.0, "top_p": 0.9}
    for placement in (Shard(0), Shard(1)):
        logits, own = distribute_tensor(x, mesh, [placement]), distribute_tensor(seeds, mesh, [Shard(0)])
        with CommDebugMode() as collectives:
            drawn, greedy = jkt.sample(logits, seeds=own, **request), jkt.sample(logits, top_k=1)
        assert collectives.get_total_counts() == 0 or placement == Shard(1)
        assert torch.equal(drawn.tokens.full_tensor(), jkt.sample(x, seeds=seeds, **request).tokens)
        assert torch.equal(greedy.tokens.full_tensor(), x.argmax(-1))
    torch.distributed.destroy_process_group()


def test_any_placement_gives_the_same_results_and_gradients(tmp_path):
    code = (
        "import sys; from tests.torch.test_dtensor import *; check_everything(int(sys.argv[1]), sys.argv[2]); print(1)"
    )
    ranks = [processes.start(code, rank, tmp_path / "store", JAX_PLATFORMS="cpu") for rank in range(2)]
    assert [processes.finish(rank).splitlines()[-1] for rank in ranks] == ["1", "1"]
