"""Rewrites the command-line flags in the catalogue's advice as the library's keyword arguments."""

from __future__ import annotations

import re

_WITH_VALUE = re.compile(r"--(backend|precision|(?:solver_)?device) (eager|fx|cpu|cuda:1|full|mixed|bf16|fp16)\b")
_FLAG = re.compile(r"(?<![\w-])--(\w+)")
_KEYWORDS = {
    "H": "height",
    "W": "width",
    "lora": "loras",
    "strict": "strict=True",
    "debug": "debug logging (the `sdgraph` logger)",
    **{name: name for name in ("backend", "ckpt", "config", "device", "n_samples", "precision", "vae")},
    **{name: name for name in ("max_memory", "capture_timeout", "step_timeout")},
}


def for_library(text: str) -> str:
    text = _WITH_VALUE.sub(r'\1="\2"', text)
    return _FLAG.sub(lambda flag: _KEYWORDS.get(flag[1], flag[0]), text)
