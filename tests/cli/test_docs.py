"""The manual's examples run, on a small model under the names that they use."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sdgraph.cli import generation
from sdgraph.cli.main import main
from sdgraph.jobs.picture_files import encode
from sdgraph.models.checkpoint import under
from tests import add_ons, oracle, reference
from tests.running import ROOT, InThisProcess


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


COMMANDS = [
    line
    for page in ("command-line.md", "models.md", "add-ons.md", "batch-work.md", "recipes.md")
    for block in blocks(page, "sh")
    for line in block.splitlines()
]


@pytest.fixture(scope="module")
def files(checkpoint, tmp_path_factory):
    folder, stock = tmp_path_factory.mktemp("examples"), oracle.pipeline("sd1", checkpoint("sd1"))
    for name in ("model", "fine-tune"):
        (folder / f"{name}.safetensors").symlink_to(checkpoint("sd1"))
    for name in ("style", "detail"):
        oracle.write_lora(stock, folder / f"{name}.safetensors")
    for name in ("photo", "mask", "edges"):
        shutil.copy(reference.FOLDER / "sd1" / "init.png", folder / f"{name}.png")
    shutil.copy(reference.config("sd1"), folder / "model.yaml")
    save_file(under(reference.state_dict("sd1"), "first_stage_model."), folder / "vae.safetensors")
    (folder / "photos").mkdir()
    shutil.copy(folder / "photo.png", folder / "photos")
    made = oracle.draw_ours(oracle.load_ours(checkpoint), steps=2)[0]
    (folder / "made.png").write_bytes(encode(made))
    (folder / "prompts.txt").write_text("a fox\n")
    add_ons.controlnet(stock.unet).save_pretrained(folder / "canny")
    add_ons.image_encoder().save_pretrained(folder / "image_encoder")
    add_ons.save_ip_adapter(add_ons.ip_adapter(stock.unet, "plain"), folder / "ip-adapter.safetensors")
    (folder / "embeddings").mkdir()
    save_file({"emb_params": torch.ones(2, 128)}, folder / "embeddings" / "inkstyle.safetensors")
    (folder / "sdxl.safetensors").symlink_to(checkpoint("sdxl"))
    add_ons.write_refiner(folder / "refiner.safetensors")
    stock.save_pretrained(folder / "diffusers-folder")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_command(files, command, monkeypatch, tmp_path):
    monkeypatch.chdir(files)
    monkeypatch.setattr(generation, "make_workers", lambda options, *args, **kwargs: [InThisProcess(options)])
    small = ["--steps", "2", "--H", "64", "--W", "64", "--n_samples", "1", "--n_iter", "1", "--outdir", str(tmp_path)]
    with pytest.raises(SystemExit) as stop:
        main([*shlex.split(command)[1:], *small])
    assert stop.value.code == 0 and list(tmp_path.glob("samples/00000*"))


@pytest.mark.slow
def test_library_page(files, monkeypatch):
    monkeypatch.chdir(files)
    names, reports = {}, []
    for block in blocks("library.md", "python"):
        exec(block, names)
        reports += [names["runner"].report()] if "runner" in names else []
    for report in (names["pipe"].runner.report(), *reports):
        assert report["stages"] and not report["fallbacks"]
    assert Path("lighthouse.png").is_file() and names["repainted"][0].size == (64, 64)


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "ckpt" / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
