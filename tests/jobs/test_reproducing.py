"""Every picture can be made again from its text, and none comes from a file that changed on the way."""

import dataclasses
import hashlib
import json
import multiprocessing
import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph.api.fields import declarations
from sdgraph.api.infotext import describe
from sdgraph.api.infotext_reading import parse
from sdgraph.api.notes import notes_of
from sdgraph.api.request import Item, Request, Settings
from sdgraph.checks.selftest import run_selftest
from sdgraph.cli import generation
from sdgraph.jobs.picture_files import encode
from tests import add_ons, oracle, reference
from tests.cli.test_cli import Cli, fill_disk_after
from tests.running import ROOT, InThisProcess

SMALL = ["--H", 64, "--W", 64, "--steps", 3, "--n_samples", 1, "--n_iter", 1]


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(generation, "make_workers", lambda options, *_: [InThisProcess(options)])
    monkeypatch.chdir(tmp_path)
    return Cli(tmp_path / "out", capsys)


@pytest.fixture(scope="module")
def stock(checkpoint):
    return oracle.pipeline("sd1", checkpoint("sd1"))


@pytest.fixture
def model(checkpoint, tmp_path):
    shutil.copy(reference.config("sd1"), tmp_path / "model.yaml")
    return shutil.copy(checkpoint("sd1"), tmp_path / "model.safetensors")


def pictures(cli):
    return [Image.open(path) for path in sorted(cli.out.glob("samples/*"))]


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-4000, os.SEEK_END)
        file.write(bytes(4000))


@pytest.mark.parametrize(
    "command, flags, files",
    [
        (
            "txt2img",
            "--prompt_syntax a1111 --prompt (a:0.2),[b|c] --negative_prompt d --lora style.safetensors:0.123",
            "",
        ),
        ("txt2img", "--sampler dpmpp_2m --clip_skip 2 --guidance_rescale 0.5 --guidance_interval 0,0.7 --fast", ""),
        (
            "txt2img",
            "--schedule 9,2,1 --ddim_eta 0.5 --zero_snr --hires_scale 1 --hires_size 72,96 --hires_steps 2",
            "",
        ),
        ("txt2img", "--control_scale 0.4 --control_end 0.7", "--controlnet canny --control_image photo.png"),
        ("txt2img", "--seed_mode stream --n_samples 2 --n_iter 2 --sampler euler_a", ""),
        ("img2img", "--strength 0.5 --img2img_steps a1111 --sampler heun --karras", "--init-img photo.png"),
    ],
)
def test_from_png(cli, model, stock, tmp_path, command, flags, files):
    oracle.write_lora(stock, tmp_path / "style.safetensors")
    add_ons.controlnet(stock.unet).save_pretrained(tmp_path / "canny")
    add_ons.picture(0).save("photo.png")
    cli("--ckpt", model, *SMALL, "--seed", 9, "--scale", 4, *flags.split(), *files.split(), command=command)
    first = pictures(cli)[-1]
    log = cli("--ckpt", model, "--from-png", first.filename, *files.split(), command=command)
    again = pictures(cli)[-1]
    assert again.filename != first.filename and "warning" not in log
    assert (again.tobytes(), again.info["parameters"]) == (first.tobytes(), first.info["parameters"])
    assert f"Model hash: {hashlib.sha256(model.read_bytes()).hexdigest()[:10]}," in first.info["parameters"]


def test_from_a1111s_text_and_from_format_1(cli, tmp_path):
    picture = Image.new("RGB", (8, 8))
    fields = "Steps: 3, Sampler: DPM++ 2M Karras, CFG scale: 4, Seed: 5, Size: 64x96, Model hash: abc, Model: demo, "
    picture.info["parameters"] = (
        f'a (red:1.3)\ncircle\nNegative prompt: blue\n{fields}ENSD: 31337, Lora hashes: "a: 1, b: 2"'
    )
    (tmp_path / "theirs.jpg").write_bytes(encode(picture, "jpeg"))
    log = cli("--from-png", "theirs.jpg", "--seed", 6)
    assert all(words in log for words in ("ENSD: 31337", "came from a GPU", "it had Model hash: abc"))
    same = {"negative_prompt": "blue", "sampler": "dpmpp_2m", "karras": True, "prompt_syntax": "a1111", "scale": 4}
    wanted = sdgraph.load(use_graph=False)("a (red:1.3)\ncircle", steps=3, seed=6, width=64, height=96, **same)
    reference.assert_same_pictures(pictures(cli), wanted, 0, 0)
    assert "ENSD" in cli("--from-png", "theirs.jpg", "--strict", status=2)
    old = ROOT / "tests" / "data" / "formats" / "run-1" / "samples" / "00000.png"
    assert "warning" not in cli("--from-png", old)
    reference.assert_same_pictures(pictures(cli)[-1:], [Image.open(old)])


FORMATS = ROOT / "tests" / "data" / "formats"


@pytest.mark.parametrize("run", ["run-1-markup", "run-2"])
def test_a_stored_run_resumes_and_reproduces_as_it_was_made(cli, run):
    """Both have a prompt with markup and a long one. Version 1's run read them as plain words; its PNG text is 2."""
    stored = [Image.open(path) for path in sorted((FORMATS / run / "samples").iterdir())]
    shutil.copytree(FORMATS / run / ".sdgraph", cli.out / ".sdgraph")
    cli("--resume")
    assert json.loads((cli.out / ".sdgraph" / "run-0000.json").read_text())["format"] == 3
    for picture in stored:
        cli("--from-png", picture.filename)
    reference.assert_same_pictures(pictures(cli), stored * 2)
    syntaxes = {parse(picture.info["parameters"]).fields.get("Prompt syntax") for picture in pictures(cli)}
    assert syntaxes == {"plain" if run == "run-1-markup" else None}


@pytest.mark.parametrize("run", ["run-1-sde", "run-2-sde"])
def test_an_sde_picture_from_before_brownian_noise_is_made_again(cli, run):
    stored = Image.open(FORMATS / run / "samples" / "00000.png")
    shutil.copytree(FORMATS / run / ".sdgraph", cli.out / ".sdgraph")
    cli("--resume")
    cli("--from-png", stored.filename)
    cli("--from-png", pictures(cli)[-1].filename)
    cli("--from-png", stored.filename, "--sde_noise", "brownian")
    *same, brownian = pictures(cli)
    reference.assert_same_pictures(same, [stored] * 3)
    assert reference.levels_apart(brownian, stored).mean() > 1


def test_a_vae_that_was_tiled_for_lack_of_memory_is_recorded_and_reproduced(cli, tmp_path):
    def refuse_large(_, inputs):
        if inputs[0].shape[-1] > 32:
            raise MemoryError

    pipe, size = sdgraph.load(device="cpu", use_graph=False), {"steps": 1, "height": 64, "width": 320}
    (whole,) = pipe(**size)
    assert pipe(tiled_vae=True, **size)[0].tobytes() != whole.tobytes() == pipe(**size)[0].tobytes()
    pipe._model.vae.decoder.conv_in.register_forward_pre_hook(refuse_large)
    (tiled,) = pipe(**size)
    assert "Tiled VAE: True" in tiled.info["parameters"] and "Tiled" not in whole.info["parameters"]
    (tmp_path / "tiled.png").write_bytes(encode(tiled))
    cli("--from-png", "tiled.png")
    reference.assert_same_pictures(pictures(cli), [tiled])
    assert reference.levels_apart(tiled, whole).max() > 1


def test_a_picture_that_was_made_eagerly_in_float32_is_made_so_again(cli, tmp_path):
    pipe = sdgraph.load(device="cpu", use_graph=False)
    request = Request((Item("a red circle", 3),), Settings(2, height=64, width=64)).resolved(pipe._info)
    (picture,) = pipe._render(request, None)
    notes_of(picture).precision, notes_of(picture).ran_eagerly = "float32", True
    describe([picture], request, dataclasses.replace(pipe._info, precision="mixed int16"))
    assert "Precision: float32, Backend: eager" in picture.info["parameters"]
    (tmp_path / "eager.png").write_bytes(encode(picture))
    assert "warning" not in cli("--from-png", "eager.png")
    flags = json.loads((cli.out / ".sdgraph" / "run-0000.json").read_text())["flags"]
    assert (flags["backend"], flags["precision"]) == ("eager", "full")
    reference.assert_same_pictures(pictures(cli), [picture], 0, 0)


def test_our_own_text_is_followed_whole_or_refused(cli, tmp_path):
    picture = Image.new("RGB", (8, 8))
    picture.info["parameters"] = "a fox\nSteps: 2, Model: demo, VAE: other, sdgraph format: 3"
    (tmp_path / "made.png").write_bytes(encode(picture))
    assert "pass it with --vae" in cli("--from-png", "made.png", status=2)


def test_every_setting_shows_in_the_text(checkpoint, stock, tmp_path):
    """A new setting fails here until it has a value below, and a place in the text."""
    info = oracle.load_ours(checkpoint)._info
    info = type(info)(**vars(info) | {"controlnets": ("a",), "ip_adapters": ("b",), "refiner": "c"})
    takes_all = frozenset(field.name for field, _ in declarations(Settings))
    info = dataclasses.replace(info, capabilities=dataclasses.replace(info.capabilities, settings=takes_all))
    one, other = add_ons.picture(0), add_ons.picture(1)
    values = {"steps": 7, "sampler": "heun", "karras": True, "eta": 0.5, "height": 72, "width": 72, "fast": True}
    values |= {"prompt_syntax": "a1111", "strength": 0.3, "img2img_steps": "a1111", "clip_skip": 2, "schedule": "ays"}
    values |= dict.fromkeys(("init_image", "mask", "control_image", "ip_image"), other)
    values |= dict.fromkeys(("original_size", "crop_top_left", "target_size", "hires_size"), (80, 96))
    values |= {f"{kind}_{part}": 0.5 for kind in ("control", "ip") for part in ("scale", "start", "end")}
    values |= {"guidance_rescale": 0.5, "guidance_interval": (0, 0.5), "refiner_start": 0.5, "hires_scale": 3}
    values |= {"hires_upscaler": "nearest", "hires_steps": 2, "hires_strength": 0.1, "tiled_vae": True}
    values |= {"reference": other, "frames": 5, "fps": 8, "shift": 2}
    values |= {"penultimate_sigma": "discard", "sde_noise": "independent", "hires_guidance": 2, "control_mask": other}
    values |= {"control_preprocessor": "tile:2", "control_resolution": 128, "control_resize": "crop"}
    values |= {"control_mode": "prompt", "control_type": "depth"}
    needed = {"eta": {"sampler": "ddim"}, "sde_noise": {"sampler": "dpmpp_2m_sde"}}
    needed["control_resolution"] = {"control_preprocessor": "canny"}
    needed["control_mask"] = {"control_preprocessor": "inpaint", "control_mask": one}

    def text(**settings):
        describe([picture := one.copy()], Request((Item("", 0),), Settings.given(**settings)).resolved(info), info)
        return picture.info["parameters"]

    for field, declared in declarations(Settings):
        base = {"control_image": one, "ip_image": one, "sampler": "euler"} | needed.get(field.name, {})
        base |= {"init_image": one, "mask": one} if declared.needs_picture else {"hires_scale": 2}
        assert text(**base) != text(**base | {field.name: values[field.name]}), field.name


WORDS = st.lists(st.sampled_from(["a", " ", "\n", ",", ":", '"', "Steps: 3", "\nSteps: 4, Seed: 1", "é"])).map("".join)


@given(WORDS, WORDS)
def test_any_prompt_reads_back(prompt, negative):
    text = "\n".join([prompt, *[f"Negative prompt: {negative}"] * bool(negative), 'Steps: 2, Loras: "a:1, b:2"'])
    assert parse(text) == (prompt, negative, {"Steps": "2", "Loras": "a:1, b:2"})


def test_a_checkpoint_that_is_written_to_is_named_and_one_that_is_moved_stays_in_use(model, checkpoint):
    pipe = sdgraph.load(model, device="cpu", use_graph=False)
    first = oracle.draw_ours(pipe, steps=1)
    os.utime(model, (1, 1))
    moved = model.rename(model.with_name("moved"))
    shutil.copy(checkpoint("sd2-v"), model)
    reference.assert_same_pictures(oracle.draw_ours(pipe, steps=1), first, 0, 0)
    overwrite(moved)
    with pytest.raises(sdgraph.InputError, match="model.safetensors has changed"):
        oracle.draw_ours(pipe, steps=1)


def test_a_replaced_lora_is_read_again_by_a_tag_and_named_if_it_was_set(checkpoint, stock, tmp_path):
    def write(name, seed):
        oracle.write_lora(stock, tmp_path / "new", seed).replace(tmp_path / f"{name}.safetensors")

    def draw(pipe):
        return oracle.draw_ours(pipe, "a fox <lora:style>", steps=2, prompt_syntax="a1111")

    pipe = oracle.load_ours(checkpoint, lora_dir=tmp_path)
    write("style", 1)
    first = draw(pipe)
    write("style", 2)
    reference.assert_same_pictures(second := draw(pipe), draw(oracle.load_ours(checkpoint, lora_dir=tmp_path)), 0, 0)
    assert first[0].info["parameters"] != second[0].info["parameters"]
    write("base", 3)
    pipe.set_loras([tmp_path / "base.safetensors"])
    write("base", 4)
    with pytest.raises(sdgraph.InputError, match="base.safetensors has changed"):
        draw(pipe)


@pytest.mark.parametrize("name", ["model.safetensors", "model.yaml", "style.safetensors", "words/ink.safetensors"])
def test_a_run_resumes_only_with_the_files_that_it_began_with(cli, model, stock, tmp_path, monkeypatch, name):
    oracle.write_lora(stock, tmp_path / "style.safetensors")
    (tmp_path / "words").mkdir()
    save_file({"emb_params": torch.ones(9, 128)}, tmp_path / "words" / "ink.safetensors")
    flags = ["--prompt", "ink <lora:style>", "--prompt_syntax", "a1111", "--embeddings_dir", "words", "--n_iter", 2]
    fill_disk_after(monkeypatch, 1)
    cli("--ckpt", model, *SMALL, *flags, status=1)
    fill_disk_after(monkeypatch, 99)
    kept = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(kept[:-1] + b" ")
    assert f"{name} has changed" in cli("--resume", status=2)
    (tmp_path / name).write_bytes(kept)
    cli("--resume")
    assert len(pictures(cli)) == 2


@pytest.mark.parametrize("line", ["a (red:130.0) circle", "a <lora:absent>", "(a:1.1) BREAK " * 17, "a --width 100"])
def test_a_line_that_only_the_model_can_judge_is_named_before_sampling(cli, tmp_path, line):
    flags = ["--from-file", "p.txt", *SMALL]
    (tmp_path / "p.txt").write_text(f"red\n\n{line}\nblue")
    assert "p.txt, line 3: " in cli(*flags, status=2) and not pictures(cli)
    (tmp_path / "p.txt").write_text("red\n\ngreen\nblue")
    cli(*flags, "--resume")
    assert len(pictures(cli)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("supervised", [False, True])
def test_a_forked_child_and_its_parent_each_get_their_own_picture(supervised):
    def draw(prompt):
        return pipe(prompt, steps=2, height=64, width=64)[0].tobytes()

    threads, (reader, writer) = torch.get_num_threads(), multiprocessing.Pipe(duplex=False)
    torch.set_num_threads(2)
    with sdgraph.load(device="cpu", precision="full", supervised=supervised, use_graph=not supervised) as pipe:
        red, blue = draw("a red circle"), draw("a blue square")
        child = multiprocessing.get_context("fork").Process(
            target=lambda: (writer.send(draw("a red circle")), pipe.close())
        )
        child.start()
        try:
            assert draw("a blue square") == blue and reader.poll(60)
            made = reader.recv()
            child.join(60)
        finally:
            child.kill()
            torch.set_num_threads(threads)
        reference.assert_same_pictures([list(made)], [list(red)])
        assert draw("a blue square") == blue and not pipe.runner.report().get("restarts")


@pytest.mark.parametrize(
    "loaded, called",
    [
        *(({name: 3}, {}) for name in ("ckpt", "vae", "controlnet", "loras")),
        ({"clip_skip": "2"}, {}),
        ({"loras": "style.safetensors"}, {}),
        ({"supervised": True, "step_timeout": "long"}, {}),
        *(({}, {name: 3.5}) for name in ("sampler", "init_image", "progress", "original_size", "karras", "stepz")),
        ({}, {"width": 8, "height": 8}),
    ],
)
def test_wrong_arguments_are_bad_input(loaded, called):
    with pytest.raises(sdgraph.InputError):
        sdgraph.load(use_graph=False, **loaded)(**called)


def test_selftest_passes_a_sound_model_and_fails_one_with_nan(tmp_path):
    lines, demo = [], ROOT / "ckpt" / "demo.safetensors"
    assert run_selftest("cpu", "auto", lines.append, str(demo)) and "unet_step on fx (7 replays)" in lines[-2]
    weights = load_file(demo)
    save_file(weights | {(key := "model.diffusion_model.out.2.bias"): weights[key] * torch.nan}, tmp_path / "nan")
    assert not run_selftest("cpu", "eager", lines.append, str(tmp_path / "nan"), "configs/demo.yaml")
    assert "even in float32" in lines[-4] and "--precision" not in lines[-4]
