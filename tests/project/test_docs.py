"""Runs the manual's code blocks, with smaller backbones and schedules."""

import json
import re
import shlex
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import fastk as package
from fastk.cli import COMMANDS
from fastk.config.loading import load_config
from fastk.engine.runner import FASRunner
from fastk.engine.schedule import Stage
from fastk.registry import REGISTRIES
from fastk.runtime.cli import build_parser
from support.paths import REPOSITORY
from support.training import (
    format_cfg_options,
    get_tiny_backbone_overrides,
    get_tiny_overrides,
    read_csv,
)

DOCS = REPOSITORY / "docs"
SMALL_OVERRIDES = get_tiny_backbone_overrides("ssdg/demo") | {
    "device": "cpu",
    "protocol.datasets.synthetic.size": 64,
    "train_cfg.stages.main.steps": 20,
}


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def extract_commands(page):
    """Returns the arguments of each `fastk` command on the page."""
    script = "".join(extract_code_blocks(page, "sh")).replace("\\\n", "")
    commands = [shlex.split(line.split(" > ")[0], comments=True) for line in script.splitlines()]
    return [command[1:] for command in commands if command[:1] == ["fastk"]]


def write_example_files(page):
    """Saves each block whose first line is a comment with a file's name."""
    for block in extract_code_blocks(page, "(?:python|yaml)"):
        if name := re.match(r"# (\w+\.(py|yaml))\n", block):
            Path(name[1]).write_text(block, "utf-8")


@pytest.fixture
def run_page(fastk, monkeypatch):
    """A function that writes a page's files, runs its commands, and returns their output."""

    def run_commands(page_name):
        write_example_files(DOCS / page_name)
        monkeypatch.syspath_prepend(Path.cwd())
        outputs = []
        for arguments in extract_commands(DOCS / page_name):
            if arguments[0] == "benchmark":
                arguments += ["--seeds", 0]
            if arguments[0] != "test":
                arguments += format_cfg_options(SMALL_OVERRIDES)
            result = fastk(*arguments)
            assert result.code == 0, result.err
            outputs.append(result.out)
        return outputs

    return run_commands


def test_notebook_trains_scores_and_exports(monkeypatch, tmp_path):
    for name in ("TMPDIR", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(DOCS / "tutorials/notebook.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    report = """import json; print(json.dumps(dict(
        auc=result.metrics["auc"], scores=result.scores.tolist(), labels=result.labels.tolist(),
        shape=features.shape, direct=(logits[:, 1] - logits[:, 0]).tolist(), onnx=prediction.score,
    )))"""
    notebook.cells.append(nbformat.v4.new_code_cell(report))
    NotebookClient(notebook, timeout=300).execute()

    actual = json.loads("".join(output.text for output in notebook.cells[-1].outputs))
    assert actual["auc"] == pytest.approx(roc_auc_score(actual["labels"], actual["scores"]))
    assert actual["auc"] > 0.8
    assert actual["shape"] == [48, 32]
    assert actual["direct"] == pytest.approx(actual["scores"][:8], abs=1e-3)
    assert actual["onnx"] == pytest.approx(actual["scores"][0], abs=1e-3)
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    assert any("image/png" in output.get("data", ()) for output in outputs)


def test_new_method_tutorial_produces_report_row(run_page):
    *_, table = run_page("tutorials/new-method.md")
    results = package.load("work_dirs/centre").results
    last = results["training"][-1]
    assert last.keys() == {"step", "loss", "classification", "centre.pull", "centre.push"}
    assert last["centre.pull"] > 0
    terms = last["classification"] + last["centre.pull"] + last["centre.push"]
    assert last["loss"] == pytest.approx(terms)
    assert not any("losses.centre" in note for note in results["notes"])  # so it was trained

    assert "SSDG" in table
    rows = read_csv(Path("work_dirs/compare/report.csv").read_text("utf-8"))
    expected_cells = {"Centre", "tablet", "oracle", "auc"}
    (row,) = (row for row in rows if expected_cells <= set(row.values()))
    assert float(row["mean"]) == pytest.approx(results["targets"]["tablet"]["oracle"]["auc"])


def test_hook_example_counts_live_faces(run_page):
    run_page("reference/hooks.md")
    log = Path("work_dirs/hooks/train.log").read_text("utf-8")
    assert "Live faces so far: 180\n" in log  # 20 steps, with 3 from each of 3 domains


def test_custom_step_sampler_and_augmentation_examples(run_page):
    run_page("how-to/custom-training.md")
    assert Path("batch.png").is_file()
    weights = load_file("work_dirs/custom/model.safetensors")
    assert weights["backbone.blocks.3.0.bn1.weight"].max() <= 0.5  # which starts at 1

    labels = (torch.arange(100) < 10).long()
    sampler = import_module("live_fraction").LiveFraction()
    rows = sampler.sample(labels.numpy(), None, 50, range(99), 0)
    assert labels[rows].float().mean() == pytest.approx(0.75, abs=0.03)
    relabel = import_module("grey_print").GreyPrint()
    images, labels, attacks = relabel(torch.rand(99, 3, 4, 4), *torch.tensor([[1] * 99, [0] * 99]))
    is_grey = images.std(dim=1).amax(dim=(1, 2)) < 1e-6
    assert is_grey.any()
    assert is_grey.tolist() == (labels == 0).tolist() == (attacks == 1).tolist()


@pytest.mark.parametrize(
    ("name", "changes", "steps", "rates"),
    [
        ("two_rates", {"train_cfg.warmup": 1}, 6, [1e-6, 1e-4]),
        ("two_stages", {"train_cfg.stages.head.steps": 1}, 7, [1e-5 * 7 / 50]),
        ("ten_epochs", {"train_cfg.batch_size": 24}, 10, [1e-6]),  # of 24 crops
        ("lora", {}, 6, [1e-4]),
    ],
)
def test_fine_tuning_configs_set_steps_and_learning_rates(captures, name, changes, steps, rates):
    write_example_files(DOCS / "how-to/fine-tune.md")
    options = get_tiny_overrides("clip_v/demo") | changes | {"protocol.target": "c"}
    del options["train_cfg.optimizer.lr"], options["train_cfg.stages.main.epochs"]
    config = load_config(f"{name}.py", options, dataset=dict(type="folder", root=str(captures)))
    runner = FASRunner.from_cfg(config)
    runner.train()
    assert runner.iter == steps
    groups = runner.optim_wrapper.optimizer.param_groups
    assert [group.get("initial_lr", group["lr"]) for group in groups] == pytest.approx(rates)


def test_documented_commands_parse():
    pages = [REPOSITORY / "README.md", *DOCS.rglob("*.md")]
    commands = [arguments for page in pages for arguments in extract_commands(page)]
    assert len(commands) > 50
    for arguments in commands:
        build_parser(COMMANDS).parse_args(arguments)


def test_reference_covers_registries_and_stage_keys():
    contracts = (DOCS / "reference/components.md").read_text("utf-8")
    assert [name for name in REGISTRIES if f"`{name}`" not in contracts] == []
    keys = (DOCS / "reference/config.md").read_text("utf-8")
    assert [field.name for field in fields(Stage) if f"`{field.name}`" not in keys] == []
