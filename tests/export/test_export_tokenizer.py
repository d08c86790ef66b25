"""Exports a model whose captions need another tokenizer than CLIP's."""

import json
import shutil
from pathlib import Path

import pytest

from fastk.config.loading import load_config
from fastk.engine.runner import FASRunner
from support.backbone_families import write_checkpoint
from support.training import TINY, TINY_MODEL


def test_export_of_local_siglip_checkpoint_matches_run(fastk, captures, monkeypatch):
    write_checkpoint(Path("siglip"), "siglip")
    overrides = {key: value for key, value in TINY.items() if key not in TINY_MODEL} | {
        "model.backbone": dict(type="TransformersModel", name="siglip"),
        "protocol.target": "c",
        "protocol.validation": None,
        "work_dir": "run",
    }
    dataset = dict(type="folder", root=str(captures))
    FASRunner.from_cfg(load_config("ccpe/demo", overrides, dataset=dataset)).train()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")  # the run must not depend on the relative `name`

    assert fastk("export", "../run", "--out", "export").code == 0
    assert "needs siglip" in fastk("predict", "export", captures / "c").err
    shutil.copytree("../siglip", "export/siglip")
    expected, actual = (
        [
            json.loads(line)["score"]
            for line in fastk("predict", model, captures / "c", "--json").out.splitlines()
        ]
        for model in ("../run", "export")
    )
    assert len(expected) == 16
    assert actual == pytest.approx(expected, abs=1e-5)
