"""Finds a LoRA's file from the name in a prompt's tag."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sdgraph._errors import InputError

from .weight_files import SUFFIXES, distinct_files, files_under, metadata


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
    flat: Sequence[Path] = ()  # searched first, without their subfolders

    @classmethod
    def around(cls, model: Path, given: str | None) -> LoraFolders:
        """Return the folder in `given` (--lora_dir), or else the usual LoRA folders near the model's file."""
        if given:
            return cls([Path(given)])
        return cls([model.parent / "lora", model.parent.parent / "Lora"], [Path.cwd(), model.parent])

    def find(self, name: str) -> Path:
        """Return the LoRA's file, from the first of the folders that has the name. Raise if it has several such files.

        The name is matched against a listing, so a prompt can't reach outside the folders.
        """
        listings = [(top, [path for path in sorted(top.iterdir()) if path.suffix in SUFFIXES]) for top in self.flat]
        listings += [(top, files_under(top)) for top in self.trees]
        for match in (_with_file_name, _with_trained_name):
            for top, files in listings:
                found = distinct_files(match(name, top, files))
                if len(found) == 1:
                    return found[0]
                if found:
                    names = tag_names(top, files)
                    choices = ", ".join(names[path] for path in found[:20])
                    raise InputError(f"more than one LoRA is named {name!r}; choose from: {choices}")
        raise InputError(f"there is no LoRA named {name!r}; put it in the folder given as --lora_dir")


def tag_names(top: Path, files: Sequence[Path]) -> dict[Path, str]:
    """Return the shortest name that means only one file, for each file: `ink`, `sdxl/ink` or `sdxl/ink.pt`."""
    spellings = {path: (path.stem, *reversed(_relative_names(path, top))) for path in files}
    uses = Counter(name for names in spellings.values() for name in set(names))
    return {path: next((name for name in names if uses[name] == 1), names[-1]) for path, names in spellings.items()}


def _relative_names(path: Path, top: Path) -> tuple[str, str]:
    """Return the file's path within the folder, with its suffix and without."""
    within = path.relative_to(top)
    return within.as_posix(), within.with_suffix("").as_posix()


def _with_file_name(name: str, top: Path, files: Sequence[Path]) -> list[Path]:
    """Return the files whose path within the folder is `name`; or else those of that name in any subfolder."""
    name = name.replace("\\", "/")
    exact = [path for path in files if name in _relative_names(path, top)]
    return exact or [path for path in files if name in (path.stem, path.name)]


def _with_trained_name(name: str, top: Path, files: Sequence[Path]) -> list[Path]:
    """A1111's tags may use the name in a file's training metadata."""
    found = []
    for path in files:
        with contextlib.suppress(InputError):
            if metadata(path).get("ss_output_name") == name:
                found.append(path)
    return found
