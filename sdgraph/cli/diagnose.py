"""`sdgraph diagnose`: find the operators that a backend fails on, with no time limit, and collect the reproducers."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from sdgraph._errors import InputError
from sdgraph.host.disk_cache import DiskCache
from sdgraph.host.paths import user_path
from sdgraph.reporting import faults
from sdgraph.reporting.report import describe_fallback

from .flags import model_flags, model_options


@click.command()
@click.argument("shapes", nargs=-1)
@click.option("--outdir", default="sdgraph-diagnosis", help="Where to put the scripts and reports for the vendor.")
@click.option("--frames", type=int, help="A video's length.  [default: the model's]")
@click.option("--capture_timeout", default=600.0, help="A capture or a trial that takes longer than this has hung.")
@model_flags
def diagnose(shapes: tuple[str, ...], outdir: str, capture_timeout: float, **flags: Any) -> None:
    """Capture a model at SHAPES, such as 512x512, and find each operator that the backend fails on.

    The exit status is 1 if anything fails.
    """
    from sdgraph.host.logs import log_to_stderr
    from sdgraph.workers.supervision import Supervision
    from sdgraph.workers.supervisor import SupervisedWorker
    from sdgraph.workers.warm_up import parse_shapes, warm_up_request

    log_to_stderr(flags["debug"])
    requests = [warm_up_request(shape, frames=flags["frames"]) for shape in parse_shapes(",".join(shapes), [1])]
    options, folder = replace(model_options(flags | {"use_graph": True}), strict=False), user_path(outdir)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--outdir {outdir} is a file; name a folder")
    limits = Supervision(capture_timeout, debug=flags["debug"], bisection_seconds=float("inf"))
    _forget_earlier_findings()
    with contextlib.closing(SupervisedWorker(options, limits, folder, {faults.BUDGET_VARIABLE: "inf"})) as worker:
        info = worker.start()
        for request in requests:
            worker.render(request.resolved(info))
        report = worker.report()
    for stage in report["stages"]:
        click.echo(f"{stage['stage']} [{stage['shape']}]: {stage['captured_share']:.0%} on {stage['backend']}")
    for fallback in report["fallbacks"]:
        click.echo(f"\n{describe_fallback(fallback)}")
    for source in dict.fromkeys(filter(None, (fallback.get("reproducer") for fallback in report["fallbacks"]))):
        copy = Path(shutil.copytree(source, folder / Path(source).name, dirs_exist_ok=True))
        click.echo(f"\n{copy}: {_try_script(copy / faults.SCRIPT, capture_timeout)}")
    if report["fallbacks"]:
        raise click.exceptions.Exit(1)
    click.echo("Nothing failed.")


def _forget_earlier_findings() -> None:
    for entry in DiskCache().entries():
        if entry.kind == faults.CACHE_KIND:
            entry.path.unlink(missing_ok=True)


def _try_script(script: Path, timeout: float) -> str:
    """Run a reproducer, so that nobody sends a vendor a script that passes."""
    try:
        done = subprocess.run([sys.executable, script], capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return f"the script shows the fault: it was still running after {timeout:g} s"
    if not done.returncode:
        return "the script passes, so the fault depends on the model's values, or on sdgraph's passes"
    last_line = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])[:200]
    return f"the script fails, with status {done.returncode}" + f": {last_line}" * (done.returncode > 0)
