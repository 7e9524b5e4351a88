"""The CUDA, ROCm, XPU and Gaudi backends, against doubles of the vendors' APIs."""

import gc
import logging
import os
import sys
import types

import pytest
import torch
import torch._inductor.config
from torch import nn

import sdgraph
from sdgraph._errors import DeviceLostError
from sdgraph.runtime.backends import device_graph
from sdgraph.runtime.dispatch import Dispatcher
from sdgraph.runtime.module import WrapOptions
from sdgraph.runtime.targets import platforms
from tests import doubles

GRAPH_DEVICES = ["cuda", "xpu", "hpu"]


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def network():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU()).eval()


def assert_right(fast, module, size=8):
    x = torch.randn(2, 4, size, size)
    actual, expected = fast(x), module(x)
    torch.testing.assert_close(actual, expected)
    assert actual.stride() == expected.stride()


def moves(runner):
    return [(entry["from"], entry["to"]) for entry in runner.report()["fallbacks"]]


@pytest.mark.parametrize("at", ["begin", "during", "end", "replay"])
@pytest.mark.parametrize("device", GRAPH_DEVICES)
def test_a_failed_capture_leaves_the_device_clean_and_moves_down_once(device, at, monkeypatch, caplog):
    card, module = doubles.install(device, monkeypatch), network()
    runner = sdgraph.GraphRunner(device)
    fast = runner.wrap(module, "net")
    assert_right(fast, module, 6)  # a graph that must outlive its neighbour's failure
    card.fail(at, "the first error")
    for size in (8, 8, 6):
        assert_right(fast, module, size)
    card.assert_clean()
    assert gc.isenabled() and torch.is_autocast_cache_enabled()
    assert moves(runner) == [(device, f"{device}:plain")]
    assert [stage["replays"] for stage in runner.report()["stages"]] == [1, 1]
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert f"net [2x4x8x8]: {device} failed" in warning and "the first error" in warning
    assert card.live_graphs == 2


@pytest.mark.parametrize("device", GRAPH_DEVICES)
def test_the_first_error_is_reported_when_the_end_fails_too(device, monkeypatch):
    card, module = doubles.install(device, monkeypatch), network()
    card.fail("during", "the first error", times=None)
    card.fail("end", "a later error", times=None)
    runner = sdgraph.GraphRunner(device)
    assert_right(runner.wrap(module), module)
    card.assert_clean()
    assert moves(runner) == [(device, f"{device}:plain"), (f"{device}:plain", "fx" if device == "xpu" else "eager")]
    assert {entry["error"] for entry in runner.report()["fallbacks"]} == {"RuntimeError: the first error"}


@pytest.mark.parametrize("device", GRAPH_DEVICES)
def test_an_interrupt_ends_the_capture(device, monkeypatch):
    card, module = doubles.install(device, monkeypatch), network()
    interrupts = iter([KeyboardInterrupt()])
    monkeypatch.setattr(card, "error", lambda message: next(interrupts))
    card.fail("during")
    fast = sdgraph.GraphRunner(device, strict=True).wrap(module)
    with pytest.raises(KeyboardInterrupt):
        assert_right(fast, module)
    card.assert_clean()
    assert_right(fast, module)


@pytest.mark.parametrize("device", GRAPH_DEVICES)
def test_a_failed_trace_does_not_cost_the_device_graph(device, monkeypatch):
    card, module = doubles.install(device, monkeypatch), network()
    runner = sdgraph.GraphRunner(device)
    fast = runner.wrap(lambda x: module(x) if x.data_ptr() else None)  # a trace has no addresses
    assert_right(fast, module)
    assert_right(fast, module)
    assert moves(runner) == [(device, f"{device}:plain")] and card.count("replay") == 2


def test_compile_puts_inductors_kernels_inside_our_graph_and_above_it(monkeypatch):
    card, module = doubles.install("cuda", monkeypatch), network()
    runner = sdgraph.GraphRunner("cuda", "compile")
    fast = runner.wrap(module)
    assert_right(fast, module)
    assert_right(fast, module)
    assert [card.count(event) for event in ("compile inductor", "capture", "replay")] == [1, 1, 2]
    card.fail("compile")
    assert_right(fast, module, 6)
    assert moves(runner) == [("compile", "cuda")]


@pytest.mark.parametrize("double", ["cuda", "rocm", "xpu", "hpu"])
def test_a_host_read_is_named_even_where_the_vendor_would_freeze_it(double, monkeypatch):
    doubles.install(double, monkeypatch)
    runner = sdgraph.GraphRunner(doubles.device_of(double), f"{doubles.device_of(double)}:plain")
    fast = runner.wrap(lambda x, count: x * int(count))
    assert [fast(torch.ones(()), torch.tensor(count)).item() for count in (2, 3)] == [2, 3]
    below = ["graph_break"] if double == "xpu" else []  # its `fx` backend
    assert [entry["kind"] for entry in runner.report()["fallbacks"]] == ["capture_unsupported_op", *below]


def test_a_sync_that_only_the_driver_sees_is_cleaned_up(monkeypatch):
    card = doubles.install("cuda", monkeypatch)
    runner = sdgraph.GraphRunner("cuda", "cuda:plain")
    assert runner.wrap(lambda x: x.nonzero())(torch.tensor([0, 4])).tolist() == [[1]]
    card.assert_clean()
    assert not card.generator_is_capturing
    assert "not permitted when stream is capturing" in runner.report()["fallbacks"][0]["error"]


def test_graphs_share_a_pool_and_a_dead_pool_is_not_used_again(monkeypatch):
    card, module = doubles.install("cuda", monkeypatch), network()
    runner = sdgraph.GraphRunner("cuda", strict=True)
    fast = runner.wrap(module)
    for size in (6, 7, 8):
        assert_right(fast, module, size)
    assert [len(graphs) for graphs in card.pools.values()] == [3]
    runner._engine.limit_prepacking(0)
    assert_right(fast, module)
    assert [len(graphs) for graphs in card.pools.values()] == [0, 1]


@pytest.mark.parametrize("device", GRAPH_DEVICES)
def test_eviction_frees_graphs(device, monkeypatch):
    card, module = doubles.install(device, monkeypatch), network()
    fast = sdgraph.GraphRunner(device, strict=True, max_graphs=2).wrap(module)
    for size in (5, 6, 7, 8, 5):
        assert_right(fast, module, size)
    assert (card.count("capture"), card.live_graphs) == (5, 2)


def test_a_replay_on_another_stream_waits_for_the_last(monkeypatch):
    card, module = doubles.install("cuda", monkeypatch), network()
    fast = sdgraph.GraphRunner("cuda", strict=True).wrap(module)
    for stream in (card.default_stream, card.Stream(), card.Stream(), card.default_stream):
        with card.stream(stream):
            assert_right(fast, module)  # the double raises if two streams could overlap
    assert card.count("replay") == 4


def test_the_collector_cannot_cut_a_gaudi_capture_short(monkeypatch):
    doubles.install("hpu", monkeypatch)
    collecting, tanh = [], torch.tanh
    monkeypatch.setattr(torch, "tanh", lambda x: collecting.append(gc.isenabled()) or tanh(x))
    sdgraph.GraphRunner("hpu", "hpu:plain", strict=True).wrap(lambda x: torch.tanh(x))(torch.ones(2))
    _, during_capture = collecting  # the first is from the eager call
    assert not during_capture and gc.isenabled()


@pytest.mark.parametrize("backend", ["cuda", "cuda:plain", "compile"])
def test_loop_invariant_values_are_copied_once_per_request(backend, monkeypatch):
    doubles.install("cuda", monkeypatch)
    layer, x = nn.Linear(8, 8).eval(), torch.randn(8)
    engine = sdgraph.GraphRunner("cuda", backend, strict=True)._engine
    fast = Dispatcher(engine, lambda invariant, x: layer(invariant) * x, "step", WrapOptions(invariant_args=1))
    first, second = torch.randn(2, 5, 8).unbind()
    fast(first, x)
    copied, copy = [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda self, other: copied.append(self.shape) or copy(self, other))
    monkeypatch.setattr("tests.doubles.card.Tape.replay", without_counting(copied))
    for invariant in (first, second, second, second):
        torch.testing.assert_close(fast(invariant, x), layer(invariant) * x)
    assert (copied.count((5, 8)), copied.count((8,))) == (1, 4)
    layer.weight.mul_(2)
    torch.testing.assert_close(fast(second, x), layer(second) * x)


def without_counting(log):
    replay = doubles.card.Tape.replay

    def replay_and_forget(tape):
        length = len(log)
        replay(tape)
        del log[length:]

    return replay_and_forget


@pytest.mark.parametrize("device", GRAPH_DEVICES)
def test_fused_and_repacked_weights_follow_an_edit_without_a_capture(device, monkeypatch):
    card, x = doubles.install(device, monkeypatch), torch.randn(2, 4, 8, 8)
    conv, layers = nn.Conv2d(4, 4, 3, padding=1), [nn.Linear(8, 8) for _ in range(3)]

    def stage(x):
        x = conv(x)
        return layers[0](x) * layers[1](x) + layers[2](x)

    fast = sdgraph.GraphRunner(device, strict=True).wrap(stage)
    fast(x)
    (capture,) = fast.__call__._engine.programs.live()
    assert capture.program.bound.main.code.count("linear.default") == 1
    for module in (conv, layers[1]):
        module.weight.mul_(3)
        torch.testing.assert_close(fast(x), stage(x), rtol=1e-4, atol=1e-4)
    assert card.count("capture") == 1


@pytest.mark.parametrize("backend", ["cuda", "cuda:plain"])
def test_no_autocast_weight_is_frozen_into_a_graph(backend, monkeypatch):
    doubles.install("cuda", monkeypatch)
    layer, x = nn.Linear(8, 8).eval(), torch.randn(2, 8)
    fast = sdgraph.GraphRunner("cuda", backend, strict=True).wrap(layer)
    for _ in range(2):
        with torch.autocast("cpu"):
            torch.testing.assert_close(fast(x), layer(x))
        layer.weight.mul_(-3)


def test_bfloat16s_tolerance_does_not_let_a_frozen_input_pass(monkeypatch):
    doubles.install("hpu", monkeypatch)
    monkeypatch.setattr(device_graph, "_HOST_READS", frozenset())
    runner = sdgraph.GraphRunner("hpu", "hpu:plain")
    x = torch.randn(64, dtype=torch.bfloat16)
    assert torch.equal(runner.wrap(lambda x: x.new_tensor(x.tolist()))(x), x)
    assert "differs from eager" in runner.report()["fallbacks"][0]["error"]


def test_a_late_error_is_raised_before_the_capture_begins(monkeypatch):
    card, module = doubles.install("cuda", monkeypatch), network()
    runner = sdgraph.GraphRunner("cuda", strict=True)
    card.fail("sync", "left by earlier work")
    with pytest.raises(sdgraph.CaptureError, match="left by earlier work"):
        assert_right(runner.wrap(module), module)
    assert card.count("capture") == 0


def test_a_poisoned_context_asks_for_a_new_process(monkeypatch):
    card, module = doubles.install("cuda", monkeypatch), network()
    fast = sdgraph.GraphRunner("cuda").wrap(module)
    card.fail("replay", "CUDA error: an illegal memory access was encountered")
    with pytest.raises(DeviceLostError, match="illegal memory access.*new process"):
        assert_right(fast, module)


def test_a_program_is_kept_unchecked_when_eager_has_no_memory(monkeypatch, empty_cache):
    card, module = doubles.install("cuda", monkeypatch), network()
    runner, x = sdgraph.GraphRunner("cuda", strict=True), torch.randn(2, 4, 8, 8)
    with card.refusing(lambda func, args: func is torch.conv2d and args[0] is x):
        result = runner.wrap(module)(x)
    torch.testing.assert_close(result, module(x))
    assert runner.report()["stages"][0]["check"] == "unchecked"


@pytest.mark.parametrize("device", ["hpu", "tt"])
def test_out_of_memory_reaches_the_caller_rather_than_move_to_the_cpu(device, monkeypatch):
    card, module = doubles.install(device, monkeypatch), network()
    runner = sdgraph.GraphRunner(device)
    card.fail("sync", "out of memory while trying to allocate 2147483648 bytes", times=None)
    with pytest.raises(RuntimeError, match="out of memory"):
        assert_right(runner.wrap(module), module)
    assert "cpu" not in [to for _, to in moves(runner)]


def test_uploads_go_through_pinned_memory(monkeypatch):
    card = doubles.install("cuda", monkeypatch)
    device = sdgraph.GraphRunner("cuda")._engine.device
    card.events.clear()
    assert device.upload(torch.ones(1).expand(3)).tolist() == [1, 1, 1]
    assert card.events == ["pin"]


def test_an_xpu_without_graphs_runs_fx(monkeypatch):
    del doubles.install("xpu", monkeypatch).XPUGraph
    assert sdgraph.GraphRunner("xpu")._engine.device.fallback_chain("auto") == ["fx", "eager"]
    with pytest.raises(sdgraph.InputError, match="torch 2.11"):
        sdgraph.GraphRunner("xpu", "xpu")


@pytest.mark.parametrize("double", ["cuda", "xpu", "mps", "hpu"])
def test_auto_picks_the_accelerator_and_it_reports_its_memory(double, monkeypatch):
    doubles.install(double, monkeypatch)
    device = sdgraph.GraphRunner()._engine.device
    free, total = device.memory()
    assert device.kind == double and 0 < free < total and 0 < device.peak_memory() < total
    with pytest.raises(sdgraph.InputError, match="7"):
        sdgraph.GraphRunner(f"{double}:7")


@pytest.mark.parametrize("tracing", [{}, {"enable_trace": "true"}])
def test_tenstorrent_has_its_options_and_timeout_before_it_starts(tracing, monkeypatch):
    card, module = doubles.install("tt", monkeypatch), network()
    if tracing:
        monkeypatch.setenv("TT_RUNTIME_TRACE_REGION_SIZE", "90000000")
    runner = sdgraph.GraphRunner("tt")
    assert card.settings == {"type": "TT", "started as": "TT", "optimization_level": 1, "timeout": "300"} | tracing
    card.fail("compile")
    assert_right(runner.wrap(module), module)
    assert moves(runner) == [("tt", "xla")]


@pytest.mark.parametrize("double, backend", [("tt", "tt"), ("rocm", "compile:migraphx")])
@torch._inductor.config.patch(freezing=True)  # as torch_migraphx sets it: Dynamo leaves parameters in the module
def test_a_folding_compiler_gets_parameters_and_compiles_again_for_new_weights(double, backend, monkeypatch):
    card, module = doubles.install(double, monkeypatch), network()
    compiler = backend.rpartition(":")[2]
    card.stand_in_for_compiler(monkeypatch, [compiler]) if double == "rocm" else None
    monkeypatch.setitem(sys.modules, "torch_migraphx", types.ModuleType("torch_migraphx"))
    fast = sdgraph.GraphRunner(doubles.device_of(double), backend, strict=True).wrap(module)
    for compiles in (1, 2):
        assert_right(fast, module)
        assert card.count(f"compile {compiler}") == compiles
        module[0].weight.mul_(-2)
    graph = card.compiled_modules[0]
    assert len(list(graph.parameters())) == 4 and len(graph.graph.find_nodes(op="placeholder")) == 1


def test_tenstorrents_compiler_gets_the_functions_that_it_has_kernels_for(monkeypatch):
    card, x = doubles.install("tt", monkeypatch), torch.randn(1, 2, 4, 8)
    layers = nn.Sequential(nn.GroupNorm(1, 2), nn.LayerNorm(8), nn.GELU("tanh")).eval()

    def stage(x):
        return nn.functional.scaled_dot_product_attention(layers(x), x, x, is_causal=True, scale=0.2)

    torch.testing.assert_close(sdgraph.GraphRunner("tt", strict=True).wrap(stage)(x), stage(x))
    names = ("group_norm", "layer_norm", "gelu", "scaled_dot_product_attention")
    called = [node.target for node in card.compiled_modules[0].graph.nodes if node.op == "call_function"]
    assert called == [getattr(nn.functional, name) for name in names]


@pytest.mark.parametrize("settings", [{"scale_factor": 2.0}, {"size": (5, 7)}, {"size": (5, 7), "mode": "bilinear"}])
def test_tenstorrents_compiler_gets_upsampling_in_the_form_that_it_rewrites(settings, monkeypatch):
    card, x, layer = doubles.install("tt", monkeypatch), torch.randn(1, 2, 4, 8), nn.Upsample(**settings).eval()
    torch.testing.assert_close(sdgraph.GraphRunner("tt", strict=True).wrap(layer)(x), layer(x))
    (call,) = [node for node in card.compiled_modules[0].graph.nodes if node.op == "call_function"]
    assert call.target is nn.functional.interpolate and len(call.args) == 1 and {"mode", *settings} <= set(call.kwargs)


@pytest.mark.parametrize("device, setting", [("tt", None), ("xla", "1")])
def test_scalars_stay_constants_on_tenstorrent(device, setting, monkeypatch):
    monkeypatch.setattr("os.environ", {name: value for name, value in os.environ.items() if "XLA_" not in name})
    platforms.prepare(device, use_graph=True)
    assert os.environ.get("XLA_NO_SPECIAL_SCALARS") == setting


@pytest.mark.parametrize("limit, runs_in_float32", [(1e9, True), (10, False)])
def test_a_very_large_graph_is_checked_without_a_run_in_float32(limit, runs_in_float32, monkeypatch, empty_cache):
    doubles.install("rocm", monkeypatch)
    monkeypatch.setattr("sdgraph.runtime.targets.gpu.vendors.CudaDevice.largest_float32_check", limit)
    monkeypatch.setattr("sdgraph.runtime.check._SURELY_ROUNDING", -1)  # so that even an exact result gets a closer look
    monkeypatch.setattr("sdgraph.runtime.check._NEAR_SIBLING", float("nan"))
    runner = sdgraph.GraphRunner("cuda", strict=True)
    runner.wrap(nn.Linear(64, 64).half().eval())(torch.randn(4, 64).half())
    (stage,) = runner.report()["stages"]
    assert stage["check"] == "passed" and (stage["float32_check_seconds"] > 0) == runs_in_float32


def test_closing_one_graph_leaves_the_others_their_workspace(monkeypatch):
    card, layer = doubles.install("cuda", monkeypatch), nn.Linear(8, 8).eval()

    def use_three_shapes():
        fast = sdgraph.GraphRunner("cuda", strict=True, max_graphs=2).wrap(layer)
        for rows in (1, 2, 3, 2):
            x = torch.randn(rows, 8)
            torch.testing.assert_close(fast(x), layer(x))

    use_three_shapes()
    assert card.count("capture") == 3
    monkeypatch.setattr("sdgraph.runtime.targets.gpu.vendors.CudaDevice.drop_workspaces", lambda self: None)
    with pytest.raises(DeviceLostError, match="illegal memory access"):
        use_three_shapes()


def test_a_second_card_leaves_the_first_alone(monkeypatch):
    card, module = doubles.install("cuda", monkeypatch), network()
    card.cards = 2
    runner = sdgraph.GraphRunner("cuda:1", strict=True)
    assert_right(runner.wrap(module), module)
    assert card.opened == {1} and card.current == 0


@pytest.mark.parametrize("oneapi, flash", [("20250302", False), ("20260000", True)])
def test_xpu_records_flash_attention_only_where_oneapi_can(oneapi, flash, monkeypatch):
    card, seen = doubles.install("xpu", monkeypatch), []
    monkeypatch.setattr(torch.version, "xpu", oneapi)
    monkeypatch.setattr(card, "on_record", lambda *args: seen.append(torch.backends.cuda.flash_sdp_enabled()))
    sdgraph.GraphRunner("xpu", strict=True).wrap(torch.tanh)(torch.ones(2))
    assert set(seen) == {flash} and torch.backends.cuda.flash_sdp_enabled()
