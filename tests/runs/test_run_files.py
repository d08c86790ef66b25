"""A run as one file, on disk and on a mock of the Hub."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load as load_tensors
from safetensors.torch import save as save_tensors

from fastk import Predictor, load
from fastk.errors import UserError
from fastk.models.weights import list_public_sources
from fastk.runs.weight_references import find_references
from support.hub import serve_hub
from support.paths import TESTS_DIRECTORY
from support.scenes import VIT_CONFIG, train_run
from support.training import get_tiny_backbone_overrides

PUBLIC_REPOSITORY = "owner/encoder"


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with serve_hub(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def run(scene_export):
    return scene_export.with_name("run")


@pytest.fixture
def tuned_run(hub, captures):
    """A run that trained one block of the float16 weights in PUBLIC_REPOSITORY."""
    sizes = get_tiny_backbone_overrides(VIT_CONFIG)["model.backbone.architecture"]
    torch.manual_seed(0)
    encoder = timm.create_model("vit_base_patch16_224", img_size=32, num_classes=0, **sizes)
    weights = save_tensors(encoder.half().state_dict())
    hub.add_commit(PUBLIC_REPOSITORY, {"model.safetensors": weights})
    overrides = {
        "model.backbone.pretrained": PUBLIC_REPOSITORY,
        "train_cfg.stages.main.trainable": ["head", "backbone.blocks.2"],
    }
    return train_run(captures, "tuned", overrides)


def assert_same_model(actual, expected):
    actual, expected = load(actual), load(expected)
    torch.testing.assert_close(
        actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )
    assert actual.threshold == expected.threshold


def test_file_predicts_as_its_run(fastk, run, site):
    assert fastk("save", run, "--out", "door.fastk").code == 0
    assert [path.name for path in Path().iterdir()] == ["door.fastk"]
    predictor = pickle.loads(pickle.dumps(Predictor("door.fastk", bpcer=0.5)))
    actual, expected = predictor(site), Predictor(run, bpcer=0.5)(site)
    assert [(item.score, item.threshold) for item in actual] == [
        (item.score, item.threshold) for item in expected
    ]
    assert actual[0].model == "door"
    assert load("door.fastk").results["targets"] == load(run).results["targets"]
    assert fastk("test", "door.fastk").out == fastk("test", run).out


@pytest.mark.parametrize("name", ["format_1/taught", "format_1/adapted", "format_2/sweep_run"])
def test_stored_run_can_be_saved(name):
    source = TESTS_DIRECTORY / "stored" / name
    assert_same_model(load(source).save("a.fastk").path, source)


def test_file_holds_no_log_and_its_scores_name_nobody(run):
    with ZipFile(load(run).save("a.fastk").path) as archive:
        assert {Path(name).suffix for name in archive.namelist()} == {
            ".json",
            ".csv",
            ".safetensors",
        }
        scores = archive.read("scores/target.csv").decode()
    assert len(scores.splitlines()) == 17
    assert not any(text in scores for text in (".png", "c0"))


def test_unchanged_public_weights_are_pinned_and_not_copied(fastk, hub, tuned_run, tmp_path):
    (commit,) = hub.commits[PUBLIC_REPOSITORY]
    assert f"{PUBLIC_REPOSITORY}@{commit}" in fastk("save", tuned_run, "--out", "a.fastk").out
    with ZipFile("a.fastk") as archive:
        stored_keys = load_tensors(archive.read("model.safetensors")).keys()
    assert any(key.startswith("backbone.blocks.2.") for key in stored_keys)
    assert not any(
        key.startswith(("backbone.blocks.0.", "backbone.blocks.1.")) for key in stored_keys
    )

    hub.add_commit(PUBLIC_REPOSITORY, {"model.safetensors": b"a later version"})
    shutil.rmtree(tmp_path / "hub")
    assert_same_model("a.fastk", tuned_run)
    load("a.fastk").save("whole.fastk", self_contained=True)

    shutil.rmtree(tmp_path / "hub")
    hub.commits[PUBLIC_REPOSITORY][commit]["model.safetensors"] = b"other content"
    with pytest.raises(UserError, match="SHA-256 differs"):
        Predictor("a.fastk")

    shutil.rmtree(tmp_path / "hub")
    del hub.commits[PUBLIC_REPOSITORY]
    with pytest.raises(UserError, match=f"{PUBLIC_REPOSITORY} could not be downloaded"):
        Predictor("a.fastk")
    assert_same_model("whole.fastk", tuned_run)
    assert "its weights were copied" in fastk("save", tuned_run, "--out", "copied.fastk").out
    assert_same_model("copied.fastk", tuned_run)


def test_fused_projection_refers_to_its_three_parts_at_the_configured_revision(hub):
    torch.manual_seed(0)
    public = {name: torch.rand(4, 4) for name in ("query", "key", "value")}
    commit = hub.add_commit(PUBLIC_REPOSITORY, {"model.safetensors": save_tensors(public)})
    hub.add_commit(PUBLIC_REPOSITORY, {"model.safetensors": b"a later version"})
    state = {"qkv": torch.cat([*public.values()]), "trained": public["key"] + 1e-6}
    backbone = {"name": PUBLIC_REPOSITORY, "pretrained": True, "revision": commit}
    (reference,), _ = find_references(state, {"backbone": backbone})
    assert reference.tensors == {"qkv": {"keys": ["query", "key", "value"], "shape": [12, 4]}}


@pytest.mark.parametrize(
    ("name", "pretrained", "expected"),
    [
        ("ViT-B-16-quickgelu", "openai", ["timm/vit_base_patch16_clip_224.openai"]),
        (
            "ViT-B-32-quickgelu",
            "clip_vit_b32.safetensors",
            ["timm/vit_base_patch32_clip_224.openai"],
        ),
        ("resnet18.a1_in1k", True, ["timm/resnet18.a1_in1k"]),
        ("facebook/dinov2-small", True, ["facebook/dinov2-small"]),
        ("resnet18", "https://example.com/weights.pth", []),
        ("resnet18", "/weights/resnet.pth", []),
        ("resnet18", None, []),
    ],
)
def test_public_source_of_each_kind_of_weights(name, pretrained, expected):
    sources = list_public_sources({"backbone": {"name": name, "pretrained": pretrained}})
    assert [source.repository for source in sources] == expected


def test_pushed_run_is_private_and_loads_by_commit(fastk, hub, run, tuned_run):
    first = fastk("push", run, "me/door").out.split()[-1]
    assert hub.private_repositories == {"me/door"}
    assert b"hf://me/door" in hub.get_files("me/door")["README.md"]
    hub.add_commit("me/door", {"README.md": b"My own card"})
    load(tuned_run).push_to_hub("me/door")
    assert hub.get_files("me/door")["README.md"] == b"My own card"
    assert_same_model("hf://me/door", tuned_run)
    assert_same_model(first, run)
    assert fastk("test", first).out == fastk("test", run).out


def test_push_to_a_public_repository_needs_the_flag(fastk, hub, run):
    hub.add_commit("me/open", {"README.md": b"card"})
    result = fastk("push", run, "me/open")
    assert (result.code, "--public" in result.err) == (2, True)
    assert "run.fastk" not in hub.get_files("me/open")
    assert fastk("push", run, "me/open", "--public").code == 0
    assert "run.fastk" in hub.get_files("me/open")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["push", "RUN", "me/door"], "hf auth login"),
        (["push", "RUN", "door"], "expected OWNER/NAME"),
        (["test", "hf://me/absent"], "hf://me/absent could not be downloaded"),
        (["test", "hf://me/other"], "run.fastk"),
        (["test", "hf://me/damaged"], "is damaged"),
        (["save", "RUN", "--out", "."], "exists"),
    ],
)
def test_mistake_exits_with_status_2(fastk, hub, run, monkeypatch, arguments, message):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    hub.add_commit("me/other", {"README.md": b"card"})
    hub.add_commit("me/damaged", {"run.fastk": b"text"})
    result = fastk(*(run if argument == "RUN" else argument for argument in arguments))
    assert (result.code, message in result.err) == (2, True), result.err


def test_threshold_option_is_not_dropped_silently(run):
    with pytest.raises(UserError, match="keeps its own threshold"):
        load(run, threshold=3).save("a.fastk")


def test_damaged_file_is_refused_or_unchanged(run):
    content = load(run).save("a.fastk").path.read_bytes()
    expected, rng = load("a.fastk").results, np.random.default_rng(0)
    # The last kilobyte has the archive's index.
    offsets = [*rng.integers(len(content), size=20), *rng.integers(-700, 0, size=150)]
    variants = [content[:size] for size in (0, 10, len(content) // 2, -1)]
    for offset in offsets:
        variants.append(bytearray(content))
        variants[-1][offset] ^= int(rng.integers(1, 256))
    messages = []
    for index, variant in enumerate(variants):
        (file := Path(f"{index}.fastk")).write_bytes(variant)
        try:
            assert load(file).results == expected  # a timestamp, for example, changed
        except UserError as error:
            messages.append((file.name, str(error)))
    assert len(messages) > 50
    assert all(name in text and "fastk-run-" not in text for name, text in messages)


@pytest.mark.parametrize("name", ["../outside.json", "plugin.py", "model.pkl"])
def test_member_that_no_run_has_is_refused(run, name):
    with ZipFile(load(run).save("a.fastk").path, "a") as archive:
        archive.writestr(name, "")
    with pytest.raises(UserError, match="which no run has"):
        load("a.fastk")


@pytest.mark.parametrize("checksums", [1, None, ["model.safetensors"]])
def test_checksums_of_another_type_are_refused(run, checksums):
    with ZipFile(load(run).save("a.fastk").path) as source, ZipFile("b.fastk", "w") as archive:
        for name in {*source.namelist()} - {"results.json"}:
            archive.writestr(name, source.read(name))
        results = json.loads(source.read("results.json")) | {"sha256": checksums}
        archive.writestr("results.json", json.dumps(results))
    with pytest.raises(UserError, match=r"b\.fastk.* is damaged: its 'sha256'"):
        load("b.fastk")


FORKING_SCRIPT = """
import os, sys
from fastk.runs.loading import open_directory

directory = open_directory("a.fastk")
if not os.fork():
    sys.exit()
os.wait()
assert directory.weights.is_file()
print(directory.path)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_only_the_extracting_process_deletes_the_extracted_files(run):
    load(run).save("a.fastk")
    output = subprocess.check_output([sys.executable, "-c", FORKING_SCRIPT], text=True)
    assert not Path(output.strip()).exists()


def test_loading_imports_nothing_that_the_file_names(run, monkeypatch):
    Path("marker_module.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    with ZipFile(load(run).save("a.fastk").path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    config = json.loads(members["config.json"]) | {"custom_imports": {"imports": "marker_module"}}
    config["model"]["head"]["type"] = "marker_module.Head"
    with ZipFile("b.fastk", "w") as archive:
        for name, content in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, content)
    with pytest.raises(UserError, match=r"marker_module\.Head"):
        Predictor("b.fastk")
    assert not Path("imported").exists()
