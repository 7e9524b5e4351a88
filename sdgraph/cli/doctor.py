"""`sdgraph doctor`: checks the installation and the hardware."""

from __future__ import annotations

import dataclasses
import json

import click

from sdgraph._errors import InputError
from sdgraph.runtime.targets.platforms import parse_device

_LONGEST_TIMEOUT = 86_400


@click.command()
@click.option("--device", default="auto", help="Check only this device, and fail if it is missing. auto checks all.")
@click.option("--full", is_flag=True, help="Also compile with Inductor, which can take a minute or more.")
@click.option("--timeout", type=float, default=120.0, help="Seconds that one check may take.")
@click.option("--json", "as_json", is_flag=True, help="Print the checks as JSON.")
def doctor(device: str, full: bool, timeout: float, as_json: bool) -> None:
    """Check torch, the devices and the compiler, with a tiny capture on each backend."""
    from sdgraph.checks.doctor import examine

    parse_device(device)
    if not 0 < timeout <= _LONGEST_TIMEOUT:
        raise InputError(f"--timeout must be above 0 and at most {_LONGEST_TIMEOUT} seconds, not {timeout:g}")

    def announce(step: str) -> None:
        click.echo(f"sdgraph: checking {step}", err=True)

    findings = examine("auto" if device.startswith("auto") else device, full=full, timeout=timeout, announce=announce)
    healthy = all(finding.status != "fail" for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": healthy, "checks": [dataclasses.asdict(each) for each in findings]}, indent=2))
    else:
        width = max(len(finding.name) for finding in findings)
        for finding in findings:
            click.echo(f"{finding.status:<4}  {finding.name:<{width}}  {finding.detail}")
            if finding.fix:
                label = "Fix" if finding.kind == "unknown" else f"Fix ({finding.kind})"
                click.echo(f"{'':<{width + 8}}{label}: {finding.fix}")
    if not healthy:
        raise click.exceptions.Exit(1)
