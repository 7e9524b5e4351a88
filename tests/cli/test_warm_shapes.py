"""Which shapes `sdgraph warmup` and `sdgraph serve --warm` capture, and that the server keeps them warm."""

import os
import signal

import pytest

from sdgraph.api.options import ModelOptions
from sdgraph.api.request import Item, Request, Settings
from sdgraph.cli.main import main
from sdgraph.host.paths import bundled
from sdgraph.serve import server as server_module
from sdgraph.workers import supervisor
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.warm_up import Shape, warm_up_request
from tests.cli.test_cli import SeedPainter
from tests.doubles import quick_worker
from tests.doubles.painter import Studio
from tests.serving import painted_server, real_server, until

TXT2IMG = "/sdapi/v1/txt2img"


def shapes_of(requests):
    return [(*request.settings.size, request.batch_size) for request in requests if request.waits_for_graphs]


def status_of(arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    return stop.value.code


@pytest.mark.parametrize(
    "arguments, wanted",
    [
        ("", [(128, 128, 1)]),
        ("--n_samples 4", [(128, 128, 4)]),
        ("64x64x1 --n_samples 4", [(64, 64, 1)]),
        ("64x32,64X64X1 32x32x2 --warm 16x16 --n_samples 3", [(64, 32, 3), (64, 64, 1), (32, 32, 2), (16, 16, 3)]),
        *((bad, None) for bad in ("64x64x0", "64x64 --n_samples 0", "64x64x65", "64")),
    ],
)
def test_warmup(monkeypatch, arguments, wanted):
    requests = []
    monkeypatch.setattr(supervisor, "SupervisedWorker", lambda options, _: SeedPainter(options, requests))
    assert status_of(f"warmup {arguments}") == (0 if wanted else 2)
    assert shapes_of(requests) == (wanted or [])


@pytest.mark.parametrize(
    "arguments, wanted",
    [
        ("", [(128, 128, 1)]),
        ("--batch_sizes 2,3", [(128, 128, 2), (128, 128, 3)]),
        ("--warm 64x32,32x32x1", [(64, 32, 1), (64, 32, 2), (64, 32, 4), (32, 32, 1)]),
        ("--warm 64x64x1,64x64 --batch_sizes 1,3", [(64, 64, 1), (64, 64, 3)]),
        *((bad, None) for bad in ("--warm 64x64x0", "--batch_sizes 0", "--batch_sizes x", "--warm 60x64")),
    ],
)
def test_serve(monkeypatch, arguments, wanted):
    def run(service, *_):
        service.start(on_failure=lambda: None)
        until(lambda: service.status()["status"] == "ready")
        service.close()

    monkeypatch.setattr("sdgraph.serve.model_worker.CardWorker", studio := Studio())
    monkeypatch.setattr(server_module, "run", run)
    assert status_of(f"serve {arguments}") == (0 if wanted else 2)
    assert shapes_of(studio.requests) == (wanted or [])


def test_requests_of_the_models_own_size_share_its_warmed_batch_size():
    with painted_server(shapes=[Shape(None, None, 2)]) as server:
        server.http.post(TXT2IMG, json={"batch_size": 2})
        assert [len(request.items) for request in server.studio.requests] == [2]


def test_the_shapes_are_warmed_again_when_the_first_model_returns(tmp_path):
    (tmp_path / "other.safetensors").symlink_to(bundled("ckpt", "demo.safetensors"))
    with painted_server(shapes=[Shape(64, 64, 2)], folders={"ckpt": tmp_path}) as server:
        for name, wanted in (("other", []), ("demo", [(64, 64, 2)]), ("demo", [(64, 64, 2)])):
            server.http.post(TXT2IMG, json={"override_settings": {"sd_model_checkpoint": name}}).raise_for_status()
            assert shapes_of(server.studio.requests) == wanted
        assert [request.batch_size for request in server.studio.painters[-1].warm_up] == [2]


@pytest.mark.parametrize("device, calls", [("cpu", "load warm draw draw"), ("cuda", "load draw load warm draw")])
def test_each_new_process_is_warmed_unless_it_has_debug_switches(monkeypatch, tmp_path, device, calls):
    def send(process, call):
        sent.append(
            call.method if call.method != "render" else "warm" if call.arguments[0].waits_for_graphs else "draw"
        )
        real_send(process, call)

    quick_worker.install(monkeypatch)
    sent, real_send = [], supervisor.WorkerProcess.send
    monkeypatch.setattr(supervisor.WorkerProcess, "send", send)
    worker = supervisor.SupervisedWorker(ModelOptions(device=device), Supervision(), tmp_path)
    try:
        worker.start()
        worker.warm_up = [warm_up_request(Shape(64, 64, 2))]
        os.kill(worker.pid, signal.SIGKILL)
        for seed in (7, 8):
            assert worker.render(Request((Item("", seed),), Settings(1)))[0].getpixel((0, 0)) == seed
    finally:
        worker.close()
    assert sent == ["load", "draw", *calls.split()]


@pytest.mark.slow
def test_no_warm_shape_runs_eagerly_after_the_worker_is_killed(tmp_path):
    with real_server(tmp_path, "--device", "cpu", "--warm", "64x64x1,32x32x2") as server:
        os.kill(server.http.get("/report").json()["workers"][0]["pid"], signal.SIGKILL)
        for side in (64, 32):
            server.http.post(TXT2IMG, json={"steps": 3, "width": side, "height": side}).raise_for_status()
        (worker,) = server.http.get("/report").json()["workers"]
    assert len(worker["restarts"]) == 1 and not any(stage["eager_calls"] for stage in worker["stages"])
    assert [stage["replays"] for stage in worker["stages"] if stage["stage"] == "unet_step"] == [3, 3]
