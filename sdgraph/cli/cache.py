"""`sdgraph warmup` and `sdgraph cache`."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import click

from sdgraph._errors import InputError
from sdgraph.host.disk_cache import CacheFile, DiskCache
from sdgraph.host.paths import user_path

from .flags import model_flags, model_options, supervision, supervision_flags


@click.command()
@click.argument("shapes", nargs=-1)
@click.option("--shapes", "--warm", "listed", metavar="SHAPES", help="The same as the argument.")
@click.option("--n_samples", default=1, help="The batch size, for shapes that name none.")
@click.option("--frames", type=int, help="A video's length.  [default: the model's]")
@model_flags
@supervision_flags
def warmup(shapes: tuple[str, ...], listed: str | None, n_samples: int, **flags: Any) -> None:
    """Fill the disk cache for SHAPES, such as 512x512,768x768x3 (width, height, batch size)."""
    from sdgraph.host.logs import log_to_stderr
    from sdgraph.workers.supervisor import SupervisedWorker
    from sdgraph.workers.warm_up import parse_shapes, warm_up_request

    log_to_stderr(flags["debug"])
    wanted = parse_shapes(",".join(filter(None, (*shapes, listed))), [n_samples])
    requests = [warm_up_request(shape, frames=flags["frames"]) for shape in wanted]
    options = model_options(flags | {"use_graph": True})
    with contextlib.closing(SupervisedWorker(options, supervision(flags))) as worker:
        info = worker.start()
        for request in [request.resolved(info) for request in requests]:
            worker.render(request)
        for stage in worker.report()["stages"]:
            click.echo(f"{stage['stage']} [{stage['shape']}]: {stage['backend']}, {stage['capture_seconds']:.1f} s")


@click.command()
@click.argument("action", type=click.Choice(["list", "clear", "export", "import"]), default="list")
@click.argument("folder", type=Path, required=False)
@click.option("--clear", is_flag=True, hidden=True)
def cache(action: str, folder: Path | None, clear: bool) -> None:
    """List the disk cache, clear it, or copy it to or from FOLDER."""
    disk = DiskCache()
    if (folder is None) == (action in ("export", "import")):
        raise InputError(
            "export and import take a folder, as in: sdgraph cache export warm-cache; the others take none"
        )
    if folder:
        _copy(disk, action, user_path(folder))
        return
    entries = disk.entries()
    if clear or action == "clear":
        in_use = disk.clear()
        click.echo(f"removed {_summary([entry for entry in entries if entry.path not in in_use], disk)}")
        for path in in_use:
            click.echo(f"kept {path}, which a running process uses; stop that process and clear again")
        return
    for entry in entries:
        click.echo(f"{entry.kind:<8} {entry.size / 1e3:>10,.1f} kB  {entry.label}")
    click.echo(_summary(entries, disk))


def _summary(entries: list[CacheFile], disk: DiskCache) -> str:
    return f"{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:.1f} MB, in {disk.root}"


def _copy(disk: DiskCache, action: str, folder: Path) -> None:
    try:
        count = disk.export_to(folder) if action == "export" else disk.import_from(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"can't {action} the cache with {folder}: {getattr(error, 'strerror', error)}") from error
    if not count:
        where = f"{disk.root}; run `sdgraph warmup` first" if action == "export" else folder
        raise InputError(f"there are no cache entries in {where}")
    advice = f"; to use them without importing, set SDGRAPH_SHIPPED_CACHE={folder.absolute()}" * (action == "export")
    click.echo(f"{action}ed {count} entries{advice}")
