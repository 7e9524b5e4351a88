"""diffusers has FLUX 3 and MiniMax H3 only as modular pipelines. These classes give them the interface of its others.

That interface is a constructor that takes the networks, a call with named keywords, and a `progress_bar` method.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import diffusers
from torch import nn

_AUDIO_SHIFT = 3.0


def _report_steps(blocks: Any, pipeline: Any) -> None:
    """Have the denoising loop, wherever it is among the blocks, use the pipeline's progress bar."""
    if hasattr(blocks, "progress_bar"):
        blocks.progress_bar = lambda *args, **kwargs: pipeline.progress_bar(*args, **kwargs)
    for block in blocks.sub_blocks.values():
        _report_steps(block, pipeline)


class Flux3Pipeline(diffusers.Flux3ModularPipeline):
    def __init__(self, transformer: Any, text_encoder: Any, processor: Any, vae: Any, scheduler: Any) -> None:
        blocks = diffusers.Flux3DistilledAutoBlocks() if transformer.config.flow_map else diffusers.Flux3AutoBlocks()
        blocks.sub_blocks.pop("prompt_upsampler")  # a second language model, which would rewrite the prompt
        super().__init__(blocks)
        _report_steps(self._blocks, self)
        self.update_components(
            transformer=transformer, text_encoder=text_encoder, tokenizer=processor, vae=vae, scheduler=scheduler
        )

    def __call__(
        self,
        prompt: list[str],
        image: Any = None,
        negative_prompt: list[str] | None = None,
        height: int = 1024,
        width: int = 1024,
        num_inference_steps: int = 50,
        sigmas: list[float] | None = None,
        guidance_scale: float = 3.5,
        **others: Any,
    ) -> Any:
        if not self.transformer.config.flow_map:
            self.guider.guidance_scale = guidance_scale
            others["negative_prompt"] = negative_prompt and negative_prompt[0]
        others |= {"height": height, "width": width, "num_inference_steps": num_inference_steps, "sigmas": sigmas}
        return SimpleNamespace(images=super().__call__(prompt=prompt[0], image=image, output="images", **others))


class Flux3DistilledPipeline(Flux3Pipeline):
    """Its transformer is told where each step ends, and predicts the whole step. So only Euler's update suits it."""

    takes_samplers = False


class MiniMaxH3Pipeline(diffusers.MiniMaxH3ModularPipeline):
    min_duration = 0.0  # diffusers asks for 5 seconds, and ComfyUI allows any length

    def __init__(
        self, transformer: Any, text_encoder: Any, processor: Any, vae: Any, audio_vae: Any, scheduler: Any
    ) -> None:
        super().__init__(diffusers.MiniMaxH3Blocks())
        _report_steps(self._blocks, self)
        if isinstance(text_encoder.model.language_model.norm, nn.Identity):
            # The file ends with the layer that H3 reads. diffusers refuses that, for fear of the final norm.
            text_encoder.config.text_config.num_hidden_layers += 1
        self.update_components(
            transformer=transformer,
            text_encoder=text_encoder,
            processor=processor,
            tokenizer=processor.tokenizer,
            vae=vae,
            audio_vae=audio_vae,
            scheduler=diffusers.MiniMaxH3Scheduler(scheduler.config.shift),
            audio_scheduler=diffusers.MiniMaxH3Scheduler(_AUDIO_SHIFT),
        )

    def __call__(
        self,
        prompt: list[str],
        generator: list[Any],
        image: Any = None,
        height: int = 480,
        width: int = 864,
        num_frames: int = 124,
        num_inference_steps: int = 20,
        **others: Any,
    ) -> Any:
        others |= {"height": height, "width": width, "num_frames": num_frames, "generator": generator[0]}
        others["num_inference_steps"] = num_inference_steps + 1  # its scheduler counts the noise levels, with the last
        return SimpleNamespace(audio=super().__call__(prompt=prompt[0], image=image, output="audio", **others))
