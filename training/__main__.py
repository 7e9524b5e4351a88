"""python -m training: rebuilds the demo model. Run it again after an interruption, and it resumes."""

from __future__ import annotations

from pathlib import Path

import click

from sdgraph.formats.config import read_config
from sdgraph.host.paths import bundled

from .export import export
from .fit import train


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--out", type=Path, default=bundled("ckpt", "demo.safetensors"))
@click.option("--folder", type=Path, default="training-runs", help="Where Lightning keeps its checkpoints.")
@click.option("--seed", default=0)
@click.option("--vae_steps", default=3500)
@click.option("--unet_steps", default=3500)
@click.option("--scenes", default=12_000, help="How many scenes the UNet is trained on.")
def main(out: Path, folder: Path, seed: int, vae_steps: int, unet_steps: int, scenes: int) -> None:
    spec = read_config(bundled("configs", "demo.yaml"))
    run = folder / f"seed{seed}-{vae_steps}-{unet_steps}-{scenes}"  # other settings must not resume this run
    export(*train(spec, run, seed, vae_steps, unet_steps, scenes), out)
    click.echo(f"wrote {out}")


if __name__ == "__main__":
    main()
