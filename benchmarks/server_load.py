"""Loads `sdgraph serve` on loopback, kills its worker halfway, and checks every reply and the memory.

python benchmarks/server_load.py [--clients 16] [--requests 500] [SERVER FLAGS]
"""

from __future__ import annotations

import argparse
import base64
import io
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from PIL import Image

SEEDS = 20  # they repeat, so that each reply can be compared with a picture that was made alone
# Most requests are quick. The server warms up only the first size.
KINDS = [{"width": 64, "height": 64, "steps": 2}] * 3 + [
    {"width": 96, "height": 64, "steps": 6, "n_iter": 2},
    {"width": 128, "height": 128, "steps": 10, "n_iter": 6},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name, default in (("clients", 16), ("requests", 500)):
        parser.add_argument(f"--{name}", type=int, default=default)
    wanted, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "sdgraph", "serve", "--port", "0", "--warm", "64x64", "--precision", "full"]
    with tempfile.NamedTemporaryFile(suffix=".log") as log, tempfile.TemporaryDirectory() as page_dir:
        server = psutil.Popen([*command, "--page_dir", page_dir, *flags], stderr=log)

        def wait_for(condition: Callable[[], Any]) -> Any:
            while not (value := condition()):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.2)
            return value

        try:
            url = wait_for(lambda: re.search(r"serving on (\S+)\n", Path(log.name).read_text()))[1]
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
                wait_for(lambda: http.get("/health").status_code == 200)
                result = load(http, server, wanted)
        finally:
            server.terminate()
            server.wait()
    print(json.dumps(result))
    sys.exit(result["lost"] > 0 or result["largest_pixel_difference"] > 1 or result["restarts"] != 1)


def load(http: httpx.Client, server: psutil.Process, wanted: argparse.Namespace) -> dict[str, Any]:
    spans: list[tuple[float, float, int]] = []  # each request's start, end and kind

    def ask(seed: int) -> np.ndarray:
        body, started = {"prompt": "a red circle", "seed": seed, **KINDS[seed % len(KINDS)]}, time.perf_counter()
        images = http.post("/sdapi/v1/txt2img", json=body).raise_for_status().json()["images"]
        spans.append((started, time.perf_counter(), seed % len(KINDS)))
        return np.asarray([Image.open(io.BytesIO(base64.b64decode(image))) for image in images], int)

    def median_seconds(kind: int) -> float:
        return round(
            float(np.median([end - start for start, end, own in spans[SEEDS:] if KINDS[own] == KINDS[kind]])), 2
        )

    def worker() -> psutil.Process:
        return psutil.Process(http.get("/report").json()["workers"][0]["pid"])

    alone = [ask(seed) for seed in range(SEEDS)]
    memory, lost, difference, started = {}, 0, 0, time.perf_counter()
    with ThreadPoolExecutor(wanted.clients) as pool:
        seeds = {pool.submit(ask, number % SEEDS): number % SEEDS for number in range(wanted.requests)}
        for done, reply in enumerate(as_completed(seeds), 1):
            if reply.exception():
                lost += 1
            else:
                difference = max(difference, int(np.abs(reply.result() - alone[seeds[reply]]).max()))
            if done % max(wanted.requests // 10, 1) == 0:
                memory[done] = [round(process.memory_info().rss / 1e6) for process in (server, worker())]
            if done == wanted.requests // 2:
                worker().kill()
    return {
        "requests": wanted.requests,
        "lost": lost,
        "seconds": round(time.perf_counter() - started, 1),
        "median_seconds": {"quick": median_seconds(0), "long": median_seconds(-1)},
        "largest_pixel_difference": difference,
        "restarts": sum(len(entry["restarts"]) for entry in http.get("/report").json()["workers"]),
        "batches_by_size": dict(re.findall(r'batches_total\{size="(\d+)"\} (\d+)', http.get("/metrics").text)),
        "server_and_worker_mb_after_requests": memory,
    }


if __name__ == "__main__":
    main()
