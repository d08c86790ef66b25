"""Tiny models and generated files, shared by the tests."""

import csv
import io
import logging
from functools import cache
from itertools import product

import av
import cv2
import numpy as np
import pytest
import torch

from fastk.batching.feature_cache import FeatureCache
from fastk.batching.loader import BatchLoader
from fastk.config.loading import list_shipped_configs, load_config
from fastk.data.captioners import PixelCaptioner
from fastk.data.captioners.pixels import PROBE_SIZE
from fastk.data.file_cropper import FileCropper
from fastk.engine.runner import FASRunner
from fastk.engine.steps import Trainer
from fastk.engine.steps.training_data import TrainingData
from fastk.models.fas_model import FASModel
from fastk.registry import CAPTIONERS
from fastk.structures import Batch

TINY_CLIP = dict(
    embed_dim=24,
    vision_cfg=dict(image_size=32, patch_size=8, width=48, head_width=16, layers=3),
    text_cfg=dict(width=32, heads=2, layers=2),
)
TINY_STREAM_ARCHITECTURES = {
    "SharedStreams": dict(patch_size=8, embed_dim=48, num_heads=3, depth=2),
    "SeparateStreams": dict(growth_rate=8, block_config=[2, 2, 2, 2]),
}
TINY_MODEL = {
    "model.backbone.pretrained": None,
    "model.backbone.architecture": TINY_CLIP,
    "model.head.modality.width": 16,
}
TINY = TINY_MODEL | {
    "device": "cpu",
    "captioner": dict(type="BrightnessCaptioner"),
    "protocol.crop.detector.type": "WholeImage",
    "train_cfg.batch_size": 8,
    "train_cfg.optimizer.lr": 1e-3,
    "train_cfg.stages.main.steps": 6,
    "train_cfg.val_interval": 2,
    "train_cfg.log_interval": 2,
}
CCPE_CONFIG, FROZEN_CCPE_CONFIG = "ccpe/ocim_leave_o", "ccpe/demo"
METHODS = [name for name in list_shipped_configs() if name.endswith("/ocim_leave_o")]
COMPONENT_CONFIGS = [
    *METHODS,
    FROZEN_CCPE_CONFIG,
    "ssdg/mixstyle",
    "ssdg/dropblock",
    "mixed/ccpe_adapters",
    "mixed/clip_v_fas_aug",
]


def get_tiny_fused_overrides(model):
    """Returns overrides that shrink a `model` config that combines CLIP and MiniFASNet."""
    is_pooled = model.backbone.type == "PooledBlocks"
    clip_key = "model.backbone.source" if is_pooled else "model.backbone"
    changes = {f"{clip_key}.architecture": TINY_CLIP, f"{clip_key}.pretrained": None}
    changes |= {f"model.branches.{name}.backbone.pretrained": None for name in ("near", "far")}
    # Drawn scenes are small patches on black, which is a flat overlay around a low-resolution face.
    changes |= {"protocol.crop.remove_overlays": False, "limits.low_resolution": None}
    changes |= {"limits.too_close": 1.6}
    if is_pooled:  # a prior with random weights would only add noise
        changes |= {"model.backbone.blocks": [1, 2], "model.head.bound": 1e-3}
    return changes


@cache
def get_tiny_backbone_overrides(name):
    """Returns overrides that shrink the backbone of the config `name`, with random weights."""
    config = load_config(name)
    backbone = config.model.backbone
    if config.model.get("branches"):
        return get_tiny_fused_overrides(config.model)
    if backbone.type in TINY_STREAM_ARCHITECTURES:
        return {
            "model.backbone.input_size": 32,
            "model.backbone.source.pretrained": None,
            "model.backbone.source.architecture": TINY_STREAM_ARCHITECTURES[backbone.type],
        }
    stages = config.train_cfg.stages.values()
    patterns = [pattern for stage in stages for pattern in stage.trainable]
    depth = 12 if any("blocks" in pattern for pattern in patterns) else 3
    if backbone.type == "OpenClipViT":
        sizes = {key: TINY_CLIP[key] | {"layers": 12} for key in ("vision_cfg", "text_cfg")}
        changes = dict(architecture=TINY_CLIP | (sizes if depth == 12 else {}))
    elif backbone.type in ("MiniFASNet", "TransformersModel"):
        changes = {}
    elif backbone.type == "CDCN":
        widths = [[8] * len(block) for block in backbone.block_widths]
        changes = dict(input_size=32, stem_width=8, block_widths=widths)
    elif backbone.type != "TimmModel":
        changes = dict(input_size=32)
    elif backbone.name.startswith("vit"):
        sizes = dict(patch_size=8, embed_dim=48, num_heads=3, depth=depth, init_values=1.0)
        changes = dict(input_size=32, architecture=sizes)
    elif backbone.name.startswith("densenet"):
        changes = dict(input_size=32, architecture=dict(growth_rate=8, block_config=[2, 2, 1, 1]))
    elif backbone.name.startswith("resnet"):
        sizes = backbone.get("architecture", {}) | dict(channels=[8, 8, 16, 16])
        changes = dict(input_size=64, architecture=sizes)
    else:
        changes = dict(input_size=32)
    changes["pretrained"] = None
    overrides = {f"model.backbone.{key}": value for key, value in changes.items()}
    if backbone.type == "CDCN":
        overrides["model.head.widths"] = [16] * len(config.model.head.widths)
    if "fwt" in config.model.adapters:  # the default noise exceeds a random network's signal
        overrides |= {"model.adapters.fwt.gamma": 0.03, "model.adapters.fwt.beta": 0.03}
    for name in {"simclr", "projected"} & config.model.losses.keys():
        overrides[f"model.losses.{name}.hidden"] = 32
    return overrides


@cache
def get_tiny_overrides(name):
    """Returns overrides that shrink the model and the schedule of the shipped config `name`."""
    config = load_config(name)
    if config.model.head.type == "CGM" and config.model.backbone.type == "OpenClipViT":
        return TINY
    steps = {f"train_cfg.stages.{stage}.steps": 2 for stage in config.train_cfg.stages}
    steps |= {f"train_cfg.stages.{stage}.epochs": None for stage in config.train_cfg.stages}
    training = {key: value for key, value in TINY.items() if key not in TINY_MODEL}
    return get_tiny_backbone_overrides(name) | steps | training | {"train_cfg.accumulate": 1}


@CAPTIONERS.register_module()
class BrightnessCaptioner(PixelCaptioner):
    """Captions an image with its mean pixel value, and counts the images."""

    described = 0

    def __init__(self, style="a face"):
        super().__init__(style, batch_size=4)
        self.style = style

    def describe(self, images):
        BrightnessCaptioner.described += sum(len(image) != PROBE_SIZE for image in images)
        captions = []
        for image in images:
            padding = "very " * (int(image.sum()) % 3)  # varies the number of tokens
            captions.append(f"{self.style} {padding}of {int(image.mean())}")
        return captions


def create_cropper(size, detector, **crop_settings):
    config = {"protocol": {"crop": {"detector": detector, **crop_settings}}}
    return FileCropper.from_config(config, size)


def format_cfg_options(overrides):
    return ["--cfg-options", *(f"{key}={value}" for key, value in overrides.items())]


def build_tiny_model(overrides=None, seed=0, config=CCPE_CONFIG):
    torch.manual_seed(seed)
    options = get_tiny_overrides(config) | (overrides or {})
    return FASModel(**load_config(config, options).model)


def build_tiny_batch(model, views=1):
    sentences = ["a man", "a photo of a held phone", "a face", "mask"]
    size = model.backbone.input_size
    return Batch(
        torch.rand(views, 4, 3, size, size),
        captions=model.text_encoder.tokenize(sentences) if model.prompts else None,
        labels=torch.tensor([0, 1, 1, 0]),
        view_labels=torch.tensor([[0, 1, 1, 0]] * views),
        domains=torch.tensor([0, 0, 1, 1]),
        step=torch.tensor(100),
        progress=torch.tensor(0.1),
        unlabeled=Batch(torch.rand(views, 4, 3, size, size))
        if "unlabeled" in model.reads
        else None,
    )


def build_tiny_runner(data, work_dir, overrides=None, config=CCPE_CONFIG):
    """Returns a runner on `data`, a directory or a manifest, with camera `c` as the target."""
    dataset = dict(type="folder" if data.is_dir() else "manifest", root=str(data))
    options = (
        get_tiny_overrides(config)
        | {"work_dir": str(work_dir), "protocol.target": "c"}
        | (overrides or {})
    )
    return FASRunner.from_cfg(load_config(config, options, dataset=dataset))


def build_trainer(captures, name, config, overrides=None):
    runner = build_tiny_runner(captures, name, overrides, config)
    experiment = runner.experiment
    data = TrainingData(
        runner.data["train"], FeatureCache(runner.model), experiment.views, experiment.domains
    )
    runner.model.train()
    return Trainer(data, experiment.stages[-1], range(50), 0, logging.getLogger("test"))


def build_loader(prepared, cache):
    return BatchLoader(prepared.crops, prepared.captions, cache)


def draw_image(live, random, size=32):
    """Returns RGB noise [size, size, 3], with a red offset if `live` and otherwise a blue one."""
    image = random.integers(40, 160, (size, size, 3))
    image[..., 0 if live else 2] += 70
    return image.astype(np.uint8)


def write_image(path, rgb):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imencode(path.suffix.lower(), rgb[..., ::-1])[1].tofile(path)
    return path


def write_captures(root):
    """Writes three cameras with four subjects each, and two images per subject and class."""
    rng = np.random.default_rng(0)
    for camera, subject, live, index in product("abc", range(4), (True, False), range(2)):
        directory = root / camera / ("live" if live else "spoof") / f"{camera}{subject}"
        write_image(directory / f"{index}.png", draw_image(live, rng))
    return root


def write_video(path, frames, codec="mjpeg", rotation=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=25)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"mjpeg": "yuvj420p", "prores": "yuv422p10le"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def touch_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def approximate_metrics(metrics):
    """Adds a tolerance to ECE, which unlike the rates depends on a score's rounding error."""
    return metrics | {"ece": pytest.approx(metrics["ece"], abs=1e-6)}
