"""Loads a folder as one of diffusers' own text-to-image pipelines, such as SD3's or FLUX's."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sdgraph._errors import InputError
from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.formats.diffusers_index import INDEX, components, read_json

from .diffusers_folder import load_part
from .filling import Storage


def load_stock_pipeline(folder: Path, dtype: torch.dtype) -> Any:
    import diffusers
    import transformers

    index = read_json(folder / INDEX)
    kind = getattr(diffusers, name := index.get("_class_name", ""), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)):
        raise InputError(f"{folder} is for {name!r:.80}, which diffusers {diffusers.__version__} doesn't have")
    keywords = inspect.signature(kind.__call__).parameters
    if not {"prompt", "height", "width"} <= keywords.keys() or {"num_frames", "strength"} & keywords.keys():
        raise InputError(f"{folder} is a {name}, not a text-to-image pipeline; use it through sdgraph.accelerate")
    parts: dict[str, Any] = {part: None for part, value in index.items() if value == [None, None]}
    try:
        # One by one, since the pipeline would put random numbers in the place of missing weights.
        for part, (library, class_name) in components(index).items():
            network = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), class_name, None)
            if isinstance(network, type) and issubclass(network, nn.Module):
                parts[part] = load_part(network, folder / part, Storage(dtype))
        return diffusers.DiffusionPipeline.from_pretrained(
            str(folder), torch_dtype=dtype, local_files_only=True, **parts
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ImportError, RuntimeError) as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"diffusers can't load {folder}: {' '.join(str(error).split())[:300]}") from error
