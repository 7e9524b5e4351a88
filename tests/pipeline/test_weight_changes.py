"""A change of weights is all or nothing: after an exception at any point, the picture and its text are old or new."""

import contextlib
import random
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph.host.paths import bundled
from sdgraph.workers.supervisor import SupervisedWorker
from tests.census import transformers as builders

DEMO, YAML = bundled("ckpt", "demo.safetensors"), bundled("configs", "demo.yaml")
CHANGING = ("lora_merging.py", "local_pipeline.py", "/pipeline/pipeline.py", "diffusers_loras.py")
LIBRARIES = ("/peft/tuners/", "/diffusers/loaders/peft.py", "/diffusers/utils/peft_utils.py")


@contextlib.contextmanager
def raising(error, at, files=CHANGING):
    """Raise at each of these counts of lines run in these files. Yields a list whose item is the count so far."""
    count = [0]

    def trace(frame, event, _):
        if not any(part in frame.f_code.co_filename for part in files):
            return None
        count[0] += event == "line"
        if event == "line" and count[0] in at:
            sys.setprofile(resume)  # Python stops tracing when a trace function raises
            raise error
        return trace

    def resume(*_):
        if sys.gettrace() is None:
            sys.settrace(trace)

    earlier, grad_mode = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(trace)
    try:
        with contextlib.suppress(type(error)):
            yield count
    finally:
        sys.setprofile(None)
        sys.settrace(earlier)
        torch.set_grad_enabled(grad_mode)


def draw(pipe, prompt="a red circle"):
    (picture,) = pipe(prompt, steps=1, height=32, width=32)
    return picture.tobytes(), picture.info["parameters"]


def assert_all_or_nothing(pipe, reset, change, trials, files=CHANGING):
    reset()
    old = draw(pipe)
    with raising(KeyboardInterrupt(), (), files) as lines:
        change()
    new, rng = draw(pipe), random.Random(0)
    assert lines[0] > trials
    for trial in range(trials):
        reset()
        first = rng.randint(1, lines[0]) if trial % 4 else lines[0] - trial // 2  # the last lines commit the change
        at = (first, first + rng.randint(1, 60)) if trial % 3 == 0 else (first,)  # a second one hits the repair
        with raising((KeyboardInterrupt, MemoryError)[trial % 2](), at, files) as reached:
            change()
        assert reached[0] >= min(first, lines[0] // 2) and draw(pipe) in (old, new), at
    reset()
    assert draw(pipe) == old
    return old, new


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("changes"), load_file(DEMO)
    torch.manual_seed(0)
    layers = [key for key, value in weights.items() if "diffusion_model" in key and ".attn" in key and value.ndim == 2]
    for name, keys in (("first", layers[:12]), ("second", layers[6:18])):
        lora = {}
        for key in keys:
            (outputs, inputs), layer = weights[key].shape, key.removeprefix("model.").removesuffix(".weight")
            lora |= {
                f"{layer}.lora_A.weight": torch.randn(2, inputs) / 3,
                f"{layer}.lora_B.weight": torch.randn(outputs, 2),
            }
        save_file(lora, folder / f"{name}.safetensors")
    other = {key: value * 1.05 if key.endswith(".weight") else value for key, value in weights.items()}
    save_file(other, folder / "other.safetensors", {"modelspec.prediction_type": "v"})
    return folder


def load(files, **options):
    return sdgraph.load(DEMO, YAML, **{"device": "cpu", "use_graph": False, "lora_dir": files} | options)


def test_set_loras(files):
    pipe, first, second = load(files), [files / "first.safetensors"], [files / "second.safetensors"]
    old, new = assert_all_or_nothing(pipe, lambda: pipe.set_loras(first), lambda: pipe.set_loras(second), 40)
    assert old[0] != new[0] and new == draw(load(files, loras=second))


def test_a_prompts_lora(files):
    pipe = load(files, loras=[files / "first.safetensors"])
    files = ("lora_merging.py",)
    old, new = assert_all_or_nothing(pipe, lambda: draw(pipe), lambda: draw(pipe, "a <lora:second>"), 20, files)
    assert old == new


def test_load_weights(files):
    loras, other = [files / "first.safetensors"], files / "other.safetensors"
    pipe = load(files, loras=loras)
    old, new = assert_all_or_nothing(pipe, lambda: pipe.load_weights(DEMO), lambda: pipe.load_weights(other), 10)
    assert old[0] != new[0] and new == draw(sdgraph.load(other, YAML, device="cpu", use_graph=False, loras=loras))


def test_a_swap_that_fails_midway_tells_the_server_to_start_a_new_worker(files):
    pipe = load(files, loras=[files / "first.safetensors"])
    options, answers = replace(pipe._options, ckpt=str(files / "other.safetensors")), []
    with raising(MemoryError(), (30,), ("lora_merging.py",)):
        answers.append(pipe._switch_model(options))
    assert answers == [False]
    loras, pipe = pipe._info.loras, load(files, loras=pipe._info.loras)
    assert pipe._switch_model(options)
    assert draw(pipe) == draw(sdgraph.load(options.ckpt, YAML, device="cpu", use_graph=False, loras=loras))


def test_a_rollback_reads_no_file(files, tmp_path):
    (tmp_path / "gone.safetensors").write_bytes((files / "first.safetensors").read_bytes())
    pipe = load(files, loras=[tmp_path / "gone.safetensors"])
    before = draw(pipe)
    (tmp_path / "gone.safetensors").write_bytes(b"")
    with raising(KeyboardInterrupt(), (60,), ("lora_merging.py",)):
        pipe.set_loras([files / "second.safetensors"])
    assert draw(pipe) == before


def test_diffusers_own_pipeline(tmp_path):
    torch.manual_seed(0)
    builders.flux()[0].save_pretrained(tmp_path / "flux")
    t5 = "text_encoder_2.encoder.block.0.layer.0.SelfAttention.v"
    for name, layers in (("first", ("to_q", "to_v")), ("second", ("to_v", "to_k"))):
        paths = [t5, *(f"transformer.transformer_blocks.0.attn.{layer}" for layer in layers)]
        outputs = {t5: builders.t5().get_submodule(t5.partition(".")[2]).out_features}
        lora = {f"{path}.lora_A.weight": torch.randn(2, 16) for path in paths}
        lora |= {f"{path}.lora_B.weight": torch.randn(outputs.get(path, 16), 2) for path in paths}
        save_file(lora, tmp_path / f"{name}.safetensors")
    pipe = sdgraph.load(tmp_path / "flux", device="cpu", use_graph=False)
    first, second = [(tmp_path / "first.safetensors", 0.5)], [tmp_path / "second.safetensors"]
    for files, trials in ((CHANGING[:-1], 12), (LIBRARIES, 12)):
        old, new = assert_all_or_nothing(
            pipe, lambda: pipe.set_loras(first), lambda: pipe.set_loras(second), trials, files
        )
        assert old[0] != new[0]


@pytest.mark.slow
def test_a_supervised_pipeline_goes_back_if_the_workers_answer_is_lost(files, monkeypatch):
    change_weights = SupervisedWorker.change_weights

    def interrupted(worker, *arguments):
        change_weights(worker, *arguments)
        raise KeyboardInterrupt

    with load(files, supervised=True) as pipe:
        pipe.load_weights(files / "other.safetensors")
        pipe.set_loras([files / "first.safetensors"])
        before = draw(pipe)
        monkeypatch.setattr(SupervisedWorker, "change_weights", interrupted)
        for change in (lambda: pipe.set_loras([]), lambda: pipe.load_weights(DEMO)):
            with pytest.raises(KeyboardInterrupt):
                change()
            assert draw(pipe) == before
