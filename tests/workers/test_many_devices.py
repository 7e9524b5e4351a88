"""--devices and --ray."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from sdgraph._errors import InputError
from sdgraph.api.options import ModelOptions
from sdgraph.host import cgroups
from sdgraph.workers.placement import cards
from sdgraph.workers.pool import make_workers
from sdgraph.workers.ray_workers import plan
from sdgraph.workers.supervision import Supervision
from tests.serving import until

PICTURES = 24
JOB = ("--H", "64", "--W", "64", "--steps", "8", "--n_samples", "2", "--n_iter", str(PICTURES // 2))


def test_each_gaudi_worker_sees_one_card_of_those_visible(monkeypatch):
    def modules(text):
        return [(card.name, card.device, card.variables["HABANA_VISIBLE_MODULES"]) for card in cards(text, "auto")]

    monkeypatch.delenv("HABANA_VISIBLE_MODULES", raising=False)
    assert modules("hpu:0,hpu:5") == [("hpu:0", "hpu", "0"), ("hpu:5", "hpu", "5")]
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "6,7")
    assert modules("hpu:1, hpu:0") == [("hpu:1", "hpu", "7"), ("hpu:0", "hpu", "6")]
    assert [card.variables["HLS_MODULE_ID"] for card in cards("hpu:1,hpu:0", "auto")] == ["7", "6"]
    with pytest.raises(InputError, match="no hpu:2"):
        modules("hpu:2")


def test_cpu_workers_share_the_cores_unless_the_user_decides(monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: list(range(16)), raising=False)
    monkeypatch.setattr(cgroups, "cpu_quotas", list)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [card.variables for card in cards("cpu,cpu", "auto")] == [{"OMP_NUM_THREADS": "4"}] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert [card.variables for card in cards("cpu,cpu", "auto")] == [{}, {}]


@pytest.mark.parametrize(
    ("device", "devices", "ray", "message"),
    [
        ("auto", "cpu,,cpu", None, "unknown device"),
        ("auto", "", None, "unknown device"),
        ("auto", "auto,cpu", None, "can't hold auto"),
        ("auto", "hpu,hpu:0", None, "twice"),
        ("cuda", "cpu,cpu", None, "contradicts"),
        ("auto", None, "no-port", "HOST:PORT"),
    ],
)
def test_bad_lists_are_refused(device, devices, ray, message, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with pytest.raises(InputError, match=message):
        make_workers(ModelOptions(device=device), Supervision(), None, devices, ray)


def test_actors_ask_for_rays_own_resources():
    gaudi, gpus = [{"CPU": 160.0, "HPU": 8.0}] * 2, [{"CPU": 8.0, "GPU": 2.0}]
    assert plan(None, "auto", gaudi) == [("hpu", {"num_cpus": 0, "resources": {"HPU": 1}})] * 16
    assert plan(None, "auto", [{"CPU": 8.0, "TPU": 4.0}]) == [("xla", {"num_cpus": 0, "resources": {"TPU": 1}})] * 4
    assert plan(["cuda:1"], "auto", gpus) == [("cuda", {"num_cpus": 0, "num_gpus": 1})]
    assert plan(None, "cpu", gaudi) == [("cpu", {"num_cpus": 160})] * 2
    assert plan(["cpu"] * 3, "auto", [{"CPU": 2.0}]) == [("cpu", {"num_cpus": 0.666})] * 3
    for names, device in ((["cuda"] * 3, "auto"), (None, "hpu"), (None, "mps")):
        with pytest.raises(InputError):
            plan(names, device, gpus)


@contextlib.contextmanager
def txt2img(folder, *flags, before=()):
    command = [*before, sys.executable, "-m", "sdgraph", "txt2img", *JOB, "--outdir", str(folder), *flags]
    # One thread everywhere, because the order of a sum's terms can depend on the number of threads.
    process = psutil.Popen(
        [*command, "--report", str(folder / "report.json")], env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    try:
        yield process
        assert process.wait(600) == 0
    finally:
        if process.poll() is None:
            process.terminate()


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.png")}


def first_picture(folder, process):
    while not list(folder.glob("samples/*.png")):
        assert process.poll() is None
        time.sleep(0.01)


def descendants(process, text):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] if text in " ".join(child.cmdline()) else []
    return found


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    with txt2img(folder := tmp_path_factory.mktemp("single"), "--device", "cpu"):
        pass
    assert len(files(folder)) == PICTURES + 1
    return files(folder)


@pytest.mark.slow
def test_two_workers_share_the_run_and_outlive_a_kill(single, tmp_path):
    with txt2img(tmp_path, "--devices", "cpu,cpu") as process:
        first_picture(tmp_path, process)
        workers = descendants(process, "sdgraph.workers.worker")
        assert len(workers) == 2
        for worker in workers:
            worker.kill()
    report = json.loads((tmp_path / "report.json").read_text())
    assert files(tmp_path) == single and report["restarts"]
    assert [worker["device"] for worker in report["workers"]] == ["cpu", "cpu"]
    assert sum(worker["images"] for worker in report["workers"]) == PICTURES


@pytest.mark.slow
def test_ray_restarts_killed_actors_and_stays_on_loopback(single, tmp_path):
    calls = tmp_path / "calls.txt"
    watch = ("strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-o", str(calls))
    can_watch = shutil.which("strace") and subprocess.run([*watch, "true"]).returncode == 0
    with txt2img(tmp_path, "--ray", "local", "--devices", "cpu,cpu", before=watch if can_watch else ()) as process:
        first_picture(tmp_path, process)
        actors, everything = descendants(process, "ray::SdgraphActor"), process.children(recursive=True)
        assert len(actors) == 2 and not descendants(process, "dashboard/dashboard.py")
        for actor in actors:
            actor.kill()
    report = json.loads((tmp_path / "report.json").read_text())
    assert files(tmp_path) == single
    assert "Ray restarted the actor" in [restart["error"] for restart in report["restarts"]]
    assert len(report["workers"]) == 2 and sum(worker["images"] for worker in report["workers"]) == PICTURES
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs(everything, 10)[1])
    if can_watch:
        addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls.read_text()))
        assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.slow
def test_joining_a_running_cluster(single, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    code = (
        "from sdgraph.workers.ray_cluster import connect; connect('local')\n"
        "import ray, sys; print(ray.get_runtime_context().gcs_address, flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
        address = cluster.stdout.readline().decode().strip()
        assert address.startswith("127.0.0.1:")
        with txt2img(tmp_path, "--ray", address, "--device", "cpu"):
            pass
    assert files(tmp_path) == single
    assert json.loads((tmp_path / "report.json").read_text())["workers"] == [{"device": "cpu", "images": PICTURES}]


@pytest.mark.slow
def test_nothing_of_ray_outlives_a_killed_run():
    code = "from sdgraph.workers.ray_cluster import connect; connect('local'); print(flush=True); input()"
    with psutil.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        until(lambda: descendants(run, "gent"), 60)
        time.sleep(2)  # the sweeper looks twice a second
        started = run.children(recursive=True)
        run.kill()
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs(started, 10)[1])
