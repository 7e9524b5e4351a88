"""XLA and IREE, the real stacks, on a CPU. `make test-vendors` runs these."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import sdgraph
from tests import reference
from tests.runtime import test_blocks, test_quantized
from tests.runtime.bisection import test_reproducers

pytestmark = pytest.mark.vendor
needs_xla = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="pip install torch_xla")
needs_iree = pytest.mark.skipif(not importlib.util.find_spec("iree"), reason="pip install iree-turbine")


def draw_reference_pictures(checkpoint, device, backend, before=lambda: None):
    pipe = sdgraph.load(checkpoint("sd2-v"), reference.config("sd2-v"), device=device, backend=backend, strict=True)
    before()
    for name in ("ddim", "ddim-prompt", "ddim-seed", "ddim-7", "ddim-scale7.5", "dpm", "k_euler-karras"):
        case = reference.case("sd2-v", name)
        reference.assert_same_pictures(pipe(**reference.options("sd2-v", case)), reference.pictures("sd2-v", case))
    report = pipe.runner.report()
    reference.assert_ran_on(report, backend)
    assert [stage["captures"] for stage in report["stages"]] == [1, 1, 1]
    return report


@needs_xla
def test_xla_compiles_each_stage_exactly_once(checkpoint):
    from torch_xla.debug import metrics

    draw_reference_pictures(checkpoint, "xla", "xla", before=metrics.clear_all)
    assert metrics.counter_value("UncachedCompile") == 3
    assert metrics.executed_fallback_ops() == []


@needs_xla
def test_no_scalar_value_makes_xla_compile_again():
    from torch_xla.debug import metrics

    runner = sdgraph.GraphRunner("xla", strict=True)
    fast = runner.wrap(lambda x, a, b: (x * a + b) * 2.0)
    metrics.clear_all()
    for a, b in [(5.0, 3.0), (0.0, 1.0), (2.0, 2.0)]:
        assert fast(torch.ones(1), torch.tensor(a), torch.tensor(b)).item() == (a + b) * 2
    assert metrics.counter_value("UncachedCompile") == 1


@needs_xla
def test_xlas_persistent_cache_lies_under_ours(empty_cache):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PERSISTENT")}
    subprocess.run([sys.executable, "-c", "import sdgraph; sdgraph.GraphRunner('xla')"], env=variables, check=True)
    assert list((empty_cache / "vendor-caches" / "xla").iterdir())  # the probe's graph


@needs_xla
def test_the_lazy_device_is_refused_beside_xla_rather_than_crash():
    sdgraph.GraphRunner("xla")
    with pytest.raises(sdgraph.InputError, match="share a process"):
        sdgraph.GraphRunner("lazy")


@needs_iree
def test_iree_draws_the_reference_pictures(checkpoint):
    stages = draw_reference_pictures(checkpoint, "cpu", "iree")["stages"]
    assert all(stage["dispatches"] > 10 and stage["binary_bytes"] > 10_000 for stage in stages)


@pytest.mark.parametrize(
    ("device", "backend"), [pytest.param("xla", "xla", marks=needs_xla), pytest.param("cpu", "iree", marks=needs_iree)]
)
@torch.no_grad()
def test_a_model_that_cannot_be_traced_is_replayed_by_block(device, backend):
    runner, fast, unwrapped = test_blocks.wrapped(test_blocks.Branching(), device, backend)
    test_blocks.call_both(fast, unwrapped)
    assert test_blocks.rows(runner) == {("Layer", backend): (test_blocks.DEPTH, test_blocks.DEPTH)}


def first_call(backend, dtype=torch.float32):
    runner, layer = sdgraph.GraphRunner("cpu", backend), nn.Linear(512, 512, dtype=dtype).eval()
    x = torch.randn(4, 512, dtype=dtype)
    with torch.no_grad():
        assert reference.error(runner.wrap(layer)(x).float(), layer(x).float()) < 50 * torch.finfo(dtype).eps
    return runner.report()


@needs_iree
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_cached_iree_binary_serves_other_weights(dtype, empty_cache, monkeypatch):
    (built,) = first_call("iree", dtype)["stages"]
    monkeypatch.setattr("sdgraph.runtime.targets.cpu.iree.IreeBackend._compile", None)
    (loaded,) = first_call("iree", dtype)["stages"]
    assert (loaded["backend"], loaded["dispatches"]) == ("iree", built["dispatches"])
    assert loaded["binary_bytes"] < 512 * 512 * dtype.itemsize / 4


@needs_iree
@torch.no_grad()
def test_an_operator_that_iree_refuses_runs_between_two_of_its_programs(empty_cache):
    first, last = nn.Conv2d(4, 8, 3).eval(), nn.Conv2d(8, 4, 1).eval()

    def shrink(x):
        return last(nn.functional.interpolate(first(x), (5, 5), mode="bilinear", antialias=True))

    runner, x = sdgraph.GraphRunner("cpu", "iree"), torch.randn(1, 4, 10, 10)
    torch.testing.assert_close(runner.wrap(shrink)(x), shrink(x))
    (stage,), (fallback,) = runner.report()["stages"], runner.report()["fallbacks"]
    assert (stage["backend"], stage["segments"], fallback["operator"]) == ("iree", 3, "aten._upsample_bilinear2d_aa")
    script = subprocess.run([sys.executable, f"{fallback['reproducer']}/reproduce.py"], capture_output=True, text=True)
    assert "CompilerToolError" in script.stderr and "_upsample_bilinear2d_aa" in script.stderr


@pytest.mark.parametrize(
    ("device", "backend"), [pytest.param("xla", "xla", marks=needs_xla), pytest.param("cpu", "iree", marks=needs_iree)]
)
def test_a_reproducer_passes_on_a_vendors_stack_that_has_no_fault(device, backend):
    test_reproducers.assert_script_passes(device, backend)


@needs_iree
def test_iree_says_that_it_lacks_bfloat16():
    (fallback,) = first_call("iree", torch.bfloat16)["fallbacks"]
    assert fallback["to"] == "fx" and "--precision fp16" in fallback["error"]


@needs_iree
@pytest.mark.parametrize("chip, is_tuned", [("gfx942", True), ("gfx1100", False)])
def test_iree_compiles_for_hip_with_a_spec_only_on_its_chip(chip, is_tuned, empty_cache, tmp_path, monkeypatch):
    from iree import compiler

    monkeypatch.setenv("SDGRAPH_BISECT_SECONDS", "0")  # its trials would compile too
    spec = tmp_path / "spec.mlir"
    spec.write_text(
        """module attributes {transform.with_named_sequence} {
          transform.named_sequence @tune(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
            attributes {iree_codegen.tuning_spec_entrypoint} { transform.yield %op : !transform.any_op }
        }"""
    )
    monkeypatch.setenv("SDGRAPH_IREE_TUNING_SPEC", f"gfx942={spec}")
    compiled, compile_file = [], compiler.compile_file

    def recording(*args, **kwargs):
        compiled.append((kwargs["extra_args"], compile_file(*args, **kwargs)))
        return compiled[-1][1]

    monkeypatch.setattr(compiler, "compile_file", recording)
    first_call(f"iree:{chip}")  # without the card, it falls back after compiling
    ((flags, binary),) = compiled
    assert chip.encode() in binary and any(str(spec) in flag for flag in flags) == is_tuned


@needs_iree
def test_a_tuning_spec_must_name_its_chip(monkeypatch):
    monkeypatch.setenv("SDGRAPH_IREE_TUNING_SPEC", __file__)
    with pytest.raises(sdgraph.InputError, match="gfx942=spec.mlir"):
        sdgraph.GraphRunner("cpu", "iree:gfx942")


@pytest.mark.parametrize(
    "library, format", [("diffusers", "q4_k"), ("sdgraph", "q8_0"), ("kitchen", "nvfp4"), ("sdgraph", "int8_convrot")]
)
@pytest.mark.parametrize(
    ("device", "backend"), [pytest.param("xla", "xla", marks=needs_xla), pytest.param("cpu", "iree", marks=needs_iree)]
)
@torch.no_grad()
def test_quantised_weights_are_unpacked_in_the_graph(library, format, device, backend):
    if (library, backend) == ("diffusers", "iree"):
        library = "sdgraph"  # IREE refuses the bit shift in diffusers' unpacking; docs/quantized.md says so
    test_quantized.unpacked_in_the_graph(library, format, device, backend)
