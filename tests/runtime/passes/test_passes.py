"""Each pass against the plain operator, on odd sizes, strides and batches."""

import gc
import operator

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import sdgraph
from sdgraph.runtime.passes.fuse_projections import fuse_projections
from sdgraph.runtime.passes.hoist import hoist
from sdgraph.runtime.passes.nodes import Info, aten
from sdgraph.runtime.passes.plan import Plan
from sdgraph.runtime.passes.simplify import channels_last, deduplicate, simplify
from sdgraph.runtime.runner import engine_of
from sdgraph.runtime.targets.cpu.kernels import calibration, operators
from sdgraph.runtime.targets.cpu.passes import fusion, onednn, products
from sdgraph.runtime.targets.lazy import lazy_operators

NATIVE = [
    products.winograd,
    products.linear,
    products.patch_conv,
    products.attention,
    fusion.fuse_gates,
    fusion.norms,
    fusion.fuse_neighbours,
]
batches, flags, layouts = st.integers(1, 3), st.booleans(), st.sampled_from(["dense", "reversed", "gaps"])


def noise(*shape, layout="dense"):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    if layout == "reversed":
        return torch.randn(shape[::-1], generator=generator).permute(*range(len(shape))[::-1])
    if layout == "gaps":
        return torch.randn((*shape[:-1], 2 * shape[-1] + 1), generator=generator)[..., 1::2]
    return torch.randn(shape, generator=generator)


def traced(function, inputs, weights):
    with torch.no_grad():
        graph = make_fx(lambda *args: (function(*args),), pre_dispatch=True)(*inputs, *weights).graph
    for position, node in enumerate(graph.nodes):
        value = node.meta.get("val")
        node.meta = {"info": Info(tuple(value.shape), value.dtype)} if isinstance(value, torch.Tensor) else {}
        if node.op == "placeholder":
            node.meta |= {"input": position} if position < len(inputs) else {"weight": position - len(inputs)}
    graph.set_codegen(fx.graph.CodeGen())
    return graph


def rewritten(passes, function, inputs, weights=(), room=1 << 30):
    """Check the rewritten graph against float64, and return the operators that it calls."""
    graph, plan = traced(function, inputs, weights), Plan(room)
    for rewrite in (simplify, *passes):
        rewrite(graph, plan)
    (actual,) = fx.GraphModule(nn.Module(), graph)(*inputs, *weights)
    expected = function(*(t.double() if t.is_floating_point() else t for t in (*inputs, *weights)))
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= 3e-5 * max(expected.abs().max(), 1)
    return [node.target for node in graph.nodes if node.op == "call_function"]


@given(batches, st.integers(16, 41), st.integers(1, 37), st.integers(9, 45), st.integers(5, 31), flags, layouts)
@example(3, 17, 35, 70, 61, True, "dense")  # each thread takes chunks of its own
@example(2, 331, 323, 41, 38, True, "dense")  # the threads share several chunks
def test_winograd(kernels, batch, channels, outputs, height, width, biased, layout):
    weights = [noise(outputs, channels, 3, 3, layout=layout), *[noise(outputs, layout=layout)] * biased]
    x = noise(batch, channels, height, width, layout=layout)
    calls = rewritten([products.winograd], lambda x, *w: functional.conv2d(x, *w, padding=1), [x], weights)
    assert calls == [operators.pack_winograd, operators.winograd_conv]


@given(st.integers(2, 3), st.integers(181, 190), st.integers(5, 8), st.integers(5, 7), flags, layouts)
def test_winograd_with_small_tiles_on_small_maps(kernels, batch, channels, height, width, doubled, layout):
    def conv(x, weight, bias):
        x = functional.interpolate(x[..., :3, :4], scale_factor=2.0) if doubled else x
        return functional.conv2d(x, weight, bias, padding=1)

    x, weights = noise(batch, channels, height, width, layout=layout), [noise(183, channels, 3, 3), noise(183)]
    only_small_tiles_fit = 20 * 192 * channels * 4
    assert rewritten(NATIVE, conv, [x], weights, only_small_tiles_fit)[-1] is operators.winograd_conv


convolutions = given(
    batches, st.integers(1, 19), st.integers(1, 35), st.integers(5, 12), st.sampled_from([1, 2, 3, 5]),
    st.integers(1, 3), st.integers(0, 2), layouts,
)  # fmt: skip


def convolve(passes, batch, channels, outputs, height, side, stride, padding, layout):
    weights = [noise(outputs, channels, side, side), noise(outputs)]
    x = noise(batch, channels, height, 7, layout=layout)
    return rewritten(passes, lambda x, w, b: functional.conv2d(x, w, b, stride, padding), [x], weights)


@convolutions
def test_patch_conv(kernels, batch, channels, outputs, height, side, stride, padding, layout):
    calls = convolve([products.patch_conv], batch, channels, outputs, height, side, stride, padding, layout)
    assert calls == [operators.pack_linear, operators.patch_conv]


@convolutions
def test_onednn_and_channels_last_convolutions(batch, channels, outputs, height, side, stride, padding, layout):
    shape = (batch, channels, outputs, height, side, stride, padding, layout)
    assert convolve([onednn.onednn], *shape) == [onednn.pack_conv, onednn.packed_conv]
    assert convolve([channels_last], *shape) == [aten.contiguous.default, aten.conv2d.default]


@given(batches, st.integers(16, 150), st.sampled_from([1, 7, 64, 353, 801]), st.integers(1, 400), flags, layouts)
def test_linear(kernels, batch, rows, depth, outputs, biased, layout):
    weights = [noise(outputs, depth, layout=layout), *[noise(outputs)] * biased]
    x = noise(batch, rows, depth, layout=layout)
    assert rewritten([products.linear], functional.linear, [x], weights)[-1] is operators.linear
    assert rewritten([onednn.onednn], functional.linear, [x], weights)[-1] is onednn.packed_linear


@given(batches, batches, st.integers(8, 150), st.sampled_from([1, 5, 77, 193, 450]), st.integers(1, 45), layouts)
def test_attention(kernels, batch, heads, queries, keys, size, layout):
    q, k = noise(batch, heads, queries, size, layout=layout) * 3, noise(batch, heads, keys, size)
    v = noise(batch, keys, heads, size, layout=layout).transpose(1, 2)
    assert rewritten([products.attention], functional.scaled_dot_product_attention, [q, k, v]) == [operators.attention]


@given(batches, batches, st.integers(1, 11), st.sampled_from([(37,), (3, 5), (23, 31), (2, 3, 5)]), flags, layouts)
def test_norms(kernels, batch, groups, members, sides, affine, layout):
    x, weights = noise(batch, groups * members, *sides, layout=layout) + 20, [noise(groups * members)] * 2 * affine
    calls = rewritten([fusion.norms], lambda x, *w: functional.silu(functional.group_norm(x, groups, *w)), [x], weights)
    assert calls == [operators.group_affine, operators.apply_affine]
    calls = rewritten(
        [fusion.norms],
        lambda x, *w: functional.layer_norm(x, sides[-1:], *w),
        [x - 19],
        [noise(sides[-1])] * 2 * affine,
    )
    assert calls == [operators.layer_norm]


@given(batches, st.integers(8, 13), st.integers(9, 14), flags, layouts)
def test_a_residual_block_fuses_whole(kernels, batch, half_channels, side, doubled, layout):
    channels, final = 2 * half_channels, side << doubled

    def block(x, time, skip, weight, bias):
        x = functional.silu(functional.group_norm(x, 2, bias, bias))
        x = functional.interpolate(x, scale_factor=2.0) if doubled else x
        return skip + (functional.conv2d(x, weight, bias, padding=1) + time) / 1.0

    inputs = [noise(batch, channels, n, n, layout=layout) for n in (side, 1, final)]
    calls = rewritten(NATIVE, block, inputs, [noise(channels, channels, 3, 3), noise(channels)])
    assert set(calls) == {operators.group_affine, operators.pack_winograd, operators.winograd_conv}


@given(batches, st.integers(1, 140), st.sampled_from([5, 32, 96, 352]), layouts)
def test_geglu_fuses_where_its_halves_are_whole_panels(kernels, batch, rows, width, layout):
    def geglu(x, skip, weight, bias):
        value, gate = functional.linear(x, weight, bias).chunk(2, -1)
        return value * functional.gelu(gate) + skip

    inputs = [noise(batch, rows, 13, layout=layout), noise(batch, rows, width, layout=layout)]
    calls = rewritten(NATIVE, geglu, inputs, [noise(2 * width, 13), noise(2 * width)])
    assert (calls == [operators.pack_linear, operators.linear]) == (width != 5)


@given(batches, st.integers(4, 9), st.integers(5, 7), flags, layouts)
def test_a_feature_map_is_added_by_the_linear_layer_that_makes_the_other(kernels, batch, height, width, shared, layout):
    def leave_transformer(tokens, skip, weight):
        projected = functional.linear(tokens, weight).reshape(batch, height, width, 19).permute(0, 3, 1, 2)
        return (projected + skip) * projected if shared else skip + projected

    inputs = [noise(batch, height * width, 13), noise(batch, 19, height, width, layout=layout)]
    assert (aten.add.Tensor in rewritten(NATIVE, leave_transformer, inputs, [noise(19, 13)])) == shared


def test_a_value_that_is_used_twice_is_not_fused_away(kernels):
    def twice(x, weight):
        normed = functional.group_norm(x, 2)
        y = functional.conv2d(functional.silu(normed), weight, padding=1)
        return (y + normed) * y

    assert aten.add.Tensor in rewritten(NATIVE, twice, [noise(1, 16, 12, 12)], [noise(16, 16, 3, 3)])


def test_kernels_pass_nan_on(kernels):
    x = noise(1, 16, 12, 12)
    x[0, 3, 4, 5] = torch.nan
    weight = operators.pack_winograd(noise(16, 16, 3, 3), 4)
    assert operators.winograd_conv(x, weight, None, 16, torch.ones(1, 2, 16), True)[0, :, 4, 5].isnan().all()
    assert operators.attention(noise(1, 16, 12, 12), x, noise(1, 16, 12, 12), 1.0)[0, 3].isnan().all()
    assert operators.group_affine(x, 1, None, None, 1e-5).isnan().all()


def test_what_does_not_pay_is_left_alone(kernels):
    def conv(x, weight):
        return functional.conv2d(x, weight, padding=1)

    weight = noise(256, 256, 3, 3)
    assert rewritten([products.winograd], conv, [noise(2, 256, 4, 4)], [weight]) == [aten.conv2d.default]
    assert rewritten(NATIVE, conv, [noise(1, 256, 16, 16)], [weight], room=0) == [aten.conv2d.default]
    assert rewritten(NATIVE, conv, [noise(1, 256, 64, 64)], [weight], room=0)[-1] is operators.winograd_conv


@given(batches, st.integers(1, 9), st.integers(1, 9), flags, layouts)
def test_fuse_projections(batch, narrow, wide, biased, layout):
    def project(x, *w):
        return torch.cat([functional.linear(x, w[i], w[3 + i] if biased else None).sin() for i in range(3)], -1)

    widths = (narrow, wide, narrow + 1)
    weights = [noise(n, 7) for n in widths] + [noise(n) for n in widths]
    calls = rewritten([fuse_projections], project, [noise(batch, 5, 7, layout=layout)], weights)
    assert calls.count(aten.linear.default) == 1


@given(batches, st.integers(3, 11), flags, layouts)
def test_lazy_operators(batch, length, causal, layout):
    def function(x):
        pieces = [*x.chunk(3, 2), *x.split(2, 2), *x.split([1, length - 1], 2)]
        joined = torch.cat(pieces[::-1], 2) + x.unbind(2)[-1].unsqueeze(2)
        return functional.scaled_dot_product_attention(joined, joined, joined, is_causal=causal) + (x * 512).sin().sum(
            2, True
        )

    calls = rewritten([lazy_operators.lazy_operators], function, [noise(batch, 2, length, 5, layout=layout)])
    assert not {operator.getitem, aten.sin.default, aten.scaled_dot_product_attention.default} & set(calls)


@given(batches, layouts)
def test_simplify(batch, layout):
    def function(x):
        return functional.dropout(x.contiguous().view(batch, 15).to(x.dtype).clone(), 0.5, False) / 1 * 2

    assert rewritten([], function, [noise(batch, 3, 5, layout=layout)]) == [aten.reshape.default, aten.mul.Tensor]


@given(batches, layouts)
def test_deduplicate(batch, layout):
    calls = rewritten(
        [deduplicate], lambda x: (x.sin() + 1) * (x.sin() + 1) - (x.sin() + 2), [noise(batch, 5, layout=layout)]
    )
    assert (calls.count(aten.sin.default), calls.count(aten.add.Tensor)) == (1, 2)


@torch.no_grad()
def test_a_tape_follows_new_inputs_and_weights_and_gives_away_its_results():
    layer, runner = nn.Linear(7, 9).eval(), sdgraph.GraphRunner("cpu", strict=True)

    def function(x, y):
        values, indices = layer(x.transpose(0, 1)).sort(-1)
        return functional.pad(values, (1, 0)).std(0), layer(y.expand(3, 7)), indices, x[0]

    wrapped, pairs = runner.wrap(function), []
    for seed in range(4):
        layer.weight.mul_(-1.5 if seed == 2 else 1)
        inputs = noise(5, 3, 7, layout="gaps").roll(seed, 0), noise(7) + seed
        pairs.append((wrapped(*inputs), function(*inputs)))
    torch.testing.assert_close(*zip(*pairs, strict=True))
    (stage,) = runner.report()["stages"]
    assert (stage["taped"], stage["captures"], stage["replays"]) == (True, 1, 3)


@pytest.mark.parametrize("room, constants, per_call", [(1 << 20, "exp", 2), (0, "placeholder", 3)])
def test_hoist_splits_by_how_often_values_change(room, constants, per_call):
    context, x, weight = noise(200, 200), noise(200, 200), noise(200, 200)
    graph = traced(lambda context, x, w: context.sin().cos() * x + w.exp(), [context, x], [weight])
    parts = hoist(graph, Plan(room), [0])
    assert [node.op if room == 0 else node.name for node in parts.constants] == [constants]
    constant = weight.exp() if room else weight
    invariant = fx.GraphModule(nn.Module(), parts.prologue)(constant, context)
    assert torch.equal(invariant[0], context.sin().cos())
    assert torch.equal(
        fx.GraphModule(nn.Module(), parts.main)(constant, *invariant, x)[0], invariant[0] * x + weight.exp()
    )
    assert sum(node.op == "call_function" for node in parts.main.nodes) == per_call


def run_conv(sizes=(16,)):
    module, runner = nn.Conv2d(64, 64, 3, padding=1).eval(), sdgraph.GraphRunner("cpu", strict=True)
    wrapped = runner.wrap(module)
    with torch.no_grad():
        for size in sizes:
            x = noise(1, 64, size, size)
            torch.testing.assert_close(wrapped(x), module(x), atol=1e-4, rtol=0)
    gc.collect()
    return runner.report()["packed_bytes"] / module.weight.nbytes


def test_packed_weights_are_shared_by_shapes_and_bounded(monkeypatch):
    assert run_conv((16, 20)) == 4  # Winograd's, once
    monkeypatch.setenv("SDGRAPH_PACKED_MB", "0")
    assert run_conv() == 0


def test_without_a_compiler_onednn_takes_over(monkeypatch):
    monkeypatch.setenv("CC", "/nonexistent")
    assert run_conv() == 1


def test_kernels_stay_off_where_torch_is_much_faster(monkeypatch):
    monkeypatch.setattr(calibration, "relative_speed", lambda library: 0.2)
    assert run_conv() == 1


@pytest.mark.parametrize(("beta", "axis", "is_attention"), [(0, -1, True), (1, -1, False), (0, 1, False)])
def test_attention_that_is_spelled_out_becomes_one_operator(beta, axis, is_attention):
    def function(q, k, v):
        return torch.bmm(torch.baddbmm(torch.ones(1, 1, 1), q, k.mT, beta=beta, alpha=0.3).softmax(axis), v)

    runner, inputs = sdgraph.GraphRunner("cpu", strict=True), [noise(3, rows, 16) for rows in (40, 24, 24)]
    fast = runner.wrap(function)
    torch.testing.assert_close(fast(*inputs), function(*inputs))
    (capture,) = engine_of(runner).programs.live()
    assert ("attention" in capture.program.bound.main.code) == is_attention


@pytest.mark.parametrize(("rank", "is_split"), [(2, True), (16, False)])
def test_loras_that_are_added_to_a_weight_on_every_call_become_side_paths(rank, is_split):
    weight, bias, factors = noise(48, 32), noise(48), [(noise(48, rank), noise(rank, 32)) for _ in range(2)]

    def function(x, strength):
        merged = weight.clone()
        for up, down in factors:
            merged += (strength * torch.mm(up, down).reshape(weight.shape)).type(weight.dtype)
        return functional.linear(x, merged, bias)

    runner, x = sdgraph.GraphRunner("cpu", strict=True), noise(2, 5, 32)
    fast = runner.wrap(function)
    for strength in (0.5, -1.25):
        torch.testing.assert_close(fast(x, strength), function(x, strength), atol=1e-4, rtol=1e-5)
    (capture,) = engine_of(runner).programs.live()
    assert (capture.program.bound.main.code.count("linear") >= 5) == is_split
