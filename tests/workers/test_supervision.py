"""Real signals, sent to real workers."""

import os
import re
import signal
import sys
import uuid
from pathlib import Path

import psutil
import pytest

import sdgraph
from tests import reference
from tests.running import Run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux signals and cgroups")]

# In float32, since a stage that has moved down is compared with its graph.
FLAGS = ["--use_graph", "--precision", "full", "--steps", 40, "--n_samples", 1, "--n_iter", 6]
# Each case starts two workers. SIGKILL has cheaper tests, further down and in test_supervisor.py.
crash_or_hang = pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGSTOP], ids=["crash", "hang"])


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("clean") / "out", *FLAGS).finish().pictures


def saved(run):
    return len(list(run.out.glob("samples/*")))


def failure_reports(run):
    return [Path(path).read_text() for path in re.findall(r"report: (\S+)", run.log)]


def assert_gone(process):
    _, alive = psutil.wait_procs([process], 0)
    for _ in range(100):
        alive = [p for p in psutil.wait_procs(alive, 0.1)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert not alive


@crash_or_hang
def test_a_signal_in_mid_run_costs_no_picture(tmp_path, undisturbed, number):
    run = Run(tmp_path / "out", *FLAGS, "--step_timeout", 4 if number == signal.SIGSTOP else 900)
    run.until(lambda: saved(run) >= 2)
    (worker := run.worker()).send_signal(number)
    run.finish()
    reference.assert_same_pictures(run.pictures, undisturbed, 0, 0)
    reference.assert_ran_on(run.report, "fx")
    (restart,) = run.report["restarts"]
    assert ("hung" if number == signal.SIGSTOP else number.name) in restart["error"] and restart["error"] in run.log
    assert "most recent call first" in failure_reports(run)[0]
    assert_gone(worker)


@crash_or_hang
def test_a_signal_in_a_capture_moves_that_stage_to_the_next_backend(tmp_path, undisturbed, empty_cache, number):
    run = Run(
        tmp_path / "out", *FLAGS, "--n_iter", 2, "--debug", "--capture_timeout", 15 if number == signal.SIGSTOP else 900
    )
    run.until(lambda: "capturing unet_step" in run.log)
    run.worker().send_signal(number)
    run.finish()
    reference.assert_same_pictures(run.pictures, undisturbed[:2])
    assert [(e["stage"], e["from"], e["to"]) for e in run.report["fallbacks"]] == [("unet_step", "fx", "eager")]
    assert [stage["backend"] for stage in run.report["stages"]] == ["fx", "eager", "fx"]


def test_a_second_crash_in_a_stage_moves_it_down(undisturbed):
    def crash_twice(done, total):
        if done == 5 and len(pipe.runner.report()["restarts"]) < 2:
            os.kill(pipe._worker.pid, signal.SIGKILL)

    with sdgraph.load(device="cpu", precision="full", supervised=True) as pipe:
        reference.assert_same_pictures(pipe(steps=40, progress=crash_twice), undisturbed[:1])
        report = pipe.runner.report()
    assert [(entry["stage"], entry["to"]) for entry in report["fallbacks"]] == [("unet_step", "eager")]
    assert all("unet_step, step " in restart["error"] for restart in report["restarts"])


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored, which pytest's subprocesses would inherit."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_parent_leaves_whole_files_and_no_process_and_resumes(tmp_path, undisturbed, number):
    run = Run(tmp_path / "out", *FLAGS)
    run.until(lambda: saved(run) >= 2)
    (worker := run.worker()).suspend()  # the hardest case: it can't notice anything itself
    assert "libtorch" not in "".join(region.path for region in run.process.memory_maps())
    run.process.send_signal(number)
    run.finish(-number if number == signal.SIGKILL else 1)
    assert_gone(worker)
    assert 2 <= len(run.pictures) < 6
    if number == signal.SIGKILL:
        reference.assert_same_pictures(Run(run.out, "--resume").finish().pictures, undisturbed, 0, 0)


def test_library_users_can_opt_in(undisturbed):
    with sdgraph.load(device="cpu", precision="full", supervised=True) as pipe:
        os.kill(pipe._worker.pid, signal.SIGKILL)
        reference.assert_same_pictures(pipe(steps=40), undisturbed[:1], 0, 0)
        assert len(pipe.runner.report()["restarts"]) == 1
        with pytest.raises(sdgraph.InputError, match="no LoRA named"):
            pipe("<lora:absent>", prompt_syntax="a1111")
        worker = psutil.Process(pipe._worker.pid)
    assert_gone(worker)


def test_a_reply_goes_only_to_its_own_call(undisturbed):
    with sdgraph.load(device="cpu", precision="full", supervised=True) as pipe:
        worker = pipe._worker.pid
        for error, step in ((sdgraph.InputError, 0), (KeyError, 1), (sdgraph.SdgraphError, 2)):

            def fail(done, total, error=error, step=step):
                if done == step:
                    raise error("from the callback")

            with pytest.raises(error, match="from the callback"):
                pipe("a blue square", steps=2, seed=7, progress=fail)
            reference.assert_same_pictures(pipe(steps=40), undisturbed[:1], 0, 0)
        assert pipe._worker.pid == worker


@pytest.fixture
def memory_cgroup():
    """A new memory cgroup below this process's own."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    version_1 = "memory" in own
    group = Path(
        "/sys/fs/cgroup", "memory" * version_1, own["memory" if version_1 else ""].lstrip("/"), uuid.uuid4().hex
    )
    try:
        group.mkdir()
    except OSError:
        pytest.skip("can't make a memory cgroup here")
    limit = group / ("memory.limit_in_bytes" if version_1 else "memory.max")
    try:
        if not limit.exists():
            pytest.skip("the memory controller isn't delegated here")
        yield group, limit
    finally:
        group.rmdir()


BIG_BATCH = ["--steps", 1, "--n_samples", 64, "--n_iter", 1, "--H", 384, "--W", 384, "--skip_grid", "--seed", 1]


def check_split(run):
    remedies = [entry["to"] for entry in run.report["fallbacks"] if entry["kind"] == "out_of_memory"]
    assert "splitting the batch to 32 at a time" in remedies, run.log
    wanted = sdgraph.load(device="cpu", use_graph=False)(steps=1, height=384, width=384, seed=64)
    assert len(run.pictures) == 64
    reference.assert_same_pictures(run.pictures[-1:], wanted)


def test_a_worker_killed_for_memory_restarts_with_the_next_remedy(tmp_path, memory_cgroup):
    group, limit = memory_cgroup
    limit.write_text(str(1000 << 20))
    joining = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    run = Run(tmp_path / "out", *BIG_BATCH, prefix=joining).finish()
    assert "killed by the kernel" in run.log
    check_split(run)
