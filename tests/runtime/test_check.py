"""The check against eager passes rounding and fails mistakes, on trained eps and v models in half precision."""

import pytest
import torch

import sdgraph
from sdgraph.host.disk_cache import DiskCache
from sdgraph.host.paths import bundled
from sdgraph.runtime.backends.device_graph import DeviceGraphBackend
from sdgraph.runtime.device import Device
from sdgraph.runtime.passes.nodes import aten, find, forward, info
from sdgraph.runtime.targets.gpu.device import GpuDevice
from tests import doubles, reference

MODELS = {"eps": "demo-eps.safetensors", "v": "demo.safetensors"}
SCALES = (1.0, 1.5, 30.0)

each_model_and_type = pytest.mark.parametrize("model, precision", [("eps", "bf16"), ("v", "fp16")])


@pytest.fixture(autouse=True)
def no_cached_checks(monkeypatch):
    read = DiskCache.read
    monkeypatch.setattr(DiskCache, "read", lambda self, kind, key: None if kind == "verdict" else read(self, kind, key))


def load(model, precision, **options):
    return sdgraph.load(bundled("ckpt", MODELS[model]), precision=precision, **{"strict": True} | options)


def capture_step(pipe, scale):
    """Return the error of a new program."""
    pipe._stages.enter("unet_step").drop_programs()
    pipe("a red circle on a white background", steps=1, scale=scale, sampler="euler")
    steps = [stage for stage in pipe.runner.report()["stages"] if stage["stage"] == "unet_step"]
    assert steps[-1]["check"] == "passed"
    return steps[-1]["error_against_eager"]


def assert_passes_at_every_scale(pipe, backend):
    errors = [capture_step(pipe, scale) for scale in SCALES]
    assert len(set(errors[1:])) == 1
    reference.assert_ran_on(pipe.runner.report(), backend)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "double, model, precision",
    [("cuda", "eps", "fp16"), ("cuda", "v", "bf16"), ("hpu", "eps", "bf16"), ("hpu", "v", "fp16")],
)
def test_a_correct_program_passes_at_every_scale(double, model, precision, monkeypatch):
    doubles.simulate(double, monkeypatch)
    assert_passes_at_every_scale(load(model, precision), double)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_cpus_program_passes_at_every_scale(precision):
    assert_passes_at_every_scale(load("eps", precision, device="cpu"), "fx")


def context_of(inputs):
    return next(place for place, tensor in enumerate(inputs) if tensor.dim() == 3)


def with_timestep_of(source, inputs):
    row = inputs[-1].clone()
    row[1] = source[-1][1]
    return [*inputs[:-1], row]


def with_context(context, inputs):
    place = context_of(inputs)
    return [*inputs[:place], context, *inputs[place + 1 :]]


# Each gives the inputs that a faulty program really computes on: from the example, its first call's, and this call's.
MISTAKES_IN_A_PROGRAM = {
    "timestep frozen at capture": lambda example, first, now: with_timestep_of(example, now),
    "timestep frozen at the first call": lambda example, first, now: with_timestep_of(first, now),
    "prompt frozen at capture": lambda example, first, now: with_context(example[context_of(now)], now),
    "prompt frozen at the first call": lambda example, first, now: with_context(first[context_of(now)], now),
    "swapped guidance halves": lambda example, first, now: with_context(now[context_of(now)].flip(0), now),
}


class Faulty:
    """A program that the check can only call, as a plug-in's or a compiler's."""

    def __init__(self, program, example, mistake):
        self.program, self.example, self.first, self.mistake = program, example, None, mistake
        self.refresh, self.close = program.refresh, program.close

    def __call__(self, inputs):
        self.first = self.first or inputs
        return self.program(self.mistake(self.example, self.first, inputs))


def plant_in_program(mistake, patch):
    build = DeviceGraphBackend.build
    patch.setattr(DeviceGraphBackend, "build", lambda *args: Faulty(build(*args), args[-1], mistake))


def residuals(graph):
    def joins_two_paths(node):
        return all(hasattr(term, "meta") and info(term) == info(node) for term in node.args)

    return [node for node in find(graph, aten.add.Tensor) if joins_two_paths(node) and info(node).dtype.itemsize == 2]


def drop_residual(number, patch):
    def drop(graph, plan):
        node = residuals(graph)[number]
        forward(node, node.args[0])

    passes = GpuDevice.passes
    patch.setattr(GpuDevice, "passes", lambda *args, **kwargs: [drop, *passes(*args, **kwargs)])


def assert_refused(pipe, scale, what):
    try:
        capture_step(pipe, scale)
    except sdgraph.CaptureError as error:
        assert "MismatchError" in str(error), error
    else:
        raise AssertionError(f"{what} passed at scale {scale}")


@pytest.mark.simulated
# A mistake hides best in bfloat16's rounding, so both models are tried in that type.
@pytest.mark.parametrize("model, precision", [("eps", "bf16"), ("v", "bf16"), ("eps", "fp16")])
def test_each_planted_mistake_fails(model, precision, monkeypatch):
    doubles.simulate("cuda", monkeypatch)
    pipe = load(model, precision)
    for scale in (1.0, 30.0):  # the check doesn't read the scale, but at 1 the step has no second half
        capture_step(pipe, scale)
        for what, mistake in MISTAKES_IN_A_PROGRAM.items():
            if scale > 1 or "halves" not in what:
                with monkeypatch.context() as patch:
                    plant_in_program(mistake, patch)
                    assert_refused(pipe, scale, what)
        for number in (0, 3, -1):
            with monkeypatch.context() as patch:
                drop_residual(number, patch)
                assert_refused(pipe, scale, f"dropping residual {number}")


def edit_attention(pipe, amount):
    """As a LoRA would. Graphs hold fused copies of these weights."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in pipe._model.unet.named_parameters():
        if ".attn1.to_v" in name:
            weight.copy_(weight.cpu() * (1 + amount * torch.randn(weight.shape, generator=generator)))


@pytest.mark.simulated
@each_model_and_type
def test_stale_weights_fail_at_capture(model, precision, monkeypatch):
    doubles.simulate("cuda", monkeypatch)
    monkeypatch.setattr(Device, "refresh_constant", lambda self, old, fresh: old)
    pipe = load(model, precision)
    pipe(steps=1, scale=1)
    edit_attention(pipe, 1.0)
    with pytest.raises(sdgraph.CaptureError, match="MismatchError"):
        pipe(steps=1, scale=30)  # another shape, which shares the stale copies


@pytest.mark.simulated
@each_model_and_type
def test_a_write_that_a_gaudi_graph_misses_is_noticed_however_small(model, precision, monkeypatch):
    doubles.simulate("hpu", monkeypatch)
    pipe, twin = load(model, precision, strict=False), load(model, precision)
    writing_through_data = {
        "refresh_constant": lambda old, fresh: old if old is fresh else (old.data.copy_(fresh), old)[1]
    }
    vars(pipe.runner._engine.device).update(writing_through_data)
    pipe(steps=2, scale=9), twin(steps=2, scale=9)
    for rebuilds, amount in enumerate((0.02, 3.0), 1):
        edit_attention(pipe, amount), edit_attention(twin, amount)
        reference.assert_same_pictures(pipe(steps=2, scale=9), twin(steps=2, scale=9), 0, 0)
        step = pipe.runner.report()["stages"][1]
        assert (step["backend"], step["rebuilds"]) == ("hpu", rebuilds)
    assert {entry["to"] for entry in pipe.runner.report()["fallbacks"]} == {"a new capture"}
    assert [stage["captures"] for stage in twin.runner.report()["stages"]] == [1, 1, 1]


class Copying:
    """A backend whose programs keep their own copy of the weights, and never refresh it."""

    name = "copying"

    def build(self, stage, example):
        lowered = stage.lower(example)
        constants = [constant.clone() for constant in lowered.constants]

        def program(inputs):
            return lowered.main(*constants, *lowered.arguments(inputs))

        program.refresh = program.close = lambda: None
        return program


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor, moves", [(1.01, None), (-2, ["a new capture"])])
def test_a_plug_in_that_misses_new_weights_is_built_again(dtype, factor, moves, monkeypatch):
    monkeypatch.setattr("sdgraph.runtime.targets.selection.make_backend", lambda name, device: Copying())
    runner, layer = sdgraph.GraphRunner("cpu"), torch.nn.Linear(16, 16, dtype=dtype).eval()
    fast, x = runner.wrap(layer), torch.randn(8, 16, dtype=dtype)
    fast(x)
    layer.weight.mul_(factor)
    assert torch.equal(fast(x), layer(x))
    report = runner.report()
    assert [(stage["backend"], stage["rebuilds"]) for stage in report["stages"]] == [("fx", 1)]
    assert moves in (None, [entry["to"] for entry in report["fallbacks"]])


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("whole", [torch.tensor(981), torch.tensor([[3, 5, 8]])], ids=["timestep", "tokens"])
def test_a_frozen_integer_input_fails(dtype, whole, monkeypatch):
    class Freezing:
        name = "freezing"

        def build(self, stage, example):
            return lambda inputs: stage([inputs[0], example[1]])

    def stage(x, whole):
        return x + whole.to(dtype).sin() * 0.02

    monkeypatch.setattr("sdgraph.runtime.targets.selection.make_backend", lambda name, device: Freezing())
    x = torch.randn(64, 3, generator=torch.Generator().manual_seed(0)).to(dtype)
    with pytest.raises(sdgraph.CaptureError, match="differs from eager"):
        sdgraph.GraphRunner("cpu", strict=True).wrap(stage)(x, whole)
