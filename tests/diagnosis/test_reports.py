"""Failure reports and the vendors' logs."""

import os
import tempfile
from importlib import metadata

import pytest

from sdgraph.diagnosis.failure_report import write_failure_report
from sdgraph.diagnosis.matcher import cause_of, diagnose
from sdgraph.diagnosis.redaction import redact
from sdgraph.workers.vendor_logs import debug_variables, vendor_log_tail


def write(folder, **changes):
    fields = {
        "error": "RuntimeError: boom",
        "traceback": "Traceback: line 7",
        "cause": cause_of("device_busy"),
        "device": "hpu",
        "stage": "unet_step",
        "shapes": "2x4x64x64",
        "command": ["sdgraph", "txt2img", "--prompt", "a cat"],
    }
    return write_failure_report(folder, **{**fields, **changes})


def test_report_holds_what_a_maintainer_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    monkeypatch.setenv("FAVOURITE_COLOUR", "mauve")
    text = write(tmp_path, log_tail="last words \udcff ```").read_text(encoding="utf-8")
    for part in (
        "boom",
        "line 7",
        "unet_step",
        "2x4x64x64",
        "--prompt 'a cat'",
        "PT_HPU_LAZY_MODE=1",
        "````text\nlast",
    ):
        assert part in text
    assert f"torch {metadata.version('torch')}" in text
    assert "mauve" not in text
    assert diagnose(text)[0].kind == "device_busy"


def test_report_holds_no_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "swordfish-1")
    monkeypatch.setenv("SDGRAPH_API_KEY", "zq9")
    command = ["sdgraph", "--api_key", "swordfish 2", "--hf-token=swordfish-3", "https://me:swordfish-4@example.org/m"]
    leak = "swordfish-1, swordfish 2, swordfish-3\nhttps://example.org/m?a=1&token=swordfish-5"
    text = write(tmp_path, command=[*command, "--steps", "20"], error=leak, traceback=leak, log_tail=leak).read_text()
    assert "swordfish" not in text and "zq9" not in text
    assert "--steps 20" in text and "example.org/m" in text


@pytest.mark.parametrize(
    "text",
    [
        "Authorization: Basic xxxxxxxx",
        "{'authorization': 'Bearer xxxxxxxx'}",
        "password='xxxx xxxx'",
        '{"api_key": "xxxx"}',
        "Command ['sdgraph', '--api_key', 'xxxx'] failed",
        "sdgraph serve --api-key xxxx",
        "AWS_SECRET_ACCESS_KEY=xxxx",
        "https://user:xx@xx@example.org/",
        "https://example.org/m?X-Amz-Signature=xxxx",
        "invalid hf_" + "x" * 34,
        "sk-" + "x" * 30,
    ],
)
def test_credentials_are_masked(text):
    assert "xx" not in redact(text)


def test_ordinary_errors_stay_whole(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "disabled")
    text = "KeyError: 'state_dict'\ntokenizer: disabled, tokens=77, invalid load key, 'v' in hf_hub_download"
    assert redact(text) == text


def test_reports_never_overwrite(tmp_path):
    paths = [write(tmp_path, error=f"failure {number}") for number in range(3)]
    assert all(f"failure {number}" in path.read_text() for number, path in enumerate(paths))


def test_report_falls_back_to_the_cache_then_the_temporary_folder(tmp_path, monkeypatch):
    blocked = tmp_path / "file"
    blocked.touch()
    monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    assert write(blocked).parent == write(None).parent == tmp_path / "cache/reports"
    monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(blocked))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert write(blocked).parent == tmp_path
    monkeypatch.setattr(tempfile, "tempdir", str(blocked))
    assert write(blocked) is None


def test_debug_variables_respect_the_user(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_LAUNCH_BLOCKING": "0"})
    assert debug_variables("cuda:1") == {"HIP_LAUNCH_BLOCKING": "1"}
    assert {"LOG_LEVEL_ALL_PT", "ENABLE_CONSOLE"} <= debug_variables("hpu").keys()
    assert "TT_METAL_WATCHER" in debug_variables("tt")
    assert debug_variables("cpu") == {}


def test_auto_finds_gaudi_and_its_recent_logs(tmp_path, monkeypatch):
    (tmp_path / "habana_frameworks").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HABANA_LOGS", str(tmp_path))
    monkeypatch.delenv("ENABLE_CONSOLE", raising=False)
    assert "ENABLE_CONSOLE" in debug_variables("auto")
    assert vendor_log_tail("hpu") == ""
    (tmp_path / "graph_compiler.log").write_bytes(b"first\n" + b"\xff noise\n" * 9000 + b"no kernel for gelu\n")
    (tmp_path / "old.log").write_text("last week")
    os.utime(tmp_path / "old.log", (0, 0))
    tail = vendor_log_tail("auto")
    assert tail.endswith("no kernel for gelu") and "first" not in tail and "last week" not in tail
    assert vendor_log_tail("cpu") == ""
