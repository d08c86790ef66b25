"""External models: ONNX files and released checkpoints; and a model on another protocol."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastk as package
from fastk.config.loading import load_config
from fastk.errors import UserError
from fastk.models.clip import load_clip
from support.ocim_trees import write_videos
from support.scenes import draw_scene, parse_predictions, train_run
from support.training import (
    TINY_CLIP,
    build_tiny_runner,
    format_cfg_options,
    get_tiny_overrides,
    write_image,
)

BACKBONE = dict(type="OnnxModel", pretrained="external.onnx", input_size=24, channels="bgr")
BACKBONE |= dict(pixel_range=255, mean=[100, 110, 120], std=[50, 60, 70], width=3)
BACKBONE |= dict(crop=dict(scale=1.5, square="reflect", antialias=False))
HEAD = dict(type="OutputHead", live=2, outputs="logits")


class ExternalNetwork(nn.Module):
    """Its last class, red, means live. The linear layer makes it depend on pixel positions."""

    def __init__(self, layout, outputs):
        super().__init__()
        self.layout = layout
        self.outputs = outputs
        self.linear = nn.Linear(3 * 24 * 24, 3)

    def forward(self, x):
        x = x.movedim(-1, 1) if self.layout == "nhwc" else x
        logits = 4 * x.mean(dim=(2, 3)) + 0.3 * self.linear(x.flatten(1))
        return logits.softmax(dim=1) if self.outputs == "probabilities" else logits


def write_onnx_config(layout="nchw", outputs="logits", head=HEAD, **changes):
    torch.manual_seed(0)
    example = torch.zeros((1, 24, 24, 3) if layout == "nhwc" else (1, 3, 24, 24))
    torch.onnx.export(
        ExternalNetwork(layout, outputs).eval(), (example,), "external.onnx", input_names=["x"]
    )
    backbone = {
        k: v for k, v in (BACKBONE | dict(layout=layout) | changes).items() if v is not None
    }
    Path("external.py").write_text(
        '_base_ = "fastk::_base_/untrained.py"\n'
        f"model = dict(backbone={backbone}, head={head | dict(outputs=outputs)})\n"
        'protocol = dict(crop=dict(detector=dict(type="Patches")))\n'
    )
    return "external.py"


@pytest.mark.parametrize(("layout", "outputs"), [("nchw", "logits"), ("nhwc", "probabilities")])
def test_onnx_scores_match_reference_preprocessing(fastk, layout, outputs):
    config = write_onnx_config(layout, outputs)
    expected = []
    session = onnxruntime.InferenceSession("external.onnx")
    for i, (left, top, side) in enumerate([(50, 30, 40), (2, 4, 60), (110, 50, 44)]):
        bgr = cv2.imread(
            str(write_image(Path(f"in/{i}.png"), draw_scene((i != 1, left, top, side))))
        )
        padded = np.pad(bgr, ((50, 50), (50, 50), (0, 0)), "reflect")
        margin = side // 4
        square = padded[50 + top - margin :, 50 + left - margin :][: 6 * margin, : 6 * margin]
        x = ((cv2.resize(square, (24, 24)) - [100, 110, 120]) / [50, 60, 70]).astype("f")[None]
        (y,) = session.run(None, {"x": x if layout == "nhwc" else x.transpose(0, 3, 1, 2)})[0]
        p = y if outputs == "probabilities" else np.exp(y) / np.exp(y).sum()
        expected.append(np.log(p[2] / (p[0] + p[1])))
    rows = parse_predictions(fastk("predict", config, "in", "--json"))
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-4)
    assert [row["label"] for row in rows] == ["live", "spoof", "live"]


def test_onnx_config_supports_test_stress_train_and_adapt(fastk, captures):
    config = write_onnx_config()
    tested = json.loads(fastk("test", config, "--data", captures / "c", "--json").out)
    assert (tested["auc"], tested["threshold"]) == (1, 0)
    assert "blur" in fastk("stress", config, "--data", captures / "c").out
    assert fastk("adapt", config, "--data", captures / "c", "--work-dir", "adapted").code == 0
    run = package.train(config, captures, work_dir="run", overrides={"protocol.target": "c"})
    before = package.load(config).evaluate(captures / "c").scores
    for file in Path().glob("external.*"):
        file.unlink()
    assert package.load("run").evaluate().scores == pytest.approx(before, abs=1e-4)
    assert run.threshold == run.results["validation"]["threshold"] != 0
    assert package.load("adapted").evaluate(captures / "a").metrics["auc"] == 1
    result = fastk("export", "run", "--out", "export")
    assert result.code == 2
    assert "only runs in ONNX Runtime" in result.err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            (dict.fromkeys([name]), f"the option '{name}'")
            for name in ("crop", "channels", "pixel_range")
        ),
        (dict(crop={}), "expected a `scale`"),
        (dict(input_size=32), "images of 32 pixels"),
        (dict(width=2), "outputs 3 values"),
        (dict(pretrained="external.py"), "cannot be read as an ONNX file"),
        (dict(head=dict(type="OutputHead")), "the option 'live'"),
        (dict(head=HEAD | dict(live=3)), "from 0 to 2"),
    ],
)
def test_onnx_config_requires_valid_preprocessing_options(changes, message):
    with pytest.raises(UserError, match=message):
        package.Predictor(write_onnx_config(**changes))


def save_checkpoint(state):
    """Saves `state` as both releases do, with metrics as NumPy numbers."""
    extra = {
        "epoch": 3,
        "valid_arg": [np.float64(0.1), np.float32(2)],
        "threshold": np.float64(0.4),
    }
    torch.save({"state_dict": state, **extra}, "best.pth.tar")


def load_model(config, **extra):
    options = {k: v for k, v in get_tiny_overrides(config).items() if k.startswith("model.")}
    return package.load(config, options | {"load_from": "best.pth.tar"} | extra).model


def normalize_images(images):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (images - mean) / std


def add_reference_head(state, features):
    """Adds the head's tensors to `state`, and returns its logits."""
    first, last = nn.Linear(48, 512), nn.Linear(512, 2)
    for prefix in ("embedder.bottleneck_layer_fc.", "embedder.bottleneck_layer.0."):
        state |= first.state_dict(prefix=prefix)
    state |= last.state_dict(prefix="classifier.classifier_layer.")
    f = first(features).relu()
    f = f / (f.norm(dim=1, keepdim=True) ** 0.5 * 2**0.5)
    return f @ (last.weight / last.weight.norm(dim=0)).T + last.bias


@pytest.mark.parametrize("method", ["flip_v", "flip_it", "flip_mcl"])
def test_flip_checkpoint_matches_reference_logits(method):
    config = f"{method}/ocim_leave_o"
    images = torch.rand(3, 3, 32, 32)
    clip = load_clip("ViT-B-16-quickgelu", None, TINY_CLIP)[0].eval()  # it has OpenAI's names
    for parameter in clip.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    if method == "flip_v":
        state = clip.visual.state_dict(prefix="backbone.vit.")
        clip.visual.proj = None
        expected = add_reference_head(state, clip.visual(normalize_images(images)))
    else:
        state = clip.state_dict(prefix="model.")
        prompt = load_config(config).model.prompts.classes
        texts = [clip.encode_text(open_clip.tokenize(prompt[k])).mean(0) for k in ("spoof", "live")]
        cosines = (
            clip.encode_image(normalize_images(images), True) @ F.normalize(torch.stack(texts)).T
        )
        expected = clip.logit_scale.exp() * cosines
    if method == "flip_mcl":
        projector_layer = nn.Linear(32, 256)
        state |= projector_layer.state_dict(prefix="image_mlp.layer3.")
    save_checkpoint(state)
    model = load_model(config)
    assert_close(model(images), expected, atol=1e-4, rtol=1e-4)
    if method == "flip_mcl":
        assert model.losses["simclr"].projector[-1].weight.equal(projector_layer.weight)
    with pytest.raises(UserError, match="does not fit this config"):
        load_model("vit/ocim_leave_o")


def test_vitaf_checkpoint_matches_reference_logits(captures):
    sizes = dict(patch_size=8, embed_dim=48, num_heads=3, depth=3)
    images = torch.rand(3, 3, 32, 32)
    vit = timm.create_model("vit_base_patch16_224", img_size=32, **sizes).eval()
    x = vit._pos_embed(vit.patch_embed(normalize_images(images)))
    for block in vit.blocks:
        block.gamma, block.beta = (nn.Parameter(torch.rand(1, 1, 48)) for _ in range(2))
        for site, branch, norm in ((1, block.attn, block.norm1), (2, block.mlp, block.norm2)):
            h = branch(norm(x))
            for number in (1, 2):
                down, up = nn.Linear(48, 64), nn.Linear(64, 48)
                adapter = nn.ModuleDict(dict(down_project=down, up_project=up))
                block.add_module(f"adapt{site}{number}", adapter)
                x = x + h + up(F.gelu(down(h)))
    state = vit.state_dict(prefix="backbone.vit.")
    expected = add_reference_head(state, vit.norm(x)[:, 0])
    save_checkpoint(state)
    overrides = {"model.backbone.architecture": sizes}
    assert_close(load_model("vitaf/released", **overrides)(images), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="needs the config vitaf/released"):
        load_model("vitaf/ocim_leave_o", **overrides)
    runner = build_tiny_runner(
        captures, "run", overrides | {"load_from": "best.pth.tar"}, "vitaf/released"
    )
    assert_close(runner.model.eval()(images), expected, atol=1e-4, rtol=1e-4)
    assert any("cannot tell what data" in note for note in runner.notes)


def test_loading_checkpoint_executes_no_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    save_checkpoint({"a": Payload()})
    with pytest.raises(UserError, match="contains code"):
        load_model("flip_v/ocim_leave_o")
    assert not Path("executed").exists()
    with pytest.raises(UserError, match="needs training"):
        package.Predictor("flip_v/ocim_leave_o")


def test_evaluation_on_another_protocol_reports_training_overlap(fastk, captures):
    write_videos(Path("data"))
    options = get_tiny_overrides("clip_v/ocim_leave_o") | {"protocol.validation": 0.3}
    result = fastk(
        "train", "clip_v/ocim_leave_o", "--work-dir", "run", *format_cfg_options(options)
    )
    assert result.code == 0

    def evaluate_on_protocol(model, *arguments):
        result = fastk("test", model, "--json", "--protocol", *arguments)
        assert result.code == 0, result.err
        metrics = json.loads(result.out)
        return metrics, " ".join(metrics["notes"])

    actual, notes = evaluate_on_protocol("run", "ocim_leave_m")
    assert actual["data"] == "msu"
    assert "were trained on" in notes
    assert "not new to it" in notes
    (oulu,) = (path for path in Path("data").iterdir() if "oulu" in path.name.lower())
    shutil.copytree(oulu, Path("only", oulu.name))
    actual, notes = evaluate_on_protocol("run", "ocim_mi_to_o", "--data-root", "only")
    expected = package.load("run").results["targets"]["oulu"]["source_selected"]
    assert all(actual[key] == expected[key] for key in ("hter", "auc", "samples", "threshold"))
    assert "on none of these files" in notes

    custom_run = train_run(captures, "custom")
    fold = "own_leave_domain", "--data", captures
    assert "protocol.target=VALUE" in fastk("test", custom_run, "--protocol", *fold).err
    _, notes = evaluate_on_protocol(custom_run, *fold, "--cfg-options", "protocol.target=a")
    assert "were trained on" in notes
    _, notes = evaluate_on_protocol(custom_run, *fold, "--cfg-options", "protocol.target=c")
    assert "none of these" in notes
