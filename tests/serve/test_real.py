"""`sdgraph serve` itself, with the demo model and real workers."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
import webuiapi
from PIL import Image
from safetensors.numpy import load_file, save_file

import sdgraph
from sdgraph.api.infotext_reading import parse
from sdgraph.host.paths import bundled
from tests.browsing import Page, soon
from tests.serving import decoded, real_server, until

pytestmark = pytest.mark.slow

SHARED = {"steps": 6, "width": 64, "height": 64}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(bundled("ckpt", "demo.safetensors"), folder / "twin.safetensors")
    shutil.copy(bundled("configs", "demo.yaml"), folder / "twin.yaml")
    flags = ("--warm", "64x64", "--batch_sizes", "1,4", "--device", "cpu", "--precision", "full", "--step_timeout", "8")
    with real_server(folder, *flags, "--ckpt_dir", str(folder)) as running:
        yield running


@pytest.fixture(scope="module")
def eager():
    return sdgraph.load(device="cpu", use_graph=False)


def worker(server):
    return server.http.get("/report").json()["workers"][0]


def assert_same(picture, expected):
    assert np.abs(np.asarray(picture, int) - np.asarray(expected, int)).max() <= 1  # rounding


def test_a_shared_batch_gives_each_its_own_picture_without_capturing(server, eager):
    asks = [(f"a {colour} circle", seed, 2 + seed % 3) for seed, colour in enumerate(["red", "blue", "green"] * 3)]

    def ask(prompt, seed, scale):
        body = {"prompt": prompt, "seed": seed, "cfg_scale": scale, "sampler_name": "Euler a", **SHARED}
        return decoded(server.http.post("/sdapi/v1/txt2img", json=body).json()["images"][0])

    captures, process = [stage["captures"] for stage in worker(server)["stages"]], psutil.Process(worker(server)["pid"])
    process.suspend()
    with ThreadPoolExecutor(len(asks)) as pool:
        replies = [pool.submit(ask, *one) for one in asks]
        until(lambda: server.http.get("/sdapi/v1/progress").json()["state"]["job_count"] == len(asks))
        process.resume()
    for reply, (prompt, seed, scale) in zip(replies, asks, strict=True):
        assert_same(reply.result(), eager(prompt, seed=seed, scale=scale, sampler="euler_a", **SHARED)[0])
    stages = worker(server)["stages"]
    assert [stage["captures"] for stage in stages] == captures
    assert all(stage["replays"] and not stage["eager_calls"] for stage in stages)
    assert 'sdgraph_batches_total{size="4"}' in server.http.get("/metrics").text


def test_public_clients_get_the_librarys_pictures(server, eager):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    extra, pid = {"seed": 3, "num_inference_steps": 6}, worker(server)["pid"]
    picture = decoded(
        client.images.generate(prompt="red", model="twin", size="64x64", extra_body=extra).data[0].b64_json
    )
    assert_same(picture, eager("red", seed=3, **SHARED)[0])
    assert "Model: twin," in picture.info["parameters"]
    webui = webuiapi.WebUIApi(baseurl=f"{server.url}/sdapi/v1", sampler="Euler")
    redrawn = webui.img2img([picture], prompt="blue", seed=4, denoising_strength=0.5, **SHARED).image
    same = {"scale": 7, "sampler": "euler", "init_image": picture, "strength": 0.7}  # four steps of six, in our count
    assert_same(redrawn, eager("blue", seed=4, **same, **SHARED)[0])
    assert worker(server)["pid"] == pid, "a model of the same architecture keeps the worker and its graphs"
    assert worker(server)["fallbacks"] == []


def test_the_page_shows_pictures_and_backends(server, browser):
    page = Page(browser, server.url)
    page.fill(seed=1, **SHARED)
    page.click("#generate")
    until(lambda: page.status == "Done" and page.all("#gallery img"), 120)
    until(
        lambda: "unet_step" in page.text("#stages") and worker(server)["stages"][0]["backend"] in page.text("#stages")
    )
    assert page.hosts_asked() == {server.url.removeprefix("http://")}


def test_the_pages_preview_has_the_pictures_colours(server, browser):
    page = Page(browser, server.url)
    page.fill(prompt="a green square on a white background", seed=1, width=64, height=64, steps=150, pictures=32)
    page.click("#generate")
    read_preview = """if (!picture.matches(".preview") || !picture.complete) return null;
        const context = new OffscreenCanvas(8, 8).getContext("2d");
        context.drawImage(picture, 0, 0);
        return [...context.getImageData(0, 0, 8, 8).data]"""

    previews = []

    def matches_a_finished_picture():
        if pixels := page.run(read_preview):
            previews.append(np.reshape(pixels, (8, 8, 4))[..., :3])
        files = (server.log.parent / "page/pictures").glob("*.png")
        pictures = [np.asarray(Image.open(file).reduce(8)) for file in files]
        return any(np.abs(preview - picture).mean() < 8 for preview in previews for picture in pictures)

    soon(matches_a_finished_picture)
    page.click("#cancel")
    until(lambda: page.status == "Cancelled")


def test_a_new_size_is_answered_while_its_graph_is_built_and_has_a_preview(server, eager):
    body, previews = {"prompt": "a red circle", "seed": 2, "steps": 40, "width": 96, "height": 64}, []
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.http.post, "/sdapi/v1/txt2img", json=body)
        until(lambda: previews.append(server.http.get("/sdapi/v1/progress").json()["current_image"]) or reply.done())
    picture = decoded(reply.result().json()["images"][0])
    assert_same(picture, eager(scale=7, sampler="euler", **body)[0])
    assert decoded(next(filter(None, previews))).size == (12, 8)

    def step():
        server.http.post("/sdapi/v1/txt2img", json=body | {"steps": 1})
        return next(s for s in worker(server)["stages"] if s["stage"] == "unet_step" and "4x8x12" in s["shape"])

    assert step()["eager_calls"] and until(lambda: step()["replays"])


def test_a_file_that_is_no_model_costs_no_worker_and_a_replaced_one_is_read_again(server, eager):
    def ask(model):
        body = {"prompt": "red", "seed": 1, "override_settings": {"sd_model_checkpoint": model}, **SHARED}
        return server.http.post("/sdapi/v1/txt2img", json=body)

    folder, pid = server.log.parent, worker(server)["pid"]
    save_file({"x": np.zeros(1)}, folder / "other.safetensors")
    assert ask("other").json()["detail"].startswith("other.safetensors is not a checkpoint")
    assert worker(server)["pid"] == pid and server.http.get("/health").is_success
    before, weights = decoded(ask("twin").json()["images"][0]), load_file(folder / "twin.safetensors")
    save_file({key: value * (0.9 if ".out.2." in key else 1) for key, value in weights.items()}, folder / "new")
    (folder / "new").replace(folder / "twin.safetensors")
    after = decoded(ask("twin").json()["images"][0])
    wanted = sdgraph.load(folder / "twin.safetensors", device="cpu", use_graph=False)
    assert_same(after, expected := wanted("red", seed=1, scale=7, sampler="euler", **SHARED)[0])
    hashes = [parse(one.info["parameters"]).fields["Model hash"] for one in (before, after, expected)]
    assert hashes[0] != hashes[1] == hashes[2]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_lost_worker_costs_no_request(server, eager, fate):
    before, body = worker(server), {"prompt": "red", "seed": 9, **SHARED, "steps": 60}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.http.post, "/sdapi/v1/txt2img", json=body)
        until(lambda: server.http.get("/sdapi/v1/progress").json()["progress"])
        os.kill(before["pid"], fate)
    expected = eager("red", seed=9, scale=7, sampler="euler", **SHARED | {"steps": 60})[0]
    assert_same(decoded(reply.result().json()["images"][0]), expected)
    assert len(worker(server)["restarts"]) == len(before["restarts"]) + 1


def test_a_port_in_use_is_bad_input(server):
    command = [sys.executable, "-m", "sdgraph", "serve", "--port", server.url.rpartition(":")[2]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "choose another --port" in done.stderr


def test_the_server_has_no_torch_and_finishes_its_requests_when_stopped(server):
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    pid = worker(server)["pid"]
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.http.post, "/sdapi/v1/txt2img", json=SHARED | {"steps": 60})
        until(lambda: server.http.get("/sdapi/v1/progress").json()["progress"])
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert len(reply.result().json()["images"]) == 1
    assert not psutil.pid_exists(pid) and "CancelledError" not in server.log.read_text()
