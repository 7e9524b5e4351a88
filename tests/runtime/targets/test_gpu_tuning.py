"""What is chosen for a card, on a double whose clock the test sets."""

import contextlib
import logging
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import sdgraph
from sdgraph.runtime.passes.simplify import channels_last
from sdgraph.runtime.targets.gpu import recorder
from sdgraph.runtime.targets.gpu.kernels import launching, operators
from sdgraph.runtime.targets.gpu.tuning import libraries, tune, tuner
from sdgraph.runtime.targets.gpu.vendors import CudaDevice
from tests import doubles, launches, reference
from tests.doubles.gpu import ILLEGAL_ADDRESS
from tests.doubles.timing import OURS, Clock, favouring
from tests.pipeline.test_reference import check_case
from tests.running import ROOT

KERNELS = {"measure_chunks", "normalise", "gate_rows", "add_and_normalise", "add_to_rows"}


@pytest.fixture(autouse=True)
def no_gradients(empty_cache):
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Block(nn.Module):
    """One of each pattern."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 1)
        self.norm, self.layer_norm, self.gate = nn.GroupNorm(2, 16, eps=0.1), nn.LayerNorm(16, 0.1), nn.Linear(16, 32)

    def forward(self, x):
        h = self.first(functional.silu(self.norm(x))) + x.mean((2, 3), keepdim=True) + x
        rows = self.second(h).flatten(2).transpose(1, 2)
        heads = rows.unflatten(2, (2, 8)).transpose(1, 2)
        rows = rows + functional.scaled_dot_product_attention(heads, heads, heads, scale=0.5).transpose(1, 2).flatten(2)
        value, gate = self.gate(self.layer_norm(rows)).chunk(2, -1)
        return value * functional.gelu(gate) + rows


def tuned(device="cuda", size=6, dtype=torch.float32):
    """Capture and replay a block, and return the report on its tuning."""
    runner, block = sdgraph.GraphRunner(device, strict=True), Block().to(dtype).eval()
    fast = runner.wrap(block)
    for _ in range(2):
        x = torch.randn(2, 16, size, size, dtype=dtype)
        limit = 1e-5 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(fast(x), block(x), atol=limit, rtol=limit)
    (stage,) = runner.report()["stages"]
    assert (stage["backend"], stage["replays"], stage["check"]) == (device, 1, "passed")
    return stage["tuning"]


def winners(tuning):
    return {(line["operation"], line["winner"]) for line in tuning["choices"] if line["winner"] != "torch"}


def clock(monkeypatch, cost, double="cuda", **options):
    return Clock(doubles.install(double, monkeypatch), monkeypatch, cost, **options)


def test_a_tie_leaves_torchs_kernels(monkeypatch):
    clock(monkeypatch, lambda name, arguments: 1e-4, triton=False)
    tuning = tuned()
    assert tuning["layout"] == "channels-last" and tuning["choices"] and not winners(tuning)


@pytest.mark.parametrize("slower", ["channels-last", "channels-first"])
def test_the_faster_layout_is_chosen(slower, monkeypatch):
    def cost(name, arguments):
        is_slower = name == "conv2d" and arguments[0].is_contiguous() == (slower == "channels-first")
        return 1e-2 if is_slower else 1e-4

    card = doubles.install("cuda", monkeypatch)
    Clock(card, monkeypatch, cost, triton=False)
    recorded = []
    monkeypatch.setattr(card, "on_record", lambda tape, function: recorded.append(tape))
    tuning = tuned()
    assert tuning["layout"] != slower == max(tuning["layout_microseconds"], key=tuning["layout_microseconds"].get)
    weight = next(step[1][1] for step in recorded[0].steps if "conv" in str(step[0]))
    assert weight.is_contiguous() == (slower == "channels-last")


def test_cudnns_search_wins_without_a_global_flag(monkeypatch):
    watch, flags = clock(monkeypatch, favouring("searched_conv"), triton=False), []
    monkeypatch.setattr(torch._C, "_set_cudnn_benchmark", flags.append)
    assert winners(tuned()) == {("convolution", "cuDNN's search")}
    assert "searched_conv" in watch.timed and not flags


@pytest.mark.parametrize("why", ["rocm", "deterministic"])
def test_no_search_where_it_is_unbounded_or_unwanted(why, monkeypatch):
    watch = clock(monkeypatch, favouring("searched_conv"), triton=False)
    owner, name, value = (torch.version, "hip", "7.0") if why == "rocm" else (torch.backends.cudnn, why, True)
    monkeypatch.setattr(owner, name, value)
    assert not winners(tuned()) and "searched_conv" not in watch.timed


def test_the_fastest_attention_kernel_that_suits_is_chosen(monkeypatch):
    def stand_in(name):
        def attend(query, key, value, scale):
            return operators.plain_attention(query, key, value, scale)

        attend.__name__ = name
        return operators._in_place_of(operators.plain_attention)(attend)

    costs = {"flash": 3e-5, "cudnn": 2e-5, "unsuited": 1e-5}
    clock(monkeypatch, lambda name, arguments: costs.get(name, 1e-4), triton=False)
    monkeypatch.setattr(libraries, "_ATTENTION", {name: (stand_in(name), name != "unsuited") for name in costs})
    monkeypatch.setattr(libraries, "_suits", lambda suits, *arguments: suits)
    tuning = tuned()
    (line,) = [line for line in tuning["choices"] if line["operation"] == "attention"]
    assert (line["winner"], line["microseconds"]) == ("cudnn", {"torch": 100, "flash": 30, "cudnn": 20})


def test_timings_are_kept_for_each_model_of_card_and_shape(monkeypatch):
    card = doubles.install("cuda", monkeypatch)
    watch = Clock(card, monkeypatch, favouring("pointwise_conv"), triton=False)
    first, count = tuned(), len(watch.timed)
    assert tuned()["choices"] == first["choices"] and len(watch.timed) == count
    assert winners(first) == {("convolution", "matrix product")}
    tuned(size=7)
    assert len(watch.timed) == 2 * count
    card.name = "another"
    tuned()
    assert len(watch.timed) == 3 * count


def test_timing_stops_at_its_budget_and_goes_on_at_the_next_start(monkeypatch):
    watch = clock(monkeypatch, favouring("pointwise_conv"), triton=False)
    monkeypatch.setattr(tuner, "time", SimpleNamespace(perf_counter=lambda: len(watch.timed)))
    monkeypatch.setattr(tuner, "BUDGET_SECONDS", 2)
    assert not winners(tuned()) and len(watch.timed) == 2
    monkeypatch.setattr(tuner, "BUDGET_SECONDS", 100)
    assert winners(tuned())


def test_a_kernel_that_does_not_build_is_left_out_with_one_warning(monkeypatch, caplog):
    def fail(*arguments, **constants):
        raise RuntimeError("Failed to find C compiler")

    pytest.importorskip("triton")
    clock(monkeypatch, favouring("split_group_norm", "geglu"))
    monkeypatch.setattr(launching, "launch", fail)
    tuning = tuned()
    assert not winners(tuning) and "C compiler" in tuning["failures"]["GEGLU (triton)"]
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert len(warnings) == len(tuning["failures"]) == 5


def test_a_wrong_kernel_loses_however_fast(monkeypatch):
    clock(monkeypatch, favouring("pointwise_conv"), triton=False)
    monkeypatch.setattr(operators, "pointwise_conv", lambda x, weight, bias, *geometry: torch.conv2d(x, weight))
    tuning = tuned()
    assert not winners(tuning) and "differs from torch" in tuning["failures"]["convolution (matrix product)"]


@pytest.mark.parametrize("fault", ["memory", "blocking launches"])
def test_trouble_while_timing_costs_no_graph(fault, monkeypatch):
    def cost(name, arguments):
        raise torch.OutOfMemoryError("CUDA out of memory") if fault == "memory" else tuner.BlockingLaunchError

    clock(monkeypatch, cost, triton=False)
    tuning = tuned()
    assert tuning["layout"] == "channels-last" and not winners(tuning)


@pytest.mark.parametrize("double, layout", [("cuda", "channels-last"), ("rocm", "channels-first")])
def test_without_timings_rocm_keeps_channels_first(double, layout, monkeypatch):
    clock(monkeypatch, lambda name, arguments: 1e-4, double, triton=False)
    monkeypatch.setattr(tuner, "BUDGET_SECONDS", 0)
    monkeypatch.setattr(torch.version, "hip", "7.2" if double == "rocm" else None)
    assert tuned()["layout"] == layout
    assert (channels_last in CudaDevice().passes("compiled")) == (layout == "channels-last")


def test_waiting_for_other_calls_costs_none_of_the_budget(monkeypatch):
    doubles.install("cuda", monkeypatch)
    device, now = CudaDevice(), [0.0]

    class BusyLock(contextlib.nullcontext):
        def __enter__(self):
            now[0] += 2 * tuner.BUDGET_SECONDS

    device.lock = BusyLock()
    monkeypatch.setattr(tuner, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(tuner.Stopwatch, "_time", lambda self, work, repeats: 1.0)
    timer, candidates = tuner.Tuner(device), {tuner.TORCH: tuner.Candidate(abs)}
    assert [timer.times(tuner.Problem("abs", (x,), candidates)) for x in (1, 2)] == [{tuner.TORCH: 1.0}] * 2


def test_a_card_that_is_lost_while_timing_is_not_taken_for_a_slow_kernel(monkeypatch):
    def cost(name, arguments):
        raise RuntimeError(ILLEGAL_ADDRESS)

    clock(monkeypatch, cost, triton=False)
    with pytest.raises(sdgraph.SdgraphError, match="illegal memory access"):
        tuned()


class Queue:
    """A card that takes 1 ms for a product of side 1024, and a host that takes `host_seconds` to launch the work."""

    def __init__(self, monkeypatch, host_seconds):
        self.now = self.busy_until = 0.0
        self.host_seconds = host_seconds
        monkeypatch.setattr(torch, "ones", lambda side, *_, **__: side)
        monkeypatch.setattr(torch, "mm", lambda side, _: self.launch(1e-3 * (side / 1024) ** 3))

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds

    def work(self):
        self.now += self.host_seconds
        self.launch(5e-6)

    def Event(self, enable_timing):
        event = SimpleNamespace(query=lambda: event.at <= self.now, elapsed_time=lambda end: 1e3 * (end.at - event.at))
        event.record = lambda: setattr(event, "at", max(self.busy_until, self.now))
        event.synchronize = lambda: setattr(self, "now", event.at)
        return event


@pytest.mark.parametrize("host_seconds", [1e-6, 1e-4, 3e-3, 10])
def test_the_stopwatch_leaves_out_the_hosts_time(host_seconds, monkeypatch):
    doubles.install("cuda", monkeypatch)
    device = CudaDevice()
    device.api = queue = Queue(monkeypatch, host_seconds)
    if host_seconds < 1:
        assert tuner.Stopwatch(device).seconds(queue.work) == pytest.approx(5e-6)
    else:
        pytest.raises(tuner.BlockingLaunchError, tuner.Stopwatch(device).seconds, queue.work)


@pytest.mark.parametrize(
    "double, chip, dtype",
    [
        ("cuda", {"major": 7}, torch.float32),
        ("cuda", {"major": 8}, torch.bfloat16),
        ("rocm", {"gcnArchName": "gfx1030"}, torch.float32),
        ("rocm", {"gcnArchName": "gfx942:sramecc+:xnack-"}, torch.bfloat16),
        ("xpu", {"has_bfloat16_conversions": True}, torch.bfloat16),
    ],
)
def test_sdxls_vae_is_bfloat16_where_the_card_has_it(double, chip, dtype, checkpoint, monkeypatch):
    doubles.install(double, monkeypatch).chip = chip
    monkeypatch.setattr(torch.version, "hip", "7.0" if double == "rocm" else None)
    model = sdgraph.load(checkpoint("sdxl"), reference.config("sdxl"), device=doubles.device_of(double))._model
    assert (model.unet.dtype, model.vae.dtype) == (torch.float16, dtype)


def test_max_autotune_is_inductor_inside_our_graph(monkeypatch):
    card, settings = doubles.install("cuda", monkeypatch), []
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **given: settings.append(given) or compile(f, **given))
    runner, block, x = sdgraph.GraphRunner("cuda", "compile:max-autotune"), Block().eval(), torch.randn(2, 16, 6, 6)
    torch.testing.assert_close(runner.wrap(block)(x), block(x))
    reference.assert_ran_on(runner.report(), "compile:max-autotune")
    assert settings[0]["options"]["max_autotune"] and card.count("compile inductor") == card.count("capture") == 1


@pytest.mark.simulated
def test_tuning_keeps_its_tensors_on_the_card(monkeypatch):
    card = doubles.simulate("cuda", monkeypatch)
    monkeypatch.setattr(CudaDevice, "searches_convolutions", False)  # it has no cuDNN
    Clock(card, monkeypatch, favouring("pointwise_conv"), triton=False)
    runner, block = sdgraph.GraphRunner("cuda", strict=True), Block().eval().to(card.silicon.device)
    x = torch.randn(2, 16, 6, 6).to(card.silicon.device)
    torch.testing.assert_close(runner.wrap(block)(x).cpu(), block(x).cpu())
    tuning = runner.report()["stages"][0]["tuning"]
    assert winners(tuning) == {("convolution", "matrix product")} and not tuning["failures"]


@pytest.mark.triton
@pytest.mark.parametrize("device, dtype", [("cuda", torch.float32), ("cuda", torch.float16), ("xpu", torch.bfloat16)])
def test_kernels_that_win_are_recorded(device, dtype, monkeypatch):
    watch = clock(monkeypatch, favouring(*OURS), device)
    tuning = tuned(device, dtype=dtype)
    assert set(watch.launched) == KERNELS and len(winners(tuning)) == 5 and not tuning["failures"]


@pytest.mark.triton
def test_kernels_that_lose_are_not(monkeypatch):
    watch = clock(monkeypatch, lambda name, arguments: 1 if name in (*OURS, "whole_group_norm") else 1e-4)
    assert not winners(tuned()) and not watch.launched and set(OURS) <= set(watch.timed)


@pytest.mark.triton
def test_a_cached_winner_that_no_longer_builds_is_left_out(monkeypatch):
    clock(monkeypatch, favouring("geglu"))
    assert ("GEGLU", "triton") in winners(tuned())
    monkeypatch.setattr(launching, "launch", lambda *arguments, **constants: 1 / 0)
    assert not winners(tuned())


@pytest.mark.triton
@pytest.mark.parametrize("name, case", [("sd1", "ddim-7"), ("sdxl", "euler-7")])  # SD 2 has no other kind of layer
def test_reference_pictures_through_the_kernels(name, case, checkpoint, monkeypatch):
    from sdgraph.runtime.targets.gpu.kernels import group_norm, rows

    # The interpreter pays for each program, and not for each value.
    for module, size in ((group_norm, "_TILE"), (rows, "_NORM_TILE")):
        monkeypatch.setattr(module, size, 1 << 13)
    monkeypatch.setattr(group_norm, "_NARROWEST_READ", 256)
    monkeypatch.setattr(rows, "_ROWS", 256)
    monkeypatch.setattr(group_norm, "_PROGRAMS", 2)
    monkeypatch.setattr(recorder, "_WARM_UP_RUNS", 0)
    monkeypatch.setattr(tune, "Tuner", launches.FusionsWin)
    watch = clock(monkeypatch, favouring(*OURS))
    pipe = sdgraph.load(checkpoint(name), reference.config(name), device="cuda", precision="full", strict=True)
    check_case(pipe, name, case, pytest.MonkeyPatch())
    reference.assert_ran_on(pipe.runner.report(), "cuda")
    assert set(watch.launched) == KERNELS
    assert watch.launched.count("normalise") == sum(
        isinstance(layer, nn.GroupNorm)
        for part in (pipe._model.unet, pipe._model.vae.decoder)
        for layer in part.modules()
    )


@pytest.mark.triton
@pytest.mark.parametrize("name", launches.MODELS)
def test_full_size_steps_launch_two_fifths_fewer_kernels(name):
    eager, _, fused = counts = launches.count(name)
    assert fused.launches <= 0.6 * eager.launches and fused.bytes < eager.bytes
    assert not [before for before in fused.layout_copies if 0 < before < fused.convolutions]
    assert "\n".join(launches.rows(name, counts)) in (ROOT / "docs" / "gpu.md").read_text(encoding="utf-8")
