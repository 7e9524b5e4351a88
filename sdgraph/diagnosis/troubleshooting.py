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

**How often `explain` is right.** The aim is 80% right and under 5% wrong without the word "likely", which marks a
guess. **It is not met.** On 56 public messages gathered after the patterns were fixed, the first cause was right for
28 (50%), and wrong without "likely" for 2 (4%). The sample is small: the 95% intervals are 37% to 63%, and 1% to 12%.
Most answers are guesses: 12 of the 38 were given without "likely".

| Messages | Number | Right | No cause | Wrong guess | Wrong, not marked |
|---|---|---|---|---|---|
| Gaudi | 9 | 5 | 3 | 1 | 0 |
| XPU | 8 | 2 | 5 | 1 | 0 |
| ROCm | 7 | 5 | 2 | 0 | 0 |
| CUDA graphs | 8 | 6 | 1 | 1 | 0 |
| Triton and Inductor | 9 | 3 | 1 | 4 | 1 |
| XLA | 7 | 3 | 3 | 1 | 0 |
| Tenstorrent | 8 | 4 | 3 | 0 | 1 |
| All | 56 | 28 | 18 | 8 | 2 |
| Known wording | 36 | 22 | 6 | 7 | 1 |
| New wording | 20 | 6 | 12 | 1 | 1 |

A wording is known if it shares four words in a row with a test message that the patterns were written from. Of those
36 messages 61% were right, and of the other 20 only 30%.

The messages come from GitHub threads that were not yet in the test data, found by searching for a vendor or component
and not for an error's text. Not all are about Stable Diffusion, least of all on Gaudi. Each family was searched until
it had seven. Every thread was taken whose search excerpt showed a message and allowed a cause to be told, repeated
errors included. The messages are verbatim but short, some only a title or a cut line; a whole log may fare otherwise.
They are model-labelled from those excerpts, by the model that wrote the patterns, before `explain` saw them: 14 with
the cause that the thread gave, and 42 with an inferred one. Seven have a cause that the catalogue lacks, and never
count as right. They are the part `fresh` of `tests/data/failures_labelled.jsonl`, with their sources;
`pytest tests/test_diagnosis.py -k shares` checks the figures.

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
