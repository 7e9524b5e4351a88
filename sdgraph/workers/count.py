"""A child process that counts the cards of one kind, for `--devices all`."""

from __future__ import annotations

import sys

from sdgraph._errors import InputError
from sdgraph.runtime.targets import platforms


def main() -> None:
    platforms.prepare(sys.argv[2], use_graph=False)
    from sdgraph.runtime.targets.selection import open_device

    try:
        device = open_device(sys.argv[2])
    except InputError as error:
        sys.exit(str(error))
    print(f"\nsdgraph-cards {device.kind} {device.card_count()}", flush=True)
