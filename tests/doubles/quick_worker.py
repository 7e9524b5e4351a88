"""A real worker process around a pipeline that needs no torch: it paints each picture in the colour of its seed."""

import os
import signal
import time

from PIL import Image

from sdgraph.api.options import ModelInfo
from sdgraph.formats.locate import locate
from sdgraph.reporting import events
from sdgraph.workers import process, worker


class Layer:
    def forward(self):
        time.sleep(0.002)


class QuickWorker(worker._Worker):
    def load(self, options, banned, *_):
        self._banned, demo = banned, locate(None, None)
        self._send(events.DeviceOpened(options.device))
        return ModelInfo.of(demo.spec, demo.path, options)

    def render(self, request):
        self._send(events.StageEntered("unet_step"))
        if request.items[0].prompt == "crash in the capture" and not self._banned:
            self._send(events.CaptureStarted("unet_step", "", "fx", "eager"))
            os.kill(os.getpid(), signal.SIGKILL)
        if request.items[0].prompt == "hang in every capture":
            self._send(events.CaptureStarted("unet_step", "", "fx", "eager"))
            signal.pause()
        for done in range(request.settings.steps):
            self._pass_on(events.StepsDone(done, request.settings.steps))
            Layer().forward()
            while done == 1 and request.items[0].prompt == "never end the second step":
                Layer().forward()
        return [Image.new("I", (1, 1), item.seed) for item in request.items]


def install(monkeypatch):
    monkeypatch.setattr(process, "_BOOT", process._BOOT.replace("sdgraph.workers.worker", __name__))


def main():
    worker._Worker = QuickWorker
    worker.main()
