"""The catalogue, the matcher and `sdgraph explain`.

data/failures.jsonl holds messages from public reports, each with its source. data/failures_reworded.jsonl holds other
wordings of the same failures, written or shortened from other reports by a model, and model-labelled.
data/failures_labelled.jsonl holds the public messages on which the matching was measured, as docs/troubleshooting.md
describes. They are model-labelled: `evidence` says whether the thread gave the cause or it was inferred, and the kind
`other` stands for a cause that the catalogue lacks. Patterns were written from every part but `fresh`, which gives
the published figure: whoever learns from it needs a new part.
"""

import json
import random
import re
import time
from collections import defaultdict
from pathlib import Path

import pytest
from click.testing import CliRunner

from sdgraph._errors import DeviceLostError, InputError
from sdgraph.cli import explain as explain_module
from sdgraph.cli.explain import explain
from sdgraph.diagnosis import catalogue, matcher, troubleshooting
from sdgraph.diagnosis.matcher import cause_of, diagnose, diagnose_error, is_out_of_memory, needs_new_process

HERE = Path(__file__).parents[1]


def rows(name):
    return [json.loads(line) for line in (HERE / "data" / name).read_text(encoding="utf-8").splitlines()]


REPORTS = rows("failures.jsonl")
REWORDED = rows("failures_reworded.jsonl")
LABELLED = rows("failures_labelled.jsonl")
# The supervisor recognises these without a message, and writes their cause into the log.
OWN_LOGS = [
    {"kind": kind, "message": f"the worker {event}, in unet_step; restarting it\n  cause: {cause_of(kind).cause}"}
    for kind, event in [("killed_from_outside", "was killed by SIGKILL"), ("worker_frozen", "stopped answering")]
]
# The same words have more than one cause, so only one of them can come first.
AMBIGUOUS = re.compile(r"HIP error: invalid device function|KeyError: 'state_dict'|^operation not permitted when")
HIP = "RuntimeError: HIP error: invalid device function"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"

HEALTHY = """\
Global seed set to 42
Loading model from checkpoints/768-v-ema.ckpt
LatentDiffusion: Running in v-prediction mode
DiffusionWrapper has 865.91 M params.
no module 'xformers'. Processing without...
 PT_HPU_LAZY_MODE = 1
 GC_KERNEL_PATH = /usr/lib/habanalabs/libtpc_kernels.so
Device: cuda:1 AMD Radeon Graphics gfx1036, dtype float16, VAE in float32, no NaNs found
prompt: a black cat hanging from a frozen tree, white noise, lost in time
Capturing CUDA graph for unet_step: 1 capture, 49 replays, 0 graph breaks, fallbacks: []
All keys matched successfully; missing keys: [], unexpected keys: []
DDIM Sampler: 100%|##########| 50/50 [00:07<00:00,  6.80it/s]
Peak memory: 4.2 GB allocated, cache folder ~/.cache/sdgraph
Your samples are ready and waiting for you here: outputs/txt2img-samples
"""
UNRELATED = [
    "",
    HEALTHY,
    *HEALTHY.splitlines(),
    "ZeroDivisionError: division by zero",
    "KeyError: 'name'",
    "TypeError: run() got an unexpected keyword argument 'colour'",
    "AttributeError: 'NoneType' object has no attribute 'shape'",
    "ModuleNotFoundError: No module named 'flask'",
    "ImportError: cannot import name 'a' from partially initialized module 'b' (most likely due to a circular import)",
    "FileNotFoundError: [Errno 2] No such file or directory: 'notes.txt'",
    "PermissionError: [Errno 13] Permission denied: '/etc/shadow'",
    "OSError: [Errno 98] Address already in use",
    "OSError: [Errno 16] Device or resource busy: '/mnt/data'",
    "requests.exceptions.ConnectTimeout: HTTPSConnectionPool(host='example.org', port=443): timed out",
    "json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)",
    "ValueError: cannot convert float NaN to integer",
    "sqlite3.OperationalError: disk I/O error",
    "psycopg2.errors.DeadlockDetected: deadlock detected",
    "npm ERR! code ERESOLVE unable to resolve dependency tree",
    "error[E0382]: borrow of moved value: `graph`",
    "fatal: the remote end hung up unexpectedly",
    "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
    "RuntimeError: could not create a primitive descriptor for a convolution forward propagation primitive",
    "RuntimeError: The size of tensor a (3) must match the size of tensor b (4) at non-singleton dimension 1",
    "The picture is black and white, as the prompt asked.",
]


def kinds(text, **circumstances):
    return [cause.kind for cause in diagnose(text, **circumstances)]


def outcome(row):
    causes = diagnose(row["message"])
    if not causes:
        return "no cause"
    if causes[0].kind == row["kind"]:
        return "right"
    return "wrong guess" if "likel" in causes[0].cause.lower() else "wrong"


def phrases(row):
    words = re.findall(r"[a-z]+", row["message"].lower())
    return set(zip(words, words[1:], words[2:], words[3:], strict=False))


def chained(outer, inner):
    outer.__cause__ = inner
    return outer


def test_every_kind_has_a_message_that_finds_it():
    messages = [row for row in REPORTS + REWORDED + OWN_LOGS + LABELLED if row["kind"] != "other"]
    known = {entry.kind for entry in catalogue.entries()}
    assert {row["kind"] for row in messages} == known
    assert {row["kind"] for row in messages if row["kind"] in kinds(row["message"])[:2]} == known


@pytest.mark.parametrize("entry", catalogue.entries(), ids=lambda entry: entry.kind)
def test_entry_is_well_formed(entry):
    assert set(entry.phases) <= {"import", "load", "capture", "replay", "output"}
    assert set(entry.devices) <= {"cpu", "cuda", "hpu", "xpu", "mps", "lazy", "xla", "tt"}
    for pattern in entry.signs + entry.strong_hints + entry.hints + entry.weak_hints + entry.context + entry.unless:
        assert pattern == pattern.strip()
        assert not re.search(r"(?<!\\)[*+A-Z]|,\}", pattern), "an unbounded repeat, or a capital that cannot match"
        assert not any(expression.search("") for expression in catalogue.expressions(pattern))
    cause = cause_of(entry.kind)
    assert kinds(f"unet_step fell back. {cause.cause} {cause.fix}")[0] == entry.kind


@pytest.mark.parametrize("row", REPORTS, ids=lambda row: row["kind"])
def test_public_reports(row):
    device = {"rocm": "cuda", "any": None}.get(row["device"], row["device"])
    depth = 2 if AMBIGUOUS.search(row["message"]) else 1
    assert row["kind"] in kinds(row["message"])[:depth]
    assert row["kind"] in kinds(row["message"], phase=row["phase"], device=device)[:depth]


@pytest.mark.parametrize("row", REWORDED + OWN_LOGS, ids=lambda row: row["kind"])
def test_other_wordings(row):
    assert kinds(row["message"])[:1] == [row["kind"]], row["message"]


@pytest.mark.parametrize(
    ("part", "total", "right", "confidently_wrong"),
    [
        ("study", 81, 78, 0),
        ("set_aside", 81, 76, 0),
        ("second", 58, 52, 0),
        ("third", 35, 34, 0),
        ("last", 38, 32, 0),
        ("fourth", 57, 44, 0),
        ("fresh", 56, 28, 2),
    ],
)
def test_measured_shares_hold(part, total, right, confidently_wrong):
    answers = [(row["kind"], diagnose(row["message"])) for row in LABELLED if row["part"] == part]
    wrong = [causes[0] for kind, causes in answers if causes and causes[0].kind != kind]
    assert len(answers) == total
    assert sum(bool(causes) for _, causes in answers) - len(wrong) >= right
    assert sum("likel" not in cause.cause.lower() for cause in wrong) <= confidently_wrong


def test_published_shares_of_each_family():
    outcomes = defaultdict(list)
    for row in LABELLED:
        if row["part"] == "fresh":
            outcomes[row["family"]].append(outcome(row))
    assert len(outcomes) == 7
    for family, found in outcomes.items():
        counts = " | ".join(str(found.count(name)) for name in ("right", "no cause", "wrong guess", "wrong"))
        assert f"| {family} | {len(found)} | {counts} |" in troubleshooting.render()


def test_published_shares_of_known_and_new_wordings():
    fresh = [row for row in LABELLED if row["part"] == "fresh"]
    earlier = set().union(*(phrases(row) for row in REPORTS + REWORDED + LABELLED if row not in fresh))
    known = [row for row in fresh if phrases(row) & earlier]
    new = [row for row in fresh if row not in known]
    for label, group in (("All", fresh), ("Known wording", known), ("New wording", new)):
        found = [outcome(row) for row in group]
        counts = " | ".join(str(found.count(name)) for name in ("right", "no cause", "wrong guess", "wrong"))
        assert f"| {label} | {len(found)} | {counts} |" in troubleshooting.render()


def test_half_was_set_aside_at_random():
    parts = [row["part"] for row in LABELLED if row["part"] in ("study", "set_aside")]
    drawn = random.Random(0).sample(range(len(parts)), len(parts) // 2)
    assert [index for index, part in enumerate(parts) if part == "set_aside"] == sorted(drawn)
    assert len({row["source"] for row in LABELLED}) == len(LABELLED)


def test_a_guess_says_likely():
    assert diagnose(OOM)[0] == cause_of("out_of_memory")
    guess = diagnose("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")[0]
    assert "likely" in guess.cause.lower()


def test_a_logged_guess_stays_a_guess():
    guess = diagnose(HIP)[0]
    assert guess.cause.startswith("Likely: ")
    assert diagnose(f"unet_step fell back. {guess.cause}")[0] == guess


def test_a_strong_hint_is_a_guess_but_is_acted_on():
    message = "RuntimeError: UR_RESULT_ERROR_OUT_OF_RESOURCES"
    assert diagnose(message)[0].cause.startswith("Likely: ")
    assert is_out_of_memory(RuntimeError(message))
    assert needs_new_process(RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED"))


def test_a_general_form_ranks_last():
    wrapper = "torch._inductor.exc.InductorError: "
    assert kinds(f"{wrapper}odd") == ["compiler_failure"]
    assert kinds(f"{wrapper}CUDNN_STATUS_INTERNAL_ERROR") == ["kernel_library_failure", "compiler_failure"]


def test_not_every_timeout_is_a_tenstorrent_hang():
    assert not needs_new_process(RuntimeError("ttnn: ReadTimeout while fetching the weights (timeout=10)"))
    assert "tt-smi" in diagnose("tt_metal: Timeout (10000 ms) waiting for physical cores to finish")[0].fix


@pytest.mark.parametrize("text", UNRELATED, ids=range(len(UNRELATED)))
def test_no_cause_is_invented(text):
    assert kinds(text) == []


def test_circumstances_decide_between_causes():
    assert kinds(HIP, environment={"integrated_beside_discrete": "yes"})[0] == "rocm_igpu_selected"
    assert kinds(HIP, environment={"integrated_beside_discrete": "no"})[0] == "gpu_arch_mismatch"
    assert kinds(HIP, device="cuda:1")[0] == "gpu_arch_mismatch"
    assert kinds(HIP, device="hpu") == []
    assert kinds("UnpicklingError: pickle data was truncated", phase="capture")[0] == "compile_cache_corrupt"
    assert kinds("UnpicklingError: pickle data was truncated", phase="load")[0] == "ckpt_bad_download"


def test_a_device_gets_its_own_cause():
    assert "tt-smi" in cause_of("device_hang", "tt").fix
    assert cause_of("device_hang", "cuda") == cause_of("device_hang") != cause_of("device_hang", "tt")


def test_at_most_three_different_kinds():
    found = kinds("\n".join(row["message"] for row in REPORTS))
    assert len(found) == len(set(found)) == 3


@pytest.mark.parametrize(
    "line", ["step {0} of 50, loss 0.{0}\n", "warning: no tile {0:x} in cache\n", "image is {0:x} "]
)
def test_failure_is_found_in_the_middle_of_a_long_log(line):
    filler = "".join(line.format(number) for number in range(50_000))
    assert kinds(f"{filler}\n\x1b[31m{OOM}\x1b[0m\n{filler}") == ["out_of_memory"]


def test_long_logs_lose_no_known_message(monkeypatch):
    filler = "step 1 of 50\n" * 2_000
    monkeypatch.setattr(matcher, "_CONDENSE_ABOVE", len(filler))
    lost = []
    for row in REPORTS + LABELLED:
        if kinds(row["message"])[:1] == [row["kind"]]:
            condensed = matcher._condense(f"{filler}{row['message']}\n{filler}")
            if row["kind"] not in kinds(condensed.replace("step 1 of 50\n", "")):
                lost.append(row["message"])
    assert lost == []


@pytest.mark.parametrize("piece", ["a", " ", "1", "error: ", "no module named '", "expected 1x"])
def test_repetitive_logs_are_read_quickly(piece):
    start = time.process_time()
    diagnose(piece * (50_000 // len(piece)))
    diagnose(piece * (2_000_000 // len(piece)))
    assert time.process_time() - start < 10


def test_errors_are_followed_to_their_cause():
    error = chained(RuntimeError("capture failed"), RuntimeError("XPU out of memory"))
    assert diagnose_error(error, phase="capture", device="xpu").kind == "out_of_memory"
    error.__cause__.__cause__ = error
    assert is_out_of_memory(error)
    unknown = diagnose_error(ValueError("odd"), phase="replay", device="cpu")
    assert unknown == cause_of("no such kind")
    assert unknown.kind == "unknown" and "doctor" in unknown.fix


def test_source_lines_of_a_traceback_are_no_evidence():
    with pytest.raises(ValueError) as caught:
        int("seven")  # CUDA out of memory
    assert diagnose_error(caught.value, phase="replay", device="cpu").kind == "unknown"


def test_is_out_of_memory():
    assert is_out_of_memory(MemoryError())
    for row in REPORTS + REWORDED:
        # oneDNN fails with the same words when memory runs out and when it is given the wrong GPU.
        if not row["message"].endswith(("Killed", "could not create a primitive")):
            expected = row["kind"] in ("out_of_memory", "xpu_alloc_limit")
            assert is_out_of_memory(RuntimeError(row["message"])) == expected, row["message"]


def test_needs_new_process():
    accelerator_error = type("AcceleratorError", (RuntimeError,), {"error_code": 700})
    assert needs_new_process(accelerator_error("CUDA error"))
    assert needs_new_process(DeviceLostError("the probe failed"))
    for message in (
        "CUDA error: an illegal memory access was encountered",
        "CUDA error: device-side assert triggered",
        "UR_RESULT_ERROR_DEVICE_LOST",
        "Offset increment outside graph capture encountered unexpectedly.",
    ):
        assert needs_new_process(chained(ValueError("replay"), RuntimeError(message))), message
    for message in (
        OOM,
        f"{HIP}\nCompile with `TORCH_USE_HIP_DSA` to enable device-side assertions.",
        "CUDA error: operation failed due to a previous error during capture",
        "Exception in Launch thread... Graph compile failed. synStatus=synStatus 26",
    ):
        assert not needs_new_process(RuntimeError(message)), message


@pytest.mark.slow
def test_errors_that_torch_really_raises(tmp_path):
    import torch

    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x

    def load(content):
        (tmp_path / "file").write_bytes(content)
        torch.load(tmp_path / "file", weights_only=True)

    torch.save({"callback": Path("x")}, tmp_path / "whole")
    whole = (tmp_path / "whole").read_bytes()
    layer = torch.nn.Linear(2, 2)
    for kind, phase, fail in (
        ("graph_break", "capture", lambda: torch.export.export(Branching(), (torch.ones(2),))),
        ("out_of_memory", "replay", lambda: torch.empty(2**58)),
        ("ckpt_pickle_globals", "load", lambda: load(whole)),
        ("ckpt_bad_download", "load", lambda: load(whole[:200])),
        ("ckpt_bad_download", "load", lambda: load(b"<!DOCTYPE html>")),
        ("ckpt_bad_download", "load", lambda: load(b"version https://git-lfs.github.com/spec/v1")),
        ("config_mismatch", "load", lambda: layer.load_state_dict(torch.nn.Linear(3, 2).state_dict())),
        ("ckpt_key_layout", "load", lambda: layer.load_state_dict({})),
    ):
        with pytest.raises(Exception) as caught:
            fail()
        assert diagnose_error(caught.value, phase=phase, device="cpu").kind == kind, caught.value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_explain_reads_a_file_or_stdin(tmp_path, encoding):
    content = f"café\r\n{OOM}\r\n".encode(encoding)
    (tmp_path / "log").write_bytes(content)
    cause = cause_of("out_of_memory")
    for result in (
        CliRunner().invoke(explain, [str(tmp_path / "log"), "--json"]),
        CliRunner().invoke(explain, ["--json"], input=content),
    ):
        assert json.loads(result.stdout) == {"causes": [{"kind": cause.kind, "cause": cause.cause, "fix": cause.fix}]}


def test_explain_in_words_and_without_a_cause():
    assert cause_of("out_of_memory").fix in CliRunner().invoke(explain, input=OOM).stdout
    assert "no failure" in CliRunner().invoke(explain, input=HEALTHY).stdout
    result = CliRunner().invoke(explain, ["--json"], input=bytes(range(256)))
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"causes": []})


def test_explain_keeps_the_end_of_a_huge_log(monkeypatch):
    monkeypatch.setattr(explain_module, "_END_BYTES", 100)
    assert "out_of_memory" in CliRunner().invoke(explain, input="fine\n" * 995 + OOM).stdout


@pytest.mark.parametrize("name", ["missing.log", "."])
def test_explain_refuses_what_it_cannot_read(tmp_path, name):
    assert isinstance(CliRunner().invoke(explain, [str(tmp_path / name)]).exception, InputError)


def test_troubleshooting_page_is_current():
    page = (HERE.parent / "docs/troubleshooting.md").read_text(encoding="utf-8")
    assert page == troubleshooting.render(), (
        "run: python -m sdgraph.diagnosis.troubleshooting > docs/troubleshooting.md"
    )
