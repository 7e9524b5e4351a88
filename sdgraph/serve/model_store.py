"""The files that requests may name: those given at start or in the folders given at start, and no others."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sdgraph.api.options import ModelInfo, ModelOptions, checked_folder, short_name
from sdgraph.api.prompt_tags import lora_tags
from sdgraph.formats.diffusers_index import INDEX
from sdgraph.formats.locate import locate
from sdgraph.formats.lora_folder import LoraFolders, LoraUse
from sdgraph.formats.weight_files import files_under

from .errors import Refusal

_CHECKPOINTS = (".safetensors", ".ckpt")
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w:/.])/(?:[^\s/]+/)+")


@dataclass(frozen=True)
class Folders:
    ckpt: str | None = None
    vae: str | None = None
    controlnet: str | None = None
    out: str | None = None  # where `save_images` saves


class Model:
    def __init__(self, options: ModelOptions) -> None:
        located = locate(options.ckpt, options.config)
        self.options, self.path, self.is_native = options, located.path, located.is_native
        # Without a yaml, this is known only once a worker has loaded the model.
        self.info = ModelInfo.of(located.spec, located.path, options) if located.spec else None
        self.hash: str | None = None  # and this, once it has made a picture


class ModelStore:
    def __init__(self, options: ModelOptions, folders: Folders) -> None:
        checked = {kind: checked_folder(f"--{kind}_dir", name) for kind, name in vars(folders).items() if kind != "out"}
        self.folders = replace(folders, **checked)
        self.first = self.current = Model(options)
        self._opened, self._lock = {self.first.path: self.first}, threading.Lock()

    def paths(self) -> list[Path]:
        listed = sorted(Path(self.folders.ckpt).iterdir()) if self.folders.ckpt else []
        models = [path for path in listed if path.suffix in _CHECKPOINTS or (path / INDEX).is_file()]
        return list(dict.fromkeys([self.first.path, *models]))

    def refiners(self) -> list[Path]:
        return _listing([self.first.options.refiner], None) + self.paths()

    def vaes(self) -> list[Path]:
        return _listing([self.first.options.vae], self.folders.vae)

    def controlnets(self) -> list[Path]:
        found = _listing(self.first.options.controlnets, self.folders.controlnet)
        return list(dict.fromkeys(p.parent if p.name.startswith("diffusion_pytorch_model") else p for p in found))

    def ip_adapters(self) -> list[Path]:
        return _listing(self.first.options.ip_adapters, None)

    def loras(self) -> list[Path]:
        return _listing([], self.first.options.lora_dir)

    def embeddings(self) -> list[Path]:
        return _listing([], self.first.options.embeddings_dir)

    def find(self, name: object, field: str) -> Model:
        if name is None or name == "":
            return self.current
        path = named(name, self.paths(), field, "model")
        with self._lock:
            if path not in self._opened:
                self._opened[path] = Model(replace(self.first.options, ckpt=str(path), config=None).checked())
            return self._opened[path]

    def loras_in(self, prompt: str, negative_prompt: str) -> tuple[LoraUse, ...]:
        """Without --lora_dir every tag is refused here, before a worker could look for it in other places."""
        folder = self.first.options.lora_dir
        return lora_tags(prompt, negative_prompt, LoraFolders([Path(folder)] if folder else []))

    def without_paths(self, message: str) -> str:
        """A client learns the names of files, and not where they are."""
        options = self.first.options
        known = [*vars(self.folders).values(), options.lora_dir, options.embeddings_dir, str(self.first.path.parent)]
        for folder in sorted((name for name in known if name and len(name) > 1), key=len, reverse=True):
            message = message.replace(f"{folder}/", "")
        return _FOLDERS_OF_A_PATH.sub("", message.partition("\n  report:")[0])


def _listing(given: Sequence[str | None], folder: str | None) -> list[Path]:
    return list(
        dict.fromkeys([*(Path(name) for name in given if name), *(files_under(Path(folder)) if folder else [])])
    )


def named(name: object, paths: Sequence[Path], field: str, kind: str) -> Path:
    """A name is compared with the listing; it never becomes a path."""
    for wanted in (str(name), str(name).rpartition(" [")[0]):  # A1111's titles end in " [hash]"
        if path := next((path for path in paths if wanted in (path.name, short_name(str(path)))), None):
            return path
    known = ", ".join(short_name(str(path)) for path in paths[:20]) or "none"
    raise Refusal(f"{field}: there is no {kind} named {str(name)[:200]!r}; there are: {known}", field, 404)
