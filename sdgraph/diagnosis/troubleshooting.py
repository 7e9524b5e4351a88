"""Generates docs/troubleshooting.md from the catalogue."""

from __future__ import annotations

import sys
import textwrap

from .catalogue import TOPICS, entries

_HEAD = """\
<!-- Generated from sdgraph/diagnosis/*.yaml: python -m sdgraph.diagnosis.troubleshooting > docs/troubleshooting.md -->
# Troubleshooting

If a run fails or its pictures look wrong, start with one of these commands, or search this page for the error's words.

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
"the pictures come out black". It goes by the text alone and prints at most three causes, best first. The word
"likely" marks a guess, and [about half of the first answers are right](#how-often-explain-is-right).
`--json` prints `{"causes": [{"kind", "cause", "fix"}]}`. If it knows no cause, the list is empty and the status is 0.

**`--debug`** sets the vendor's own switches, unless you have set them: `LOG_LEVEL_ALL_PT`, `LOG_LEVEL_ALL` and
`ENABLE_CONSOLE` on Gaudi, `TT_METAL_WATCHER` on Tenstorrent, `CUDA_LAUNCH_BLOCKING` and `HIP_LAUNCH_BLOCKING` on CUDA
and ROCm, `PT_XLA_DEBUG_LEVEL` on XLA. They slow the run down, and Gaudi's logs get very long.

**A failure report**, `sdgraph-failure-DATE-TIME.md`, goes to the output folder, or failing that to the cache or the
temporary folder. It holds the error, diagnosis, device, stage, shapes, command, traceback, log tail, versions and
relevant variables. Tokens and passwords are masked. Prompts and paths are not, so read it before you post it.

The entries below come from public bug reports and the vendors' sources. Each starts with the `kind` that `explain`,
`doctor` and `--report` print. A *stage* is one network of the pipeline, such as `unet_step`. A [backend](backends.md)
*captures* a stage as a graph and *replays* it; *eager* means running the PyTorch module without a graph.
"""

_ACCURACY = """\
## How often `explain` is right

On 56 public error messages that no pattern was written from, the first cause was right for 28 (50%; 95% interval 37%
to 63%). It was wrong without the word "likely" for 2 (4%; 1% to 12%). Of the 38 answers, 26 were marked as guesses.
That falls short of the aim, which is 80% right and under 5% wrong without "likely".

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

A wording is known if it shares four consecutive words with a message that the patterns were written from.

The messages are from GitHub threads, found by searching for a vendor or component and not for an error's text, until
each family had at least seven. Every thread whose search excerpt showed a message and its cause is included.
The messages are short and not all about Stable Diffusion, so a full log may fare differently. They are model-labelled,
by the model that wrote the patterns and before `explain` saw them: 14 with the thread's own cause, and 42 with an
inferred one. Seven have a cause that this page lacks, and count as not right. The data is the part `fresh` of
`tests/data/failures_labelled.jsonl`, and `pytest tests/diagnosis/test_diagnosis.py -k shares` checks the figures.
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
    return "\n".join([*parts, _ACCURACY])


if __name__ == "__main__":
    sys.stdout.write(render())
