"""Stands in for the server's workers: it paints each picture in a colour that is its seed."""

import math
import os
import threading
import time
from unittest import mock

from PIL import Image

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelInfo
from sdgraph.formats.locate import locate
from sdgraph.workers.supervisor import CancelledError


def seed_of(picture):
    return int.from_bytes(bytes(picture.convert("RGB").getpixel((0, 0))), "big")


class Studio:
    """Call it as CardWorker. While `open` is clear, every render stays at its first step."""

    def __init__(self):
        self.open, self.requests, self.painters, self.broken = threading.Event(), [], [], set()
        self.fallbacks, self.warnings, self.activity = [], [], ""
        self.allowance = math.inf  # how many more batches may end
        self.step_total = None  # the number of steps to report, if not the request's
        self.previews = {0: Image.new("RGB", (8, 8), "orange")}
        self.open.set()

    def __call__(self, card, options, supervision, report_folder):
        self.painters.append(Painter(self, card.name, options))
        return self.painters[-1]


class Painter:
    pid = None

    @property
    def previews(self):
        return self.studio.previews

    @property
    def activity(self):
        return self.studio.activity

    def __init__(self, studio, device, options):
        self.studio, self.device, self.options, self.cancelled = studio, device, options, False

    def start(self):
        demo = locate(None, None)
        return ModelInfo.of(demo.spec, locate(self.options.ckpt, None).path, self.options)

    def render(self, request, progress=None):
        self.cancelled = False
        self.studio.requests.append(request)
        while not (self.studio.open.is_set() and self.studio.allowance):
            time.sleep(0.01)
            if progress:
                progress(1, self.studio.step_total or request.settings.steps)
            if self.cancelled:
                raise CancelledError("cancelled")
        if self.device in self.studio.broken:
            raise SdgraphError("the card is broken; see /var/log/card/errors.log\n  report: /tmp/report.md")
        if any(item.prompt == "poison" for item in request.items):
            raise InputError("a bad prompt")
        colours = [tuple((item.seed % 2**24).to_bytes(3, "big")) for item in request.items]
        pictures = [Image.new("RGB", request.settings.final_size(8), colour) for colour in colours]
        add_ons = (self.options.refiner, *self.options.controlnets)
        for picture in pictures:
            notes_of(picture).warnings = self.studio.warnings
            notes_of(picture).loaded = dict.fromkeys(filter(None, add_ons), "0123456789")
        self.studio.allowance -= 1
        return pictures

    def cancel(self):
        self.cancelled = True

    def report(self):
        return {"device": self.device, "stages": [], "fallbacks": self.studio.fallbacks, "restarts": []}

    def close(self):
        self.cancelled = True


if __name__ == "__main__":
    from sdgraph.cli.main import main

    studio = Studio()
    studio.allowance = float(os.environ.get("PAINTER_ALLOWANCE", "inf"))
    with mock.patch("sdgraph.serve.model_worker.CardWorker", studio):
        main()
