"""The table of platforms: device names, backend names, and what must be set before torch is imported."""

import contextlib
import importlib
import importlib.metadata
import os
import re
import sys
from typing import Any

from sdgraph._errors import InputError
from sdgraph.host.disk_cache import DiskCache
from sdgraph.runtime.policy import EAGER

from .cpu.platform import CPU
from .gaudi.platform import GAUDI
from .gpu.platform import CUDA, MPS, XPU
from .lazy.platform import LAZY, TENSTORRENT, XLA
from .platform import Platform

PLATFORMS = {platform.kind: platform for platform in (CPU, CUDA, GAUDI, XPU, MPS, LAZY, XLA, TENSTORRENT)}
AUTOMATIC = (GAUDI, CUDA, XPU, MPS, CPU)  # what `--device auto` tries, in order
GENERAL_BACKENDS = {"fx": "backends.fx:FxBackend", "compile": "backends.compile:CompileBackend"}
ENTRY_POINTS = "sdgraph.backends"


def parse_device(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,3}))?", name)
    if not match or match[1] not in ("auto", *PLATFORMS):
        raise InputError(f"unknown device {name!r}; choose from auto, {', '.join(PLATFORMS)}, with :N for a card")
    return match[1], None if match[2] is None else int(match[2])


def candidates(device: str) -> list[Platform]:
    """The platform that is named, or those that `auto` may choose."""
    kind, _ = parse_device(device)
    return [platform for platform in AUTOMATIC if platform.is_likely()] if kind == "auto" else [PLATFORMS[kind]]


def load(name: str) -> Any:
    """Import an object that a platform names as `module:attribute`."""
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(f"sdgraph.runtime.{module}"), attribute)


def built_in_backends() -> list[str]:
    own = (name for platform in PLATFORMS.values() for name in platform.backends if ":" not in name)
    return list(dict.fromkeys([*GENERAL_BACKENDS, *own]))


def check_backend_name(name: str) -> None:
    choices = ["auto", EAGER, *built_in_backends()]
    options = ["compile:.+", *(platform.backend_options for platform in PLATFORMS.values())]
    if name in choices or any(re.fullmatch(pattern, name) for pattern in filter(None, options)):
        return
    plug_ins = sorted(importlib.metadata.entry_points(group=ENTRY_POINTS).names)
    if name not in plug_ins:
        raise InputError(f"unknown backend {name!r}; choose from {', '.join([*choices, 'compile:NAME', *plug_ins])}")


def prepare(device: str, use_graph: bool, backend: str = "auto") -> None:
    """Set what the device's software reads at import. The user's own settings win."""
    platforms = candidates(device)
    if use_graph:
        _forget_inductors_default()
        DiskCache().lend_folder("TORCHINDUCTOR_CACHE_DIR", "inductor")
    for platform in platforms:
        platform.prepare(use_graph, backend)


def _forget_inductors_default() -> None:
    """Inductor writes its default folder into the variable, where it would pass for the user's choice."""
    inductor = sys.modules.get("torch._inductor.runtime.cache_dir_utils")
    with contextlib.suppress(KeyError, OSError):  # older torch has no default for a user without a name
        if inductor and os.environ.get("TORCHINDUCTOR_CACHE_DIR") == inductor.default_cache_dir():
            del os.environ["TORCHINDUCTOR_CACHE_DIR"]
