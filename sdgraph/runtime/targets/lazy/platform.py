import os
from pathlib import Path

from sdgraph.host.disk_cache import DiskCache
from sdgraph.runtime.targets.platform import Platform

_BACKEND = "targets.lazy.device:LazyBackend"


class LazyPlatform(Platform):
    kind = "lazy"
    device = "targets.lazy.device:LazyDevice"
    backends = {"lazy": _BACKEND}
    is_accelerator = has_cards = False
    ray_resource = "CPU"
    doctor_backends = ("lazy",)


class _XlaBasedPlatform(Platform):
    def prepare(self, use_graph: bool, backend: str) -> None:
        DiskCache().lend_folder("XLA_PERSISTENT_CACHE_PATH", self.kind)


class XlaPlatform(_XlaBasedPlatform):
    kind = "xla"
    device = "targets.lazy.xla:XlaDevice"
    backends = {"xla": _BACKEND}
    package = "torch_xla"
    visibility = "TPU_VISIBLE_CHIPS"
    ray_resource = "TPU"
    debug_switches = {"PT_XLA_DEBUG_LEVEL": "2"}
    doctor_backends = ("xla",)

    def prepare(self, use_graph: bool, backend: str) -> None:
        super().prepare(use_graph, backend)
        # Otherwise the values 0 and 1 each compile a new graph. Tenstorrent must not get this variable: its compiler
        # needs every scalar to be a constant, and refuses a norm whose epsilon is an operand.
        os.environ.setdefault("XLA_NO_SPECIAL_SCALARS", "1")

    def card_variables(self, number: str) -> dict[str, str]:
        return super().card_variables(number) | {"TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1", "TPU_HOST_BOUNDS": "1,1,1"}


class TenstorrentPlatform(_XlaBasedPlatform):
    kind = "tt"
    device = "targets.lazy.xla:TenstorrentDevice"
    backends = {"tt": "targets.lazy.xla:TenstorrentBackend", "xla": _BACKEND}
    package = "pjrt_plugin_tt"
    visibility = "TT_VISIBLE_DEVICES"
    debug_switches = {"TT_METAL_WATCHER": "10", "TT_METAL_WATCHER_APPEND": "1"}
    doctor_backends = ("tt",)

    def prepare(self, use_graph: bool, backend: str) -> None:
        super().prepare(use_graph, backend)
        os.environ.setdefault("TT_METAL_OPERATION_TIMEOUT_SECONDS", "300")  # the default is to hang for ever

    def log_folders(self) -> list[Path]:
        roots = (os.environ.get("TT_METAL_LOGS_PATH"), os.environ.get("TT_METAL_HOME"), ".")
        return [Path(os.path.abspath(root), "generated", "watcher") for root in roots if root]


LAZY, XLA, TENSTORRENT = LazyPlatform(), XlaPlatform(), TenstorrentPlatform()
