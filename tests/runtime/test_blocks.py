"""Capture by block, on a small transformer whose Python between and inside the blocks each test chooses."""

import copy
import logging
import threading
import types

import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import HookRegistry, ModelHook, apply_group_offloading
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import sdgraph
from sdgraph.runtime.blocks import finding
from tests import doubles
from tests.doubles.offloading import simulate_card

WIDTH, DEPTH = 64, 4


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(functional.gelu(self.up(x)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, prompt):
        parts = self.qkv(torch.cat([prompt, x], 1)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)[:, prompt.shape[1] :]


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.layer_idx, self.norm, self.attention, self.ff = index, nn.LayerNorm(WIDTH), Attention(), FeedForward()

    def forward(self, x, prompt):
        x = x + self.attention(self.norm(x), prompt)
        return x + self.ff(self.norm(x))


class Transformer(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.layers, self.out = nn.ModuleList(map(layer, range(DEPTH))), nn.Linear(WIDTH, 4)

    def forward(self, x, prompt):
        for layer in self.layers:
            x = layer(x, prompt)
        return self.out(x)


class Branching(Transformer):
    def forward(self, x, prompt):
        return super().forward(x * 2 if x.sum().item() > 0 else x, prompt)


def inputs(device="cpu", tokens=5):
    return torch.randn(2, 12, WIDTH).to(device), torch.randn(2, tokens, WIDTH).to(device)


def call_both(fast, twin, times=3, tolerance=1e-4, **options):
    for _ in range(times):
        arguments = inputs(**options)
        torch.testing.assert_close(fast(*arguments).cpu(), twin(*arguments).cpu(), rtol=tolerance, atol=tolerance)


def wrapped(model, device="cpu", backend="auto", **options):
    runner = sdgraph.GraphRunner(device, backend, **{"strict": True} | options)
    return runner, runner.wrap(model.eval()), copy.deepcopy(model)


def stage_of(runner):
    (stage,) = runner.report()["stages"]
    return stage


def rows(runner):
    return {(row["class"], row["backend"]): (row["count"], row["replays"]) for row in stage_of(runner)["blocks"]}


BACKENDS = [
    ("cpu", "fx"),
    ("cpu", "compile:aot_eager"),
    ("lazy", "lazy"),
    ("cuda", "cuda"),
    ("cuda", "compile"),
    ("xpu", "xpu"),
    ("hpu", "hpu"),
    ("hpu-eager", "compile:hpu_backend"),
    ("tt", "tt"),
]


@pytest.mark.parametrize(("double", "backend"), BACKENDS)
def test_one_trace_serves_every_block_on_every_backend(double, backend, traces, monkeypatch):
    card = doubles.install(double, monkeypatch) if double in doubles.NAMES else None
    runner, fast, twin = wrapped(Branching(), doubles.device_of(double), backend)
    call_both(fast, twin, 4)
    stage = stage_of(runner)
    assert traces.count("Layer") == 1 and rows(runner) == {("Layer", backend): (DEPTH, 2 * DEPTH)}
    assert (stage["backend"], stage["captures"], stage["replays"], stage["eager_calls"]) == (backend, 1, 2, 1)
    assert 0.99 < stage["captured_share"] < 1 and "item" in stage["by_block_because"]
    if double == "cuda":
        assert card.count("capture") == DEPTH and card.count("compile inductor") == (backend == "compile")


def test_the_modules_objects_are_as_they_were_after_a_call_and_after_an_error():
    runner, fast, twin = wrapped(model := Branching())
    call_both(fast, twin)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fast(inputs()[0], torch.randn(3, 5, WIDTH))
    assert [list(vars(module)) for module in model.modules()] == [list(vars(module)) for module in twin.modules()]


def test_a_deep_transformer_starts_by_block_and_a_convolutional_network_does_not(traces, monkeypatch):
    monkeypatch.setattr(finding, "_DEEP_BLOCKS", DEPTH)
    monkeypatch.setattr(finding, "_DEEP_PARAMETERS", 1000)
    runner, fast, twin = wrapped(Transformer())
    call_both(fast, twin)
    assert traces == ["Layer"] and stage_of(runner)["eager_calls"] == 0
    runner, fast, _ = wrapped(
        nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 4, 3)) for _ in range(DEPTH)))
    )
    fast(torch.randn(1, 4, 20, 20))
    assert (stage_of(runner)["blocks"], stage_of(runner)["captured_share"]) == ([], 1)


CHANGES = {
    "a weight's values": lambda layer: layer.ff.up.weight.data.mul_(-2),
    "a weight": lambda layer: setattr(layer.ff.up, "weight", nn.Parameter(torch.ones(4 * WIDTH, WIDTH) / WIDTH)),
    "a float": lambda layer: setattr(layer.norm, "eps", 3.0),
    "a submodule": lambda layer: setattr(layer, "ff", nn.Tanh()),
    "a hook": lambda layer: layer.register_forward_hook(lambda module, given, result: result / 2),
    "an inner hook": lambda layer: layer.ff.register_forward_hook(lambda module, given, result: -result),
    "forward": lambda layer: setattr(layer, "forward", lambda x, prompt: x.cos()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_one_block_is_followed(change):
    runner, fast, twin = wrapped(model := Branching())
    call_both(fast, twin)
    for one in (model, twin):
        CHANGES[change](one.layers[2])
    call_both(fast, twin, 4)
    assert stage_of(runner)["captured_share"] > 0.99 and stage_of(runner)["replays"] >= 3


def test_a_block_that_reads_its_own_number_gets_its_own_graph():
    class Numbered(Layer):
        def forward(self, x, prompt):
            return super().forward(x, prompt) * [1, -1, 2, 0.5][self.layer_idx] + self.layer_idx

    runner, fast, twin = wrapped(Branching(Numbered))
    call_both(fast, twin)
    assert rows(runner) == {("Numbered", "fx"): (DEPTH, DEPTH)}


def test_a_block_that_fails_is_eager_alone_with_one_logged_cause(caplog):
    class Counting(Layer):
        calls = 0

        def forward(self, x, prompt):
            self.calls += 1
            return super().forward(x, prompt)

    runner, fast, twin = wrapped(model := Branching(lambda n: (Counting if n % 2 else Layer)(n)), strict=False)
    call_both(fast, twin, 8)
    (fallback,) = runner.report()["fallbacks"]
    assert fallback["shape"] == "Counting" and "calls" in fallback["error"]
    assert sum(record.levelno >= logging.WARNING for record in caplog.records) == 1
    assert model.layers[1].calls == model.layers[3].calls == 8
    assert {name: count for (name, backend), (count, _) in rows(runner).items() if backend == "fx"} == {
        "Layer": 2,
        "Attention": 2,
        "FeedForward": 2,
    }
    _, fast, twin = wrapped(model)
    with pytest.raises(sdgraph.CaptureError, match="calls"):
        call_both(fast, twin, 8)


def test_a_backend_that_fails_is_tried_for_one_block_only(monkeypatch):
    card = doubles.install("cuda", monkeypatch)
    card.fail("compile", times=None)
    runner, fast, twin = wrapped(Branching(), "cuda", "compile", strict=False)
    call_both(fast, twin)
    assert [(entry["from"], entry["to"]) for entry in runner.report()["fallbacks"]] == [("compile", "cuda")]
    assert rows(runner) == {("Layer", "cuda"): (DEPTH, DEPTH)}


class EveryOtherCall(ModelHook):
    """A step cache."""

    _is_stateful = True
    calls = 0

    def new_forward(self, module, *args):
        self.calls += 1
        if self.calls % 2:
            self.kept = self.fn_ref.original_forward(*args)
        return self.kept


@pytest.mark.parametrize("inside", [False, True])
def test_a_step_cache_skips_what_it_would_have_and_can_be_removed(inside):
    runner, fast, twin = wrapped(model := Transformer())
    for layer in (*model.layers, *twin.layers):
        HookRegistry.check_if_exists_or_initialize(layer.ff if inside else layer).register_hook(
            EveryOtherCall(), "cache"
        )
    call_both(fast, twin, 5)
    expected = {"FeedForward": 2 * DEPTH, "Attention": 4 * DEPTH} if inside else {"Layer": 2 * DEPTH}
    assert {name: replays for (name, _), (_, replays) in rows(runner).items()} == expected
    for one in (model, twin):
        HookRegistry.check_if_exists_or_initialize(one).remove_hook("cache")
    call_both(fast, twin, 2)
    assert stage_of(runner)["captured_share"] == 1


def offload_by_hand(model, device, folder):
    def swap(layer, arguments):
        for linear in (layer.ff.up, layer.ff.down):
            linear.weight = nn.Parameter(linear.weight.clone())

    for layer in model.layers:
        layer.register_forward_pre_hook(swap)


OFFLOADING = {
    "sequential": lambda model, device, folder: cpu_offload(model, device),
    "group": lambda model, device, folder: apply_group_offloading(model, device, num_blocks_per_group=2),
    "leaf": lambda model, device, folder: apply_group_offloading(model, device, offload_type="leaf_level"),
    "disk": lambda model, device, folder: apply_group_offloading(
        model, device, num_blocks_per_group=1, offload_to_disk_path=str(folder)
    ),
    "by hand": offload_by_hand,
}


def check_offloading(kind, device, folder):
    runner = sdgraph.GraphRunner(device, strict=True)
    twin = copy.deepcopy(model := Transformer().eval()).to(runner.device)
    OFFLOADING[kind](model, runner.device, folder)
    fast = runner.wrap(model)
    call_both(fast, twin, 8 if kind == "by hand" else 1, device=runner.device)
    before = stage_of(runner)
    call_both(fast, twin, device=runner.device)
    stage = stage_of(runner)
    assert (stage["captures"], stage["replays"]) == (before["captures"], before["replays"] + 3)
    assert stage["captured_share"] > 0.9 and stage.get("recorded") is (None if device == "cpu" else False)


@pytest.mark.parametrize("kind", OFFLOADING)
def test_offloading_captures_once(kind, tmp_path):
    check_offloading(kind, "cpu", tmp_path)


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["sequential", "group", "leaf"])
def test_offloading_captures_once_on_a_card_and_leaves_no_weight_there(kind, tmp_path, monkeypatch):
    card = simulate_card(monkeypatch)
    check_offloading(kind, "cuda", tmp_path)
    assert card.count("capture") == 0  # a recording would hold a copy of the weights


def test_prompts_of_any_length_need_no_further_trace(traces):
    runner, fast, twin = wrapped(Transformer())
    for tokens in (5, 9, 2, 33, 12, 64):
        call_both(fast, twin, 2, tokens=tokens)
    stages = runner.report()["stages"]
    assert traces == ["Transformer", "Layer"] and [stage["captures"] for stage in stages] == [1, 1, 0, 0, 0, 0]
    assert {(stage["graph"], stage["check"], stage["eager_calls"]) for stage in stages[2:]} == {
        ("resized", "passed", 0)
    }


def test_a_branch_on_a_length_is_traced_for_each_side(traces):
    class ByLength(Layer):
        def forward(self, x, prompt):
            return super().forward(x, prompt) * (2 if prompt.shape[1] > 10 else 1 / prompt.shape[1])

    _, fast, twin = wrapped(Transformer(ByLength))
    for tokens in (5, 9, 20, 7, 30, 1):
        call_both(fast, twin, 1, tokens=tokens)
    assert traces.count("ByLength") == 3  # short, long, and 1


def test_experts_with_any_number_of_tokens_are_replayed(traces):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(FeedForward() for _ in range(3))

        def forward(self, x, prompt):
            x, result = x.flatten(0, 1).repeat(8, 1), torch.zeros(192, WIDTH)
            for number, expert in enumerate(self.experts):
                result[chosen] = expert(x[chosen := x[:, :3].argmax(1) == number]).mul_(2)
            return result

    runner, fast, twin = wrapped(Mixture())
    call_both(fast, twin, 30)
    assert traces.count("FeedForward") == 2 and rows(runner)["FeedForward", "fx"][1] > 60


def test_a_torch_mode_around_a_block_still_applies():
    class NoGelu(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0] if func is functional.gelu else func(*args, **kwargs or {})

    class Sometimes(Transformer):
        def forward(self, x, prompt):
            if x.sum().item() > 0:
                return super().forward(x, prompt)
            with NoGelu():
                return super().forward(x, prompt)

    runner, fast, twin = wrapped(Sometimes())
    call_both(fast, twin, 12)
    assert stage_of(runner)["replays"] and stage_of(runner)["eager_calls"] > 1


def test_another_thread_can_use_the_module_during_a_call():
    results, arguments = [], inputs()

    class Threaded(Transformer):
        def forward(self, x, prompt):
            thread = threading.Thread(target=lambda: results.append(self.layers[0](*arguments)))
            x.sum().item(), thread.start(), thread.join()
            return super().forward(x, prompt)

    runner, fast, twin = wrapped(Threaded())
    call_both(fast, twin)
    assert rows(runner) == {("Layer", "fx"): (DEPTH, DEPTH)} and all(map(torch.equal, results, results[1:]))


def test_blocks_are_captured_in_the_background(traces):
    runner, fast, twin = wrapped(Branching(), capture="background")
    for _ in range(8):
        call_both(fast, twin, 1)
        [thread.join() for thread in threading.enumerate() if thread.name == "sdgraph capture"]
    assert traces.count("Layer") == 1 and rows(runner)["Layer", "fx"][0] == DEPTH
    assert stage_of(runner)["captured_share"] > 0.99


def test_a_batch_that_must_keep_its_rounding_waits_for_its_blocks(monkeypatch):
    monkeypatch.setattr(finding, "_DEEP_BLOCKS", DEPTH)
    monkeypatch.setattr(finding, "_DEEP_PARAMETERS", 1000)
    runner, fast, twin = wrapped(Transformer(), capture="background")
    with runner._engine.drawing_batch(waits_for_graphs=False, keeps_backends=True):
        call_both(fast, twin, 2)
    assert rows(runner) == {("Layer", "fx"): (DEPTH, DEPTH)}


def test_int16_products_are_checked_for_each_block(monkeypatch):
    from sdgraph.runtime.check import Check
    from sdgraph.runtime.targets.cpu.device import CpuDevice

    if CpuDevice().coarse_products(torch.float16) is None:
        pytest.skip("this processor has no int16 products")
    judged, compare = [], Check.compare
    monkeypatch.setattr(Check, "compare", lambda *arguments: judged.append(1) or compare(*arguments))
    for precision, checks in (("full", 1), ("mixed", DEPTH)):
        judged.clear()
        runner, fast, twin = wrapped(Branching(), precision=precision)
        call_both(fast, twin, tolerance=5e-3)
        assert len(judged) == checks
    assert stage_of(runner)["arithmetic"] == "int16"


def test_the_blocks_share_a_small_budget_for_prepacked_weights_evenly(monkeypatch):
    class Wide(Layer):
        def __init__(self, index):
            super().__init__(index)
            self.ff = nn.Sequential(nn.Linear(WIDTH, 640), nn.Linear(640, WIDTH))  # 160 kB each

    monkeypatch.setenv("SDGRAPH_PACKED_MB", "1")
    runner, fast, twin = wrapped(Branching(Wide))
    call_both(fast, twin)
    (shared,) = runner._engine.programs.live_blocks()
    assert len(shared.lowered) == 1 and len(shared.captures) == DEPTH and runner.report()["packed_bytes"] > 1 << 19


def test_two_blocks_are_checked_where_a_program_may_keep_weights(empty_cache, monkeypatch):
    from sdgraph.runtime.check import Check

    judged, judge = [], Check.judge
    monkeypatch.setattr(Check, "judge", lambda *arguments: judged.append(1) or judge(*arguments))
    monkeypatch.setattr(finding, "_DEEP_BLOCKS", DEPTH)
    monkeypatch.setattr(finding, "_DEEP_PARAMETERS", 1000)
    doubles.install("hpu", monkeypatch)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(DEPTH)))
    for checks in (2, 2):  # the second runner finds the result in the disk cache
        runner, fast, twin = wrapped(model, "hpu")
        torch.testing.assert_close(fast(x := inputs()[0]), twin(x))
        assert len(judged) == checks and rows(runner) == {("Sequential", "hpu"): (DEPTH, 0)}


def test_max_graphs_counts_sibling_blocks_as_one():
    runner, fast, twin = wrapped(Branching(lambda n: Layer(n)), max_graphs=1)
    call_both(fast, twin, 4)
    assert stage_of(runner)["captures"] == 1


class Returning(Layer):
    def forward(self, x, prompt):
        x = super().forward(x, prompt)
        return x, x, prompt


class WritingToResults(Transformer):
    def forward(self, x, prompt):
        prompt = prompt * (1 + (x.sum().item() > 0))
        for layer in self.layers:
            x, same_x, same_prompt = layer(x, prompt)
            same_x.mul_(0.5), same_prompt.neg_()
        return self.out(x)


@pytest.mark.parametrize(("double", "backend"), [("cpu", "fx"), ("cuda", "cuda")])
def test_a_block_that_returns_its_argument_or_one_tensor_twice_still_does(double, backend, monkeypatch):
    if double != "cpu":
        doubles.install(double, monkeypatch)
    runner, fast, twin = wrapped(WritingToResults(Returning), double, backend)
    for tokens in (5, 7, 9):
        call_both(fast, twin, tokens=tokens)
    assert all(stage["replays"] and stage["captured_share"] > 0.99 for stage in runner.report()["stages"])


class ReturningAView(Layer):
    def forward(self, x, prompt):
        x = super().forward(x, prompt)
        return x, x, prompt[:, :2]


class WritingToItsArgument(Returning):
    def forward(self, x, prompt):
        return super().forward(x, prompt.add_(self.layer_idx))


def test_a_block_that_returns_a_view_of_its_argument_is_split():
    runner, fast, twin = wrapped(WritingToResults(ReturningAView), strict=False)
    call_both(fast, twin, 5)
    (fallback,) = runner.report()["fallbacks"]
    assert "a view" in fallback["error"] and rows(runner)["FeedForward", "fx"][1] >= DEPTH


@pytest.mark.parametrize(("double", "backend"), [("cpu", "fx"), ("cuda", "cuda")])
def test_a_block_that_writes_to_the_argument_that_it_returns_is_replayed(double, backend, monkeypatch):
    if double != "cpu":
        doubles.install(double, monkeypatch)
    runner, fast, twin = wrapped(WritingToResults(WritingToItsArgument), double, backend)
    call_both(fast, twin, 6)
    assert rows(runner)["WritingToItsArgument", backend][1] >= 2 * DEPTH


@pytest.mark.parametrize("kind", [float, int, torch.tensor])
@pytest.mark.parametrize("holder", [types.SimpleNamespace, threading.local])
def test_state_that_the_parent_sets_between_blocks_is_followed(holder, kind):
    state = holder()
    state.gain = kind(0)

    class Reading(Layer):
        def forward(self, x, prompt):
            return super().forward(x, prompt) * state.gain

    class Setting(Transformer):
        def forward(self, x, prompt):
            for layer in self.layers:
                state.gain = kind(1 - 2 * (x[0, 0, 0].item() > 0))
                x = layer(x, prompt)
            return self.out(x)

    runner, fast, twin = wrapped(Setting(Reading), strict=False)
    call_both(fast, twin, 8)
    assert stage_of(runner)["blocks"]


def test_siblings_that_a_table_tells_apart_by_their_id_are_not_confused():
    gains = {}

    class LookingUp(Layer):
        def forward(self, x, prompt):
            return super().forward(x, prompt) * gains.get(id(self), 1)

    runner, fast, twin = wrapped(model := Branching(LookingUp), strict=False)
    gains.update({id(one.layers[2]): -1 for one in (model, twin)})
    call_both(fast, twin, 4)
    assert rows(runner)["LookingUp", "fx"][0] == DEPTH - 1


def test_a_side_effect_of_one_sibling_is_kept(capsys):
    class Printing(Layer):
        def forward(self, x, prompt):
            if self.layer_idx == 2:
                print("third")
            return super().forward(x, prompt)

    runner, fast, _ = wrapped(Branching(Printing), strict=False)
    for _ in range(8):
        fast(*inputs())
    assert capsys.readouterr().out.count("third") == 8 and stage_of(runner)["captured_share"] > 0.99


def test_weights_that_are_tied_in_one_block_or_between_two():
    model = Branching()
    model.layers[3].ff = model.layers[0].ff
    model.layers[1].norm.bias = model.layers[1].norm.weight
    runner, fast, twin = wrapped(model)
    call_both(fast, twin)
    for one in (model, twin):
        one.layers[0].ff.up.weight.mul_(-1), one.layers[1].norm.weight.mul_(2)
    call_both(fast, twin)
    assert rows(runner) == {("Layer", "fx"): (DEPTH, 4 * DEPTH)}


@pytest.mark.parametrize("in_tuple", [False, True])
def test_only_an_expert_that_maps_rows_to_rows_is_padded(in_tuple):
    class Expert(FeedForward):
        def forward(self, x):
            x = super().forward(x - self.centring * x.mean(0) if self.centring else x)
            return (x,) if in_tuple else x

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(Expert() for _ in range(3))
            for expert, centring in zip(self.experts, (0.0, 0.0, 1.0), strict=True):
                expert.centring = centring

        def forward(self, x, prompt):
            results = [expert(x[x[..., number] > 0]) for number, expert in enumerate(self.experts)]
            return torch.cat([result[0] if in_tuple else result for result in results])

    runner, fast, twin = wrapped(Mixture())
    call_both(fast, twin, 10)
    assert rows(runner)["Expert", "fx"][1] > 5
