"""Diffusers folders, separate VAEs, and `hf:` names against a loopback hub."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph.models.checkpoint import under
from tests import oracle, reference, seeded_weights


def save_folder(checkpoint, name, folder, **options):
    oracle.pipeline(name, checkpoint(name)).save_pretrained(folder, **options)
    return folder


@pytest.mark.parametrize("name, variant", [("sd1", None), ("sd2-v", "fp16"), ("sdxl", None)])
def test_a_diffusers_folder_gives_the_reference_picture(checkpoint, tmp_path, name, variant):
    pipe = sdgraph.load(save_folder(checkpoint, name, tmp_path, variant=variant), device="cpu", use_graph=False)
    case = reference.facts(name)["cases"][0]
    reference.assert_same_pictures(pipe(**reference.options(name, case)), reference.pictures(name, case))


def test_an_incomplete_folder_is_refused(checkpoint, tmp_path):
    with pytest.raises(sdgraph.InputError, match="model_index.json"):
        sdgraph.load(tmp_path)
    file = save_folder(checkpoint, "sd1", tmp_path) / "text_encoder" / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if "fc1" not in key}, file)
    with pytest.raises(sdgraph.InputError, match="missing"):
        sdgraph.load(tmp_path)


def test_a_separate_vae_in_either_layout(checkpoint, tmp_path):
    other = under(seeded_weights.state_dict(reference.FOLDER / "sd1" / "manifest.tsv", 99), "first_stage_model.")
    save_file(other, tmp_path / "original")
    save_file(reference.state_dict("sd1") | {f"first_stage_model.{k}": v for k, v in other.items()}, tmp_path / "whole")
    stock = oracle.pipeline("sd1", tmp_path / "whole")
    save_file(stock.vae.state_dict(), tmp_path / "diffusers")
    for name in ("original", "diffusers"):
        pipe = sdgraph.load(
            checkpoint("sd1"), reference.config("sd1"), device="cpu", use_graph=False, vae=tmp_path / name
        )
        reference.assert_same_pictures(oracle.draw_ours(pipe), oracle.draw(stock))


def test_the_sdxl_vae_is_never_float16(checkpoint):
    model = sdgraph.load(checkpoint("sdxl"), reference.config("sdxl"), device="cpu", precision="fp16")._model
    assert (model.unet.dtype.itemsize, model.vae.dtype.itemsize) == (2, 4)


@pytest.fixture
def hub(checkpoint, tmp_path):
    """Serves one folder as the repository me/model, and notes each path asked for."""
    folder, asked, commit = save_folder(checkpoint, "sd1", tmp_path / "repository"), [], "a" * 40
    (folder / "single.safetensors").symlink_to(checkpoint("sd1"))
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := self.path.partition("?")[0])
            body = None
            if path.startswith("/api/models/me/model/tree"):
                body = json.dumps(
                    [{"type": "file", "path": n, "size": p.stat().st_size, "oid": commit} for n, p in files.items()]
                ).encode()
            elif path.startswith("/api/models/me/model"):
                body = json.dumps(
                    {"id": "me/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
                ).encode()
            elif path.startswith("/me/model/resolve/") and (name := path.split("/", 5)[5]) in files:
                body = files[name].read_bytes()
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        variables |= {"HF_HUB_CACHE": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0", "TQDM_POSITION": "-1"}

        def run(*flags):
            command = [sys.executable, "-m", "sdgraph", "txt2img", "--outdir", tmp_path / "out", *flags]
            return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

        yield run, asked
        server.shutdown()


@pytest.mark.slow
def test_hub_names_download_and_others_never_reach_the_hub(hub, tmp_path):
    run, asked = hub
    assert run("--ckpt", "me/model").returncode == 2 and not asked
    assert "can't download" in run("--ckpt", "hf:me/model/absent.ckpt").stderr
    case = reference.case("sd1", "ddim")
    folder = run("--ckpt", "hf:me/model", *case["flags"])
    assert folder.returncode == 0, folder.stderr
    assert not any("single" in path for path in asked)
    single = run("--ckpt", "hf:me/model/single.safetensors", "--config", reference.config("sd1"), *case["flags"])
    assert "single.safetensors" in single.stderr and "%|" in single.stderr.partition("Sampling")[0], single.stderr
    pictures = [Image.open(path) for path in sorted((tmp_path / "out" / "samples").iterdir())]
    reference.assert_same_pictures(pictures, reference.pictures("sd1", case) * 2)
