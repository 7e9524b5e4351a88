"""Generates docs/troubleshooting.md from the catalogue."""

from __future__ import annotations

import sys
import textwrap

from .catalogue import TOPICS, entries

_HEAD = """\
<!-- Generated from sdgraph/diagnosis/*.yaml: python -m sdgraph.diagnosis.troubleshooting > docs/troubleshooting.md -->
# Troubleshooting

| To | Run |
|---|---|
| check this machine | `sdgraph doctor [--device NAME] [--full] [--timeout SECONDS] [--json]` |
| find the cause of an error or a log | `sdgraph explain [FILE] [--json]` |
| see what the device was doing | the failed command again, with `--debug` |

**`sdgraph doctor`** compares the torch build with the hardware, checks Gaudi's settings, the compiler, the cache folder
and the library versions, tries the C kernels and a write to the disk cache, and captures a tiny model on each backend.
It prints each step as it starts. Imports and captures run in child processes, so a broken torch, a crash or a hang is a
finding like any other. Inductor's first compile is slow, so only its compiler and headers are tried unless you add
`--full`. The exit status is 1 if a check fails; warnings leave it 0. `--json` prints
`{"ok": true, "checks": [{"name", "status", "detail", "kind", "fix"}]}`, where `status` is `ok`, `warn` or `fail`.

**`sdgraph explain`** reads a file or standard input: a log from any Stable Diffusion program, or a sentence such as
"the pictures come out black". It judges by the text alone and prints at most three causes, best first. `--json` prints
`{"causes": [{"kind", "cause", "fix"}]}`; the list is empty, and the exit status still 0, if it knows none.

**`--debug`** sets the vendor's own switches, unless you have set them: `LOG_LEVEL_ALL_PT`, `LOG_LEVEL_ALL` and
`ENABLE_CONSOLE` on Gaudi, `TT_METAL_WATCHER` on Tenstorrent, `CUDA_LAUNCH_BLOCKING` and `HIP_LAUNCH_BLOCKING` on CUDA
and ROCm, `PT_XLA_DEBUG_LEVEL` on XLA. They slow the run down, and Gaudi's logs get very long.

**A failure report**, `sdgraph-failure-DATE-TIME.md`, goes to the output folder, or failing that to the cache or the
temporary folder. It holds the error, diagnosis, device, stage, shapes, command, traceback, log tail, versions and
relevant variables. Tokens and passwords are masked. Prompts and paths are not, so read it before you post it.

The entries below come from public bug reports and the vendors' sources.
"""


def render() -> str:
    parts = [_HEAD]
    for topic, heading in TOPICS.items():
        parts.append(f"## {heading}\n")
        for entry in entries():
            if entry.topic == topic:
                parts.append(f"### {entry.title}\n")
                for paragraph in (f"`{entry.kind}`: {entry.cause}", f"**Fix:** {entry.fix}"):
                    parts.append(textwrap.fill(paragraph, 120, break_on_hyphens=False, break_long_words=False) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    sys.stdout.write(render())
