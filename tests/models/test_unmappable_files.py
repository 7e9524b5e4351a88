"""A good file is never called damaged, even on a file system that can't map it into memory."""

import errno
import json
import mmap

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import sdgraph
from sdgraph.models.checkpoint import read_weights
from sdgraph.models.diffusers_folder import load_part
from sdgraph.models.filling import Storage

WEIGHT = torch.arange(6.0).view(2, 3)


def test_each_format_is_read_without_mapping(tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.ENODEV, "No such device")

    safetensors.torch.save_file({"weight": WEIGHT}, tmp_path / "a.safetensors")
    torch.save({"weight": WEIGHT}, tmp_path / "a.ckpt")
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "flux")
    writer.add_tensor("weight", np.array(WEIGHT.tolist(), np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    # A mapping that a library made in its native code would succeed, but then see the file being overwritten.
    monkeypatch.setattr(safetensors.torch, "safe_open", refuse)  # it maps the file whatever its backend
    monkeypatch.setattr(mmap, "mmap", refuse)
    for path in tmp_path.iterdir():
        weights = read_weights(path)
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        assert torch.equal(weights["weight"], WEIGHT), path.name
    with pytest.raises(sdgraph.InputError, match="file system that can't map"):
        load_part(torch.nn.Linear, tmp_path, Storage())


def test_a_failing_disk_and_an_unknown_type_are_named(tmp_path, monkeypatch):
    def fail(*args, **options):
        raise OSError(errno.EIO, "Input/output error")

    header = json.dumps({"weight": {"dtype": "F3", "shape": [1], "data_offsets": [0, 1]}}).encode()
    (path := tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(sdgraph.InputError, match="has tensors of type F3"):
        read_weights(path)
    monkeypatch.setattr(safetensors.torch, "load_file", fail)
    with pytest.raises(sdgraph.InputError, match="can't read .*: Input/output error"):
        read_weights(path)
