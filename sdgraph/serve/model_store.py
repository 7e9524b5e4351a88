"""The files that requests may name: those given at start or in the folders given at start, and no others."""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sdgraph.api.capabilities import capabilities_of
from sdgraph.api.options import ModelInfo, ModelOptions, checked_folder, short_name
from sdgraph.api.prompt_tags import lora_tags
from sdgraph.formats.diffusers_index import INDEX
from sdgraph.formats.families import family_of
from sdgraph.formats.locate import locate
from sdgraph.formats.lora_folder import LoraFolders, LoraUse, tag_names
from sdgraph.formats.spec import Defaults
from sdgraph.formats.weight_files import files_under

from .errors import RequestError

_CHECKPOINTS = (".safetensors", ".ckpt", ".gguf")
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w:/.])/(?:[^\s/]+/)+")


@dataclass(frozen=True)
class Folders:
    ckpt: str | None = None
    vae: str | None = None
    controlnet: str | None = None
    out: str | None = None  # where `save_images` saves


class ListedModel:
    """A checkpoint that requests may name. The server knows its files, and only a worker loads it."""

    def __init__(self, options: ModelOptions) -> None:
        located = locate(options.ckpt, options.config)
        self.options, self.path, self.capabilities = options, located.path, capabilities_of(located)
        # Without a yaml, `info` is known only once a worker has loaded the model.
        self.info = ModelInfo.of(located.spec, located.path, options) if located.spec else None
        self.hash: str | None = None  # known once the model has made a picture
        self._family = located.transformer and family_of(located.transformer)

    @property
    def defaults(self) -> Defaults | None:
        """None for a model without a yaml or a known family, until it is loaded."""
        return self.info.defaults if self.info else self._family.defaults if self._family else None


class Listing:
    """Files of one kind, and their names. A request's name is looked up here, and is never used as a path.

    A file answers to its name, with or without the suffix, and with any number of its parent folders in front.
    """

    def __init__(self, kind: str, paths: Iterable[Path]) -> None:
        distinct = dict[tuple[str, Path], Path]()
        for path in paths:  # a file given at start may also be in a listed folder, perhaps through a link
            distinct.setdefault((path.name, path.resolve()), path)
        self._kind, self.paths = kind, list(distinct.values())
        self._by_name = defaultdict[str, list[Path]](list)
        for path in self.paths:
            for name in _names_of(path):
                self._by_name[name].append(path)
        for path in self.paths:  # /models/a.ckpt has no longer name that would tell it from /data/models/a.ckpt
            self._by_name[_names_of(path)[-1]] = [path]

    def __iter__(self) -> Iterator[Path]:
        return iter(self.paths)

    def name_of(self, path: Path, preferred: str = "") -> str:
        """Return the shortest name that means only this file, or `preferred` if that does too."""
        names = [preferred, *_names_of(path)]
        return next((name for name in names if self._by_name.get(name) == [path]), preferred or names[1])

    def names(self) -> list[str]:
        return [self.name_of(path) for path in self.paths]

    def find(self, name: object, field: str) -> Path:
        """Return the one file that `name` means. `field` is the request field that errors blame."""
        text = str(name).replace("\\", "/")
        # A1111's titles end in " [hash]".
        found = self._by_name.get(text) or self._by_name.get(text.rpartition(" [")[0], [])
        if len(found) == 1:
            return found[0]
        shown, choices = str(name)[:200], ", ".join(map(self.name_of, (found or self.paths)[:20])) or "none"
        if found:
            raise RequestError(f"{field}: more than one {self._kind} is named {shown!r}; choose from: {choices}", field)
        raise RequestError(f"{field}: there is no {self._kind} named {shown!r}; there are: {choices}", field, 404)


def _names_of(path: Path) -> list[str]:
    """Return a file's names from short to long, such as ink, ink.ckpt, v2/ink, v2/ink.ckpt, models/v2/ink and so on."""
    parents = path.absolute().parts[1:-1]
    prefixes = ["".join(f"{folder}/" for folder in parents[start:]) for start in range(len(parents), -1, -1)]
    short = short_name(str(path))
    leaves = [path.stem, path.name] if short == path.stem else [path.name]
    return list(dict.fromkeys([short, *(prefix + leaf for prefix in prefixes for leaf in leaves)]))


class ModelStore:
    """`initial` is the model that the server started with. `current` is the one for requests that name no model."""

    def __init__(self, options: ModelOptions, folders: Folders) -> None:
        checked = {kind: checked_folder(f"--{kind}_dir", name) for kind, name in vars(folders).items() if kind != "out"}
        self.folders = replace(folders, **checked)
        self.initial = self.current = ListedModel(options)
        self._opened, self._lock = {self.initial.path: self.initial}, threading.Lock()

    def models(self) -> Listing:
        listed = sorted(Path(self.folders.ckpt).iterdir()) if self.folders.ckpt else []
        models = [path for path in listed if path.suffix in _CHECKPOINTS or (path / INDEX).is_file()]
        return Listing("model", [self.initial.path, *models])

    def refiners(self) -> Listing:
        return Listing("model", [*_files([self.initial.options.refiner], None), *self.models()])

    def vaes(self) -> Listing:
        return Listing("VAE", _files([self.initial.options.vae], self.folders.vae))

    def controlnets(self) -> Listing:
        """The IP-Adapters are listed too, since A1111's ControlNet units name both kinds."""
        found = _files(self.initial.options.controlnets, self.folders.controlnet)
        paths = [path.parent if path.name.startswith("diffusion_pytorch_model") else path for path in found]
        return Listing("ControlNet", [*paths, *self.ip_adapters()])

    def ip_adapters(self) -> list[Path]:
        return _files(self.initial.options.ip_adapters, None)

    def loras(self) -> dict[Path, str]:
        """Return each file in --lora_dir, with the name that a prompt's tag can use for it."""
        folder = self.initial.options.lora_dir
        return tag_names(Path(folder), _files([], folder)) if folder else {}

    def embeddings(self) -> list[Path]:
        return _files([], self.initial.options.embeddings_dir)

    def find(self, name: object, field: str) -> ListedModel:
        if name is None or name == "":
            return self.current
        path = self.models().find(name, field)
        with self._lock:
            if path not in self._opened:
                self._opened[path] = ListedModel(self._options_for(path).checked())
            return self._opened[path]

    def _options_for(self, path: Path) -> ModelOptions:
        """The text encoders and the VAE that the server was given are only for models of its first one's family."""
        options = replace(self.initial.options, ckpt=str(path), config=None)
        first, other = (locate(one.ckpt, one.config).transformer for one in (self.initial.options, options))
        if first:  # its refiner is its own second expert
            options = replace(options, refiner=None, refiner_loras=())
        if (first and family_of(first)) is (other and family_of(other)):
            return options
        options = replace(options, text_encoders=(), tokenizer=None, vae=None, audio_vae=None)
        return replace(options, image_encoders=()) if first else options

    def loras_in(self, prompt: str, negative_prompt: str) -> tuple[LoraUse, ...]:
        """Return the LoRAs that the prompt's tags name.

        Without --lora_dir every tag is refused here, since a worker would look for the file in other folders.
        """
        folder = self.initial.options.lora_dir
        return lora_tags(prompt, negative_prompt, LoraFolders([Path(folder)] if folder else []))

    def without_paths(self, message: str) -> str:
        """Remove the folders from the paths in a message, so that clients see only file names."""
        options = self.initial.options
        known = [*vars(self.folders).values(), options.lora_dir, options.embeddings_dir, str(self.initial.path.parent)]
        for folder in sorted((name for name in known if name and len(name) > 1), key=len, reverse=True):
            message = message.replace(f"{folder}/", "")
        return _FOLDERS_OF_A_PATH.sub("", message.partition("\n  report:")[0])


def _files(given: Sequence[str | None], folder: str | None) -> list[Path]:
    return list(
        dict.fromkeys([*(Path(name) for name in given if name), *(files_under(Path(folder)) if folder else [])])
    )
