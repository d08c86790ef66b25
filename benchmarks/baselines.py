"""Baselines for speed.py and table.py: the same models, trained by a minimal PyTorch script.

python benchmarks/baselines.py CONFIG MANIFEST OVERRIDES_AS_JSON    # one whole run
"""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from tempfile import TemporaryFile

import numpy as np
import torch
from mmengine.config import Config
from PIL import Image

from fastk.common.device import get_inference_batch_size
from fastk.config.loading import load_config
from fastk.data.views import to_float
from fastk.engine.experiment import Experiment
from fastk.profiling.complexity import disable_token_skipping
from fastk.profiling.latency import CAPTION, DOMAIN_COUNT, measure_seconds_per_call
from fastk.structures import Batch, Sample


class ScriptBaseline:
    """By default fp32 and eager, with 77 tokens, no cache, and PNGs decoded in the main process.

    With `optimized`, it uses bf16, `torch.compile(mode="reduce-overhead")` and a fused optimizer.
    With that or `resident`, the images are already on the device, as with an ideal data loader.
    """

    def __init__(self, config: Config, optimized: bool = False, resident: bool = False) -> None:
        self.experiment = experiment = Experiment(config.to_dict(), pretrained=False)
        self.device = experiment.device
        self.views = experiment.views
        self.optimized = optimized
        self.resident = resident or optimized
        self.model = disable_token_skipping(experiment.model).to(self.device)
        domain_count = DOMAIN_COUNT + 1 if config.protocol.shots else DOMAIN_COUNT
        self.batch_size = experiment.stages[-1].get_batch_size(domain_count)
        self.samples = experiment.partition.splits["train"]
        options = dict(config.train_cfg.optimizer, fused=optimized or None)
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = getattr(torch.optim, options.pop("type"))(parameters, **options)
        self.autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=optimized)
        self.generator = np.random.default_rng(0)
        torch.compiler.reset()

    def _compile_function(
        self, function: Callable[[Batch], torch.Tensor]
    ) -> Callable[..., torch.Tensor]:
        return torch.compile(function, mode="reduce-overhead") if self.optimized else function

    def _decode_images(self, samples: Sequence[Sample]) -> torch.Tensor:
        size = (self.model.backbone.input_size,) * 2
        images = [Image.open(sample.path).convert("RGB").resize(size) for sample in samples]
        pixels = np.stack(images)
        return torch.from_numpy(pixels).to(self.device)

    def _create_batch_generator(self, batch_size: int, augment: bool) -> Callable[[], Batch]:
        def sample_images() -> torch.Tensor:
            return self._decode_images(self.generator.choice(np.array(self.samples), batch_size))

        indices = torch.arange(batch_size, device=self.device)
        size = self.model.backbone.input_size
        resident_images = torch.randint(256, (batch_size, size, size, 3), device=self.device).byte()
        batch = Batch(
            resident_images,
            labels=indices % 2,
            domains=indices // 2 % DOMAIN_COUNT,
            step=indices[1],
        )
        # Each image's label and attack.
        targets = torch.stack([indices % 2, 1 - indices % 2], dim=1)
        view_labels = targets[:, 0].expand(len(self.views.pipelines), -1)
        batch = replace(batch, view_labels=view_labels, progress=indices[1] / 2)
        if "captions" in self.model.reads:
            tokens = self.model.text_encoder.tokenize([CAPTION] * batch_size)
            batch = replace(batch, captions=tokens.to(self.device))

        def create_batch() -> Batch:
            images = to_float(resident_images if self.resident else sample_images())
            views = self.views(images, targets)[0] if augment else images[None]
            return replace(batch, images=views)

        return create_batch

    def _create_step(self) -> Callable[[], None]:
        model = self.model
        create_batch = self._create_batch_generator(self.batch_size, augment=True)
        compute_loss = self._compile_function(
            lambda batch: sum(model.loss(model(batch), batch).values())
        )

        def run_step() -> None:
            self.optimizer.zero_grad()
            batch = create_batch()
            with self.autocast:
                loss = compute_loss(batch)
            loss.backward()
            self.optimizer.step()

        return run_step

    def _create_inference(self, batch_size: int) -> Callable[[], torch.Tensor]:
        create_batch = self._create_batch_generator(batch_size, augment=False)
        compute_logits = self._compile_function(lambda batch: self.model(batch).logits)

        def run_inference() -> torch.Tensor:
            with torch.no_grad(), self.autocast:
                return compute_logits(create_batch())

        return run_inference

    def measure_step_seconds(self) -> float:
        self.model.train()
        return measure_seconds_per_call(self._create_step(), self.device)

    def measure_images_per_second(self, batch_size: int = 256) -> float:
        self.model.eval()
        seconds = measure_seconds_per_call(self._create_inference(batch_size), self.device)
        return batch_size / seconds

    def run_schedule(self) -> None:
        """Runs the config's steps and evaluations, and saves the weights. It reads no image."""
        (stage,) = self.experiment.stages
        splits = self.experiment.partition.splits
        frame_count = self.experiment.config["protocol"]["test_frames"]["count"]
        image_count = frame_count * (len(splits["validation"]) + len(splits["target"]))
        batch_size = get_inference_batch_size(self.device, through_backbone=True)
        run_step, run_inference = self._create_step(), self._create_inference(batch_size)
        for step in range(1, stage.steps + 1):
            run_step()
            if step % stage.val_interval == 0:
                self.model.eval()
                for _ in range(ceil(image_count / batch_size)):
                    run_inference().cpu()
                self.model.train()
        with TemporaryFile() as file:
            torch.save(self.model.state_dict(), file)


def main() -> None:
    name, manifest, overrides = sys.argv[1:]
    config = load_config(name, json.loads(overrides), dataset=dict(type="manifest", root=manifest))
    ScriptBaseline(config, optimized=torch.cuda.is_available(), resident=True).run_schedule()


if __name__ == "__main__":
    main()
