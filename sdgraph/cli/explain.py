"""`sdgraph explain`: the likely causes of an error or a log."""

from __future__ import annotations

import dataclasses
import json
import sys
from typing import BinaryIO

import click

from sdgraph._errors import InputError
from sdgraph.host.text import decode

_END_BYTES = 16 * 2**20


@click.command()
@click.argument("file", default="-", type=click.Path(allow_dash=True, readable=False))
@click.option("--json", "as_json", is_flag=True, help='Print {"causes": [{"kind", "cause", "fix"}]}.')
def explain(file: str, as_json: bool) -> None:
    """Name the likely causes of the error or log in FILE (default: standard input)."""
    from sdgraph.diagnosis.matcher import UNKNOWN, diagnose

    if file == "-" and sys.stdin.isatty():
        click.echo("Paste the log, then press Ctrl-D.", err=True)
    try:
        with click.open_file(file, "rb") as stream:
            text = decode(_both_ends(stream)).replace("\0", "")  # type: ignore[arg-type]
    except OSError as error:
        raise InputError(f"cannot read {file!r}: {error.strerror}; give a log file, or pipe the text in") from error
    causes = diagnose(text)
    if as_json:
        click.echo(json.dumps({"causes": [dataclasses.asdict(cause) for cause in causes]}, indent=2))
    elif causes:
        blocks = (f"{n}. {cause.kind}: {cause.cause}\n   Fix: {cause.fix}" for n, cause in enumerate(causes, 1))
        click.echo("\n\n".join(blocks))
    else:
        click.echo(f"This text shows no failure that sdgraph knows. {UNKNOWN.fix}")


def _both_ends(stream: BinaryIO) -> bytes:
    """Read a log of any length in bounded memory; the middle of a huge one is dropped."""
    head, previous, last = stream.read(_END_BYTES), b"", b""
    while len(head) == _END_BYTES and (block := stream.read(_END_BYTES)):
        previous, last = last, block
    return head + previous + last
