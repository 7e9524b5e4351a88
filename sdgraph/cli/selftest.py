"""`sdgraph selftest`: the conformance checks and the demo model, on the user's hardware."""

from __future__ import annotations

import click

from sdgraph.runtime.targets import platforms
from sdgraph.runtime.targets.platforms import check_backend_name


@click.command()
@click.option("--device", default="auto", help="The device to test.")
@click.option("--backend", default="auto", help="The backend to test.")
@click.option("--ckpt", help="Instead of the usual checks, compare this model's pictures with and without graphs.")
@click.option("--config", help="The yaml of --ckpt.")
def selftest(device: str, backend: str, ckpt: str | None, config: str | None) -> None:
    """Check a device and backend against the CPU, and print a report to paste into an issue."""
    check_backend_name(backend)
    platforms.prepare(device, use_graph=backend != "eager", backend=backend)
    from sdgraph.checks.selftest import run_selftest
    from sdgraph.formats.locate import locate

    locate(ckpt, config)
    if not run_selftest(device, backend, click.echo, ckpt, config):
        raise click.exceptions.Exit(1)
