"""`sdgraph txt2img`, `img2img`, `txt2vid` and `img2vid`: the original scripts' flags, and ours."""

from __future__ import annotations

from typing import Any

import click

from sdgraph.api.fields import declarations
from sdgraph.api.request import Settings

from .flags import Decorator, combine_decorators, declared_flag, model_flags, supervision_flags, switch

_COUNT = click.IntRange(min=1)
# The video commands leave these flags at their defaults.
_NOT_FOR_VIDEO = (
    "compare",
    "format",
    "quality",
    "n_rows",
    "skip_grid",
    "skip_save",
    "C",
    "f",
    "plms",
    "dpm",
    "k_sampler",
    "variation_seed",
    "variation_strength",
)
# The fields of `Settings` that they share with the picture commands.
_FOR_VIDEO = (
    "steps",
    "sampler",
    "height",
    "width",
    "shift",
    "prompt_syntax",
    "init_image",
    "schedule",
    "refiner_start",
    "tiled_vae",
)


def _picture_flags(outdir: str, n_samples: int, n_iter: int, takes_picture: bool, is_video: bool = False) -> Decorator:
    settings = [
        declared_flag(field.default, declared)
        for field, declared in declarations(Settings)
        if declared.flags
        and (takes_picture or not declared.needs_picture)
        and (is_video if declared.is_for_video else not is_video or field.name in _FOR_VIDEO)
    ]
    return combine_decorators(
        click.option("--prompt", help="What to draw.  [default: the model's]"),
        click.option("--negative_prompt", default="", help="What to steer away from."),
        click.option("--from-file", "--from_file", "from_file", help="One prompt on each line, perhaps with settings."),
        click.option("--from-png", "--from_png", "from_png", metavar="FILE", help="Make a picture again from its text, "
                     "sdgraph's, A1111's or ComfyUI's. Other flags override it."),
        click.option("--compare", metavar="NAME=A,B", multiple=True, help="A labelled grid over a setting, such as "
                     "scale=3,7 or lora=0,0.5,1. Give it twice for rows too."),
        click.option("--format", type=click.Choice(["png", "jpeg", "jpg", "webp"]), default="png",
                     help="The file format of single pictures. Grids are always PNG."),
        click.option("--quality", type=click.IntRange(1, 100), default=95, help="For JPEG and WebP."),
        click.option("--repeat", type=_COUNT, default=1, help="Pictures for each line of --from-file."),
        click.option("--outdir", default=outdir, help="Where samples/ and the grids go."),
        click.option("--n_samples", type=_COUNT, default=n_samples, help="The batch size."),
        click.option("--n_iter", type=_COUNT, default=n_iter, help="How many batches, or passes over --from-file."),
        click.option("--n_rows", type=click.IntRange(min=0), default=0, help="Pictures in a grid row; 0: one batch."),
        *settings,
        click.option("--scale", type=float, help="Guidance scale.  [default: 9; SDXL 5]"),
        switch("--plms", help="The same as --sampler plms."),
        switch("--dpm", "--dpm_solver", "dpm", help="The same as --sampler dpm."),
        click.option("--k_sampler", type=click.Choice(["dpmpp_2m"]), help="The same as --sampler."),
        click.option("--seed", default=42, help="Picture i of the run gets this plus i."),
        click.option("--seed_mode", type=click.Choice(["image", "stream"]), default="image", help="image gives "
                     "each picture its own generator; stream draws all batches from one, as the original scripts do."),
        click.option("--variation_strength", "--subseed_strength", "variation_strength", type=float, help="Make "
                     "variations of one seed: 0 keeps its picture, and 1 gives that of the variation seed."),
        click.option("--variation_seed", "--subseed", "variation_seed", type=int, help="Variation i gets this plus "
                     "i.  [default: --seed plus 1]"),
        switch("--fixed_code", help="Start every batch from the same noise."),
        click.option("--C", "C", type=int, help="Latent channels; checked against the model."),
        click.option("--f", "f", type=int, help="Downsampling factor; checked against the model."),
        switch("--skip_grid", help="Save no grids."),
        switch("--skip_save", help="Save no single pictures."),
        model_flags,
        supervision_flags,
        click.option("--devices", metavar="LIST", help="Run a worker on each, such as hpu:0,hpu:1, or on all."),
        click.option("--ray", metavar="ADDRESS", help="Run the workers on this Ray cluster; local starts one."),
        switch("--resume", help="Complete the interrupted run in --outdir."),
        click.option("--report", metavar="FILE", help="Write stages, fallbacks and timings as JSON."),
        switch("--laion400m", hidden=True),
        switch("--torchscript", hidden=True),
        switch("--ipex", hidden=True),
    )  # fmt: skip


@click.command()
@_picture_flags("outputs/txt2img-samples", n_samples=3, n_iter=3, takes_picture=False)
def txt2img(**flags: Any) -> None:
    """Draw pictures from a prompt."""
    from .generation import generate

    generate("txt2img", flags)


@click.command()
@_picture_flags("outputs/img2img-samples", n_samples=1, n_iter=1, takes_picture=True)
def img2img(**flags: Any) -> None:
    """Redraw a picture, or part of one."""
    from .generation import generate

    generate("img2img", flags)


class _VideoCommand(click.Command):
    def __init__(self, name: str, params: list[Any], **details: Any) -> None:
        super().__init__(name, params=[one for one in params if one.name not in _NOT_FOR_VIDEO], **details)

    def invoke(self, ctx: click.Context) -> Any:
        from .generation import generate

        unused = dict.fromkeys((*_NOT_FOR_VIDEO, "mask")) | {"compare": (), "control_image": (), "ip_image": ()}
        generate(str(self.name), unused | ctx.params | {"format": "mp4", "skip_grid": True})


@click.command(cls=_VideoCommand)
@_picture_flags("outputs/txt2vid-samples", n_samples=1, n_iter=1, takes_picture=False, is_video=True)
def txt2vid() -> None:
    """Make MP4 videos from a prompt."""


@click.command(cls=_VideoCommand)
@_picture_flags("outputs/img2vid-samples", n_samples=1, n_iter=1, takes_picture=True, is_video=True)
def img2vid() -> None:
    """Make MP4 videos that start with a picture."""
