"""LoRAs for one of diffusers' own pipelines, as PEFT's adapters. A new strength captures nothing."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.formats.lora_folder import LoraUse
from sdgraph.formats.weight_files import sniff
from sdgraph.host.files import file_identity
from sdgraph.host.logs import warn_once

from .checkpoint import read_weights
from .kinds import wrong_kind


class StockLoras:
    def __init__(self, pipeline: Any) -> None:
        self._pipeline, self._numbers = pipeline, itertools.count()
        self._names: dict[Path, str] = {}
        self._identities: dict[Path, object] = {}
        self._active: Sequence[LoraUse] = ()

    def set(self, loras: Sequence[LoraUse]) -> None:
        """A bad file changes nothing."""
        replaced = {lora.path for lora in loras if self._identities.get(lora.path) != file_identity(lora.path)}
        self._keep_only(set(self._names) - replaced)
        before, wanted = set(self._names), {lora.path for lora in loras}
        try:
            for lora in loras:
                if lora.path not in self._names:
                    self._load(lora.path)
        except BaseException:
            self._keep_only(before)
            self._weigh([lora for lora in self._active if lora.path in before])
            raise
        self._keep_only(wanted)
        self._weigh(loras)

    def _weigh(self, loras: Sequence[LoraUse]) -> None:
        self._active = loras
        if not loras:
            return
        if any(lora.rank for lora in loras):
            warn_once(f"a LoRA tag's rank is left out: {type(self._pipeline).__name__} doesn't support it")
        strengths: dict[str, dict[str, float]] = {self._names[lora.path]: {} for lora in loras}
        for lora, (part, names) in itertools.product(loras, self._pipeline.get_list_adapters().items()):
            if (name := self._names[lora.path]) in names:
                strength = lora.text_strength if part.startswith("text_encoder") else lora.strength
                strengths[name][part] = strengths[name].get(part, 0.0) + strength
        self._pipeline.set_adapters(list(strengths), list(strengths.values()))

    def _keep_only(self, paths: Collection[Path]) -> None:
        unwanted = [self._names.pop(path) for path in list(self._names) if path not in paths]
        if unwanted and self._names:
            self._pipeline.delete_adapters(unwanted)
        elif unwanted:
            self._pipeline.unload_lora_weights()

    def _load(self, path: Path) -> None:
        pipeline, weights = self._pipeline, read_weights(path)
        if not hasattr(pipeline, "load_lora_weights"):
            raise InputError(f"diffusers' {type(pipeline).__name__} has no --lora; leave it out")
        if not importlib.util.find_spec("peft"):
            raise InputError(f"a LoRA on {type(pipeline).__name__} needs PEFT; run `pip install peft`")
        if not any("lora" in key for key in weights):
            raise wrong_kind(path, weights, "a LoRA")
        self._identities[path] = file_identity(path)
        name = self._names[path] = f"lora{next(self._numbers)}"
        # By its name it is read with its metadata; but a pickle goes only through the restricted reader.
        is_plain = path.suffix == ".safetensors" and sniff(path) == "safetensors"
        source = {"weight_name": path.name, "use_safetensors": True, "local_files_only": True} if is_plain else {}
        try:
            pipeline.load_lora_weights(str(path.parent) if is_plain else weights, adapter_name=name, **source)
        except (ValueError, LookupError, RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{path} is a LoRA for another model: {' '.join(str(error).split())[:200]}") from error
        if not any(name in names for names in pipeline.get_list_adapters().values()):
            raise InputError(f"{path} has no LoRA weights that fit this model")
