"""`sdgraph upscale`."""

from __future__ import annotations

import itertools
import logging
from pathlib import Path
from typing import Any

import click
from PIL import Image
from tqdm import tqdm

from sdgraph._errors import InputError
from sdgraph.api.fields import check_range
from sdgraph.api.input_pictures import open_picture, texts_in
from sdgraph.api.options import checked_folder
from sdgraph.api.upscalers import UPSCALERS, find_upscaler, upscaler_folders
from sdgraph.host.files import write_new
from sdgraph.host.logs import log_to_stderr
from sdgraph.host.paths import user_path
from sdgraph.jobs.input_folder import inputs_in
from sdgraph.jobs.picture_files import SUFFIXES, encode, short_stem
from sdgraph.jobs.record import make_writable, saving
from sdgraph.workers.library import load_upscaler

from .flags import switch

log = logging.getLogger("sdgraph")

_LARGEST_WEBP_SIDE, _LARGEST_JPEG_SIDE = 16_383, 65_500


@click.command()
@click.argument("inputs", metavar="PICTURE_OR_FOLDER...", nargs=-1, required=True)
@click.option("--upscaler", required=True, metavar="FILE", help="A network such as ESRGAN, or its name in a folder.")
@click.option("--upscaler_dir", metavar="FOLDER", help="Where --upscaler is looked up by name.")
@click.option("--scale", type=float, help="The factor to enlarge by.  [default: the network's own]")
@click.option("--outdir", default="outputs/upscaled", help="Where the results go, under their inputs' names.")
@click.option("--format", type=click.Choice(["png", "jpeg", "jpg", "webp"]), default="png", help="The file format.")
@click.option("--quality", type=click.IntRange(1, 100), default=95, help="For JPEG and WebP.")
@click.option("--device", default="auto", help="auto, cpu, cuda[:N], hpu, xpu, mps, lazy, xla or tt.")
@click.option("--backend", default="auto", help="The first backend to try; any but auto and eager implies --use_graph.")
@switch("--use_graph", help="Capture the network as a graph, and replay it for each tile.")
@switch("--strict", help="Stop with an error instead of falling back.")
def upscale(inputs: tuple[str, ...], **flags: Any) -> None:
    """Enlarge pictures with an upscaler network such as ESRGAN."""
    log_to_stderr(False)
    if flags["scale"] is not None:
        check_range("--scale", flags["scale"], 1, 16, integer=False)
    if (file := flags["upscaler"]) in UPSCALERS:
        raise InputError(f"--upscaler takes a network's file, such as an ESRGAN; {file} is only for the hires fix")
    if not file.startswith("hf:"):
        file = find_upscaler(
            file, upscaler_folders(checked_folder("--upscaler_dir", flags["upscaler_dir"]), None, None)
        )
    sizes = {path: size for name in inputs for path, size in _pictures(user_path(name))}
    make_writable(outdir := user_path(flags["outdir"]))
    upscaler = load_upscaler(file, **{name: flags[name] for name in ("device", "use_graph", "backend", "strict")})
    file_format = flags["format"].replace("jpg", "jpeg")
    largest = {"webp": _LARGEST_WEBP_SIDE, "jpeg": _LARGEST_JPEG_SIDE}.get(file_format)
    for path, size in sizes.items():
        if largest and round(max(size) * (flags["scale"] or upscaler.scale)) > largest:
            raise InputError(f"{path} would pass {file_format}'s limit of {largest:,} pixels a side; use --format png")
    for path in sizes:
        with tqdm(desc=path.name, unit=" tiles", leave=False) as bar:

            def progress(done: int, total: int, bar: Any = bar) -> None:
                bar.total = total
                bar.update(done - bar.n)

            picture = upscaler(path, scale=flags["scale"], progress=progress)
        picture.info = {"parameters": texts_in(path).get("parameters", "")}
        saved = _save(picture, outdir / short_stem(path), file_format, flags["quality"])
        log.info("%s: %dx%d", saved, *picture.size)


def _pictures(path: Path) -> list[tuple[Path, tuple[int, int]]]:
    """Return the picture, or a folder's pictures, with their sizes. A damaged one is refused before any work."""
    return (
        [(one.picture, one.size) for one in inputs_in(path, None)]
        if path.is_dir()
        else [(path, open_picture(path).size)]
    )


def _save(picture: Image.Image, stem: Path, file_format: str, quality: int) -> Path:
    """If the name is taken, a number is added to it."""
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (Path(f"{stem}{ending}.{SUFFIXES[file_format]}") for ending in endings)
    with saving(stem.parent):
        return write_new(encode(picture, file_format, quality), paths)
