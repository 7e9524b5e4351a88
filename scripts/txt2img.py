#!/usr/bin/env python3
"""The same as `sdgraph txt2img`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # works in a checkout that isn't installed
    from sdgraph.cli.main import main

    main(["txt2img", *sys.argv[1:]])
