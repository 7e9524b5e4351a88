"""Assigns memory-mapped weights to a network that was built on the meta device, without initialising or copying."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.quantized.tensor import QuantizedWeight

from .checkpoint import count_numbered
from .mapped_layers import keep_mapped

_WRONG_YAML = "Pass the right --config, or leave it out"


@dataclass(frozen=True)
class Storage:
    dtype: torch.dtype = torch.float32
    is_mapped: bool = False  # large layers keep their weights in the mapped file, in the file's dtype


@dataclass(frozen=True)
class Dtypes:
    text: Storage = Storage()
    unet: Storage = Storage()
    vae: Storage = Storage()


def mismatch(path: Path, detail: str, fix: str = _WRONG_YAML) -> InputError:
    return InputError(f"{path} doesn't fit the model: {detail}. {fix}")


def missing(path: Path, names: list[str], fix: str = _WRONG_YAML) -> InputError:
    return InputError(
        f"{path} is missing {len(names)} weight(s), such as {names[0]}. The file itself is intact, so it was saved "
        f"without them, or its architecture is not supported. {fix}"
    )


def fill(
    module: nn.Module, found: dict[str, tuple[str, Tensor | None]], storage: Storage, path: Path, fix: str = _WRONG_YAML
) -> None:
    """`found` gives, for each of the module's weights, its name in the file and its value."""
    state = {}
    for key, wanted in module.state_dict().items():
        name, value = found.get(key, (key, None))
        if value is None:
            continue
        if value.shape != wanted.shape and value.squeeze().shape != wanted.squeeze().shape:  # 1x1 conv or linear
            raise mismatch(path, f"{name} has shape {list(value.shape)}, not {list(wanted.shape)}", fix)
        # These networks are small, and their LoRAs are merged into the weights. So a quantised file is unpacked.
        value = value.dequantize(storage.dtype) if isinstance(value, QuantizedWeight) else value
        state[key] = value.reshape(wanted.shape)
    if absent := [name for name, value in found.values() if value is None]:
        raise missing(path, absent, fix)
    if storage.is_mapped:
        keep_mapped(module, state)
    state = {key: value.to(storage.dtype).contiguous() for key, value in state.items()}
    module.load_state_dict(state, strict=False, assign=True)
    module.eval().requires_grad_(False)


def refuse_unused(
    stored: Iterable[str], used: Iterable[str], blocks: tuple[str, ...], path: Path, fix: str = _WRONG_YAML
) -> None:
    """Raise if the file has unused weights under these prefixes.

    A yaml with too few blocks would load silently otherwise.
    """
    if extra := sorted(key for key in set(stored) - set(used) if key.startswith(blocks)):
        raise mismatch(path, f"{len(extra)} weight(s) match no layer of it, such as {extra[0]}", fix)


def prune(network: Any, stored: Collection[str]) -> None:
    """Remove the blocks that the file has no weights for.

    Distilled models such as SSD-1B leave out the last transformer blocks, and some or all of the middle block.
    """
    for name, module in list(network.named_modules()):
        if hasattr(module, "transformer_blocks") and (depth := count_numbered(stored, f"{name}.transformer_blocks.")):
            del module.transformer_blocks[depth:]
    middle = [key for key in stored if key.startswith("mid_block.")]
    if not middle:
        network.mid_block = None
    elif all(key.startswith("mid_block.resnets.0.") for key in middle):
        del network.mid_block.attentions[:], network.mid_block.resnets[1:]
