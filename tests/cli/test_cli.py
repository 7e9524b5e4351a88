"""Flags, files and `--resume`. The worker here is a stand-in that draws each picture's seed."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sdgraph.api.options import ModelInfo
from sdgraph.cli import generation
from sdgraph.cli.main import main
from sdgraph.formats.locate import locate
from sdgraph.host.files import write_new
from sdgraph.jobs import outputs
from tests import reference

ROOT = Path(__file__).parents[2]


class SeedPainter:
    device = "cpu"

    def __init__(self, options, requests):
        self.options, self.requests = options, requests

    def start(self):
        located = locate(self.options.ckpt, self.options.config)
        return ModelInfo.of(located.spec, located.path, self.options)

    def render(self, request, progress=None):
        self.requests.append(request)
        return [Image.new("RGB", request.settings.size, (item.seed % 256, 9, 9)) for item in request.items]

    def find_fault(self, requests):
        return None

    def report(self):
        return {"device": "cpu", "stages": [], "fallbacks": []}

    def close(self):
        pass


class Cli:
    def __init__(self, out, capsys):
        self.out, self._capsys, self.requests, self.options = out, capsys, [], None

    def make_workers(self, options, *args, **kwargs):
        self.options = options
        return [SeedPainter(options, self.requests)]

    def __call__(self, *flags, command="txt2img", status=0):
        self.requests.clear()
        with pytest.raises(SystemExit) as stop:
            main([command, "--outdir", str(self.out), *map(str, flags)])
        captured = self._capsys.readouterr()
        assert (stop.value.code, captured.out) == (status, ""), captured.err
        return captured.err

    @property
    def items(self):
        return [item for request in self.requests for item in request.items]

    def seeds(self):
        return {path.name: Image.open(path).getpixel((0, 0))[0] for path in sorted(self.out.glob("samples/*"))}


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    runner = Cli(tmp_path / "out", capsys)
    monkeypatch.setattr(generation, "make_workers", runner.make_workers)
    return runner


def test_defaults_names_and_grid(cli):
    from torchvision.utils import make_grid

    log = cli()
    assert "demo model" in log and "--ckpt" in log and "images/s" in log and "peak memory" in log
    assert cli.seeds() == {f"{i:05}.png": 42 + i for i in range(9)}
    assert (cli.options.backend, cli.requests[0].settings.steps, cli.requests[0].settings.size) == (
        "eager",
        50,
        (128, 128),
    )
    tiles = torch.stack([torch.tensor(np.array(Image.open(p))) for p in sorted(cli.out.glob("samples/*"))])
    assert np.array_equal(
        Image.open(cli.out / "grid-0000.png"), make_grid(tiles.permute(0, 3, 1, 2), 3).permute(1, 2, 0)
    )


def test_real_models_get_the_defaults_of_sd2_or_sdxl(cli, checkpoint):
    for name, wanted in (("sd1", ((512, 512), "ddim", 9)), ("sdxl", ((1024, 1024), "euler", 5))):
        cli("--ckpt", checkpoint(name), "--config", reference.config(name), "--n_iter", 1, "--n_samples", 1)
        assert (cli.requests[0].settings.size, cli.requests[0].settings.sampler, cli.items[0].scale) == wanted


def test_png_text_is_a1111s(cli):
    prompt = 'ein "Fuchs", 🦊\nzwei: <b>'
    cli("--prompt", prompt, "--negative_prompt", "dull", "--k_sampler", "dpmpp_2m", "--karras", "--W", 64, "--seed", 7)
    assert (
        Image.open(cli.out / "samples" / "00001.png")
        .info["parameters"]
        .startswith(
            f"{prompt}\nNegative prompt: dull\nSteps: 50, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 3.0, "
            "Seed: 8, Size: 64x128, Model: demo, RNG: CPU, sdgraph format: 4, Version: sdgraph"
        )
    )


def test_add_ons_flags_are_recorded_and_resumed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "ckpt" / "demo.safetensors", "net.safetensors")  # only a real worker would read it
    Image.new("RGB", (64, 64), "red").save("hint.png")
    one = ["--controlnet", "net.safetensors", "--control_image", "hint.png"]
    flags = [*one, *one, "--control_scale", 0.5, "--control_scale", 2, "--control_end", 0.8, "--schedule", "3,1"]
    assert "one --control_image FILE for each --controlnet" in cli(*one[:2], status=2)
    cli(*flags, "--n_iter", 1)
    settings, record = cli.requests[0].settings, cli.out / ".sdgraph" / "run-0000.json"
    assert [guide[1:4] for guide in settings.image_conditions("control")] == [(0.5, 0, 0.8), (2, 0, 0.8)]
    for again, folder in ((flags, tmp_path), ([], ROOT)):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": False}))
        (cli.out / "samples" / "00001.png").unlink()
        monkeypatch.chdir(folder)
        cli(*again, "--resume")
        assert cli.requests[0].settings == settings and len(cli.seeds()) == 3


def test_the_original_scripts_flags(cli):
    old = ["--ddim_steps", 7, "--dpm_solver", "--fixed_code", "--C", 4, "--f", 8, "--n_rows", 2, "--skip_grid"]
    log = cli(*old, "--use_hpu_graph", "--bf16", "--softmax_flavor", 0, "--laion400m", "--torchscript", "--ipex")
    assert log.count("is ignored") == 3 and not list(cli.out.glob("grid*"))
    assert (cli.options.backend, cli.options.precision, cli.options.softmax_flavor) == ("auto", "bf16", "0")
    assert (cli.requests[0].settings.steps, cli.requests[0].settings.sampler) == (7, "dpm")
    assert [item.seed for item in cli.items] == [42, 43, 44] * 3
    cli("--plms", "--skip_save", "--seed_mode", "stream")
    assert [request.stream for request in cli.requests] == [(42, 0), (42, 1), (42, 2)]
    assert len(cli.seeds()) == 9 and (cli.out / "grid-0000.png").exists()


def test_a_prompt_file_keeps_its_order_and_pads_the_last_batch(cli, tmp_path):
    (tmp_path / "p.txt").write_bytes("red\r\n\r\nbleu é".encode("utf-16"))
    cli("--from-file", tmp_path / "p.txt", "--repeat", 2, "--n_iter", 2)
    assert [item.prompt for item in cli.items] == ["red", "red", "bleu é", "bleu é"] * 2
    assert [(len(request.items), request.batch_size) for request in cli.requests] == [(3, 3), (3, 3), (2, 3)]


def test_grids_are_paged_and_a_second_run_overwrites_nothing(cli):
    cli("--n_iter", 22, "--H", 8, "--W", 16, "--n_rows", 8)
    assert [Image.open(path).size for path in sorted(cli.out.glob("grid*"))] == [(146, 82), (38, 12)]
    (cli.out / "samples" / "00003.png").unlink()
    cli("--n_iter", 1, "--seed", 0)
    assert list(cli.seeds().items())[-4:] == [("00065.png", 107), ("00066.png", 0), ("00067.png", 1), ("00068.png", 2)]
    assert (cli.out / "grid-0002.png").exists()


def test_writers_never_share_a_name(tmp_path):
    names = [tmp_path / str(number) for number in range(8)]
    threads = [threading.Thread(target=write_new, args=(bytes([number]), names)) for number in range(8)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert sorted(path.read_bytes()[0] for path in tmp_path.iterdir()) == list(range(8))


def test_an_interrupted_run_says_how_to_resume(cli, monkeypatch):
    def interrupt(data, names):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_new", interrupt)
        last_line = cli(status=1).splitlines()[-1]
    assert "error: interrupted" in last_line and "--resume" in last_line
    cli("--resume")
    assert len(cli.seeds()) == 9


def fill_disk_after(monkeypatch, files):
    written = []

    def write(data, names):
        if len(written) >= files:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.append(write_new(data, names))

    monkeypatch.setattr(outputs, "write_new", write)


@pytest.mark.parametrize("files", [0, 4, 9])
@pytest.mark.parametrize("same_flags", [True, False])
def test_resume_completes_a_run_that_met_a_full_disk(cli, monkeypatch, tmp_path, files, same_flags):
    (tmp_path / "p.txt").write_text("a\nb\nc\n")
    flags = ["--from-file", tmp_path / "p.txt", "--seed", 100]
    fill_disk_after(monkeypatch, files)
    log = cli(*flags, status=1)
    assert "No space left" in log and "--resume" in log and len(cli.seeds()) == files
    fill_disk_after(monkeypatch, 99)
    (tmp_path / "p.txt").write_text("edited")
    assert "had --seed 100" in cli("--resume", "--seed", 1, status=2)
    cli("--n_iter", 1, "--n_samples", 1)  # another run comes between
    cli("--resume", *flags * same_flags, "--use_graph")
    assert [item.prompt for item in cli.items] == list("abcabcabc"[files // 3 * 3 :])
    assert cli.seeds() == {f"{i:05}.png": 100 + i for i in range(9)} | {"00009.png": 42}
    assert Image.open(cli.out / "grid-0000.png").getpixel((300, 300))[0] == 108
    assert "already complete" in cli("--resume", *flags) and not cli.requests


def test_a_run_stored_in_format_1_resumes(cli):
    shutil.copytree(ROOT / "tests" / "data" / "formats" / "run-1", cli.out)
    cli("--resume")
    assert [(item.prompt, item.seed) for item in cli.items] == [("a blue square", 8)]
    assert list(cli.seeds()) == ["00000.png", "00001.png"]
    assert (cli.options.precision, cli.options.graph_precision) == ("auto", "full")  # as its first picture was
    cli("--n_iter", 1)
    assert cli.options.graph_precision == "mixed"


def test_a_long_prompt_file_streams(cli, monkeypatch, tmp_path):
    (tmp_path / "p.txt").write_text("a red circle\n" * 100_000)
    fill_disk_after(monkeypatch, 3)
    before = set(threading.enumerate())
    cli("--from-file", tmp_path / "p.txt", status=1)
    for thread in set(threading.enumerate()) - before:
        if thread.name.endswith("(_work)"):  # a stopped run must take no further batch
            thread.join()
    assert len(cli.requests) < 10
    assert json.loads((cli.out / ".sdgraph" / "run-0000.json").read_text())["pictures"] == 300_000


def test_img2img_flags(cli):
    init = reference.FOLDER / "sd1" / "init.png"
    cli("--init-img", init, "--ddim_steps", 9, command="img2img")
    assert [(r.settings.size, r.settings.strength, len(r.items)) for r in cli.requests] == [((64, 64), 0.8, 1)]
    assert "--init-img" in cli(command="img2img", status=2)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--steps", "x"], "--steps"),
        (["--nonsense"], "No such option"),
        (["--H", 100], "multiple of 8"),
        (["--n_samples", 500], "from 1 to 64"),
        (["--n_iter", 10**9], "limit"),
        (["--plms", "--dpm"], "several samplers"),
        (["--f", 16], "this model's is 8"),
        (["--device", "gpu"], "unknown device"),
        (["--backend", "turbo"], "unknown backend"),
        (["--step_timeout", 0], "timeout"),
        (["--ckpt", "absent.ckpt"], "can't read absent.ckpt"),
        (["--config", "configs/stable-diffusion/v1-inference.yaml"], "--ckpt"),
        (["--lora", "absent:0.5"], "can't read absent"),
        (["--from-file", os.devnull], "no prompts"),
        (["--outdir", f"{os.devnull}/out"], "another --outdir"),
        (["--report", ROOT], "--report"),
        (["--H", 8, "--W", 8], "single latent"),
        *(([flag, "~nobody-at-all/x"], "can't use") for flag in ("--ckpt", "--from-file", "--outdir", "--report")),
        *(([flag, "x" * 300], "name too long") for flag in ("--ckpt", "--config", "--vae", "--lora_dir", "--from-png")),
        (["--compare", "scale"], "as in scale=3,5,7"),
        (["--compare", "colour=red"], "no setting named 'colour'"),
        (["--compare", "steps=4,0"], "step count"),
        (["--compare", "lora=0,1"], "needs --lora"),
        (["--from-png", reference.FOLDER / "sd1" / "init.png"], "no parameters text"),
        (["--resume"], "no txt2img run"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(cli, flags, message):
    (line,) = [line for line in cli(*flags, status=2).splitlines() if "using the demo model" not in line]
    assert line.startswith("sdgraph: error: ") and message in line
    assert not cli.requests and not list(cli.out.glob(".sdgraph/run*"))


@pytest.mark.parametrize("flags", [["--help"], ["txt2img", "--help"], ["txt2img", "--H", "9"], ["cache"]])
def test_help_and_argument_errors_import_no_torch(flags):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "sdgraph", *flags], capture_output=True, text=True)
    assert done.returncode == (2 if "9" in flags else 0)
    assert " click" in done.stderr and " torch" not in done.stderr
