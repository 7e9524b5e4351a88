"""Times a guided SD step, or a VAE decode, under each runtime on the CPU.

Each runtime has a process of its own. The first stays alive, and is timed in turns with each of the others, so both
sides of a ratio see the same load on the machine. Errors are relative L2 against "stock": plain diffusers in float32.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time

import numpy as np
import psutil

from sdgraph.host.memory import peak_resident_bytes


def serve(name, options, channel):
    import torch
    from contenders import CONTENDERS

    with torch.no_grad():
        started = time.perf_counter()
        call = CONTENDERS[name](options)
        first = call()
        channel.send((None if first is None else first.float().numpy(), time.perf_counter() - started))
        while channel.recv():
            started = time.perf_counter()
            seconds = call.timed() if hasattr(call, "timed") else (call(), time.perf_counter() - started)[1]
            channel.send(seconds)
    channel.send({"peak_gb": peak_resident_bytes() / 1e9, "resident_gb": psutil.Process().memory_info().rss / 1e9})


class Contender:
    def __init__(self, name, options):
        context = multiprocessing.get_context("spawn")
        self.name, (self._channel, theirs) = name, context.Pipe()
        self._process = context.Process(target=serve, args=(name, options, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.result, self.start_seconds = self._channel.recv()

    def time(self):
        self._channel.send(True)
        return self._channel.recv()

    def end(self, truth, **figures):
        self._channel.send(False)
        figures |= self._channel.recv() | {"start_seconds": self.start_seconds}
        self._process.join()
        line = {"runtime": self.name, **{key: round(value, 2) for key, value in figures.items()}}
        if truth is not None and self.result is not None:
            line["error"] = float(f"{np.linalg.norm(self.result - truth) / np.linalg.norm(truth):.2g}")
        print(json.dumps(line), flush=True)


def compare(options):
    first, truth, own_times = Contender(options.first, options), None, []
    for name in sorted(options.peers, key=lambda name: name != "stock"):
        try:
            peer = Contender(name, options)
        except EOFError:
            print(json.dumps({"runtime": name, "failed": "see its error above"}), flush=True)
            continue
        truth = peer.result if name == "stock" else truth
        pairs = [(first.time(), peer.time()) for _ in range(options.rounds)]
        own_times += [own for own, _ in pairs]
        ratio = statistics.median(other / own for own, other in pairs)
        peer.end(truth, seconds=statistics.median(other for _, other in pairs), times_the_first=ratio)
    first.end(truth, seconds=statistics.median(own_times or [first.time()]))


def main():
    peers = ["stock", "stock-bf16", "openvino", "openvino-f32", "compile-bf16"]
    ours = ["sdgraph-full", "sdgraph-bf16", "sdgraph-pipeline"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckpt")
    parser.add_argument("work", choices=["step", "vae"])
    parser.add_argument("--config", default="configs/stable-diffusion/v2-inference-v.yaml")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--first", default="sdgraph-mixed")
    parser.add_argument("--peers", nargs="*", default=peers + ours, help="see CONTENDERS in contenders.py")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("SDGRAPH_CACHE_DIR", cache)
        compare(parser.parse_args())


if __name__ == "__main__":
    main()
