"""`--from-png`: turns the parameters text stored in a picture into flags."""

from __future__ import annotations

import logging
import re
from pathlib import Path

from sdgraph._errors import InputError
from sdgraph.api.comfy_graph import graph_in, parameters_of_graph
from sdgraph.api.infotext_reading import Parameters, parse
from sdgraph.api.infotext_versions import has_unknown_version, is_img2img
from sdgraph.api.input_pictures import texts_in
from sdgraph.host.paths import user_path

from .flags import Flags, was_typed
from .text_to_flags import COMPARED_AFTER_RUN, TextToFlags

log = logging.getLogger("sdgraph")

# A text that shows which program made a picture, for those whose settings sdgraph doesn't read.
_OTHER_PROGRAMS = {"sui_image_params": "SwarmUI", "fooocus": "Fooocus", "invokeai": "InvokeAI", "novelai": "NovelAI"}
_OTHER_PROGRAMS |= {"workflow": "ComfyUI"}


def fill_flags(command: str, flags: Flags) -> Parameters:
    """Set the flags that the user didn't type from the picture's text, and return the parsed text.

    A setting that can't be followed is an error in sdgraph's own text, and a warning in A1111's.
    """
    path = user_path(flags["from_png"])
    text = _parameters_in(path)
    version, model = text.fields.get("sdgraph format"), text.fields.get("Model", "another model")
    if has_unknown_version(text.fields):
        raise InputError(f"{path} has text of format {version:.20}, from a newer sdgraph")
    if not flags["ckpt"] and model != "demo":
        raise InputError(f"{path} was made with {model:.200}; pass that model with --ckpt")
    made = "vid" if "Frames" in text.fields else "img"
    if command.startswith("txt") and is_img2img(text.fields):
        raise InputError(f"{path} was made from another picture; use img2{made}, and pass that one with --init-img")
    if not command.endswith(made):
        raise InputError(f"{path} is a {'video' if made == 'vid' else 'picture'}; use {command[:4]}{made}")
    parsed = TextToFlags(text, flags)
    for name, value in parsed.found.items():
        if not was_typed(name) and not (name == "schedule" and flags["karras"]):
            flags[name] = value
    if parsed.unsupported:
        message = f"can't follow these settings of {path}: {'; '.join(parsed.unsupported)}"
        # Only sdgraph's text has a version; A1111's nearly always has some unsupported setting.
        if flags["strict"] or version:
            raise InputError(message)
        log.warning("%s", message)
    may_have_markup = re.search(r"[(\[<]|BREAK", text.prompt + text.negative_prompt)
    if version == "1" and may_have_markup and not was_typed("prompt_syntax"):
        message = f"the text of {path} doesn't say whether it had --prompt_syntax plain or a1111"
        if flags["strict"]:
            raise InputError(message)
        log.warning("%s; using plain, which was the default", message)
    return text


def _parameters_in(path: Path) -> Parameters:
    texts = texts_in(path)
    if (text := parse(texts.get("parameters", ""))).fields:
        return text
    if graph := graph_in(texts):
        try:
            return parameters_of_graph(graph)
        except InputError as error:
            raise InputError(f"can't make {path} again: {error}. Give its settings as flags") from None
    everything = " ".join([*texts, *texts.values()]).lower()
    if program := next((program for mark, program in _OTHER_PROGRAMS.items() if mark in everything), None):
        raise InputError(
            f"{path} has {program}'s own record of its settings, which sdgraph can't read; give them as flags"
        )
    if other := texts.get("parameters", "").strip():
        raise InputError(f"the text of {path} has no line of settings that begins with 'Steps:'; it is {other!r:.100}")
    raise InputError(f"{path} holds no parameters text; an editor or a web site may have removed it")


def compare(wanted: Parameters, made: str) -> None:
    """Warn if the new picture's text, `made`, shows other files or another precision than the original's."""
    fields = parse(made).fields
    for key in COMPARED_AFTER_RUN:
        if (before := wanted.fields.get(key)) and before != fields.get(key):
            log.warning(
                "the picture may differ: it had %s: %.200s, and now has %s", key, before, fields.get(key, "none")
            )
    if "Tiled VAE" in fields and "Tiled VAE" not in wanted.fields:
        log.warning("the picture may differ: the VAE now ran in tiles, which the text didn't ask for")
