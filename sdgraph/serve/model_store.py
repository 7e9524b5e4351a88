"""The models and LoRAs that requests may name: those in the folders given at start, and no others."""

from __future__ import annotations

import threading
from dataclasses import replace
from pathlib import Path

from sdgraph._errors import InputError
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.api.prompt_tags import lora_tags
from sdgraph.formats.locate import locate
from sdgraph.formats.lora_folder import LoraFolders, LoraUse
from sdgraph.formats.model_hash import ModelHash
from sdgraph.formats.weight_files import files_under

from .errors import Refusal

_WEIGHTS = (".safetensors", ".ckpt")


class Model:
    def __init__(self, options: ModelOptions) -> None:
        located = locate(options.ckpt, options.config)
        self.options, self.path, self.is_native = options, located.path, located.is_native
        # Without a yaml, this is known only once a worker has loaded the model.
        self.info = ModelInfo.of(located.spec, located.path, options) if located.spec else None
        self.hash = ModelHash(options.ckpt)


class ModelStore:
    def __init__(self, options: ModelOptions, folder: str | None) -> None:
        if folder is not None and not Path(folder).is_dir():
            raise InputError(f"--ckpt_dir {folder} is not a folder")
        self._folder = Path(folder).absolute() if folder else None
        self.first = self.current = Model(options)
        self._opened, self._lock = {self.first.path: self.first}, threading.Lock()
        self._lora_folders = [Path(options.lora_dir)] if options.lora_dir else []

    def paths(self) -> list[Path]:
        listed = sorted(self._folder.iterdir()) if self._folder else []
        models = [path for path in listed if path.suffix in _WEIGHTS or (path / "model_index.json").is_file()]
        return list(dict.fromkeys([self.first.path, *models]))

    def find(self, name: object, field: str) -> Model:
        """A name is compared with the listing; it never becomes a path."""
        if name is None or name == "":
            return self.current
        without_hash = str(name).partition(" [")[0]  # A1111's titles end in " [hash]"
        paths = self.paths()
        path = next((path for path in paths if {path.name, path.stem} & {str(name), without_hash}), None)
        if path is None:
            known = ", ".join(path.stem for path in paths[:20])
            raise Refusal(f"{field}: there is no model named {str(name)[:200]!r}; there are: {known}", field, 404)
        with self._lock:
            if path not in self._opened:
                self._opened[path] = Model(replace(self.first.options, ckpt=str(path), config=None).checked())
            return self._opened[path]

    def loras(self) -> list[Path]:
        return [path for folder in self._lora_folders for path in files_under(folder)]

    def loras_in(self, prompt: str, negative_prompt: str) -> tuple[LoraUse, ...]:
        """Without --lora_dir every tag is refused here, before a worker could look for it in other places."""
        return lora_tags(prompt, negative_prompt, LoraFolders(self._lora_folders))
