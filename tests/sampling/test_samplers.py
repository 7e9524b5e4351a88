"""Few-step models, samplers, schedules and guidance, against diffusers."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.schedulers import AysSchedules
from safetensors.torch import save_file

import sdgraph
from sdgraph.sampling.schedule import Schedule
from tests import oracle, reference
from tests.oracle import draw, draw_ours
from tests.reference import assert_same_pictures

SIGMAS = [14.615, 5.0, 1.7, 0.4]
TRAILING = {"timestep_spacing": "trailing"}
EULER = diffusers.EulerDiscreteScheduler


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return oracle.load_ours(checkpoint)


@pytest.fixture(scope="module")
def stock(checkpoint):
    return oracle.pipeline("sd1", checkpoint("sd1"))


@pytest.mark.parametrize(
    "ours, kind, settings, theirs",
    [
        ({"sampler": "lcm"}, diffusers.LCMScheduler, {}, {}),
        ({"sampler": "unipc", "steps": 6}, diffusers.UniPCMultistepScheduler, {}, {"steps": 6}),
        ({"sampler": "unipc", "schedule": "trailing"}, diffusers.UniPCMultistepScheduler, TRAILING, {}),
        ({"sampler": "heun"}, diffusers.HeunDiscreteScheduler, {}, {}),
        ({"sampler": "euler", "schedule": "trailing", "steps": 3}, EULER, TRAILING, {"steps": 3}),
        ({"sampler": "euler", "schedule": "exponential"}, EULER, {"use_exponential_sigmas": True}, {}),
        ({"sampler": "euler", "schedule": SIGMAS}, EULER, {}, {"sigmas": [*SIGMAS, 0], "num_inference_steps": None}),
        ({"schedule": "trailing"}, diffusers.DDIMScheduler, TRAILING | {"clip_sample": False}, {}),
        ({"sampler": "euler", "guidance_rescale": 0.7}, EULER, {}, {"guidance_rescale": 0.7}),
        (  # Turbo's way
            {"sampler": "euler_a", "schedule": "trailing", "steps": 1, "scale": 1},
            diffusers.EulerAncestralDiscreteScheduler,
            TRAILING,
            {"steps": 1, "guidance_scale": 0},
        ),
    ],
)
def test_against_diffusers(pipe, stock, monkeypatch, ours, kind, settings, theirs):
    monkeypatch.setattr(stock, "scheduler", kind(**oracle.SCHEDULE | settings))
    assert_same_pictures(draw_ours(pipe, **ours), draw(stock, **theirs))


@pytest.mark.parametrize("is_sdxl, name", [(False, "StableDiffusionSigmas"), (True, "StableDiffusionXLSigmas")])
def test_align_your_steps(pipe, is_sdxl, name):
    schedule = Schedule(pipe._model.schedule, is_sdxl)
    assert schedule.ays(10).sigmas == pytest.approx(AysSchedules[name])
    assert schedule.ays(20).sigmas[::2] == pytest.approx(AysSchedules[name])


def test_unguided_steps_run_half_the_batch(pipe, stock):
    def stop_guiding(pipeline, step, timestep, values):
        pipeline._guidance_scale = 5.0 if step < 1 else 1.0
        return {"prompt_embeds": values["prompt_embeds"][-1:]} if step == 1 else {}

    theirs = draw(stock, callback_on_step_end=stop_guiding, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    batches = []
    with pipe._model.unet.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0]))):
        assert_same_pictures(draw_ours(pipe, guidance_interval=(0, 0.5)), theirs)
        draw_ours(pipe, guidance_interval="0.25, 0.75")
    assert batches == [2, 2, 1, 1, 1, 2, 2, 1]


def test_zero_snr_by_marker_schedule_folder_or_flag(checkpoint, tmp_path):
    stock = oracle.pipeline("sd2-v", checkpoint("sd2-v"))
    settings = {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction", **TRAILING}
    stock.scheduler = EULER(**oracle.SCHEDULE | settings)
    stock.save_pretrained(tmp_path / "folder")
    weights, kept = reference.state_dict("sd2-v"), stock.scheduler.alphas_cumprod
    save_file(weights | {"ztsnr": torch.zeros(0)}, tmp_path / "marked.safetensors")
    save_file(weights | {"alphas_cumprod": torch.cat([kept[:-1], torch.zeros(1)])}, tmp_path / "stored.safetensors")
    theirs, options = draw(stock, guidance_rescale=0.7), {"device": "cpu", "use_graph": False}
    pipes = [oracle.load_ours(checkpoint, "sd2-v", zero_snr=True), sdgraph.load(tmp_path / "folder", **options)]
    pipes += [sdgraph.load(file, reference.config("sd2-v"), **options) for file in tmp_path.glob("*.safetensors")]
    for pipe in pipes:
        pictures = draw_ours(pipe, sampler="euler", guidance_rescale=0.7)
        assert_same_pictures(pictures, theirs)
        assert "Noise Schedule: Zero Terminal SNR" in pictures[0].info["parameters"]


def test_an_lcm_is_told_its_scale(checkpoint, tmp_path):
    stock = oracle.pipeline("sd1", checkpoint("sd1"))
    unet = diffusers.UNet2DConditionModel.from_config(
        dict(stock.unet.config) | {"_use_default_values": []}, time_cond_proj_dim=16
    )
    unet.load_state_dict(stock.unet.state_dict(), strict=False)
    scheduler = diffusers.LCMScheduler(**oracle.SCHEDULE)
    lcm = oracle.as_kind(diffusers.LatentConsistencyModelPipeline, stock, unet=unet.eval(), scheduler=scheduler)
    lcm.save_pretrained(tmp_path / "folder")
    told = {"model.diffusion_model.time_embed.cond_proj.weight": unet.time_embedding.cond_proj.weight.detach()}
    save_file(reference.state_dict("sd1") | told, tmp_path / "lcm.safetensors")
    for source in ([tmp_path / "folder"], [tmp_path / "lcm.safetensors", reference.config("sd1")]):
        assert_same_pictures(draw_ours(sdgraph.load(*source, device="cpu", use_graph=False)), draw(lcm))


@pytest.mark.slow
def test_samplers_and_schedules_capture_nothing(checkpoint, pipe):
    live = oracle.load_ours(checkpoint, use_graph=True)
    samplers = ["lcm", "unipc", "heun", "dpmpp_2m_sde", "dpmpp_3m_sde", "dpmpp_sde", "dpm2_a"]
    schedules = ["uniform", "trailing", SIGMAS, "exponential", "ays", "simple", "normal"]
    for sampler, schedule, rescale in zip(samplers, schedules, np.linspace(0.1, 1, 7), strict=True):
        options = {"sampler": sampler, "schedule": schedule, "guidance_rescale": rescale}
        assert_same_pictures(draw_ours(live, **options), draw_ours(pipe, **options))
    assert oracle.captures(live) == ["text_encoder", "unet_step", "vae_decode"]


def test_the_text_names_the_schedule_and_the_guidance(pipe):
    text = draw_ours(pipe, schedule="3,1,0", guidance_interval=[0, 0.5], guidance_rescale=0.5)[0].info["parameters"]
    assert 'Steps: 2, Sampler: DDIM, Sigmas: "3.0, 1.0",' in text
    assert 'Guidance rescale: 0.5, Guidance interval: "0.0, 0.5"' in text
    assert "Schedule type: SGM Uniform" in draw_ours(pipe, schedule="trailing", steps=1)[0].info["parameters"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"schedule": "cosine"}, "choose from uniform"),
        ({"schedule": [1, 2]}, "must fall"),
        ({"schedule": "3,nan"}, "must fall"),
        ({"schedule": list(range(2000, 0, -1))}, "from 1 to 1,000"),
        ({"schedule": "ays", "karras": True, "sampler": "euler"}, "two schedules"),
        ({"guidance_interval": 0.5}, "two rising fractions"),
        ({"guidance_interval": (0.8, 0.2)}, "two rising fractions"),
        ({"guidance_rescale": 2}, "from 0 to 1"),
    ],
)
def test_bad_settings(pipe, options, message):
    with pytest.raises(sdgraph.InputError, match=message):
        pipe(**options)
