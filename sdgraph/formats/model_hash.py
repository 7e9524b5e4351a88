"""A1111's model hash, computed in the background and cached."""

from __future__ import annotations

import hashlib
import threading
from pathlib import Path

from sdgraph.host.disk_cache import DiskCache
from sdgraph.host.files import file_identity
from sdgraph.host.paths import bundled


class ModelHash:
    def __init__(self, ckpt: str | None) -> None:
        self._path = Path(ckpt) if ckpt else bundled("ckpt", "demo.safetensors")
        self._value: str | None = None
        self._done = threading.Event()
        threading.Thread(target=self._compute, daemon=True).start()

    def get(self) -> str | None:
        """Wait for the hash. A folder has none."""
        self._done.wait()
        return self._value

    def _compute(self) -> None:
        try:
            identity, cache = file_identity(self._path), DiskCache()
            key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
            self._value = cache.read_json("hash", key, str)
            if self._value is None:
                digest = hashlib.sha256()
                with self._path.open("rb") as file:
                    while block := file.read(1 << 22):
                        digest.update(block)
                self._value = digest.hexdigest()[:10]
                cache.write_json("hash", key, self._value, self._path.name)
        except OSError:
            self._value = None
        finally:
            self._done.set()
