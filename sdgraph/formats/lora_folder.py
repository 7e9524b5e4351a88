"""Finds a LoRA's file from the name in a prompt's tag."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sdgraph._errors import InputError

from .weight_files import SUFFIXES, files_under, metadata


class LoraUse(NamedTuple):
    path: Path
    strength: float
    text_strength: float
    rank: int | None = None  # truncate a plain LoRA to this rank

    @classmethod
    def of(cls, path: str | Path, strength: float) -> LoraUse:
        return cls(Path(path), strength, strength)


class LoraFolders(NamedTuple):
    trees: Sequence[Path]  # searched with their subfolders
    flat: Sequence[Path] = ()

    @classmethod
    def around(cls, model: Path, given: str | None) -> LoraFolders:
        """Return the folder in `given` (--lora_dir), or else the usual LoRA folders near the model's file."""
        if given:
            return cls([Path(given)])
        return cls([model.parent / "lora", model.parent.parent / "Lora"], [Path.cwd(), model.parent])

    def find(self, name: str) -> Path:
        """Return the LoRA's file.

        The name is matched against a listing, so a prompt can't reach outside the folders.
        """
        files = [(top, path) for top in self.flat for path in sorted(top.iterdir()) if path.suffix in SUFFIXES]
        files += [(top, path) for top in self.trees for path in files_under(top)]
        for top, path in files:
            within = path.relative_to(top)
            if name.replace("\\", "/") in (path.stem, path.name, within.as_posix(), within.with_suffix("").as_posix()):
                return path
        for _, path in files:  # A1111's tags may use the name in the file's training metadata
            with contextlib.suppress(InputError):
                if metadata(path).get("ss_output_name") == name:
                    return path
        raise InputError(f"there is no LoRA named {name!r}; put it in the folder given as --lora_dir")
