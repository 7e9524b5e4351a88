"""Finds the likely causes of an error or a log in the catalogue."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from . import hardware
from .catalogue import KnownFailure, count_found, entries

_MOST_CAUSES = 3
_MEMORY_KINDS = ("out_of_memory", "xpu_alloc_limit")
# Points for each kind of evidence. A hint whose context, phase and environment all fit can outrank a sign whose don't.
_SIGN, _HINT, _CONTEXT, _PHASE, _ENVIRONMENT = 12, 6, 2, 2, 4
_WEAK_HINT = 1
_CONDENSE_ABOVE = 60_000
_LINE_LIMIT = 2_000
_ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,20}[a-z]")
_PROMPT_LINES = re.compile(r"^ {0,8}(negative.)?prompt[:=].*", re.MULTILINE)  # A prompt may say anything.
_DIGITS = str.maketrans("", "", "0123456789")
_TROUBLE_WORDS = re.compile(
    r"err|fail|fatal|warn|exception|abort|kill|memory|alloc|not |n't|no |unable|unsupported|invalid|captur|hang|hung"
    r"|timeout|timed out|nan|mismatch|missing|unexpected|denied|recompil|break|overwr|black|lost|corrupt|dynamo"
    r"|fault|expected|must |should |only |too |exceed|exhaust|beyond|clash|busy|in use|already|limit|empty|hugepage"
    r"|resource|cudnn|miopen|cublas|gated|conflict|incompatible|without|nsfw|space|require|capabilit|call_function"
    r"|load_method|cuda build|mixed|tested to|positional|\.(weight|bias)'|wrong|changed|deleted|fallback|reset"
    r"|lora_state_dict|skipping"
)
# After a "sticky" CUDA or HIP error, every later call in the process fails too.
_STICKY_ERRORS = re.compile(
    r"illegal (memory access|instruction was|address)|device-side assert triggered|misaligned address"
    r"|unspecified launch failure|uncorrectable (ecc|nvlink)|hardware stack error|invalid program counter"
    r"|operation not supported on global/shared|context is destroyed|memory access fault by gpu|devicelosterror"
    r"|(cuda|hip)_?error_?(illegal|assert|launch_?fail|launch_?timeout|misaligned|ecc|contained|invalid_?pc)"
)
_STICKY_CUDA_CODES = frozenset({226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


@dataclass(frozen=True)
class Cause:
    kind: str
    cause: str
    fix: str


UNKNOWN = Cause(
    "unknown",
    "This failure is not in sdgraph's catalogue.",
    "Run `sdgraph doctor`, then try again with --debug. --backend eager rules out graph capture, and --device cpu "
    "rules out the accelerator.",
)


def diagnose(
    text: str, *, phase: str | None = None, device: str | None = None, environment: Mapping[str, str] | None = None
) -> list[Cause]:
    """Return at most three causes of different kinds, best first; none if the text shows no known failure."""
    text = _condense(text)
    device = device.partition(":")[0] if device and device != "auto" else None
    scored = [(_score(entry, text, phase, device, environment), entry) for entry in entries()]
    causes: dict[str, Cause] = {}
    for score, entry in sorted(scored, key=lambda pair: -pair[0]):
        if score > 0 and entry.kind not in causes:
            causes[entry.kind] = Cause(entry.kind, _cause_text(entry, text), entry.fix)
    return list(causes.values())[:_MOST_CAUSES]


def diagnose_error(error: BaseException | str, *, phase: str, device: str) -> Cause:
    """Return the best cause of an error raised on this machine."""
    text = error if isinstance(error, str) else f"{_frames(error)}\n{_messages(error)}"
    causes = diagnose(text, phase=phase, device=device, environment={**os.environ, **hardware.facts()})
    return causes[0] if causes else UNKNOWN


def cause_of(kind: str, device: str | None = None) -> Cause:
    """Return the cause and fix of a known kind of failure. An entry written for `device` is preferred."""
    fitting = sorted((entry for entry in entries() if entry.kind == kind), key=lambda one: one.devices != (device,))
    return Cause(kind, fitting[0].cause, fitting[0].fix) if fitting else UNKNOWN


def is_out_of_memory(error: BaseException) -> bool:
    if any(isinstance(link, MemoryError) for link in _chain(error)):
        return True
    text = _condense(_messages(error))
    return any(entry.kind in _MEMORY_KINDS and _clearly_matches(entry, text) for entry in entries())


def needs_new_process(error: BaseException) -> bool:
    """Say whether the error leaves the device unusable in this process."""
    for link in _chain(error):
        code = getattr(link, "error_code", None)
        if type(link).__name__ == "AcceleratorError" and code in _STICKY_CUDA_CODES:
            return True
    text = _condense(_messages(error))
    return bool(_STICKY_ERRORS.search(text)) or any(
        entry.restart and _clearly_matches(entry, text) for entry in entries()
    )


def _clearly_matches(entry: KnownFailure, text: str) -> bool:
    return bool(count_found(entry.signs + entry.strong_hints, text)) and not count_found(entry.unless, text)


def _cause_text(entry: KnownFailure, text: str) -> str:
    """Return the entry's cause, prefixed with "Likely" unless a sign or sdgraph's own log proves it."""
    cause = entry.cause.lower()
    logged_as_certain = cause in text and f"likely: {cause}" not in text
    if "likely" in cause or logged_as_certain or count_found(entry.signs, text):
        return entry.cause
    return f"Likely: {entry.cause}"


def _score(
    entry: KnownFailure, text: str, phase: str | None, device: str | None, environment: Mapping[str, str] | None
) -> float:
    if device and entry.devices and device not in entry.devices:
        return 0
    if entry.cause.lower() in text:  # the text quotes sdgraph's own diagnosis, which was made with more information
        return 3 * _SIGN
    signs, hints = count_found(entry.signs + entry.strong_hints, text), count_found(entry.hints, text)
    if not (signs or hints or count_found(entry.weak_hints, text)) or count_found(entry.unless, text):
        return 0
    if not (signs or hints):
        return _WEAK_HINT
    score = (_SIGN if signs else _HINT) + min(signs + hints - 1, 3) / 4
    score += _CONTEXT * min(count_found(entry.context, text), 2)
    if phase and entry.phases:
        score += _PHASE if phase in entry.phases else -_PHASE
    if environment is not None and entry.environment:
        fits = all(re.fullmatch(value, environment.get(name, "")) for name, value in entry.environment.items())
        score += _ENVIRONMENT if fits else -_ENVIRONMENT
    return score


def _condense(text: str) -> str:
    """Return the text in lower case; of a long log, only both ends and the lines that may report trouble."""
    text = _ESCAPES.sub("", text.lower()).replace("\r", "\n").replace("\u2019", "'")
    text = _PROMPT_LINES.sub("", text)
    if len(text) <= _CONDENSE_ABOVE:
        return text
    pieces = (
        line[start : start + _LINE_LIMIT + 200]
        for line in text.split("\n")
        for start in range(0, len(line), _LINE_LIMIT)
    )
    # Lines that differ only in their numbers, such as progress and repeated warnings, count once.
    distinct = {piece.translate(_DIGITS): piece for piece in pieces}
    alarming = "\n".join(filter(_TROUBLE_WORDS.search, distinct.values()))
    if len(alarming) > 4 * _CONDENSE_ABOVE:
        alarming = f"{alarming[: 2 * _CONDENSE_ABOVE]}\n{alarming[-2 * _CONDENSE_ABOVE :]}"
    return "\n".join((text[:5_000], alarming, text[-20_000:]))


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def _messages(error: BaseException) -> str:
    return "".join(line for link in _chain(error) for line in traceback.format_exception_only(type(link), link))


def _frames(error: BaseException) -> str:
    """List the traceback's files and functions. Source lines are left out, since their words could match a pattern."""
    return "\n".join(
        f'File "{frame.f_code.co_filename}", in {frame.f_code.co_name}'
        for link in _chain(error)
        for frame, _ in traceback.walk_tb(link.__traceback__)
    )
