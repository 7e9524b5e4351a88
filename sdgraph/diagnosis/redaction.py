"""Takes tokens and passwords out of text that may be posted in public."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

MASK = "[redacted]"

_SECRET_WORD = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|secret|private|auth)[_-]?key)"
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}(?![a-z])|(?:^|[_-])(?:key|auth|pass|pat|cookie)$", re.IGNORECASE)
# Masking a shorter secret everywhere would hide ordinary words and numbers. It is still masked next to its name.
_SHORTEST_SECRET = 6
_VALUE = r"""(?:"[^"\n]{1,4000}"|'[^'\n]{1,4000}'|[^\s&"']+)"""
# Group 1 stays; the rest of the match is the secret.
_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(://)[^\s/]{1,2000}(?=@)",
        r"(?i)((?:authorization|cookie)[\"']? ?[:=] ?)[^\n]+",
        r"(?i)(\bbearer )[\w.~+/=-]{8,}",
        r"(?i)([?&](?:key|sig|auth|[\w-]{0,20}signature)=)[^\s&\"']+",
        rf"(?i)(--[\w-]{{0,30}}{_SECRET_WORD}(?: |[\"'], )){_VALUE}",
        rf"(?i)({_SECRET_WORD}[\"']? ?[:=] ?){_VALUE}",
        r"()\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|(?:sk|glpat|xox[abp])-[\w-]{16,})",
        r"()\b(?:A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,2000}\.[\w-]{8,4000}\.[\w-]{8,})",
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[^-]+",
    )
)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def mask_command(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the command without the values of its secret options, and those values."""
    masked, secrets = [], []
    value_follows = False
    for word in map(str, command):
        name, equals, value = word.partition("=")
        if value_follows:
            secrets.append(word)
            word, value_follows = MASK, False
        elif word.startswith("-") and " " not in name and is_secret_name(name):
            value_follows = not equals
            if equals:
                secrets.append(value)
                word = f"{name}={MASK}"
        masked.append(word)
    return masked, secrets


def redact(text: str, known_secrets: Iterable[str] = ()) -> str:
    """Mask the given secrets, the values of secret variables, and whatever looks like a credential."""
    secrets = {*known_secrets, *(value for name, value in os.environ.items() if is_secret_name(name))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text
