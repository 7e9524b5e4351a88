"""Lets the server notice, before each batch, that one of a model's files has changed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sdgraph._errors import SdgraphError
from sdgraph.api.options import ModelOptions
from sdgraph.host.files import file_identity


class ModelFiles:
    """Listing a model's files parses its yaml, so the list is kept until a file or one of their folders changes."""

    def __init__(self) -> None:
        self._options: ModelOptions | None = None
        self._files: dict[Path, Any] = {}
        self._folders: dict[Path, Any] = {}  # a folder's identity changes when a file is added, such as a yaml

    def identities(self, options: ModelOptions) -> dict[Path, Any]:
        """Return the identity of each file, or nothing if a file can't be read now.

        In that case a model that is already loaded goes on working, and loading any other reports the error.
        """
        with contextlib.suppress(OSError, SdgraphError):
            if options != self._options or any(_identities(known) != known for known in (self._files, self._folders)):
                files = options.files()
                self._files, self._folders = _identities(files), _identities({path.parent for path in files})
                self._options = options
            return self._files
        self._options = None
        return {}


def _identities(paths: Iterable[Path]) -> dict[Path, Any]:
    return {path: file_identity(path) for path in paths}
