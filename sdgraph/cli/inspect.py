"""`sdgraph inspect`."""

from __future__ import annotations

from pathlib import Path

import click

from sdgraph._errors import InputError
from sdgraph.formats.companions import FLAGS, describe, find_companions
from sdgraph.formats.contents import Part, parts_in
from sdgraph.formats.families import FAMILIES, family_of
from sdgraph.formats.locate import fetch
from sdgraph.formats.weight_files import sniff

_WORKING_GB = 3.0  # Python, its libraries and the activations of a 512 px picture on a CPU


@click.command()
@click.argument("file")
@click.option(
    "--models_dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="ComfyUI's models folder, in which to look for the files that go with it.",
)
def inspect(file: str, models_dir: Path | None) -> None:
    """Say what a weights file holds, which files go with it, and how much memory it needs."""
    path = fetch(file)
    parts = parts_in(path)
    click.echo(f"{path}: {_gigabytes(path.stat().st_size)}, {sniff(path)}")
    for part in parts:
        click.echo(f"holds {_name(part)}: {_gigabytes(part.nbytes)} in {', '.join(part.types)}")
    if not parts:
        click.echo(f"is {_other_kind(path)}")
    for part in parts:
        if _is_transformer(part):
            _show_model(part, models_dir)
    if any(part.kind == "unet" for part in parts):
        click.echo("goes to --ckpt. docs/models.md says how much memory SD 1.x, SD 2.x and SDXL need")
    elif not any(part.role == "denoiser" for part in parts):
        for part in parts:
            users = [
                one.label
                for one in FAMILIES
                if any(c.kind == part.kind and c.width in (None, part.width) for c in one.companions)
            ]
            click.echo(f"goes to {FLAGS[part.role]}" + (f", with {' or '.join(users)}" if users else ""))


def _is_transformer(part: Part) -> bool:
    return part.role == "denoiser" and part.kind != "unet"


def _name(part: Part) -> str:
    if _is_transformer(part):
        return f"the transformer of {family_of(part).label}"
    return "a Stable Diffusion UNet" if part.kind == "unet" else describe(part.kind, part.width)


def _show_model(transformer: Part, models_dir: Path | None) -> None:
    family = family_of(transformer)
    defaults, size = family.defaults, "{}x{}".format(*family.defaults.shape)
    made = f"makes {defaults.frames} frames of {size}" if defaults.frames else f"draws {size}"
    click.echo(f"goes to --ckpt, and by default {made} in {defaults.steps} steps")
    if family.takes_second_expert:
        click.echo("if it is the low-noise expert of Wan 2.2, it goes to --refiner; the keys don't tell")
    try:
        companions = list(find_companions(transformer, [], models_dir).values())
    except InputError as error:
        click.echo(str(error).removeprefix(f"{transformer.path} is {family.label}, and "))
        companions = []
    for part in companions:
        click.echo(f"goes with {part.path}, {_name(part)}: {_gigabytes(part.nbytes)}")
    largest = max(part.nbytes for part in (transformer, *companions))
    what = "for one frame of 512 px, and more for a longer video" if defaults.frames else "at 512 px"
    click.echo(f"needs about {largest / 1e9 + _WORKING_GB:.0f} GB of memory on a CPU {what}")


def _other_kind(path: Path) -> str:
    from sdgraph.models.checkpoint import read_weights
    from sdgraph.models.kinds import kind_of

    return kind_of(read_weights(path)) or "no kind of file that sdgraph knows"


def _gigabytes(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB"
