"""Video models from separate files, against diffusers' own pipelines; MP4 files; and the video commands."""

import io
import json
import weakref

import av
import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph import InputError
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelOptions
from sdgraph.api.video import Sound, Video, encode_mp4, metadata_of, with_metadata
from sdgraph.bench.measure import Workload, measure
from sdgraph.cli import generation
from sdgraph.pipeline import video_decoding
from sdgraph.workers.warm_up import Shape, warm_up_request
from tests import downloads
from tests.pipeline.test_separate_files import PHOTO, load_from_folder, model, run  # noqa: F401
from tests.running import InThisProcess

pytestmark = pytest.mark.slow


@pytest.fixture
def encoded(monkeypatch):
    """The frames and the sound of each video, as they were before H.264 and AAC."""
    downloads.narrow_encoders(monkeypatch)
    made = []

    def encode(frames, size, fps, sound):
        made.append((np.stack(list(frames)), sound))
        return encode_mp4(made[-1][0], size, fps, sound)

    monkeypatch.setattr(video_decoding, "encode_mp4", encode)
    return made


def assert_same_video(ours, stock, **keywords):
    result = stock(prompt="a fox", generator=torch.Generator().manual_seed(42), output_type="np", **keywords)
    frames, sound = ours
    expected = 255 * result.get("videos" if isinstance(stock, diffusers.ModularPipeline) else "frames")[0]
    assert frames.shape == expected.shape and np.abs(frames - expected).max() < 0.6 and expected.std() > 5
    assert (sound is None) == (result.get("audio") is None)
    if sound:
        np.testing.assert_allclose(sound.samples, result.get("audio")[0], atol=2e-4)


@pytest.mark.parametrize(
    "name, from_picture",
    [("wan", False), ("wan_i2v", True), ("wan_experts", True), ("wan_5b", False), ("wan_5b", True)],
)
def test_wan(model, encoded, name, from_picture):  # noqa: F811
    stock, defaults, paths = model(name)
    pipe = load_from_folder(paths, refiner=paths[3].name if name == "wan_experts" else None)
    if from_picture:
        defaults = defaults | {"image": PHOTO}
        if name == "wan_5b":
            stock = diffusers.WanImageToVideoPipeline(**stock.components, expand_timesteps=True)
    (video,) = pipe("a fox", steps=3, frames=9, height=32, width=64, init_image=PHOTO if from_picture else None)
    assert_same_video(encoded[0], stock, **defaults, num_inference_steps=3, num_frames=9, height=32, width=64)
    assert [frame.size for frame in video.frames()] == [(64, 32)] * 9
    assert f"Frames: 9, FPS: {24.0 if name == 'wan_5b' else 16.0}" in video.info["parameters"]


@pytest.mark.parametrize("name, from_picture", [("ltx2", False), ("ltx23", True)])
def test_ltx2(model, encoded, name, from_picture):  # noqa: F811
    (stock, defaults, paths), size = model(name), {"height": 64, "width": 64}
    pipe = load_from_folder(paths)
    pipe._fixed_keywords["max_sequence_length"] = 128  # the usual 1024 tokens take seconds
    if from_picture:
        stock, defaults = diffusers.LTX2ImageToVideoPipeline(**stock.components), defaults | {"image": PHOTO}
    (video,) = pipe("a fox", frames=9, fps=12, init_image=PHOTO if from_picture else None, **size)
    assert_same_video(encoded[0], stock, **defaults, num_frames=9, frame_rate=12, max_sequence_length=128, **size)
    with av.open(io.BytesIO(video.mp4)) as file:
        assert (file.streams.video[0].average_rate, file.streams.audio[0].channels) == (12, 2)
        assert file.streams.audio[0].rate == (48000 if name == "ltx23" else 24000)


@pytest.mark.parametrize("name, from_picture", [("h3", False), ("h3_pruned", True)])
def test_minimax_h3(model, encoded, name, from_picture):  # noqa: F811
    (stock, _, paths), size = model(name), {"height": 32, "width": 64}
    pipe, picture, steps = load_from_folder(paths), PHOTO if from_picture else None, []
    pipe("a fox", steps=2, sampler="euler", frames=22, init_image=picture, progress=lambda *n: steps.append(n), **size)
    assert_same_video(encoded[0], stock, image=picture, num_inference_steps=3, num_frames=22, **size)
    assert steps[-1] == (2, 2)
    for keywords, message in [({"frames": 30}, "17 frames plus 5, not 30; try 39"), ({"fps": 30}, "only --fps 24")]:
        with pytest.raises(InputError, match=message):
            pipe("a fox", **keywords)


def test_a_video_is_replayed(model, encoded):  # noqa: F811
    stock, defaults, paths = model("wan")
    pipe = load_from_folder(paths, use_graph=True, strict=True, precision="full")
    pipe("a fox", steps=2, frames=17, height=16, width=32)
    assert_same_video(encoded[0], stock, **defaults, num_inference_steps=2, num_frames=17, height=16, width=32)
    replayed = {stage["stage"] for stage in pipe.runner.report()["stages"] if stage["replays"]}
    assert replayed >= {"transformer", "vae_decode"}


def test_each_expert_has_its_own_loras(model, encoded, tmp_path):  # noqa: F811
    (_, _, paths), layer = model("wan_experts"), "blocks.0.cross_attn.v"
    down, up = torch.randn(2, 128) / 4, torch.randn(128, 2)
    factors = {f"diffusion_model.{layer}.lora_down.weight": down, f"diffusion_model.{layer}.lora_up.weight": up}
    save_file(factors, lora := tmp_path / "lora.safetensors")
    for path, strength in ((paths[0], 0.5), (paths[3], -1)):
        state = load_file(path)
        save_file(state | {f"{layer}.weight": state[f"{layer}.weight"] + strength * up @ down}, tmp_path / path.name)
    folder, call = paths[0].parents[1], {"steps": 3, "frames": 1, "height": 32, "width": 32, "init_image": PHOTO}
    common = {"device": "cpu", "use_graph": False, "models_dir": folder, "tokenizer": folder / "tokenizer"}
    sdgraph.load(tmp_path / paths[0].name, refiner=tmp_path / paths[3].name, **common)("a fox", **call)
    sdgraph.load(paths[0], refiner=paths[3], **common)("a fox", **call)
    pipe = sdgraph.load(paths[0], refiner=paths[3], loras=[(lora, 0.5)], refiner_loras=[(lora, -1)], **common)
    assert 'Loras: "lora:0.5", Refiner loras: "lora:-1"' in pipe("a fox", **call)[0].info["parameters"]
    merged, plain, ours = (frames.astype(float) for frames, _ in encoded)
    assert np.abs(ours - merged).max() <= 1 < np.abs(plain - merged).max()
    with pytest.raises(InputError, match="one of the two experts"):
        sdgraph.load(paths[0], **common)
    with pytest.raises(InputError, match="is not a transformer of Wan 2.2 image to video"):
        sdgraph.load(paths[0], refiner=model("wan")[2][0], **common)


def blurring_decoder(latents):
    """It has the time axis of LTX-2's decoder, and each frame depends on the three latents before and after its own."""
    blurred = torch.nn.functional.avg_pool3d(torch.nn.functional.pad(latents, (0, 0, 0, 0, 3, 3)), (7, 1, 1), 1)
    return blurred.repeat_interleave(8, 2)[:, :, 7:]


@pytest.mark.parametrize("kind, frames", [("MiniMaxH3", 90), ("LTX2Video", 161)])
@torch.no_grad()
def test_a_long_video_is_decoded_in_windows(model, kind, frames):  # noqa: F811
    axis, sizes = video_decoding.TIME_AXES[f"AutoencoderKL{kind}"]._replace(window=2), []
    latents = torch.randn(1, 24, axis.latents_for(frames), 2, 2)

    def decode(part):
        sizes.append(part.shape[2])
        return model("h3")[0].vae.decode(part).sample if kind == "MiniMaxH3" else blurring_decoder(part)

    ours = torch.cat(list(video_decoding._windows(decode, latents, axis)), 2)
    assert ours.shape[2] == frames and max(sizes) < latents.shape[2]
    torch.testing.assert_close(ours, decode(latents))


def test_an_mp4_keeps_its_colours_its_sound_and_its_text_and_no_frame(tmp_path):
    colours, alive = [(200, 30, 40), (20, 180, 60), (30, 40, 220)] * 20, weakref.WeakValueDictionary()

    def frames():
        for number, colour in enumerate(colours):
            assert len(alive) <= 2
            alive[number] = frame = np.full((32, 48, 3), colour, np.uint8)
            yield frame

    tone = np.sin(np.arange(48000, dtype=np.float32) / 10)[None].repeat(2, 0) / 2
    text = 'a "fox"; 狐\nSteps: 2, Seed: 1'
    video = Video(with_metadata(encode_mp4(frames(), (48, 32), 29.97, Sound(tone, 24000)), text, "tag"), (48, 32), {})
    video.save(tmp_path / "a.mp4")
    assert np.abs(np.array([frame.getpixel((9, 9)) for frame in video.frames()]) - colours).max() <= 4
    assert metadata_of(tmp_path / "a.mp4").items() >= {"comment": text, "description": "tag"}.items()
    with av.open(tmp_path / "a.mp4") as file:
        assert file.streams.video[0].average_rate == pytest.approx(29.97)
        heard = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], 1)
    assert np.abs(heard[:, 2000:46000] - tone[:, 2000:46000]).max() < 0.05


def test_the_commands_resume_and_make_a_video_again(model, encoded, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr(generation, "make_workers", lambda options, *args, **kwargs: [InThisProcess(options)])
    folder = (paths := model("wan_5b")[2])[0].parents[1]
    files = ["--ckpt", paths[0], "--models_dir", folder, "--tokenizer", folder / "tokenizer"]
    PHOTO.save(photo := tmp_path / "photo.png")
    job = [*files, "--prompt", "a fox", "--H", 32, "--W", 64, "--steps", 2, "--n_samples", 2, "--outdir", tmp_path]
    more = ["--frames", 5, "--fps", 8, "--shift", 2, "--sampler", "euler_a", "--init-img", photo]
    assert run("img2vid", *job, *more) == 0
    first, second = sorted(tmp_path.glob("samples/*.mp4"))
    record, before = tmp_path / ".sdgraph/run-0000.json", second.read_bytes()
    record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": False})), second.unlink()
    assert run("img2vid", "--resume", "--outdir", tmp_path) == 0
    assert sorted(tmp_path.glob("samples/*")) == [first, second] and second.read_bytes() == before
    assert run("img2vid", *files, "--from-png", second, "--init-img", photo, "--outdir", tmp_path / "again") == 0
    assert np.array_equal(encoded[-1][0], encoded[1][0]) and not np.array_equal(encoded[0][0], encoded[1][0])
    for arguments, message in [
        (["txt2img", *job], "makes videos; use sdgraph txt2vid"),
        (["txt2vid", "--outdir", tmp_path], "makes pictures; use sdgraph txt2img"),
        (["txt2vid", *job, "--frames", 8], "not 8; try 9"),
        (["txt2vid", *files, "--from-png", first], "use img2vid"),
    ]:
        capsys.readouterr()
        assert run(*arguments) == 2 and message in capsys.readouterr().err


def test_a_diffusers_folder_makes_video(model, encoded, tmp_path):  # noqa: F811
    stock, defaults, _ = model("wan")
    stock.save_pretrained(tmp_path)
    sdgraph.load(tmp_path, device="cpu", use_graph=False)("a fox", steps=2, frames=5, height=16, width=32)
    assert_same_video(encoded[0], stock, **defaults, num_inference_steps=2, num_frames=5, height=16, width=32)


def test_bench_and_warmup_give_a_picture_to_a_model_that_needs_one(model, monkeypatch):  # noqa: F811
    folder = (paths := model("wan_experts")[2])[0].parents[1]
    files = {"models_dir": str(folder), "tokenizer": str(folder / "tokenizer"), "refiner": str(paths[3])}
    options = ModelOptions(str(paths[0]), **files, device="cpu", backend="eager").checked()
    (first_frame,) = InThisProcess(options).render(warm_up_request(Shape(32, 16, 1), frames=5), None)
    assert first_frame.size == (32, 16) and notes_of(first_frame).video
    monkeypatch.setenv("SDGRAPH_CACHE_DIR", "")  # `measure` expects a process of its own, and sets this
    measured = measure(options, Workload(32, 16, 1, steps=3, repeats=1, frames=5))
    assert measured["shape"] == "32x16x1, 5 frames" and {"transformer", "transformer_2"} <= measured["stages"].keys()
