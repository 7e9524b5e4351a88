"""`sdgraph warmup` and `sdgraph cache`."""

from __future__ import annotations

import contextlib
from typing import Any

import click

from sdgraph.host.disk_cache import DiskCache

from .flags import model_flags, model_options, parse_shapes, supervision, supervision_flags


@click.command()
@click.argument("shapes", nargs=-1)
@click.option("--shapes", "--warm", "listed", metavar="SHAPES", help="The same as the argument.")
@click.option("--n_samples", type=int, help="The batch size, for shapes that name none.  [default: 1]")
@model_flags
@supervision_flags
def warmup(shapes: tuple[str, ...], listed: str | None, n_samples: int | None, **flags: Any) -> None:
    """Fill the disk cache for SHAPES, such as 512x512,768x768x3 (width, height, batch size)."""
    from sdgraph.api.request import Item, Request, Settings
    from sdgraph.host.logs import log_to_stderr
    from sdgraph.workers.supervisor import SupervisedWorker

    log_to_stderr(flags["debug"])
    wanted: list[Any] = [shape for text in (*shapes, listed) if text for shape in parse_shapes(text)]
    requests = [
        Request((Item(None, 0),), Settings(1, width=width, height=height), n_samples or 1 if batch == 1 else batch)
        for width, height, batch in wanted or [(None, None, 1)]
    ]
    options = model_options(flags | {"use_graph": True})
    with contextlib.closing(SupervisedWorker(options, supervision(flags))) as worker:
        info = worker.start()
        for request in [request.resolved(info) for request in requests]:
            worker.render(request)
        for stage in worker.report()["stages"]:
            click.echo(f"{stage['stage']} [{stage['shape']}]: {stage['backend']}, {stage['capture_seconds']:.1f} s")


@click.command()
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@click.option("--clear", is_flag=True, hidden=True)
def cache(action: str, clear: bool) -> None:
    """List the disk cache, or clear it."""
    disk = DiskCache()
    entries = disk.entries()
    summary = f"{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:.1f} MB, in {disk.root}"
    if clear or action == "clear":
        disk.clear()
        click.echo(f"removed {summary}")
        return
    for entry in entries:
        click.echo(f"{entry.kind:<8} {entry.size / 1e3:>10,.1f} kB  {entry.label}")
    click.echo(summary)
