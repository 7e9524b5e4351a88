"""Each memory remedy, on a simulated card that really is too small without it."""

import gc

import pytest

import sdgraph
from sdgraph.host.memory_plan import MemoryPlan
from tests import doubles, reference

pytestmark = pytest.mark.simulated

# Each backend frees its graphs in its own way, so those tests run on every card. The choice of a remedy is shared
# code, so each card takes some of the remedies.
every_card = pytest.mark.parametrize("double", ["cuda", "hpu", "hpu-eager"])


def load(**options):
    return sdgraph.load(precision="fp32", **options)


def peak_of(silicon, plan, request):
    """What the request needs without graphs, under this plan."""
    pipe = load(use_graph=False)
    pipe._follow(plan)
    gc.collect()
    silicon.peak = silicon.used
    pictures = pipe(**request)
    del pipe
    gc.collect()
    return silicon.peak, pictures


def remedies(pipe):
    fallbacks = pipe.runner.report()["fallbacks"]
    assert {entry["kind"] for entry in fallbacks} == {"out_of_memory"}
    return [entry["to"].split()[0] for entry in fallbacks if entry["from"] == "this memory plan"]


def squeeze(silicon, request, without, helped):
    """Run with graphs on a card between the two plans' needs, and return the remedies that it took."""
    (more, _), (less, wanted) = (peak_of(silicon, plan, request) for plan in (without, helped))
    assert less < 0.97 * more
    silicon.capacity = (less + more) // 2
    pipe = load()
    reference.assert_same_pictures(pipe(**request), wanted)
    assert pipe.runner.report()["device"] != "cpu" and "cpu" not in {
        s["backend"] for s in pipe.runner.report()["stages"]
    }
    return remedies(pipe)


@every_card
def test_dropping_graphs_and_packed_weights_gives_their_memory_back(double, monkeypatch):
    silicon = doubles.simulate(double, monkeypatch).silicon
    pipe = load(strict=True)
    wanted = pipe(steps=2)
    weights = sum(t.nbytes for module in pipe._stages._modules.values() for t in module.parameters() if not t.is_cpu)
    before, packed = silicon.used, pipe.runner.report()["packed_bytes"]
    pipe._follow(MemoryPlan(packs_weights=False))
    gc.collect()
    assert silicon.used <= min(before - packed, weights) and packed > 0 == pipe.runner.report()["packed_bytes"]
    reference.assert_same_pictures(pipe(steps=2), wanted)


@pytest.mark.parametrize("double", ["cuda", "hpu-eager"])
def test_splitting_the_batch(double, monkeypatch):
    silicon = doubles.simulate(double, monkeypatch).silicon
    request = {"steps": 1, "n_samples": 32, "height": 64, "width": 64}
    assert squeeze(silicon, request, MemoryPlan(), MemoryPlan(batch_limit=16)) == ["dropping", "splitting"]


@pytest.mark.parametrize("double", ["cuda", "hpu"])
def test_slicing_attention(double, monkeypatch):
    card = doubles.simulate(double, monkeypatch)
    request = {"steps": 1, "height": 512, "width": 512}
    if double == "cuda":
        assert squeeze(card.silicon, request, MemoryPlan(), MemoryPlan(slices_attention=True)) == [
            "dropping",
            "slicing",
        ]
        return
    # Fused attention holds no scores, so slicing must only do no harm.
    (_, wanted), (_, sliced) = (peak_of(card.silicon, MemoryPlan(slices_attention=on), request) for on in (False, True))
    reference.assert_same_pictures(sliced, wanted)
    assert not card.count("math attention")


def test_moving_idle_stages_off_the_device(monkeypatch):
    silicon = doubles.simulate("cuda", monkeypatch).silicon
    assert squeeze(silicon, {"steps": 2}, MemoryPlan(), MemoryPlan(offloads=True)) == ["dropping", "slicing", "moving"]


@every_card
def test_offloaded_stages_keep_their_backend_and_leave_nothing_behind(double, monkeypatch):
    silicon = doubles.simulate(double, monkeypatch).silicon
    pipe = load(strict=True)
    wanted, top = pipe(steps=2), pipe.runner.report()["stages"][0]["backend"]
    pipe._follow(MemoryPlan(offloads=True))
    assert silicon.used == 0
    # Offloaded weights are graph inputs, so they get no fused projections, and the sums are rounded in another order.
    reference.assert_same_pictures(offloaded := pipe(steps=2), wanted)
    reference.assert_same_pictures(pipe(steps=2), offloaded, 0, 0)
    assert pipe._model.unet.device.type == "cpu" and pipe._model.vae.device == silicon.device
    reference.assert_ran_on(pipe.runner.report(), top)


def test_tiling_the_vae(monkeypatch):
    silicon = doubles.simulate("hpu", monkeypatch).silicon
    frugal = {"slices_attention": True, "offloads": True}
    request = {"steps": 1, "height": 384, "width": 384}
    taken = squeeze(silicon, request, MemoryPlan(**frugal), MemoryPlan(**frugal, tiles_vae=True))
    assert taken == ["dropping", "slicing", "moving", "tiling"]
