"""The names of flags, keywords and files, as people type and expect them. A double paints."""

import inspect
import json

import click
import pytest
from PIL import Image
from tqdm import tqdm

import sdgraph
from sdgraph.api.fields import declarations
from sdgraph.api.frontend import Frontend
from sdgraph.api.request import Settings
from sdgraph.cli.main import main
from sdgraph.cli.main import sdgraph as group
from tests.cli.test_cli import cli, fill_disk_after  # noqa: F401
from tests.jobs.test_batch_work import drawn

# ruff: noqa: F811

SMALL = ["--H", 16, "--W", 16, "--skip_grid"]


def test_every_flag_takes_hyphens_and_underscores(capsys):
    context = click.Context(group)
    for name in group.list_commands(context):
        params = group.get_command(context, name).params
        options = [param for param in params if isinstance(param, click.Option)]
        words = [flag[2:] for one in options for flag in one.opts if {"-", "_"} & set(flag[2:])]
        takes_value = {flag[2:]: not one.is_flag for one in options for flag in one.opts}
        for old, new in ("-_", "_-"):
            flags = [f"--{word.replace(old, new)}{'=1' * takes_value[word]}" for word in words]
            with pytest.raises(SystemExit) as stop:
                main([name, "--help", *flags])
            assert stop.value.code == 0, capsys.readouterr().err


def test_hyphens_on_a_prompt_files_line_and_in_a_comparison(cli, tmp_path):
    (tmp_path / "lines.txt").write_text("a fox --negative-prompt 'blue sky' --batch-size 2")
    cli("--from_file", tmp_path / "lines.txt", "--n-iter", 1, "--sampler", "euler-a", *SMALL)
    assert drawn(cli, "prompt", "negative_prompt", "sampler") == [("a fox", "blue sky", "euler_a")] * 2
    cli("--compare", "cfg-scale=2,3", *SMALL)
    assert drawn(cli, "scale") == [(2,), (3,)]


@pytest.mark.parametrize(
    "wrong, advice",
    [
        ("--width", "mean --W?"),
        ("--height", "mean --H?"),
        ("--guidance-scale", "mean --scale?"),
        ("--num_inference_steps", "mean --steps?"),
        ("--model", "mean --ckpt?"),
        ("-o", "mean --outdir?"),
        ("--promt", "mean --prompt?"),
        ("--image", "use sdgraph img2img, which has --init-img"),
        ("--qqq", "--help lists"),
    ],
)
def test_a_wrong_flag_gets_the_right_one(cli, wrong, advice):
    assert advice in cli(wrong, 1, status=2)


def test_the_call_shows_every_setting_with_its_default():
    shown = inspect.signature(Frontend.__call__).parameters
    fields = [field for field, _ in declarations(Settings)]
    assert {field.name: shown[field.name].default for field in fields} == {
        field.name: field.default for field in fields
    }
    assert inspect.signature(sdgraph.load).return_annotation == "Frontend"  # which is what an editor goes by
    with pytest.raises(sdgraph.InputError, match="'guidance_scale'; use scale"):
        Settings.given(guidance_scale=3)


def test_a_folders_pictures_keep_their_names_across_a_resume(cli, tmp_path, monkeypatch):
    (photos := tmp_path / "photos").mkdir()
    for name in ("Zebra {0}.jpg", "beach.png", "é" * 125 + ".png"):
        Image.new("RGB", (64, 64)).save(photos / name)
    with monkeypatch.context() as patch:
        fill_disk_after(patch, 3)
        cli("--init-img", photos, "--n_iter", 2, "--seed", 0, *SMALL, command="img2img", status=1)
    cli("--resume", command="img2img")
    stems = ["Zebra {0}", "beach", "é" * 100]
    assert cli.seeds() == {f"{number:05}-{stems[number // 2]}.png": number for number in range(6)}
    assert [item.seed for item in cli.items] == [3, 4, 5]


def test_variations_in_a_run_and_on_a_line(cli, tmp_path):
    cli("--seed", 5, "--subseed-strength", 0.2, "--n_samples", 2, "--n_iter", 2, *SMALL)
    assert drawn(cli, "seed", "variation_seed") == [(5, 6), (5, 7), (5, 8), (5, 9)]
    lines = [{"seed": 1, "subseed": 20, "subseed_strength": 0.5, "n_iter": 2}, {"seed": 1, "n_iter": 2}]
    (tmp_path / "lines.txt").write_text("\n".join(map(json.dumps, lines)))
    cli("--from-file", tmp_path / "lines.txt", "--n_iter", 1, *SMALL)
    assert drawn(cli, "seed", "variation_seed") == [(1, 20), (1, 21), (1, None), (2, None)]
    cli("--variation_seed", 3, "--compare", "variation_strength=0,0.5", *SMALL)
    assert drawn(cli, "seed", "variation_seed", "variation_strength") == [(42, 3, 0), (42, 3, 0.5)]


def test_a_run_works_with_progress_bars_turned_off(cli, monkeypatch):
    init = tqdm.__init__  # tqdm reads TQDM_DISABLE when it is imported, as the default of this keyword
    monkeypatch.setattr(tqdm, "__init__", lambda *args, **options: init(*args, **options | {"disable": True}))
    cli("--n_iter", 1, *SMALL)
    assert len(cli.seeds()) == 3
