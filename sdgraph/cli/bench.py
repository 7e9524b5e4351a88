"""`sdgraph bench`."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import click

from sdgraph._errors import InputError, SdgraphError

from .flags import model_flags, model_options, switch


@click.command()
@click.option(
    "--seeded", type=click.Choice(["sd15", "sd21", "sdxl"]), help="Time a full-size model with random weights."
)
@click.option("--backends", help="Such as eager,fx,compile.  [default: eager, and --backend or the device's best]")
@click.option("--H", "height", type=int, help="Height.  [default: the model's]")
@click.option("--W", "width", type=int, help="Width.")
@click.option("--frames", type=int, help="A video's length.")
@click.option("--n_samples", default=1, help="The batch size.")
@click.option("--steps", default=20, help="Sampling steps for each image.")
@click.option("--repeats", type=click.IntRange(min=1), default=3, help="Times are the median of this many runs.")
@switch("--json", "as_json", help="Print JSON instead of a table.")
@click.option("--save-golden", metavar="FILE", type=Path, help="Save the results as a baseline for --golden.")
@click.option("--golden", metavar="FILE", type=Path, help="Exit with status 1 on a regression against this file.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0, min_open=True),
    default=1.1,
    help="A time may be this many times the one in --golden.",
)
@model_flags
def bench(**flags: Any) -> None:
    """Time each stage and the whole image, for each backend."""
    from sdgraph.api.request import Request, Settings
    from sdgraph.bench import comparison, golden
    from sdgraph.bench.measure import Workload
    from sdgraph.host.logs import log_to_stderr
    from sdgraph.runtime.targets.platforms import check_backend_name

    log_to_stderr(flags["debug"])
    work = Workload(*(flags[name] for name in ("width", "height", "n_samples", "steps", "repeats", "frames")))
    Request((), Settings(work.steps, height=work.height, width=work.width), work.batch)
    if flags["seeded"] and flags["ckpt"]:
        raise InputError("pass --ckpt or --seeded, not both")
    wanted = golden.read(flags["golden"]) if flags["golden"] else None
    if (target := flags["save_golden"]) and (target.exists() or not target.parent.is_dir()):
        golden.read(target)  # fail now, and not after the run, if the results can't be added to this file
    chosen = flags["backends"] or ("" if flags["backend"] == "auto" else f"eager,{flags['backend']}")
    backends = [name.strip() for name in chosen.split(",") if name.strip()]
    for name in backends:
        check_backend_name(name)
    with tempfile.TemporaryDirectory(prefix="sdgraph-seeded-") as folder:
        if flags["seeded"]:
            path = Path(folder, f"seeded-{flags['seeded']}.safetensors")
            flags.update(
                ckpt=str(path), config=comparison.in_new_process(comparison.build_seeded, flags["seeded"], path)
            )
        options = model_options(flags)
        backends = backends or comparison.in_new_process(comparison.backends_of, options.device)
        results = comparison.compare(options, list(dict.fromkeys(backends)), work)
    click.echo(
        json.dumps({"format": 1, "results": results}, indent=1) if flags["as_json"] else comparison.table(results)
    )
    problems = [] if wanted is None else golden.regressions(wanted, results, flags["tolerance"])
    if target:
        golden.save(target, results)
    if problems:
        raise SdgraphError("\n  ".join(["regression against the golden file:", *problems]))
