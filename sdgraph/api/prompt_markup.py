"""Decides whether a prompt is prose or is written in A1111's markup. docs/command-line.md states the rule."""

from __future__ import annotations

import re

from .prompt_syntax import LITERAL_COLON, LITERAL_HASH, NUMBER

_NETWORK_TAG = re.compile(r"<(?:lora|lyco|hypernet):[^<>]+>", re.IGNORECASE)
# A colon and a number, where A1111 would read a weight or a step: before a closing bracket, AND, or the end.
_NUMBER_AFTER_COLON = re.compile(rf":(\s*)({NUMBER})(?=(?:\s|<\w+:[^<>]+>)*([)\]]|AND\b|\Z))")
_NUMBER_AT_END = re.compile(r"(?<![\w.])\d+(?:\.\d+)?\Z")
_LONGEST_NUMBER = 20  # characters
# Each pattern is searched after the colons of prose have been replaced.
_MARKUP = (
    _NETWORK_TAG,
    re.compile(r"\\\([^()]*\\\)"),  # \(escaped\)
    re.compile(r"\(\([^()]+\)\)"),  # ((doubled))
    re.compile(rf"\[[^][]*:\s*{NUMBER}\s*\]"),  # [from:to:when]
    re.compile(r"\[[^][|]+\|[^][]+\]"),  # [this|that]
)
_WEIGHT = re.compile(rf":\s*{NUMBER}\s*\)")
_AND, _PART_WEIGHT = re.compile(r"\bAND\b"), re.compile(r":\s*[+-]?\d*\.\d+\s*(?:AND\b|\Z)")


def as_markup(text: str, syntax: str) -> str | None:
    """Return the text for the A1111 parsers to read, or None if it is to be read as plain words.

    Under `auto`, every `#`, and each colon that belongs to prose, becomes a character that the parsers pass through.
    """
    if syntax != "auto":
        return text if syntax == "a1111" else None
    marked = _NUMBER_AFTER_COLON.sub(_protect_prose, text).replace("#", LITERAL_HASH)
    has_weight = "(" in marked and _WEIGHT.search(marked, marked.index("("))
    has_weighted_part = _AND.search(marked) and _PART_WEIGHT.search(marked)
    return marked if has_weight or has_weighted_part or any(pattern.search(marked) for pattern in _MARKUP) else None


def without_network_tags(text: str) -> str:
    return _NETWORK_TAG.sub("", text)


def _protect_prose(match: re.Match[str]) -> str:
    return match[0] if _is_weight_or_step(match) else LITERAL_COLON + match[0][1:]


def _is_weight_or_step(match: re.Match[str]) -> bool:
    space, number, closer = match.groups()
    text, colon = match.string, match.start()
    before = _NUMBER_AT_END.search(text, max(colon - _LONGEST_NUMBER, 0), colon)
    if before and ("." not in number or before[0] == "1"):  # 16:9, 10:30, 1:1.85
        return False
    if "." in number:
        return not space or abs(float(number)) <= 2  # not "rating: 4.5"
    if closer == "]" and not space:  # a step, as in [fox:10]
        return True
    if closer == "]":  # [fox : owl : 10], but not [age: 10]
        return ":" in text[text.rfind("[", 0, colon) + 1 : colon]
    is_spaced = bool(space) or text[colon - 1 : colon].isspace()
    return not is_spaced and len(number.lstrip("+-")) == 1  # not "age:25", nor the face ":3"
