"""What A1111 takes out of a prompt before it reads the words: `# comments`, and tags such as `<lora:name:0.8>`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from sdgraph._errors import InputError
from sdgraph.formats.lora_folder import LoraFolders, LoraUse
from sdgraph.host.logs import warn_once

from .prompt_syntax import LITERAL_HASH

_COMMENT = re.compile(r"#[^\n]*")
_TAG = re.compile(r"<(\w+):([^<>]+)>")
_LORA_KINDS = ("lora", "lyco")
_LORA_FIELDS = ("te", "unet", "dyn")


def without_tags(prompt: str) -> str:
    return _TAG.sub("", _COMMENT.sub("", prompt))


def lora_tags(prompt: str, negative_prompt: str, folders: LoraFolders, lenient: bool = False) -> tuple[LoraUse, ...]:
    """Return the LoRAs that the prompt's tags name.

    A tag that can't be followed is an error. With `lenient` it is left out with a warning, as in A1111.
    """

    def unsupported(problem: str) -> None:
        if not lenient:
            raise InputError(f"{problem}; take it out of the prompt")
        warn_once(f"{problem}, so it is left out")

    for match in _TAG.finditer(_COMMENT.sub("", negative_prompt)):
        unsupported(f"{match[0][:80]} can't be applied from a negative prompt")
    found = []
    for match in _TAG.finditer(_COMMENT.sub("", prompt)):
        if match[1].lower() in _LORA_KINDS:
            found.append(_lora(match[0][:80], match[2], folders, unsupported))
        else:
            unsupported(f"{match[0][:80]} is neither a lora nor a lyco tag")
    return tuple(found)


def _lora(tag: str, arguments: str, folders: LoraFolders, unsupported: Callable[[str], None]) -> LoraUse:
    name, *rest = arguments.split(":")
    unnamed = [item for item in rest if "=" not in item]
    named = {key.strip(): value for key, is_named, value in (item.partition("=") for item in rest) if is_named}
    if others := [*(key for key in named if key not in _LORA_FIELDS), *unnamed[len(_LORA_FIELDS) :]]:
        unsupported(f"{others[0][:40]!r} in {tag} is not supported")
    given = dict(zip(_LORA_FIELDS, unnamed, strict=False)) | named
    try:
        text = float(given.get("te") or 1)
        unet = float(given.get("unet") or text)
        rank = int(given["dyn"]) if given.get("dyn") else None
    except ValueError:
        text = unet = math.nan
    if not math.isfinite(text + unet) or (rank is not None and rank < 1):
        raise InputError(f"{tag} must be <lora:name>, <lora:name:strength> or <lora:name:text:unet:rank>")
    return LoraUse(folders.find(name.strip().replace(LITERAL_HASH, "#")), unet, text, rank)
