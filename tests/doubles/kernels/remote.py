"""Stands in for a kernel library that this processor can't load. Each call runs in server.c, under an emulator."""

import collections
import ctypes
import struct
import subprocess

import torch

from sdgraph.runtime.targets.cpu.kernels.library import SIGNATURES

_IN_THE_SERVER_ONLY = ("use_openmp", "prefer_huge_pages")


def pack(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


class RemoteLibrary:
    def __init__(self, command, monkeypatch):
        self.process = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        # A kernel gets bare addresses. To know how much memory each stands for, note the tensors that they came from.
        self._storages, data_ptr = collections.deque(maxlen=40), torch.Tensor.data_ptr
        monkeypatch.setattr(
            torch.Tensor, "data_ptr", lambda tensor: self._storages.append(tensor.untyped_storage()) or data_ptr(tensor)
        )

    def close(self):
        self.process.communicate(timeout=60)

    def __getattr__(self, name):
        return lambda *arguments: 0 if name in _IN_THE_SERVER_ONLY else self._call(name, arguments)

    def _call(self, name, arguments):
        signature, words = SIGNATURES.get(name, "p"), (ctypes.c_int64 * 16)()
        structures = [words]  # the blocks that may hold addresses
        for position, (letter, value) in enumerate(zip(signature, arguments, strict=True)):
            value = getattr(value, "_obj", value)  # of ctypes.byref
            if isinstance(value, bytes):
                value = ctypes.create_string_buffer(value)
            if isinstance(value, ctypes.Array | ctypes.Structure):
                structures.append(value)
                value = ctypes.addressof(value)
            words[position] = struct.unpack("q", struct.pack("d", value))[0] if letter == "d" else value or 0
        blocks = [(ctypes.addressof(one), ctypes.sizeof(one)) for one in structures]
        known, pointers = [*blocks, *((one.data_ptr(), one.nbytes()) for one in self._storages)], []
        for number, structure in enumerate(structures):
            for offset in range(0, ctypes.sizeof(structure) - 7, 8):
                (word,) = struct.unpack_from("q", structure, offset)
                if target := next(((start, size) for start, size in known if start <= word < start + size), None):
                    blocks += [target] * (target not in blocks)
                    pointers.append(pack(number, offset, blocks.index(target), word - target[0]))
        request = [name.encode().ljust(32, b"\0"), pack(signature.find("d"), len(blocks))]
        request += [pack(size) + ctypes.string_at(start, size) for start, size in blocks]
        self.process.stdin.write(b"".join([*request, pack(len(pointers)), *pointers]))
        self.process.stdin.flush()
        assert len(result := self.process.stdout.read(8)) == 8, f"{name} ended the server: {self.process.wait()}"
        for number, (start, size) in enumerate(blocks):
            changed = self.process.stdout.read(size)
            if number >= len(structures):
                ctypes.memmove(start, changed, size)
        return struct.unpack("q", result)[0]
