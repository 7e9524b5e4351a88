"""`accelerate` as people run large models: with step caches, offloading, language models and unpadded prompts."""

import copy
import functools

import diffusers
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sdgraph
from sdgraph.runtime.blocks import finding
from sdgraph.runtime.specialization import Specialization
from sdgraph.runtime.targets.cpu.backend import CpuProgram
from sdgraph.runtime.targets.cpu.kernels import operators
from tests.census import large, parts, setups, survey
from tests.census.transformers import flux
from tests.doubles.offloading import simulate_card


def twins(builder):
    return survey.seeded(builder), survey.seeded(builder)


def assert_only_replays(runner, fast, stock, stages, **changes):
    before = runner.report()
    survey.compare(fast, stock, 7, **changes)
    after = runner.report()
    assert set(survey.replayed(before, after)) == set(stages) and not after["fallbacks"]


FLUX_STAGES = ("text_encoder", "text_encoder_2", "transformer", "vae_decode")
TEXT_TO_IMAGE = ("text_encoder", "transformer", "vae_decode")


class CountingAttention(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += "scaled_dot_product" in func.name()
        return func(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize("name", setups.WITH_CACHES)
def test_a_step_cache_skips_the_steps_that_it_skips_in_stock(name):
    fast, stock = survey.build(name), survey.build(name)
    runner = sdgraph.accelerate(fast[0], strict=True, components=["transformer"])
    survey.compare(fast, stock)

    def attention_calls(draw, count):
        """For each step, how often attention had been computed by its end."""
        counts, start = [], count()
        draw(callback_on_step_end=lambda pipe, step, time, tensors: counts.append(count() - start) or tensors)
        return counts

    def replays():
        found = (row for stage in runner.report()["stages"] for row in stage["blocks"])
        return sum(row["replays"] for row in found if row["class"].endswith(("Attention", "TransformerBlock")))

    counter, forward = CountingAttention(), stock[0].transformer.forward
    stock[0].transformer.forward = functools.wraps(forward)(lambda *a, **k: counted(counter, forward, *a, **k))
    expected = attention_calls(functools.partial(survey.draw, *stock), lambda: counter.calls)
    assert attention_calls(functools.partial(survey.draw, *fast), replays) == expected
    assert expected[0] < expected[-1] < expected[0] * len(expected)  # some steps were skipped, and not all


def counted(counter, function, *args, **kwargs):
    with counter:
        return function(*args, **kwargs)


def check_offloading(kind, when, device, builder=flux, stages=FLUX_STAGES):
    fast, stock = twins(builder)
    stock[0].to(device)
    if when == "before":
        setups.OFFLOADING[kind](fast[0], device)
    runner = sdgraph.accelerate(fast[0], strict=True)
    if when == "after a request":
        survey.draw(*fast)
    if when != "before":
        setups.OFFLOADING[kind](fast[0], device)
    survey.compare(fast, stock)
    assert_only_replays(runner, fast, stock, stages)
    sdgraph.decelerate(fast[0])
    assert_only_replays(runner, fast, stock, ())


WHEN = ["before", "after", "after a request"]


@pytest.mark.slow
@pytest.mark.parametrize("when", WHEN[1:])  # the census turns it on before
@pytest.mark.parametrize("kind", setups.OFFLOADING)
def test_offloading_captures_only_in_the_first_request(kind, when):
    check_offloading(kind, when, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model offloading", "sequential offloading", "group offloading"])
def test_offloading_with_a_language_model(kind):
    check_offloading(kind, "after", "cpu", large.qwen_image, TEXT_TO_IMAGE)


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("when", WHEN[:2])
@pytest.mark.parametrize("kind", setups.OFFLOADING)
def test_offloading_on_a_card(kind, when, monkeypatch):
    simulate_card(monkeypatch)
    check_offloading(kind, when, "card:0")


def lora_for(transformer):
    generator = torch.Generator().manual_seed(0)
    layers = {name: layer for name, layer in transformer.named_modules() if name.endswith(("to_q", "to_v"))}
    return {
        f"transformer.{name}.lora_{side}.weight": torch.randn(shape, generator=generator) * 0.5
        for name, layer in layers.items()
        for side, shape in (("A", (2, layer.in_features)), ("B", (layer.out_features, 2)))
    }


@pytest.mark.slow
@pytest.mark.parametrize("when", WHEN[:2])
@pytest.mark.parametrize("kind", ["model offloading", "group offloading", "leaf offloading"])
def test_loras_copies_and_removing_the_hooks_with_offloading(kind, when, monkeypatch):
    # After loading a LoRA, diffusers turns offloading on again, for the accelerator that it finds.
    monkeypatch.setattr(diffusers.pipelines.pipeline_utils, "get_device", lambda: "cpu:0")
    fast, stock = twins(flux)
    if when == "after":
        runner = sdgraph.accelerate(fast[0], strict=True)
    setups.OFFLOADING[kind](fast[0], "cpu")
    if when == "before":
        runner = sdgraph.accelerate(fast[0], strict=True)
    survey.compare(fast, stock)
    plain = survey.draw(*stock)[0]
    for pipe, _ in (fast, stock):
        pipe.load_lora_weights(lora_for(pipe.transformer), adapter_name="style")
    assert (survey.draw(*stock)[0] - plain).abs().max() > 0.01
    survey.compare(fast, stock)
    assert_only_replays(runner, fast, stock, FLUX_STAGES)
    for pipe, _ in (fast, stock):  # sibling blocks now differ in their scales alone
        pipe.set_adapters("style", 0.7)
        pipe.transformer.transformer_blocks[1].attn.to_v.set_scale("style", -2.0)
    survey.compare(fast, stock, joint_attention_kwargs={"scale": 0.5})
    assert_only_replays(runner, fast, stock, FLUX_STAGES, joint_attention_kwargs={"scale": 0.8})
    if kind == "model offloading":  # diffusers' hooks for groups can't be copied
        assert_only_replays(runner, (copy.deepcopy(fast[0]), fast[1]), stock, ())
    fast[0].remove_all_hooks()
    survey.compare(fast, stock)
    assert_only_replays(runner, fast, stock, FLUX_STAGES)


def contents(output):
    cache = output.get("cache")
    layers = cache and [(layer.is_sliding, layer.keys, layer.values) for layer in cache.layers]
    return {**output, "cache": layers and (layers, cache.get_seq_length())}


LANGUAGE_MODELS = [parts.qwen_vl, parts.qwen3, parts.qwen3_vl, parts.gemma2, parts.gemma3, parts.llama, parts.mistral]


@pytest.mark.slow
@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("builder", LANGUAGE_MODELS)
@torch.no_grad()
def test_a_language_model_returns_what_stock_does(builder, by_block, monkeypatch):
    if by_block:
        monkeypatch.setattr(finding, "_DEEP_BLOCKS", 2)
        monkeypatch.setattr(finding, "_DEEP_PARAMETERS", 1)
    torch.manual_seed(0)
    twin = copy.deepcopy(model := builder(width=64).eval())
    runner = sdgraph.GraphRunner("cpu", strict=True)
    fast, hidden = runner.wrap(model), {"output_hidden_states": True}
    for asked in ({}, hidden, hidden | {"use_cache": False}, hidden | {"output_attentions": True}):
        if "output_attentions" in asked:
            model.set_attn_implementation("eager"), twin.set_attn_implementation("eager")
        reports = []
        for length in (9, 12, 4):
            text = {"input_ids": torch.randint(3, 300, (1, 12)), "attention_mask": torch.arange(12)[None] < length}
            result, expected = fast(**text | asked), twin(**text | asked)
            torch.testing.assert_close(contents(result), contents(expected), rtol=1e-4, atol=1e-4)
            reports.append(runner.report())
        assert survey.total(reports[-1], "replays") > survey.total(reports[-2], "replays")
        assert survey.total(reports[-1], "eager_calls") == 0
        assert all(bool(stage["blocks"]) == by_block for stage in reports[-1]["stages"])
    assert len(result.attentions) == 2
    # The returned cache serves the next token.
    token = {"input_ids": torch.tensor([[5]])}
    result = fast(**token, cache=result.cache)
    expected = twin(**token, cache=expected.cache)
    torch.testing.assert_close(contents(result), contents(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("builder", [large.z_image, large.qwen_image])
def test_prompts_of_many_lengths_take_few_traces(builder, monkeypatch, empty_cache, count=12):
    traced, trace = [], Specialization._trace_with
    monkeypatch.setattr(
        Specialization, "_trace_with", lambda self, *rest: traced.append(self.module.name) or trace(self, *rest)
    )
    fast, stock = twins(builder)
    runner = sdgraph.accelerate(fast[0])
    for length in torch.linspace(4, 250, count).int().tolist():
        survey.compare(fast, stock, length, prompt=("lamp" * 70)[:length], max_sequence_length=256)
    stages = [stage for stage in runner.report()["stages"] if stage["stage"] == "transformer"]
    assert traced.count("transformer") <= 4 and len(stages) == count and not runner.report()["fallbacks"]
    assert all(stage["replays"] >= 2 and stage["captured_share"] > 0.9 for stage in stages)
    assert not any(row["backend"] != "fx" for stage in runner.report()["stages"] for row in stage["blocks"])
    assert survey.total(runner.report(), "eager_calls") == 0


@pytest.mark.slow
def test_qwen_images_transformer_calls_the_kernels(monkeypatch):
    programs, build = [], CpuProgram.__init__
    monkeypatch.setattr(CpuProgram, "__init__", lambda self, *rest: programs.append(self) or build(self, *rest))
    fast, stock = twins(large.qwen_image)
    sdgraph.accelerate(fast[0], strict=True, components=["transformer"])
    survey.compare(fast, stock)
    (program,) = programs
    graph = program.bound.graph
    assert operators.are_called_by(graph.main.graph) and "view_as_complex" in graph.main.code
    assert "aten.scaled_dot_product_attention" not in graph.main.code


@pytest.mark.slow
def test_a_modular_pipeline_may_get_its_networks_later():
    (loaded, options), stock = twins(large.modular_flux)
    pipe = diffusers.FluxAutoBlocks().init_pipeline()
    runner = sdgraph.accelerate(pipe, strict=True)
    pipe.update_components(**{name: part for name, part in loaded.components.items() if part is not None})
    survey.compare((pipe, options), stock)
    assert_only_replays(runner, (pipe, options), stock, FLUX_STAGES)
    old = pipe.transformer
    pipe.update_components(transformer=copy.deepcopy(old))
    assert "forward" not in vars(old) and "forward" in vars(pipe.transformer)
