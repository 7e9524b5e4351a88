"""Batching, the bound on the queue, cancellation and failing workers. The pictures are painted by a double."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import pytest
from PIL import Image

from sdgraph.serve import a1111_img2img
from tests.doubles.painter import seed_of
from tests.serving import as_text, decoded, painted_server, until

TXT2IMG = "/sdapi/v1/txt2img"


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as executor:
        yield executor


def queue_up(server, pool, bodies):
    """The first request holds the worker, and the others wait in this order."""
    server.studio.open.clear()
    replies = []
    for body in bodies:
        replies.append(pool.submit(server.http.post, TXT2IMG, json={"width": 64, "height": 64, **body}))
        until(lambda: len(server.service.scheduler.tasks()) == len(replies) and server.studio.requests)
    return replies


def seeds(replies):
    return [seed_of(decoded(reply.result().json()["images"][0])) for reply in replies]


def test_health_waits_for_the_warm_up_and_early_requests_are_kept(pool):
    with painted_server(shapes=[(64, 64, 1), (64, 64, 2)], paused=True) as server:
        early = pool.submit(server.http.post, TXT2IMG, json={"seed": 3})
        until(server.service.scheduler.tasks)
        assert server.http.get("/health").status_code == 503
        server.studio.open.set()
        assert seeds([early]) == [3] and server.http.get("/health").json() == {"status": "ready"}
        assert [request.batch_size for request in server.studio.requests[-2:]] == [2, 1]


def test_alike_requests_share_warmed_batch_sizes(pool):
    with painted_server(shapes=[(64, 64, 2), (64, 64, 4)]) as server:
        odd = {2: {"steps": 7}, 4: {"width": 128}, 5: {"width": 128}, 6: {"cfg_scale": 3, "prompt": "other"}}
        replies = queue_up(server, pool, [{"seed": seed, **odd.get(seed, {})} for seed in range(10)])
        server.studio.open.set()
        assert seeds(replies) == list(range(10))
        batches = [([item.seed for item in r.items], r.batch_size) for r in server.studio.requests]
        assert batches == [([0], 2), ([1, 3, 6, 7], 4), ([2], 2), ([4], 1), ([5], 1), ([8, 9], 2)]
        metrics = server.http.get("/metrics").text
        assert 'sdgraph_batches_total{size="4"} 1.0' in metrics
        assert 'sdgraph_requests_total{api="a1111",outcome="done"} 10.0' in metrics


def test_a_quick_request_waits_for_one_batch_of_each_other(pool):
    with painted_server() as server:
        replies = queue_up(server, pool, [{"seed": 100, "n_iter": 3}, {"seed": 200, "n_iter": 3}, {"seed": 1}])
        server.studio.open.set()
        assert seeds(replies) == [100, 200, 1]
        assert [request.items[0].seed for request in server.studio.requests] == [100, 200, 1, 101, 201, 102, 202]


def test_pictures_are_decoded_one_at_a_time_and_only_with_a_place_in_the_queue(pool, monkeypatch):
    entered, go_on, decode = [], threading.Event(), a1111_img2img.decode_upload
    monkeypatch.setattr(
        a1111_img2img, "decode_upload", lambda *given: entered.append(1) or go_on.wait() and decode(*given)
    )
    with painted_server(queue=3) as server:
        body = {"init_images": [as_text(Image.new("RGB", (8, 8)))]}
        replies = [pool.submit(server.http.post, "/sdapi/v1/img2img", json=body) for _ in range(4)]
        refused = next(as_completed(replies)).result()
        count = until(lambda: len(entered))
        go_on.set()
        assert (refused.status_code, count) == (429, 1)
        assert sorted(reply.result().status_code for reply in replies) == [200, 200, 200, 429]


def test_a_full_queue_answers_429(pool):
    with painted_server(queue=2) as server:
        replies = queue_up(server, pool, [{"seed": seed} for seed in range(3)])
        refused = server.http.post(TXT2IMG, json={})
        assert refused.status_code == 429 and refused.headers["retry-after"]
        server.studio.open.set()
        assert seeds(replies) == [0, 1, 2]


def test_a_bad_request_fails_alone(pool):
    with painted_server(shapes=[(64, 64, 1), (64, 64, 2)]) as server:
        first, bad, good = queue_up(server, pool, [{"seed": 0}, {"prompt": "poison"}, {"seed": 2}])
        server.studio.open.set()
        assert bad.result().status_code == 400 and seeds([first, good]) == [0, 2]
        assert [len(request.items) for request in server.studio.requests] == [1, 2, 1, 1]


def test_a_broken_card_costs_no_request(pool):
    with painted_server(devices=("cuda:0", "cuda:1")) as server:
        server.studio.broken.add("cuda:0")
        replies = queue_up(server, pool, [{"seed": seed} for seed in range(4)])
        until(lambda: len(server.studio.requests) == 2)
        server.studio.open.set()
        assert seeds(replies) == [0, 1, 2, 3]
        assert [worker["images"] for worker in server.http.get("/report").json()["workers"]] == [0, 4]
        server.studio.broken.add("cuda:1")
        reply = server.http.post(TXT2IMG, json={})
        assert reply.status_code == 500 and reply.json()["detail"] == "the card is broken; see errors.log"


def test_interrupt_stops_the_running_request_only(pool):
    with painted_server() as server:
        running, waiting = queue_up(server, pool, [{"steps": 9}, {"seed": 1}])
        progress = until(lambda: (reply := server.http.get("/sdapi/v1/progress").json())["progress"] and reply)
        assert (progress["progress"], progress["state"]["sampling_steps"], progress["state"]["job_count"]) == (
            0.1,
            9,
            2,
        )
        assert decoded(progress["current_image"]).getpixel((0, 0)) == (255, 165, 0)
        server.http.post("/sdapi/v1/interrupt")
        reply = running.result().json()
        assert reply["images"] == [] and json.loads(reply["info"])["interrupted"]
        until(lambda: len(server.studio.requests) == 2)
        server.studio.open.set()
        assert seeds([waiting]) == [1]


def test_a_client_that_hangs_up_frees_the_worker():
    with painted_server() as server:
        server.studio.open.clear()
        with pytest.raises(httpx.ReadTimeout):
            server.http.post(TXT2IMG, json={}, timeout=httpx.Timeout(60, read=0.3))
        until(lambda: 'outcome="cancelled"} 1.0' in server.http.get("/metrics").text)
        assert not server.service.scheduler.tasks()
