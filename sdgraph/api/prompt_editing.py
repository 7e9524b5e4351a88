"""A1111's prompts that are several: `a AND b:0.5`, `[from:to:when]` and `[this|that]`."""

from __future__ import annotations

import re
from typing import NamedTuple

from sdgraph._errors import InputError

from .prompt_markup import as_markup, without_network_tags
from .prompt_syntax import NUMBER, check_weight, weighted_text
from .prompt_tags import without_tags

MOST_PARTS, MOST_VERSIONS = 8, 100
_AND = re.compile(r"\bAND\b")
_WHEN = re.compile(rf"{NUMBER}(?:[eE][+-]?\d+)?")
_PIECE = re.compile(r"[][():|]|(?:\\.?|[^][():|\\])+", re.DOTALL)


class Timeline(NamedTuple):
    """What a prompt's step numbers and fractions refer to."""

    steps: int
    steps_before: int = 0  # in a hires pass, steps count on from the first pass's, and fractions from 1.0


class _Choice(NamedTuple):
    marks: list[int]  # the places of its brackets, and of the separators between them
    when: str | None  # None alternates

    def pick(self, step: int, timeline: Timeline) -> int | None:
        """The number of the alternative that holds at this step, if any does."""
        if self.when is None:
            return (step - 1) % (len(self.marks) - 1)
        if "." in self.when:
            last = (float(self.when) - bool(timeline.steps_before)) * timeline.steps
        else:
            last = float(self.when) - timeline.steps_before
        has_before = len(self.marks) == 4
        if step <= last:
            return 0 if has_before else None
        return int(has_before)


class EditedPrompt:
    def __init__(self, prompt: str) -> None:
        self._pieces = _PIECE.findall(prompt)
        self._choices: dict[int, _Choice] = {}
        opened: list[list[int]] = []
        for place, piece in enumerate(self._pieces):
            if piece in ("(", "["):
                opened.append([place])
            elif opened and piece in (":", "|"):
                opened[-1].append(place)
            elif opened and self._pieces[opened[-1][0]] + piece in ("()", "[]"):
                marks = [*opened.pop(), place]
                if piece == "]" and (choice := self._choice(marks)):
                    self._choices[marks[0]] = choice

    def _choice(self, marks: list[int]) -> _Choice | None:
        separators = "".join(self._pieces[place] for place in marks[1:-1])
        if set(separators) == {"|"}:
            return _Choice(marks, None)
        when = self._pieces[marks[-1] - 1].strip()
        is_edit = separators in (":", "::") and marks[-1] - marks[-2] == 2 and _WHEN.fullmatch(when)
        return _Choice(marks, when) if is_edit else None

    @property
    def has_edits(self) -> bool:
        return bool(self._choices)

    def texts(self, calls: int, timeline: Timeline) -> list[str]:
        """One for each UNet call. A1111 counts calls from 0 and steps from 1, so the first two agree."""
        if not self._choices:
            return ["".join(self._pieces)] * calls
        texts, versions = [], dict[str, str]()
        for call in range(calls):
            text = self._at(min(max(call, 1), timeline.steps), timeline)
            texts.append(versions.setdefault(text, text))
            if len(versions) > MOST_VERSIONS:
                raise InputError(f"an edited prompt passes the limit of {MOST_VERSIONS} versions")
        return texts

    def _at(self, step: int, timeline: Timeline) -> str:
        place, kept, exits = 0, [], dict[int, int]()
        while place < len(self._pieces):
            if place in exits:
                place = exits[place]
            elif (choice := self._choices.get(place)) is None:
                kept.append(self._pieces[place])
            elif (picked := choice.pick(step, timeline)) is None:
                place = choice.marks[-1]
            else:
                place = choice.marks[picked]
                exits[choice.marks[picked + 1]] = choice.marks[-1]
            place += 1
        return "".join(kept)


def weighted_parts(prompt: str) -> list[tuple[str, float]]:
    """The prompts that `AND` joins, each with the weight after its last colon."""
    parts = []
    for part in _AND.split(without_tags(prompt)):
        text, colon, ending = part.rpartition(":")
        has_weight = colon and re.fullmatch(NUMBER, ending.strip())
        parts.append((text, float(ending)) if has_weight else (part, 1.0))
        check_weight(parts[-1][1])
    if len(parts) > MOST_PARTS:
        raise InputError(f"a prompt of {len(parts)} parts joined by AND passes the limit of {MOST_PARTS}")
    return parts


def check_weights(prompt: str, negative_prompt: str) -> None:
    """Raise for a weight that is out of range, or too many parts. Both texts are markup."""
    for text, _ in [*weighted_parts(prompt), (without_tags(negative_prompt), 1)]:
        weighted_text(text)


def plain_words(prompt: str, syntax: str, reader: str) -> str:
    """The words for a pipeline that follows no markup but LoRA tags. Raises if other markup would be lost."""
    if syntax == "auto":  # beside a tag alone, brackets are prose
        prompt = without_network_tags(prompt)
    if (marked := as_markup(prompt, syntax)) is None:
        return prompt
    (text, weight), *other_parts = weighted_parts(marked)
    runs = weighted_text(text)
    for name, is_used in (
        ("AND", other_parts),
        ("edits such as [from:to:0.4]", EditedPrompt(text).has_edits),
        ("BREAK", any(words is None for words, _ in runs)),
        ("weights", weight != 1 or any(factor != 1 for _, factor in runs)),
    ):
        if is_used:
            raise InputError(
                f"diffusers' {reader} can't follow {name}, as in {prompt[:80]!r}. Take the markup out, write a "
                "bracket as \\( or \\[, or pass --prompt_syntax plain to have it read as words"
            )
    return "".join(words or "" for words, _ in runs)
