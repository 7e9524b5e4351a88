"""Prompt files with settings, comparisons, folders of inputs and other formats. A stand-in draws each seed."""

import json
import shutil

import pytest
from PIL import Image

from sdgraph.api.infotext_reading import parse, text_of
from sdgraph.jobs import job
from tests import add_ons
from tests.cli.test_cli import SeedPainter, cli, fill_disk_after  # noqa: F401
from tests.running import ROOT

# ruff: noqa: F811


def drawn(cli, *fields):
    pairs = [(item, request.settings) for request in cli.requests for item in request.items]
    return [
        tuple(getattr(item if hasattr(item, name) else settings, name) for name in fields) for item, settings in pairs
    ]


def test_lines_with_settings_in_either_form(cli, tmp_path):
    lines = [
        "a {red|blue} fox --ar 3:2",
        r'--prompt "a \(fox\) #1" --steps 5 --seed 7 --cfg_scale 4.5 --sampler_name "DPM++ 2M" --n_iter 2',
        "",
        json.dumps({"prompt": "café", "steps": 5, "scale": 2, "width": 64, "negative_prompt": "dull"}),
        "a fox's den --steps 9 --seed -1",
        "--prompt “curly” --karras --sampler euler",
    ]
    (tmp_path / "p.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    cli("--from-file", tmp_path / "p.txt", "--n_iter", 1, "--n_samples", 2, "--steps", 3)
    assert drawn(cli, "prompt", "seed", "steps", "scale", "schedule", "width") == [
        (lines[0], 42, 3, 3, None, 128),
        (r"a \(fox\) #1", 7, 5, 4.5, "karras", 128),
        (r"a \(fox\) #1", 8, 5, 4.5, "karras", 128),
        ("café", 45, 5, 2, None, 64),
        ("a fox's den", 46, 9, 3, None, 128),
        ("curly", 47, 3, 3, "karras", 128),
    ]
    assert [request.batch_size for request in cli.requests] == [1, 2, 1, 1, 1] and (cli.out / "grid-0000.png").exists()


@pytest.mark.parametrize(
    "line, message",
    [
        ('--prompt "a fox" --steps many', "step count"),
        ('--prompt "a fox', "quotation mark"),
        ("--prompt a --tiling", "no setting named 'tiling'"),
        ("{'prompt': 'a fox'}", "isn't JSON"),
        ('{"prompt": ["a fox"]}', "must be text"),
        ('{"prompt": "\\ud800"}', "isn't JSON"),
        ('{"sampler": "DPM adaptive"}', "unknown sampler"),
        ('{"init_image": "photo.png"}', "no setting named"),
        ('{"n_iter": 1e9}', "n_iter must be"),
    ],
)
def test_a_bad_line_is_named_before_any_work(cli, tmp_path, line, message):
    (tmp_path / "p.txt").write_text(f"a fox\n\n{line}\n")
    log = cli("--from-file", tmp_path / "p.txt", status=2)
    assert "p.txt, line 3: " in log and message in log and not cli.requests
    assert not [path for path in (cli.out / ".sdgraph").iterdir() if path.name != "lock"]


@pytest.mark.parametrize("mended, rest", [("a\nb\nC", ["C"]), ("A\nb\nC", ["c"])])
def test_a_resumed_run_takes_mended_lines_that_have_no_picture_yet(cli, tmp_path, monkeypatch, mended, rest):
    (tmp_path / "p.txt").write_text("a\nb\nc")
    fill_disk_after(monkeypatch, 2)
    cli("--from-file", tmp_path / "p.txt", "--n_iter", 1, "--n_samples", 1, status=1)
    fill_disk_after(monkeypatch, 99)
    (tmp_path / "p.txt").write_text(mended)
    assert ("changed too much" in cli("--resume")) == (rest == ["c"])
    assert [item.prompt for item in cli.items] == rest


def test_a_full_disk_is_named_when_only_the_grid_is_left(cli, monkeypatch):
    fill_disk_after(monkeypatch, 9)
    for flags in ([], ["--resume"]):
        assert "No space left on device. Make room" in cli(*flags, status=1)


def test_a_comparison_has_one_seed_and_labels(cli):
    lora = ROOT / "ckpt" / "demo.safetensors"  # only a real worker would read it
    cli("--compare", "lora=0,0.5,1", "--compare", 'prompt="a, b", c', "--lora", f"{lora}:0.3", "--seed", 200)
    assert drawn(cli, "prompt", "seed") == [("a, b", 200)] * 3 + [("c", 200)] * 3
    assert [request.loras for request in cli.requests] == [((str(lora), strength),) for strength in (0, 0.5, 1)] * 2
    assert cli.options.loras == ()
    grid = Image.open(cli.out / "grid-0000.png")
    left, top = grid.width - 3 * 130 - 2, grid.height - 2 * 130 - 2
    boxes = [(left + 130 * n, 0, left + 130 * (n + 1), top) for n in range(3)] + [(0, top, left, top + 130)]
    labels = [grid.crop(box).convert("L") for box in boxes]
    assert all(label.getextrema()[0] < 100 for label in labels) and len({label.tobytes() for label in labels}) == 4
    cli("--compare", "seed=1,2", "--compare", "sampler=euler,DPM++ 2M Karras")
    assert drawn(cli, "seed", "sampler", "schedule")[1:3] == [(2, "euler", None), (1, "dpmpp_2m", "karras")]


@pytest.mark.parametrize("file_format, suffix", [("jpeg", "jpg"), ("webp", "webp")])
def test_other_formats_carry_their_parameters_and_resume(cli, monkeypatch, file_format, suffix):
    fill_disk_after(monkeypatch, 4)
    cli("--format", file_format, "--prompt", "ein Fuchs 🦊", status=1)
    fill_disk_after(monkeypatch, 99)
    cli("--resume")
    assert len(cli.items) == 6 and list(cli.seeds()) == [f"{number:05}.{suffix}" for number in range(9)]
    picture = Image.open(cli.out / "samples" / f"00002.{suffix}")
    read = parse(text_of(picture))
    assert (picture.format, read.prompt, read.fields["Seed"]) == (file_format.upper(), "ein Fuchs 🦊", "44")


def test_a_folders_input_is_read_once_for_all_its_results_and_must_not_change(cli, tmp_path, monkeypatch):
    photos, masks, opened, open_picture = tmp_path / "photos", tmp_path / "masks", [], job.open_picture
    photos.mkdir()
    for number, name in enumerate(("a.png", "b.JPG", "c.webp")):
        add_ons.picture(number, (64 * (number + 1), 64)).save(photos / name)
    (photos / ".DS_Store").touch()
    shutil.copytree(photos, masks)
    monkeypatch.setattr(job, "open_picture", lambda path: opened.append(path.name) or open_picture(path))
    fill_disk_after(monkeypatch, 5)
    cli("--init-img", photos, "--mask", masks, "--n_iter", 2, command="img2img", status=1)
    assert opened == ["b.JPG", "c.webp"] and drawn(cli, "width")[:5] == [(64,), (64,), (128,), (128,), (192,)]
    fill_disk_after(monkeypatch, 99)
    kept = (photos / "c.webp").read_bytes()
    add_ons.picture(9).save(photos / "c.webp")
    assert "c.webp has changed" in cli("--resume", command="img2img", status=2)
    (photos / "c.webp").write_bytes(kept)
    cli("--resume", command="img2img")
    assert opened[2:] == ["c.webp"] and len(cli.seeds()) == 6
    assert cli.requests[0].settings.mask.size == (192, 64)
    (photos / "d.png").write_text("no picture")
    assert "d.png as a picture" in cli("--init-img", photos, command="img2img", status=2) and not cli.requests


@pytest.fixture
def photos(tmp_path):
    for folder in ("photos", "masks"):
        (tmp_path / folder).mkdir()
        for number in range(5):
            Image.effect_noise((64, 64), 50).save(tmp_path / folder / f"{number}.png")
    return tmp_path / "photos"


@pytest.mark.parametrize("name", ["photos/4.png", "photos/4.jpg", "photos/4.webp", "masks/4.png"])
def test_a_folder_with_a_truncated_file_is_refused_before_any_work(cli, photos, tmp_path, name):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    log = cli("--init-img", photos, "--mask", tmp_path / "masks", command="img2img", status=2)
    assert f"{name} as a picture" in log and not cli.requests


def test_a_picture_that_would_be_too_large_or_left_out_is_refused_before_any_work(cli, photos):
    Image.new("RGB", (8, 800)).save(photos / "tall.png")
    assert "tall.png: the height" in cli("--init-img", photos, "--W", 64, command="img2img", status=2)
    assert not cli.requests
    (photos / "tall.png").rename(photos / "tall.HEIC")
    assert "tall.HEIC" in cli("--init-img", photos, command="img2img", status=2)
    (photos / "tall.HEIC").rename(photos / "0.heic")  # 0.png is its converted copy
    cli("--init-img", photos, command="img2img")
    assert len(cli.seeds()) == 5


def test_pictures_that_differ_only_in_their_suffix_get_their_own_masks(cli, photos, tmp_path):
    for folder in (photos, tmp_path / "masks"):
        Image.new("L", (64, 64), 255).save(folder / "0.bmp")
    flags = ["--init-img", photos, "--mask", tmp_path / "masks"]
    cli(*flags, command="img2img")
    assert [request.settings.mask.getextrema() == (255, 255) for request in cli.requests[:2]] == [True, False]
    (photos / "0.bmp").rename(photos / "0.gif")
    assert "several masks for 0.gif" in cli(*flags, command="img2img", status=2)


def test_a_picture_that_changes_during_the_run_stops_it(cli, photos, monkeypatch):
    kept, render = (photos / "4.png").read_bytes(), SeedPainter.render

    def change_the_picture_and_render(painter, *arguments):
        if not painter.requests:  # only once: a later render may still be running when the file is put back
            add_ons.picture(9).save(photos / "4.png")
        return render(painter, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SeedPainter, "render", change_the_picture_and_render)
        assert "4.png has changed" in cli("--init-img", photos, command="img2img", status=2)
    (photos / "4.png").write_bytes(kept)
    cli("--resume", command="img2img")
    assert len(cli.seeds()) == 5


def test_with_a_seed_stream_a_picture_with_its_own_seed_is_the_first_of_that_stream(cli, tmp_path):
    def batches():
        return [(request.stream, len(request.items), request.batch_size) for request in cli.requests]

    cli("--seed_mode", "stream", "--compare", "seed=1,2")
    assert batches() == [((1, 0), 1, 1), ((2, 0), 1, 1)]
    (tmp_path / "p.txt").write_text("a\nb\nc --seed 7 --n_iter 2\nd\ne\nf --seed 3")
    cli("--seed_mode", "stream", "--from-file", tmp_path / "p.txt", "--n_samples", 2, "--n_iter", 1)
    assert batches() == [((42, 0), 2, 2), ((7, 0), 1, 1), ((8, 0), 1, 1), ((42, 2), 2, 2), ((3, 0), 1, 1)]
    assert parse(text_of(Image.open(cli.out / "samples" / "00004.png"))).fields["Seed"] == "7"


@pytest.mark.parametrize("indent", [None, 2])
def test_a_prompt_file_may_be_one_json_document(cli, tmp_path, indent):
    for document, wanted in (
        ([{"seed": 1, "prompt": "a café"}, "b --seed 2"], [("a café", 1), ("b --seed 2", 43)]),
        ({"prompt": "a", "seed": 5}, [("a", 5)]),
    ):
        (tmp_path / "p.json").write_text(json.dumps(document, indent=indent))
        cli("--from-file", tmp_path / "p.json", "--n_iter", 1)
        assert drawn(cli, "prompt", "seed") == wanted
    for text, message in ((json.dumps([{"prompt": "a"}], indent=indent)[:-1], "but isn't"), ("[null]", "entry 1")):
        (tmp_path / "p.json").write_text(text)
        assert message in cli("--from-file", tmp_path / "p.json", status=2)
    (tmp_path / "p.txt").write_text("[red|blue] fox\n[a]")
    cli("--from-file", tmp_path / "p.txt", "--n_iter", 1)
    assert drawn(cli, "prompt") == [("[red|blue] fox",), ("[a]",)]
