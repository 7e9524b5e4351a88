"""Models in diffusers' own pipelines that are larger than the simulated card, or than `--max_memory`."""

import functools
import re

import diffusers
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.models.quantize import quantize_file
from sdgraph.quantized.tensor import QuantizedWeight
from sdgraph.runtime.streaming import stream_blocks, weight_bytes
from tests import doubles, downloads, reference
from tests.census import parts
from tests.census import transformers as builders
from tests.pipeline.test_diffusers_pipelines import merge_kohya, stock_of, write_lora
from tests.reference import assert_same_pictures

STEPS, SIZE = 2, {"height": 16, "width": 16}


def save_flux(path, double_blocks, single_blocks, text_width=1024):
    """A double block has 2.4 MB, and a single block 1 MB."""
    torch.manual_seed(0)
    sizes = {"num_layers": double_blocks, "num_single_layers": single_blocks, "attention_head_dim": 64}
    transformer = diffusers.FluxTransformer2DModel(**builders.FLUX | sizes | {"axes_dims_rope": (16, 24, 24)})
    config = transformers.T5Config(vocab_size=400, d_model=16, d_kv=4, d_ff=text_width, num_layers=8, num_heads=2)
    pipe, _ = builders.flux()
    pipe.register_modules(transformer=transformer, text_encoder_2=transformers.T5EncoderModel(config))
    pipe.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_flux(tmp_path_factory.mktemp("large") / "flux", 1, 8, text_width=2048)


@pytest.fixture(autouse=True)
def short_prompts(monkeypatch):
    """With FLUX's 512 tokens, the activations of so narrow a model would outweigh its weights."""
    call = functools.partialmethod(diffusers.FluxPipeline.__call__, max_sequence_length=16)
    monkeypatch.setattr(diffusers.FluxPipeline, "__call__", call)


def wanted(stock, prompt="a fox", seed=42):
    return stock(prompt, generator=torch.Generator().manual_seed(seed), num_inference_steps=STEPS, **SIZE).images


def draw(pipe, prompt="a fox", **options):
    return pipe(prompt, steps=STEPS, **SIZE | options)


def load(folder, **options):
    return sdgraph.load(folder, **{"precision": "fp32", "strict": True} | options)


def small_card(monkeypatch, double="cuda", capacity=9_600_000):
    card = doubles.simulate(double, monkeypatch)
    card.silicon.capacity = capacity
    return card


def stages(pipe):
    return {stage["stage"]: stage for stage in pipe.runner.report()["stages"]}


def captures(pipe):
    return sum(stage["captures"] for stage in pipe.runner.report()["stages"])


def streamed_weights(pipe):
    return [weight for weight in pipe._pipeline.transformer.parameters() if weight.is_cpu]


@pytest.mark.simulated
def test_a_transformer_three_times_the_cards_size(tmp_path, monkeypatch):
    stock, blocks = stock_of(save_flux(tmp_path, 2, 31)), 33
    card, pipe = small_card(monkeypatch, capacity=weight_bytes(stock.transformer) // 3), load(tmp_path)
    assert_same_pictures(draw(pipe), wanted(stock))
    before, replays = captures(pipe), sum(row["replays"] for row in stages(pipe)["transformer"]["blocks"])
    card.events.clear(), card.silicon.uploads_from.clear()

    assert_same_pictures(draw(pipe, "a cat", seed=7), wanted(stock, "a cat", 7))
    assert captures(pipe) == before and not card.count("capture")
    transformer = stages(pipe)["transformer"]
    assert {row["backend"] for row in transformer["blocks"]} == {"cuda"} and transformer["captured_share"] > 0.95
    assert sum(row["replays"] for row in transformer["blocks"]) - replays == card.count("replay") == blocks * STEPS
    assert {card.silicon.uploads_from[weight.data_ptr()] for weight in streamed_weights(pipe)} == {STEPS}
    assert 0 < len(pipe._layout["transformer"].streamed) < blocks
    assert all(stage["replays"] for stage in stages(pipe).values()) and not pipe.runner.report()["fallbacks"]
    card.assert_clean()


@pytest.mark.simulated
def test_the_card_notices_each_missing_wait(monkeypatch):
    card = doubles.simulate("cuda", monkeypatch)
    device = sdgraph.GraphRunner()._engine.device
    for owner, wait, races in (
        (device, "flush", set()),
        (device, "wait_for_copies", {"read before its copy ended"}),
        (device._copy_stream, "wait_stream", {"overwritten while in use"}),
        (device, "wait_for_all_copies", {"freed during a copy"}),
    ):
        layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5)))
        right = layers(x := torch.randn(2, 8))
        with monkeypatch.context() as patch:
            patch.setattr(owner, wait, lambda *_: None)
            streamer = stream_blocks(list(layers), device, repeats=True)
            streamer.install()
            for _ in range(2):
                torch.testing.assert_close(layers(device.upload(x)).cpu(), right)
            streamer.close()
            del streamer
        assert set(card.races) == races
        card.races.clear()


@pytest.mark.simulated
def test_on_gaudi_the_blocks_are_moved(folder, monkeypatch):
    stock = stock_of(folder)
    small_card(monkeypatch, "hpu")
    pipe = load(folder)
    assert_same_pictures(draw(pipe), wanted(stock))
    before = captures(pipe)
    assert_same_pictures(draw(pipe, "a cat"), wanted(stock, "a cat"))
    transformer = stages(pipe)["transformer"]
    assert captures(pipe) == before and {row["backend"] for row in transformer["blocks"]} == {"hpu"}
    assert transformer["captured_share"] > 0.95 and streamed_weights(pipe)


@pytest.mark.simulated
def test_loras_on_streamed_blocks(folder, monkeypatch, tmp_path):
    stock, lora = stock_of(folder), write_lora(folder, tmp_path / "style.safetensors")
    card, plain = small_card(monkeypatch), wanted(stock)
    pipe = load(folder, lora_dir=tmp_path, capture="background")
    assert_same_pictures(draw(pipe), plain)
    stock.load_lora_weights(lora, adapter_name="style")
    assert_same_pictures(draw(pipe, "a fox<lora:style>"), strong := wanted(stock))
    card.events.clear()
    pipe.set_loras([(lora, 0.5)])
    stock.set_adapters("style", 0.5)
    assert_same_pictures(draw(pipe), weak := wanted(stock))
    assert not card.count("capture") and card.count("replay")
    assert min(reference.levels_apart(weak[0], other[0]).max() for other in (plain, strong)) > 2
    card.assert_clean()


@pytest.mark.simulated
def test_a_merged_lora_reaches_blocks_that_are_already_in_the_buffers(folder, monkeypatch, tmp_path):
    stock = stock_of(folder)
    card, plain, pipe = small_card(monkeypatch), wanted(stock), load(folder, use_graph=False)
    assert_same_pictures(draw(pipe), plain)
    torch.manual_seed(0)
    assert pipe._layout["transformer"].streamed[0] == 0 and pipe._layout["text_encoder_2"].streamed
    name = "transformer_blocks.0.attn.to_v"
    factors = {"lokr_w1": torch.randn(8, 8), "lokr_w2": torch.randn(16, 16)}
    stock.transformer.get_submodule(name).weight.data += torch.kron(*factors.values())
    save_file({f"transformer.{name}.{key}": value for key, value in factors.items()}, tmp_path / "lokr.safetensors")
    layer = "encoder.block.3.layer.0.SelfAttention.v"
    text = merge_kohya(f"lora_te3_{layer.replace('.', '_')}", stock.text_encoder_2.get_submodule(layer))
    save_file(text, tmp_path / "text.safetensors")
    pipe.set_loras([tmp_path / "lokr.safetensors", tmp_path / "text.safetensors"])
    assert_same_pictures(draw(pipe), changed := wanted(stock))
    assert reference.levels_apart(changed[0], plain[0]).max() > 2
    pipe.set_loras([])
    assert_same_pictures(draw(pipe), plain)
    card.assert_clean()


@pytest.mark.simulated
def test_an_interrupted_step_leaves_the_next_picture_right(folder, monkeypatch):
    stock = stock_of(folder)
    card, right, pipe = small_card(monkeypatch), wanted(stock), load(folder, use_graph=False)
    draw(pipe)
    used, count = card.silicon.used, len(streamed_weights(pipe))
    for error in (KeyboardInterrupt, RuntimeError):
        monkeypatch.setattr(card, "error", error)
        monkeypatch.setattr(card, "on_upload", functools.partial(trip_at_upload, card, type(card).on_upload))
        for at, after in (("mm", 20), ("upload", 70), ("addmm", 30), ("upload", 200)):  # in T5, then in the transformer
            card.fail(at, after=after)
            with pytest.raises(error, match="injected"):
                draw(pipe)
            assert len(streamed_weights(pipe)) == count
        assert_same_pictures(draw(pipe), right)
    assert card.silicon.used <= used + 4096
    card.assert_clean()


def trip_at_upload(card, on_upload, *arguments):
    card.trip("upload")
    on_upload(card, *arguments)


@pytest.mark.simulated
def test_running_out_of_memory_all_the_same_offloads_and_then_streams(folder, monkeypatch):
    stock, card = stock_of(folder), doubles.simulate("cuda", monkeypatch)
    card.silicon.capacity = weight_bytes(stock.transformer) * 7 // 8
    monkeypatch.setattr(card, "mem_get_info", lambda device: (1 << 30, 1 << 30))
    pipe = load(folder, strict=False, use_graph=False)
    assert_same_pictures(draw(pipe), wanted(stock))
    remedies = [entry["to"].split()[0] for entry in pipe.runner.report()["fallbacks"]]
    assert remedies == ["dropping", "moving", "streaming"]
    card.assert_clean()


@pytest.mark.simulated
def test_max_memory_on_a_card_offloads_the_idle_networks_first(folder, monkeypatch):
    stock, silicon = stock_of(folder), doubles.simulate("cuda", monkeypatch).silicon
    right = wanted(stock)
    with pytest.raises(sdgraph.InputError, match="too little"):
        draw(load(folder, max_memory=0.005))
    for limit, offloads, streams in ((1e7, True, True), (1.62e7, True, False), (2e7, False, False)):
        pipe, silicon.peak, before = load(folder, max_memory=limit / 1e9, use_graph=False), 0, silicon.used
        assert_same_pictures(draw(pipe), right)
        assert silicon.peak - before <= limit and bool(streamed_weights(pipe)) == streams
        assert (pipe._pipeline.text_encoder_2.device.type == "cpu") == offloads
        pipe._pipeline.to("cpu")


@pytest.mark.simulated
def test_text_and_vae_devices(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("SDGRAPH_NATIVE", "0")  # building the C kernels would take most of the time
    builders.flux()[0].save_pretrained(tmp_path)
    stock, silicon = stock_of(tmp_path), doubles.simulate("cuda", monkeypatch).silicon
    pipe = load(tmp_path, text_device="cpu", vae_device="cpu")
    assert_same_pictures(draw(pipe), wanted(stock))
    places = {name: (stage["device"], stage["backend"]) for name, stage in stages(pipe).items()}
    assert places.pop("transformer") == ("cuda", "cuda") and set(places.values()) == {("cpu", "fx")}
    assert len(places) == 3 and pipe._pipeline.transformer.device == silicon.device
    halved = load(tmp_path, vae_device="cpu", precision="bf16", use_graph=False)
    assert draw(halved)[0].size == (16, 16) and halved._pipeline.vae.dtype == torch.float32


def test_max_memory_on_a_cpu_splits_the_batch_and_then_tiles(tmp_path, monkeypatch, caplog):
    used = psutil.Process().memory_info()
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: used)
    stock, _ = builders.flux()
    stock.register_modules(vae=parts.vae(shift_factor=0.1, sample_size=16))
    stock.save_pretrained(tmp_path)
    with pytest.raises(sdgraph.InputError, match="the smallest that would do is") as refusal:
        draw(load(tmp_path, device="cpu", max_memory=0.2))
    least = float(re.findall(r"[\d.]+", str(refusal.value))[-1])
    pipe, batches = load(tmp_path, device="cpu", max_memory=least, use_graph=False), []
    pipe._pipeline.transformer.register_forward_hook(lambda _, args, result: batches.append(len(result[0])))
    together, budget = draw(pipe, n_samples=3), pipe._budget
    budget._gigabytes = (budget._need(pipe._layout, budget._working(16 * 16, 2, False)) + 1) / 1e9
    assert_same_pictures(draw(pipe, n_samples=3), together)
    assert batches == [3] * STEPS + [2] * 2 * STEPS and "works in tiles" not in caplog.text
    budget._gigabytes = (budget._need(pipe._layout, budget._working(64 * 64, 1, True)) + 1) / 1e9
    assert "Tiled VAE" in draw(pipe, height=64, width=64)[0].info["parameters"] and "works in tiles" in caplog.text


@pytest.mark.parametrize("double", ["cuda", "xpu"])
def test_the_graphs_pool_is_not_free_memory(double, monkeypatch):
    card = doubles.install(double, monkeypatch)
    device = sdgraph.GraphRunner()._engine.device
    free, card.idle_in_pool = device.memory()[0], 1 << 30
    assert device.memory()[0] == free - (1 << 30)


@pytest.mark.simulated
def test_a_stage_with_huge_inputs_keeps_no_copy_of_them(monkeypatch):
    card = doubles.simulate("cuda", monkeypatch)
    monkeypatch.setattr("sdgraph.runtime.backends.device_graph._LARGEST_INPUT_BYTES", 1 << 16)
    runner = sdgraph.GraphRunner(strict=True)
    fast, cache = runner.wrap(torch.nn.SiLU().eval()), torch.randn(1 << 16).to(runner.device)
    before = card.silicon.used
    for _ in range(2):
        torch.testing.assert_close(fast(cache).cpu(), torch.nn.functional.silu(cache.cpu()))
    (stage,) = runner.report()["stages"]
    assert (stage["backend"], stage["recorded"], stage["replays"]) == ("cuda", False, 1)
    assert card.silicon.used - before < cache.nbytes and not card.count("capture")
    fast(cache[:8])
    assert card.count("capture") == 1


@pytest.mark.simulated
def test_stable_diffusion_captures_nothing_again_while_it_offloads(monkeypatch):
    doubles.simulate("cuda", monkeypatch)
    pipe = load(None)
    pipe._follow(MemoryPlan(offloads=True))
    first, before = pipe(steps=1, **SIZE), captures(pipe)
    assert_same_pictures(pipe(steps=1, **SIZE), first, 0, 0)
    assert captures(pipe) == before == 3 and all(stage["replays"] for stage in stages(pipe).values())


@pytest.mark.simulated
@pytest.mark.parametrize("format", ["q4_0", "fp8_e4m3"])
def test_quantised_blocks_are_streamed_as_they_are_stored(tmp_path, monkeypatch, format):
    paths = downloads.write("z_image", tmp_path)[2]
    state = load_file(paths[0])
    for number in range(2, 12):
        state |= {
            k.replace("layers.0", f"layers.{number}"): v.roll(number) for k, v in state.items() if "layers.0" in k
        }
    save_file(state, paths[0])
    quantize_file(paths[0], small := tmp_path / ("a.gguf" if format == "q4_0" else "a.safetensors"), format)
    files = {"text_encoder": paths[1], "vae": paths[2], "tokenizer": tmp_path / "tokenizer"}
    expected = draw(load(small, device="cpu", use_graph=False, **files))
    card, pipe = doubles.simulate("cuda", monkeypatch), load(small, **files)
    pipe._follow(MemoryPlan(resident_share=0.3))  # as after the card has run out of memory
    assert_same_pictures(draw(pipe), expected)
    before = captures(pipe)
    assert_same_pictures(draw(pipe), expected)
    assert captures(pipe) == before and {row["backend"] for row in stages(pipe)["transformer"]["blocks"]} == {"cuda"}
    assert sum(type(weight) is QuantizedWeight for weight in streamed_weights(pipe)) > 40
    card.assert_clean()
