"""Work that is done once for both halves of a guided batch, or once for a prompt."""

import functools
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import sdgraph
from sdgraph.runtime.passes.fuse_projections import fuse_time_projections
from sdgraph.runtime.passes.nodes import aten, find, info
from sdgraph.runtime.passes.share_halves import share_halves
from sdgraph.runtime.program import BoundGraph
from tests import doubles, oracle, reference
from tests.runtime.passes.test_passes import noise, rewritten

# Every side is 4, so that any two steps fit, and a step along the wrong axis has the right shape.
STEPS = [
    lambda x, other, w: functional.conv2d(x, w[..., :1, :1]),
    lambda x, other, w: functional.linear(x, w[0, 0], w[1, 1, 1]),
    lambda x, other, w: functional.group_norm(x, 2),
    lambda x, other, w: functional.layer_norm(x, (4,)),
    lambda x, other, w: functional.layer_norm(x, (4, 4, 4, 4)),
    lambda x, other, w: functional.scaled_dot_product_attention(x, x, x),
    lambda x, other, w: functional.scaled_dot_product_attention(x, other, other),
    lambda x, other, w: functional.conv2d(x, x[..., :1, :1]) / 4,
    lambda x, other, w: functional.silu(x) + x,
    lambda x, other, w: x + other,
    lambda x, other, w: x * other[0],
    lambda x, other, w: x + other[:1].expand(4, 4, 4, 4).sin(),
    lambda x, other, w: other + x.reshape(4, 64)[:, :4],
    lambda x, other, w: x + x.reshape(4, 64)[:, :4],
    lambda x, other, w: x.transpose(0, 2),
    lambda x, other, w: x.transpose(-1, 1),
    lambda x, other, w: x.permute(-4, 2, 3, 1),
    lambda x, other, w: x.permute(1, 0, 3, 2),
    lambda x, other, w: x.reshape(2, -1).sin().reshape(4, 4, 4, 4),
    lambda x, other, w: x.reshape(4, -1).cos().reshape(-1, 4, 4, 4),
    lambda x, other, w: torch.cat([x[:, 2:], x[:, :2]], 1),
    lambda x, other, w: torch.cat([x[1:], x[:1]]),
    lambda x, other, w: x.softmax(0),
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_sharing_halves_changes_no_result(steps):
    def network(x, other, weight):
        results = [torch.cat([x, x])]
        for step in steps:
            results.append(step(results[-1], other, weight))
        return results[-1] - results[len(results) // 2].flip(1)

    rewritten([share_halves], network, [noise(2, 4, 4, 4), noise(4, 4, 4, 4)], [noise(4, 4, 4, 4, layout="gaps") / 2])


@pytest.fixture
def lowered(monkeypatch):
    """Each stage that is lowered, by its name."""
    found, lower = {}, BoundGraph.__init__

    def keep(self, graph, weights, *rest):
        lower(self, graph, weights, *rest)
        found[weights.module.name] = graph

    monkeypatch.setattr(BoundGraph, "__init__", keep)
    return found


def test_a_guided_step_runs_one_half_until_the_prompt_comes_in(checkpoint, lowered, monkeypatch):
    doubles.install("cuda", monkeypatch)
    pipe = sdgraph.load(checkpoint("sd2-v"), reference.config("sd2-v"), device="cuda", precision="full", strict=True)
    case = reference.case("sd2-v", "ddim")
    reference.assert_same_pictures(pipe(**reference.options("sd2-v", case)), reference.pictures("sd2-v", case))
    graph = lowered["unet_step"].main.graph
    attention, convs = (
        [info(node).shape[0] for node in find(graph, target)]
        for target in (aten.scaled_dot_product_attention.default, aten.conv2d.default)
    )
    assert attention[0] == 1 and set(attention[1:]) == {2}
    assert convs[:3] == [1, 1, 1] and set(convs[3:]) == {2}


def test_the_time_embeddings_projections_become_one():
    def network(x, *weights):
        return functools.reduce(operator.add, (functional.linear(x, weight).sum(1) for weight in weights))

    calls = rewritten([fuse_time_projections], network, [noise(2, 6)], [noise(width, 6) for width in (3, 5, 7, 9)])
    assert calls.count(aten.linear.default) == 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_accelerate_projects_a_prompt_once_and_sees_every_edit_of_it(device, mode, checkpoint, lowered, monkeypatch):
    doubles.install("cuda", monkeypatch)
    fast, plain = (oracle.pipeline("sd2-v", checkpoint("sd2-v")) for _ in range(2))
    runner, runs = sdgraph.accelerate(fast, device=device, strict=True), []
    with mode():
        x, context = torch.randn(2, 4, 8, 8), torch.randn(2, 77, plain.unet.config.cross_attention_dim)

        def step(context):
            actual, wanted = (pipe.unet(x, torch.tensor(5), encoder_hidden_states=context)[0] for pipe in (fast, plain))
            torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=1e-4)

        step(context)
        prologue = lowered["unet_step"].prologue
        project = prologue.forward
        prologue.forward = lambda *arguments: runs.append(1) or project(*arguments)
        step(context), step(context), step(context.clone())
        count = len(runs)
        context.numpy()[1, 40:60] += 3  # no version counter moves
        step(context), step(context)
        assert count <= 1 and len(runs) == count + 1
    for pipe in (fast, plain):
        pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn2.to_v.weight.detach().mul_(5)
    with mode():
        step(context)
    assert len(prologue.graph.find_nodes(op="output")[0].args[0]) >= 8
    assert [stage["captures"] for stage in runner.report()["stages"]] == [1]
