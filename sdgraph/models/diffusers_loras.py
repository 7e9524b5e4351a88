"""LoRAs for one of diffusers' own pipelines. A file is applied in full, or refused.

What diffusers can load becomes a PEFT adapter, and a new strength then captures nothing. The rest is merged into the
weights: LoKr and LoHa files, and the keys for a text encoder that the pipeline's loader leaves out, such as T5.

A model from separate files skips PEFT if sdgraph knows every layer that the LoRA names, by diffusers' name or by the
name in the model's file. A quantised layer then gets a side path (`lora_side_paths.py`), and any other is merged.
"""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from sdgraph._errors import InputError
from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.formats.contents import Part
from sdgraph.formats.lora_folder import LoraUse
from sdgraph.formats.weight_files import metadata, sniff
from sdgraph.host.files import file_identity

from .checkpoint import Weights, read_weights
from .kinds import wrong_kind
from .lora import add_updates, list_keys, not_applicable
from .lora_conversion import Conversion
from .lora_keys import diffusers_targets_by_name, group_keys, normalised
from .lora_math import Rows
from .lora_merging import MergedWeights, Updates
from .original_layers import original_layers


class _LoadedFile(NamedTuple):
    identity: object
    adapter: str | None  # the name of its PEFT adapter
    to_merge: Weights


class DiffusersLoras:
    def __init__(self, pipeline: Any, transformer: Part | None = None) -> None:
        """`transformer` says where the pipeline's transformer came from, if that was a separate file."""
        self._transformer, self._rows = transformer, dict[str, list[Rows]]()
        self._layers = dict(pipeline.transformer.named_modules()) if transformer else {}
        self._pipeline, self._numbers = pipeline, itertools.count()
        self._networks = {name: part for name, part in pipeline.components.items() if isinstance(part, nn.Module)}
        # Listed before PEFT wraps any layer, since that changes the layers' paths.
        self._targets = diffusers_targets_by_name(self._networks)
        loadable = getattr(pipeline, "_lora_loadable_modules", ())
        others = {name: part for name, part in self._networks.items() if name not in loadable}
        self._skipped_by_loader = set(diffusers_targets_by_name(others))
        self._merged, self._files = MergedWeights(), dict[Path, _LoadedFile]()

    def snapshot(self) -> Callable[[], None]:
        """Return a function that brings back the present LoRAs, however far a later `set` got."""
        restore_modules, restore_weights = _snapshot_modules(self._networks.values()), self._merged.snapshot()
        files = dict(self._files)

        def restore() -> None:
            restore_modules()
            restore_weights()
            self._files = dict(files)

        return restore

    @torch.inference_mode(False)
    def set(self, loras: Sequence[LoraUse]) -> None:
        """Make these the only LoRAs. If this raises, the caller must restore a snapshot."""
        if ranked := next((lora for lora in loras if lora.rank), None):
            kind = type(self._pipeline).__name__
            raise InputError(f"diffusers' {kind} can't cut a LoRA's rank; leave it out of {ranked.path.stem}'s tag")
        identities = {lora.path: file_identity(lora.path) for lora in loras}
        self._unload([path for path, file in self._files.items() if file.identity != identities.get(path)])
        for path, identity in identities.items():
            if path not in self._files:
                self._files[path] = self._load(path, identity)
        updates: Updates = {}
        for lora in loras:
            weights = self._files[lora.path].to_merge
            if unknown := add_updates(updates, lora, weights, group_keys(weights)[0], self._targets, self._rows):
                raise not_applicable(lora.path, unknown)
        self._merged.write(updates)
        self._set_strengths(loras)

    def _set_strengths(self, loras: Sequence[LoraUse]) -> None:
        strengths: dict[str, dict[str, float]] = {}
        for lora in loras:
            if name := self._files[lora.path].adapter:
                parts = strengths.setdefault(name, {})
                for part in (part for part, names in self._pipeline.get_list_adapters().items() if name in names):
                    strength = lora.text_strength if part.startswith("text_encoder") else lora.strength
                    parts[part] = parts.get(part, 0.0) + strength
        if strengths:
            self._pipeline.set_adapters(list(strengths), list(strengths.values()))

    def _unload(self, paths: Sequence[Path]) -> None:
        adapters = [name for path in paths if (name := self._files.pop(path).adapter)]
        if adapters and any(file.adapter for file in self._files.values()):
            self._pipeline.delete_adapters(adapters)
        elif adapters:
            self._pipeline.unload_lora_weights()

    def _load(self, path: Path, identity: object) -> _LoadedFile:
        weights = read_weights(path)
        if self._transformer and self._knows_every_layer(self._transformer, weights):
            return _LoadedFile(identity, None, {key: value.clone() for key, value in weights.items()})
        if not hasattr(self._pipeline, "load_lora_weights"):
            raise InputError(f"diffusers' {type(self._pipeline).__name__} has no --lora; leave it out")
        # For a LoKr, diffusers would fuse the attention projections for good, and LoRAs on them would stop working.
        is_lycoris = any(".lokr_" in key or ".hada_" in key for key in weights)
        if not (is_lycoris or any("lora" in key for key in weights)):
            raise wrong_kind(path, weights, "a LoRA")
        names = self._targets.keys() if is_lycoris else self._skipped_by_loader
        groups = [keys for name, keys in group_keys(weights)[0].items() if name in names]
        to_merge = {key: weights[key].clone() for keys in groups for key in keys.values()}
        rest = {key: value for key, value in weights.items() if key not in to_merge}
        if not rest:
            return _LoadedFile(identity, None, to_merge)
        with _as_input_error(path):
            conversion = Conversion(self._pipeline, rest)
        if not is_lycoris:
            return _LoadedFile(identity, self._add_adapter(path, rest, conversion, not to_merge), to_merge)
        converted, unmatched = group_keys(conversion.weights)
        unmatched += [key for name, keys in converted.items() if name not in self._targets for key in keys.values()]
        if lost := conversion.lost_keys(unmatched):
            raise not_applicable(path, lost)
        return _LoadedFile(identity, None, to_merge | conversion.weights)

    def _knows_every_layer(self, transformer: Part, weights: Weights) -> bool:
        if not self._rows:  # the first LoRA adds the names of the model's file
            layers = {normalised(path): pieces for path, pieces in original_layers(transformer).items()}
            self._targets |= {name: [(self._layers[one.path], "weight") for one in layers[name]] for name in layers}
            self._rows = {name: [one.rows for one in layers[name]] for name in layers}
        groups, unparsed = group_keys(weights)
        return bool(groups) and not unparsed and groups.keys() <= self._targets.keys()

    def _add_adapter(self, path: Path, weights: Weights, conversion: Conversion, is_entire_file: bool) -> str:
        pipeline, name = self._pipeline, f"lora{next(self._numbers)}"
        if not importlib.util.find_spec("peft"):
            raise InputError(f"a LoRA on {type(pipeline).__name__} needs PEFT; run `pip install peft`")
        unloadable = conversion.unloadable_keys()
        if lost := conversion.lost_keys(unloadable) or unloadable:
            raise not_applicable(path, lost)
        # diffusers reads a file's metadata only if it is given the path. It never gets the path of a pickle, which only
        # sdgraph's restricted unpickler may read.
        is_plain = path.suffix == ".safetensors" and sniff(path) == "safetensors"
        with _as_input_error(path):
            if is_plain and (is_entire_file or "lora_adapter_metadata" in metadata(path)):
                source = {"weight_name": path.name, "use_safetensors": True, "local_files_only": True}
                pipeline.load_lora_weights(str(path.parent), adapter_name=name, **source)
            else:
                pipeline.load_lora_weights({key: value.clone() for key, value in weights.items()}, adapter_name=name)
        named = (item for network in self._networks.values() for item in network.named_parameters())
        parameters = [parameter for key, parameter in named if name in key.split(".")]
        if not parameters:
            raise InputError(f"{path} has no LoRA weights that fit this model: {list_keys(weights)}")
        if absent := conversion.absent_from(parameters):
            raise not_applicable(path, conversion.lost_keys(absent) or absent)
        return name


@contextlib.contextmanager
def _as_input_error(path: Path) -> Iterator[None]:
    """Turn the errors by which diffusers and PEFT refuse a file into an InputError."""
    try:
        yield
    except (ValueError, LookupError, RuntimeError, TypeError, AssertionError, NameError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{path} is a LoRA for another model: {' '.join(str(error).split())[:600]}") from error


def _snapshot_modules(roots: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that restores every module's attributes, submodules, and what its containers hold.

    No tensor is copied. PEFT adds or removes an adapter by many small edits, and can't undo them if it fails midway.
    """
    containers: list[Any] = []
    for module in (module for root in roots for module in root.modules()):
        containers += [vars(module), *(value for value in vars(module).values() if _is_editable(value))]
    saved = [(container, copy.copy(container)) for container in containers]

    def restore() -> None:
        for container, contents in saved:
            if isinstance(container, list):
                container[:] = contents
                continue
            for key in [key for key in container if key not in contents]:
                (container.remove if isinstance(container, set) else container.pop)(key)
            container.update(contents)

    return restore


def _is_editable(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "collections") and isinstance(value, (dict, list, set))
