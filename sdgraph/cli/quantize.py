"""`sdgraph quantize`."""

from __future__ import annotations

from pathlib import Path

import click

from sdgraph._errors import InputError
from sdgraph.formats.weight_files import sniff

GGUF_FORMATS = ("q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_1", "q4_0", "q3_k", "q2_k", "f16", "bf16")
COMFY_FORMATS = ("int8_convrot", "int8", "fp8_e4m3", "fp8_e5m2", "nvfp4")


@click.command()
@click.argument("source", metavar="IN", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("target", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--format",
    required=True,
    type=click.Choice([*GGUF_FORMATS, *COMFY_FORMATS], case_sensitive=False),
    help="q8_0 to bf16 are written as a .gguf file, and the others as ComfyUI's .safetensors.",
)
@click.option("--overwrite", is_flag=True, help="Replace OUT if it exists.")
def quantize(source: Path, target: Path, format: str, overwrite: bool) -> None:
    """Write a smaller copy of a model's file, which ComfyUI or stable-diffusion.cpp also reads."""
    sniff(source)
    suffix = ".gguf" if format in GGUF_FORMATS else ".safetensors"
    if target.suffix.lower() != suffix:
        raise InputError(f"other programs find a {format} file by its suffix, so name it {target.with_suffix(suffix)}")
    if target.exists() and target.samefile(source):
        raise InputError("IN and OUT are the same file. Quantising loses precision, so keep the original")
    if target.exists() and not overwrite:
        raise InputError(f"{target} exists; choose another name, or pass --overwrite")
    from sdgraph.models.quantize import quantize_file

    try:
        quantized, total = quantize_file(source, target, format)
    except OSError as error:
        raise InputError(f"can't write {target}: {error.strerror or error}") from error
    sizes = " to ".join(f"{path.stat().st_size / 1e6:,.1f} MB" for path in (source, target))
    click.echo(f"{target}: {quantized} of {total} tensors in {format}, from {sizes}")
