"""Reads the graph that ComfyUI stores in its pictures, if it is a plain text-to-image one."""

from __future__ import annotations

import json
from pathlib import PureWindowsPath
from typing import Any

from sdgraph._errors import InputError

from .infotext_reading import Parameters

_MODEL_NODES = ("CheckpointLoaderSimple", "LoraLoader", "CLIPSetLastLayer")
_OTHER_NODES = ("KSampler", "CLIPTextEncode", "EmptyLatentImage", "VAELoader", "VAEDecode", "SaveImage", "PreviewImage")
_SAVERS = ("SaveAnimatedWEBP", "SaveAnimatedPNG")
# ComfyUI's other samplers draw noise at each step from another generator than ours, or differ in their formulas.
_SAME_SAMPLERS = ("euler", "heun", "lms", "dpm_2", "dpmpp_2m", "res_multistep")

Node = dict[str, Any]


def graph_in(texts: dict[str, str]) -> str | None:
    """Return the graph's JSON. It is a PNG's chunk "prompt", and in a WebP an EXIF text that begins with that word."""
    found = [texts.get("prompt", ""), *(text[7:] for text in texts.values() if text[:7].lower() == "prompt:")]
    return next((text for text in found if '"class_type"' in text), None)


def parameters_of_graph(text: str) -> Parameters:
    """Translate the graph to the fields of A1111's text. Raise InputError if its nodes have no equivalent here.

    A detail that can't be followed becomes a field that no reader knows, and so is reported like one of A1111's.
    """
    try:
        graph = json.loads(text)
        kinds = [str(node["class_type"]) for node in graph.values()]
        if unknown := sorted(set(kinds) - {*_MODEL_NODES, *_OTHER_NODES, *_SAVERS}):
            raise InputError(f"its ComfyUI workflow has nodes that sdgraph can't follow: {', '.join(unknown):.400}")
        if kinds.count("KSampler") != 1:
            raise InputError(f"its ComfyUI workflow has {kinds.count('KSampler')} KSamplers, and sdgraph follows one")
        return _translated(graph)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"its ComfyUI workflow is incomplete or unreadable ({error!r:.100})") from None


def _translated(graph: dict[str, Node]) -> Parameters:
    def source(inputs: Node, name: str) -> Node:
        return graph[inputs[name][0]]["inputs"]

    def chain(inputs: Node, name: str) -> list[Node]:
        """Return the inputs of the nodes that a model or a text encoder has passed through, from its loader on."""
        return [*chain(source(inputs, name), name), source(inputs, name)] if name in inputs else []

    def of_kind(kind: str) -> list[Node]:
        return [node["inputs"] for node in graph.values() if node["class_type"] == kind]

    (sampler,) = of_kind("KSampler")
    latent, positive, negative = (source(sampler, name) for name in ("latent_image", "positive", "negative"))
    models, encoders, name = chain(sampler, "model"), chain(positive, "clip"), sampler["sampler_name"]
    name = "euler" if name == "ddim" else name  # ComfyUI's DDIM is Euler, on the chosen schedule
    loras, prompts = [node for node in models if "lora_name" in node], (positive["text"], negative["text"])
    skips = [-node["stop_at_clip_layer"] for node in encoders if "stop_at_clip_layer" in node]
    text_strengths = {node["lora_name"]: node["strength_clip"] for node in encoders if "lora_name" in node}
    vaes = [source(decoder, "vae").get("vae_name") for decoder in of_kind("VAEDecode")]
    fields = {
        "Steps": sampler["steps"],
        "Sampler": name,
        "Schedule type": sampler["scheduler"],
        "CFG scale": sampler["cfg"],
        "Seed": sampler["seed"],
        "Size": f"{latent['width']}x{latent['height']}",
        "Model": _stem(models[0]["ckpt_name"]),
        "Clip skip": skips[-1] if skips else None,
        "VAE": next(filter(None, vaes), None),
        "Loras": ", ".join(f"{_stem(node['lora_name'])}:{node['strength_model']}" for node in loras) or None,
        "Penultimate sigma": "keep" if name == "dpmpp_3m_sde" else None,
        "Prompt syntax": "auto",
        "RNG": "CPU",
    }
    words = " ".join(prompts)
    differences = {
        "ComfyUI's own form of the sampler": name not in _SAME_SAMPLERS and name,
        "KSampler's denoise": sampler["denoise"] != 1 and str(sampler["denoise"]),
        "Its place in a batch of": latent["batch_size"] != 1 and latent["batch_size"],
        "ComfyUI's prompt weights": "(" in words.replace("\\(", "") and words[words.index("(") :],
        "ComfyUI's embedding": words.partition("embedding:")[2],
        "A second text encoder": encoders != chain(negative, "clip") and "for the negative prompt",
        "A LoRA's strength_clip": text_strengths != {node["lora_name"]: node["strength_model"] for node in loras}
        and "differs from its strength_model",
    }
    fields |= {key: value for key, value in differences.items() if value}
    return Parameters(*prompts, {key: str(value) for key, value in fields.items() if value is not None})


def _stem(file: str) -> str:
    return PureWindowsPath(file).stem  # this kind of path splits at both kinds of slash
