"""The same results as the original code."""

import functools

import pytest
import torch

import sdgraph
from sdgraph.api.request import Item, Settings
from sdgraph.models import tokenizer
from sdgraph.pipeline.prompts import Prompts
from sdgraph.pipeline.vocabulary import Vocabulary
from tests import reference

CASES = [(name, case["name"]) for name in reference.MODELS for case in reference.facts(name)["cases"]]
# The quick suite runs every case of one model, and those of the others that add something.
QUICK = {"ddim", "plms", "dpm", "img2img", "euler", "euler-sizes", "dpmpp_2m"}


@pytest.fixture(scope="module")
def pipelines(checkpoint):
    @functools.cache
    def load(name, backend="eager", device="cpu"):
        return sdgraph.load(
            checkpoint(name), reference.config(name), device=device, backend=backend, precision="full", strict=True
        )

    return load


def check_case(pipe, name, case_name, monkeypatch):
    case, limits, seen = reference.case(name, case_name), reference.facts(name)["tolerances"], []
    sample = type(pipe._loop).latents
    monkeypatch.setattr(type(pipe._loop), "latents", lambda *args: seen.append(sample(*args)) or seen[-1])
    pictures = pipe(**reference.options(name, case))
    monkeypatch.undo()
    wanted = reference.expected(name)[f"case.{case_name}.latents"]
    assert reference.error(seen[0], wanted) <= limits["latents_max_over_rms"]
    reference.assert_same_pictures(
        pictures, reference.pictures(name, case), limits["image_mean_levels"], limits["image_max_levels"]
    )


@pytest.mark.parametrize(
    "name, case",
    [pytest.param(n, c, marks=[] if n == "sd2-v" or c in QUICK else pytest.mark.slow) for n, c in CASES],
)
def test_case_in_eager_mode(pipelines, name, case, monkeypatch):
    check_case(pipelines(name), name, case, monkeypatch)


@pytest.mark.parametrize(
    "name, device, backend",
    [
        ("sd2-v", "cpu", "fx"),
        pytest.param("sd1", "cpu", "fx", marks=pytest.mark.slow),
        pytest.param("sdxl", "cpu", "fx", marks=pytest.mark.slow),
        pytest.param("sd2-v", "lazy", "lazy", marks=pytest.mark.slow),
        pytest.param("sdxl", "lazy", "lazy", marks=pytest.mark.slow),
        pytest.param("sd2-v", "cpu", "compile", marks=pytest.mark.slow),
    ],
)
def test_cases_through_one_set_of_graphs(pipelines, name, device, backend, monkeypatch):
    pipe = pipelines(name, backend, device)
    cases = [c for c in reference.facts(name)["cases"] if (c["W"], c["n_samples"]) == (64, 1) and c["scale"] != 1]
    for case in cases:
        if "init_image" not in case:
            check_case(pipe, name, case["name"], monkeypatch)
    report = pipe.runner.report()
    reference.assert_ran_on(report, backend)
    captures = [(stage["stage"], stage["captures"]) for stage in report["stages"]]
    assert captures == [("text_encoder", 1), ("unet_step", 1), ("vae_decode", 1)]


@pytest.mark.parametrize("name", reference.MODELS)
@torch.no_grad()
def test_components(pipelines, name):
    pipe, wanted, facts = pipelines(name), reference.expected(name), reference.facts(name)
    model, stages, errors = pipe._model, pipe._stages, {}
    settings = Settings(height=64, width=64, prompt_syntax="plain", **facts.get("prompt_sizes", {}))
    for label, prompt in facts["prompts"].items():
        for encoder, key in zip(model.text_encoders, ("tokens", "tokens_2"), strict=False):
            ids = tokenizer.frame(tokenizer.encode(prompt), encoder.padding)
            assert ids == wanted[f"text.{label}.{key}"].flatten().tolist()
        conditioning = Prompts(
            [Item(prompt, 0, scale=1)], settings, model.spec, Vocabulary(model, None), stages.encode_text
        ).at(0)
        for key, tensor in conditioning._asdict().items():
            if isinstance(tensor, torch.Tensor):
                errors[f"{label} {key}"] = reference.error(tensor, wanted[f"text.{label}.{key}"])
    extra = {"text_embeds": wanted["unet.y"], "time_ids": wanted["unet.y"][:, :0]} if "unet.y" in wanted else None
    for suffix in ("", "_fractional"):
        if f"unet.t{suffix}" in wanted:
            out = model.unet(
                wanted["unet.x"], wanted[f"unet.t{suffix}"], wanted["unet.context"], added_cond_kwargs=extra
            )
            errors[f"unet{suffix}"] = reference.error(out.sample, wanted[f"unet.out{suffix}"])
    decoded = stages.run_singly("vae_decode", wanted["decode.latents"] / model.spec.scale_factor)
    errors["decode"] = reference.error(decoded, wanted["decode.out"])
    for key, part in zip(
        ("mean", "logvar"), stages.run_singly("vae_encode", wanted["encode.x"]).chunk(2, 1), strict=True
    ):
        errors[key] = reference.error(part, wanted[f"encode.{key}"])
    assert max(errors.values()) <= facts["tolerances"]["tensor_max_over_rms"], errors


@pytest.mark.parametrize("name", ["sd1", "sd2-v", "sdxl"])
def test_norm_epsilons_which_the_results_cannot_show(pipelines, name):
    model = pipelines(name)._model
    for path, norm in model.unet.named_modules():
        if hasattr(norm, "eps") and isinstance(norm, (torch.nn.GroupNorm, torch.nn.LayerNorm)):
            assert norm.eps == (1e-6 if path.endswith(".norm") else 1e-5), path
    assert {norm.eps for norm in model.vae.modules() if isinstance(norm, torch.nn.GroupNorm)} == {1e-6}


@pytest.mark.slow
@pytest.mark.parametrize("precision, mean", [("fp16", 1), ("bf16", 5)])
def test_half_precision(checkpoint, precision, mean):
    pipe = sdgraph.load(checkpoint("sd2-v"), reference.config("sd2-v"), device="cpu", precision=precision, strict=True)
    case = reference.case("sd2-v", "ddim")
    pictures = pipe(**reference.options("sd2-v", case))
    reference.assert_same_pictures(pictures, reference.pictures("sd2-v", case), mean, 255)
    reference.assert_ran_on(pipe.runner.report(), "fx")
    assert pipe._model.unet.dtype.itemsize == 2
