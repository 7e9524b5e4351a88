"""The prompt syntax of each of the server's routes. The pictures are painted by a double."""

import pytest

from sdgraph.api.capabilities import DIFFUSERS
from tests.serving import painted_server, until

GENERATIONS = "/v1/images/generations"


@pytest.mark.parametrize("route", [GENERATIONS, "/sdapi/v1/txt2img"])
def test_markup_that_cannot_be_followed_is_refused_before_it_reaches_a_worker(route):
    with painted_server() as server:
        for body, message in [
            ({"prompt": "a fox <lora:demo:1>"}, "no LoRA named"),  # it is beside the checkpoint, not in --lora_dir
            ({"prompt": "a fox <hypernet:x:1>"}, "neither a lora"),
            ({"prompt": "a fox", "negative_prompt": "<lora:demo>"}, "negative prompt"),
            ({"prompt": "a (fox:500.0)"}, "out of range"),
        ]:
            reply = server.http.post(route, json=body)
            assert reply.status_code == 400 and message in reply.text
        assert not server.studio.requests


def test_openais_route_follows_markup():
    with painted_server() as server:
        assert server.http.post(GENERATIONS, json={"prompt": "a (fox:1.2)"}).status_code == 200
        assert "prompt_syntax='auto'" in repr(server.studio.requests)


def test_the_page_sends_prose_to_a_model_that_refuses_weights():
    with painted_server() as server:
        server.service.store.initial.capabilities = DIFFUSERS
        assert server.http.post("/page/txt2img/a", json={"prompt": "<lora:demo>"}).status_code == 400
        assert server.http.post("/page/txt2img/b", json={"prompt": "a fox (red)"}).status_code == 200
        assert "prompt_syntax='auto'" in repr(until(lambda: server.studio.requests))
