"""A1111's settings mean the same to the server, a prompt file, `--compare` and `--from-png`. Doubles paint."""

import itertools
import json
from unittest import mock

import pytest
from PIL import Image

from sdgraph.api import a1111_names
from sdgraph.api.capabilities import Capabilities
from sdgraph.api.options import ModelInfo
from sdgraph.api.request import Settings
from sdgraph.formats.spec import Defaults
from sdgraph.jobs.picture_files import encode
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.serve.request_log import RequestLog
from tests.cli.test_cli import cli  # noqa: F401
from tests.jobs.test_batch_work import drawn
from tests.serving import as_text, painted_server

# ruff: noqa: F811

SMALL = ["--H", 16, "--W", 16, "--n_samples", 1, "--n_iter", 1, "--skip_grid"]
AUTOMATIC = {"dpmpp_2m": "karras", "dpmpp_2m_sde": "exponential", "dpmpp_3m_sde": "exponential"}
AUTOMATIC |= dict.fromkeys(("dpmpp_sde", "dpmpp_2s_a", "dpm2", "dpm2_a", "restart"), "karras")
AUTOMATIC["dpmpp_2m_sde_heun"] = "exponential"
SCHEDULERS = {
    **dict.fromkeys(("Automatic", "automatic"), "automatic"),
    **dict.fromkeys(("Uniform", "uniform"), "uniform"),
    **dict.fromkeys(("SGM Uniform", "sgm_uniform"), "trailing"),
    **dict.fromkeys(("Exponential", "Polyexponential"), "exponential"),
    **{label: label.lower() for label in ("Karras", "Simple", "Normal", "Beta")},
    "Align Your Steps": "ays",
}


@pytest.fixture(scope="module")
def server():
    with mock.patch.object(RequestLog, "write"), painted_server() as running:  # `cli` expects nothing on stdout
        yield running


def expected(sampler, schedule):
    if schedule == "automatic":
        return sampler, AUTOMATIC.get(sampler)
    if schedule == "normal" and sampler in ("ddim", "plms", "dpm", "unipc"):
        return sampler, None
    return sampler, None if schedule == "uniform" and sampler != "lcm" else schedule


def served(server, body, route="txt2img"):
    server.http.post(f"/sdapi/v1/{route}", json={"width": 16, "height": 16} | body).raise_for_status()
    return server.studio.requests[-1].settings


def from_lines(cli, bodies, *flags, command="txt2img"):
    (path := cli.out.with_name("lines.txt")).write_text("\n".join(map(json.dumps, bodies)))
    cli("--from-file", path, *SMALL, *flags, command=command)
    return drawn(cli, "sampler", "schedule")


def from_png(cli, body, *flags):
    picture, path = Image.new("RGB", (8, 8)), cli.out.with_name("theirs.png")
    picture.info["parameters"] = (
        f"x\nSteps: 3, Sampler: {body['sampler_name']}, Schedule type: {body['scheduler']}, Model: demo, RNG: CPU"
    )
    path.write_bytes(encode(picture))
    cli("--from-png", path, "--strict", *SMALL, *flags)
    return drawn(cli, "sampler", "schedule")[0]


@pytest.mark.parametrize("sampler, ending", [*((name, "") for name in SAMPLERS), ("dpmpp_2m_sde", "Karras")])
def test_each_pair_of_names_gives_the_same_settings_by_every_way(cli, server, sampler, ending):
    label = f"{SAMPLERS[sampler].label} {ending}".strip()
    bodies = [{"sampler_name": label, "scheduler": scheduler} for scheduler in SCHEDULERS]
    wanted = [expected(sampler, SCHEDULERS[ending or scheduler]) for scheduler in SCHEDULERS]
    assert [(settings.sampler, settings.schedule) for settings in (served(server, body) for body in bodies)] == wanted
    assert from_lines(cli, bodies, "--schedule", "ays") == wanted
    for first, second in itertools.permutations([f"sampler_name={label}", f"scheduler={','.join(SCHEDULERS)}"]):
        cli("--compare", first, "--compare", second, *SMALL)
        assert drawn(cli, "sampler", "schedule") == wanted
    assert [from_png(cli, body) for body in bodies] == wanted


@pytest.mark.parametrize("sampler", ["euler", "dpmpp_2m", "ddim", "unipc"])
def test_uniform_is_followed_on_a_zero_snr_model(cli, sampler):
    uniform = {"sampler_name": SAMPLERS[sampler].label, "scheduler": "Uniform"}
    automatic = {"sampler_name": "Euler", "scheduler": "Automatic"}
    with mock.patch.object(RequestLog, "write"), painted_server(options={"zero_snr": True}) as server:
        assert [served(server, body).schedule for body in (uniform, automatic)] == ["uniform", "trailing"]
    assert from_lines(cli, [uniform, automatic], "--zero_snr") == [(sampler, "uniform"), ("euler", "trailing")]
    assert from_png(cli, uniform, "--zero_snr") == (sampler, "uniform")


def test_uniform_keeps_the_timesteps_of_a_diffusers_pipeline():
    pipeline = Capabilities(settings=frozenset(), scheduler="FlowMatchEulerDiscreteScheduler")
    info = ModelInfo("flux", "flux", Defaults(), 8, 16, capabilities=pipeline)
    sampler, schedule = a1111_names.sampling("Euler", "Uniform")
    assert Settings(sampler=sampler, schedule=schedule).resolved(info).schedule is None


@pytest.mark.parametrize(
    "body, wanted",
    [
        ({"sampler_name": "DPM++ 2M"}, ("dpmpp_2m", "karras")),
        ({"sampler_name": "DDIM Uniform"}, ("ddim", None)),
        ({"sampler_name": "DPM++ 2M Automatic"}, ("dpmpp_2m", "karras")),
        ({"sampler_name": "Heun", "sampler_index": "Euler", "scheduler": ""}, ("heun", None)),
        ({"sampler_name": "", "sampler_index": "k_euler_a"}, ("euler_a", None)),
    ],
)
def test_a_line_and_the_server_agree_on_what_is_left_out(cli, server, body, wanted):
    settings = served(server, body)
    assert from_lines(cli, [body]) == [(settings.sampler, settings.schedule)] == [wanted]


@pytest.mark.parametrize(
    "flags, body, wanted",
    [
        ("", {"sampler": "ddim", "schedule": "uniform"}, ("ddim", "uniform")),
        ("", {"sampler": "dpmpp_2m"}, ("dpmpp_2m", None)),
        ("", {"sampler": "DPM++ 2M"}, ("dpmpp_2m", "karras")),
        ("", {"sampler": "DDIM", "schedule": "Uniform"}, ("ddim", None)),
        ("", {"sampler_name": "DPM++ 3M SDE", "karras": True}, ("dpmpp_3m_sde", "karras")),
        ("--sampler lcm", {"scheduler": "Uniform"}, ("lcm", "uniform")),
        ("--sampler dpmpp_2m", {"scheduler": "Automatic"}, ("dpmpp_2m", "karras")),
        ("--sampler euler --karras", {"scheduler": "Uniform"}, ("euler", None)),
        ("--schedule ays", {"sampler_name": "DPM++ 2M"}, ("dpmpp_2m", "ays")),
        ("--schedule ays", {"sampler_name": "DPM++ 2M Karras"}, ("dpmpp_2m", "karras")),
    ],
)
def test_our_own_names_keep_their_meaning_and_flags_fill_in_the_rest(cli, flags, body, wanted):
    assert from_lines(cli, [body], *flags.split()) == [wanted]


def test_the_denoising_strength_means_the_same_on_a_line_and_to_the_server(cli, server, tmp_path):
    (picture := Image.new("RGB", (16, 16))).save(tmp_path / "in.png")
    body = {"denoising_strength": 0.4}
    from_lines(cli, [body], "--init-img", tmp_path / "in.png", command="img2img")
    settings = served(server, body | {"init_images": [as_text(picture)]}, "img2img")
    assert drawn(cli, "strength", "img2img_steps") == [(settings.strength, settings.img2img_steps)] == [(0.4, "a1111")]
    from_lines(cli, [body], "--hires_scale", 2)
    assert drawn(cli, "hires_strength") == [(served(server, body | {"enable_hr": True}).hires_strength,)] == [(0.4,)]


@pytest.mark.parametrize("first, second", [("scale=1,2", "cfg_scale=3,4"), ("schedule=ays", "scheduler=Karras")])
def test_two_axes_of_one_setting_are_refused(cli, first, second):
    assert "both --compare flags set" in cli("--compare", first, "--compare", second, status=2)
