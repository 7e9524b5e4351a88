"""Writes the file that a user can attach to a bug report."""

from __future__ import annotations

import itertools
import logging
import os
import platform
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from sdgraph.host.files import write_new
from sdgraph.host.paths import cache_dir

from . import hardware, versions
from .matcher import Cause
from .redaction import MASK, is_secret_name, mask_command, redact

_log = logging.getLogger("sdgraph")

_FORMAT_VERSION = 1
_RELEVANT = re.compile(
    r"(SDGRAPH|PT_HPU|PT_XLA|HABANA|LOG_LEVEL|CUDA|HIP|HSA|ROCR|ROCM|MIOPEN|PYTORCH|TORCH|TORCHINDUCTOR|TORCHDYNAMO"
    r"|TRITON|TT_METAL|TT_RUNTIME|XLA|PJRT|ZE|ONEAPI|SYCL|OMP|MKL|ONEDNN)_\w+"
    r"|GC_KERNEL_PATH|ENABLE_CONSOLE|NVIDIA_VISIBLE_DEVICES|CC|CXX|LD_PRELOAD|LD_LIBRARY_PATH|HF_HUB_OFFLINE"
)
_SECTION_LIMIT = 20_000


def write_failure_report(
    folder: Path | None,
    *,
    error: str,
    traceback: str,
    cause: Cause,
    device: str,
    stage: str | None,
    shapes: str | None,
    command: Sequence[str],
    log_tail: str = "",
) -> Path | None:
    """Write a new report in the folder, else the cache folder, else the temporary one. Return None if none works."""
    # This runs while another failure is being reported, and must never replace it.
    try:
        words, secrets = mask_command(command)
        sections = {
            "Error": error,
            "Diagnosis": f"kind: {cause.kind}\ncause: {cause.cause}\nfix: {cause.fix}",
            "Where": f"device: {device}\nstage: {stage or 'unknown'}\nshapes: {shapes or 'unknown'}",
            "Command": shlex.join(redact(word, secrets) for word in words),
            "Traceback": traceback,
            "Log tail": log_tail,
            "System": _read_or_explain(_system),
            "Versions": _read_or_explain(_versions),
            "Variables": _read_or_explain(relevant_variables),
        }
        text = f"# sdgraph failure report (format {_FORMAT_VERSION})\n" + "".join(
            markdown_section(title, redact(body, secrets)) for title, body in sections.items() if body.strip()
        )
    except Exception:
        _log.debug("could not compose a failure report", exc_info=True)
        return None
    folders: list[Callable[[], Path]] = [lambda: cache_dir() / "reports", lambda: Path(tempfile.gettempdir())]
    if folder is not None:
        folders.insert(0, lambda: Path(folder))
    for get_folder in folders:
        try:
            return _save_in(get_folder(), text.encode(errors="backslashreplace"))
        except (OSError, RuntimeError, ValueError):
            _log.debug("could not write a failure report", exc_info=True)
    return None


def _read_or_explain(gather: Callable[[], str]) -> str:
    try:
        return gather()
    except Exception as error:
        return f"could not be read: {error!r}"


def _system() -> str:
    cards = [*sorted(hardware.vendors()), *(gpu.architecture for gpu in hardware.radeons())]
    return (
        f"platform: {platform.platform()}\npython: {platform.python_version()}\nprocessors: {os.cpu_count()}\n"
        f"torch build: {versions.torch_flavour()}\ncards: {', '.join(cards) or 'none seen'}"
    )


def _versions() -> str:
    return "\n".join(f"{name} {version}" for name, version in versions.library_versions().items())


def relevant_variables() -> str:
    names = sorted(filter(_RELEVANT.fullmatch, os.environ))
    return "\n".join(f"{name}={MASK if is_secret_name(name) else os.environ[name]}" for name in names)


def markdown_section(title: str, body: str) -> str:
    if len(body) > _SECTION_LIMIT:
        body = f"{body[: _SECTION_LIMIT // 4]}\n[...]\n{body[-_SECTION_LIMIT * 3 // 4 :]}"
    # A fence longer than any run of backticks inside keeps the text from being read as Markdown.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"\n## {title}\n\n{fence}text\n{body.rstrip()}\n{fence}\n"


def _save_in(folder: Path, content: bytes) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    stem = time.strftime("sdgraph-failure-%Y%m%d-%H%M%S")
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return write_new(content, (folder / f"{stem}{suffix}.md" for suffix in suffixes))
