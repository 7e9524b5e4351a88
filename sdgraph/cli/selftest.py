"""`sdgraph selftest`: the conformance checks and the demo model, on the user's hardware."""

from __future__ import annotations

import click

from sdgraph.runtime.targets import platforms
from sdgraph.runtime.targets.platforms import check_backend_name


@click.command()
@click.option("--device", default="auto", show_default=True, help="The device to test.")
@click.option("--backend", default="auto", show_default=True, help="The backend to test.")
@click.option("--ckpt", help="Check this model end to end instead, at its own size.")
@click.option("--config", help="Its yaml.")
def selftest(device: str, backend: str, ckpt: str | None, config: str | None) -> None:
    """Check a device and backend against the CPU, and print a report to paste into an issue."""
    check_backend_name(backend)
    platforms.prepare(device, use_graph=backend != "eager", backend=backend)
    from sdgraph.checks.selftest import run_selftest
    from sdgraph.formats.locate import locate

    locate(ckpt, config)
    if not run_selftest(device, backend, click.echo, ckpt, config):
        raise click.exceptions.Exit(1)
