"""A1111's composable prompts (`a AND b:0.5`), prompt editing (`[from:to:when]`) and alternation (`[this|that]`)."""

from __future__ import annotations

import re
from typing import NamedTuple

from sdgraph._errors import InputError

from .prompt_markup import as_markup, without_network_tags
from .prompt_syntax import NUMBER, check_weight, weighted_text
from .prompt_tags import without_tags

MAX_PARTS, MAX_VERSIONS = 8, 100
_AND = re.compile(r"\bAND\b")
_WHEN = re.compile(rf"{NUMBER}(?:[eE][+-]?\d+)?")
_PIECE = re.compile(r"[][():|]|(?:\\.?|[^][():|\\])+", re.DOTALL)


class Timeline(NamedTuple):
    """The steps of one denoising pass, which the `when` of `[from:to:when]` is measured against."""

    steps: int
    steps_before: int = 0  # in a hires pass, steps count on from the first pass's, and fractions from 1.0


class _Edit(NamedTuple):
    delimiters: list[int]  # the piece indices of the edit's brackets, and of the separators between them
    when: str | None  # None for an alternation, `[this|that]`

    def pick(self, step: int, timeline: Timeline) -> int | None:
        """Return the index of the alternative to use at this step, or None if the edit gives no text there."""
        if self.when is None:
            return (step - 1) % (len(self.delimiters) - 1)
        if "." in self.when:
            last = (float(self.when) - bool(timeline.steps_before)) * timeline.steps
        else:
            last = float(self.when) - timeline.steps_before
        has_before = len(self.delimiters) == 4
        if step <= last:
            return 0 if has_before else None
        return int(has_before)


class EditedPrompt:
    def __init__(self, prompt: str) -> None:
        self._pieces = _PIECE.findall(prompt)
        self._edits: dict[int, _Edit] = {}
        opened: list[list[int]] = []
        for index, piece in enumerate(self._pieces):
            if piece in ("(", "["):
                opened.append([index])
            elif opened and piece in (":", "|"):
                opened[-1].append(index)
            elif opened and self._pieces[opened[-1][0]] + piece in ("()", "[]"):
                delimiters = [*opened.pop(), index]
                if piece == "]" and (edit := self._edit(delimiters)):
                    self._edits[delimiters[0]] = edit

    def _edit(self, delimiters: list[int]) -> _Edit | None:
        separators = "".join(self._pieces[index] for index in delimiters[1:-1])
        if set(separators) == {"|"}:
            return _Edit(delimiters, None)
        when = self._pieces[delimiters[-1] - 1].strip()
        is_edit = separators in (":", "::") and delimiters[-1] - delimiters[-2] == 2 and _WHEN.fullmatch(when)
        return _Edit(delimiters, when) if is_edit else None

    @property
    def has_edits(self) -> bool:
        return bool(self._edits)

    def texts(self, calls: int, timeline: Timeline) -> list[str]:
        """Return the prompt's text for each UNet call.

        A1111 counts calls from 0 and steps from 1, so the first two calls get the same text.
        """
        if not self._edits:
            return ["".join(self._pieces)] * calls
        texts, versions = [], dict[str, str]()
        for call in range(calls):
            text = self._text_at(min(max(call, 1), timeline.steps), timeline)
            texts.append(versions.setdefault(text, text))
            if len(versions) > MAX_VERSIONS:
                raise InputError(f"an edited prompt passes the limit of {MAX_VERSIONS} versions")
        return texts

    def _text_at(self, step: int, timeline: Timeline) -> str:
        index, kept, jumps = 0, [], dict[int, int]()
        while index < len(self._pieces):
            if index in jumps:
                index = jumps[index]
            elif (edit := self._edits.get(index)) is None:
                kept.append(self._pieces[index])
            elif (picked := edit.pick(step, timeline)) is None:
                index = edit.delimiters[-1]
            else:
                index = edit.delimiters[picked]
                jumps[edit.delimiters[picked + 1]] = edit.delimiters[-1]
            index += 1
        return "".join(kept)


def weighted_parts(prompt: str) -> list[tuple[str, float]]:
    """The prompts that `AND` joins, each with the weight after its last colon."""
    parts = []
    for part in _AND.split(without_tags(prompt)):
        text, colon, ending = part.rpartition(":")
        has_weight = colon and re.fullmatch(NUMBER, ending.strip())
        parts.append((text, float(ending)) if has_weight else (part, 1.0))
        check_weight(parts[-1][1])
    if len(parts) > MAX_PARTS:
        raise InputError(f"a prompt of {len(parts)} parts joined by AND passes the limit of {MAX_PARTS}")
    return parts


def check_weights(prompt: str, negative_prompt: str) -> None:
    """Raise for a weight that is out of range, or too many parts. Both texts come from `as_markup`."""
    for text, _ in [*weighted_parts(prompt), (without_tags(negative_prompt), 1)]:
        weighted_text(text)


def plain_words(prompt: str, syntax: str, pipeline_title: str) -> str:
    """Return the text for a pipeline that can't follow markup. Raise if the prompt has any markup but LoRA tags."""
    if syntax == "auto":  # a tag must not be the reason that the prompt's brackets count as markup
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
                f"{pipeline_title} can't follow {name}, as in {prompt[:80]!r}. Take the markup out, write a "
                "bracket as \\( or \\[, or pass --prompt_syntax plain to have it read as words"
            )
    return "".join(words or "" for words, _ in runs)
