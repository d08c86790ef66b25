"""A run is reused or resumed only if its code and its data are unchanged."""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module, invalidate_caches
from pathlib import Path

import numpy as np
import pytest
import yaml

import fastk as package
from fastk.config.loading import load_config
from fastk.config.resolving import resolve_config
from fastk.engine.loop import FASLoop
from support.paths import TESTS_DIRECTORY
from support.training import draw_image, format_cfg_options, get_tiny_overrides, write_image

VIT = "vit/frozen"
OPTIONS = {key: value for key, value in get_tiny_overrides(VIT).items() if key != "captioner"}
OPTIONS["protocol.target"] = "c"
LOSS_SOURCE = """
from torch import nn
from fastk.registry import LOSSES
from .constants import SIGN

@LOSSES.register_module()
class SignedLoss(nn.Module):
    reads = ("logits",)

    def forward(self, features, batch):
        from lab_helper import get_scale
        return SIGN * get_scale() * nn.functional.cross_entropy(features.logits, batch.labels)
"""
PLUGIN_SOURCES = {
    "lab/__init__.py": "from . import loss\n",
    "lab/loss.py": LOSS_SOURCE,
    "lab/constants.py": "SIGN = -1.0\n",
    "lab_helper.py": "def get_scale():\n    return 1.0\n",
    "mine.py": f"_base_ = 'fastk::{VIT}.py'\ncustom_imports = dict(imports=['lab'])\n"
    "model = dict(losses=dict(classification=dict(type='SignedLoss')))\n",
}


def unload_plugin():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "lab_helper")]:
        del sys.modules[name]
    invalidate_caches()


def edit_file(name, old, new):
    """Edits a plugin's file, and unloads the plugin as a new process would."""
    source = Path(name).read_text()
    assert old in source
    Path(name).write_text(source.replace(old, new))
    unload_plugin()


@pytest.fixture
def plugin(monkeypatch):
    Path("lab").mkdir()
    for name, source in PLUGIN_SOURCES.items():
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    unload_plugin()


@pytest.fixture
def data(captures):
    return Path(shutil.copytree(captures, "captures")).absolute()


def get_code_digest(config="mine.py", **options):
    from fastk.runs.code import describe_code

    return describe_code(resolve_config(load_config(config)), **options)["digest"]


def read_results(directory):
    return json.loads(Path(directory, "results.json").read_text())


def write_sweep(config, **fields):
    sweep = dict(methods=[dict(name="m", config=config)], options=OPTIONS) | fields
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
    return "sweep.yaml"


def replace_image(data):
    write_image(data / "a/live/a0/0.png", draw_image(True, np.random.default_rng(9)))


@pytest.mark.parametrize(
    ("name", "old", "new", "is_changed"),
    [
        ("lab/loss.py", "SIGN *", "SIGN +", True),
        ("lab/constants.py", "-1.0", "1.0", True),
        ("lab_helper.py", "1.0", "2.0", True),
        ("lab/loss.py", "(nn.Module):", '(nn.Module):  # Comment.\n    """Docstring."""\n', False),
        ("lab/constants.py", "-1.0", "(\n    -1.00\n)", False),
    ],
)
def test_code_digest_follows_behaviour(plugin, name, old, new, is_changed):
    before = get_code_digest()
    edit_file(name, old, new)
    assert (get_code_digest() != before) == is_changed


def test_code_digest_ignores_paths_and_unused_plugins(plugin, monkeypatch, tmp_path):
    without_plugin, with_plugin = get_code_digest(VIT), get_code_digest()
    assert get_code_digest(VIT) == without_plugin != with_plugin
    unload_plugin()
    monkeypatch.syspath_prepend(shutil.copytree(Path.cwd(), tmp_path / "copy"))
    assert get_code_digest() == with_plugin
    assert Path(sys.modules["lab"].__file__).is_relative_to(tmp_path)


def test_code_digest_is_of_the_imported_source_not_of_a_later_edit(plugin):
    expected = get_code_digest()
    unload_plugin()
    import_module("lab")
    Path("lab/constants.py").write_text("SIGN = 1.0\n")
    assert get_code_digest() == expected != get_code_digest(in_new_process=True)


def test_code_digest_follows_a_notebooks_class_and_its_globals():
    source = LOSS_SOURCE.replace("from .constants import SIGN", "SIGN = -1.0")
    source = source.replace("SignedLoss", "NotebookLoss")
    Path("mine.py").write_text(
        f"_base_ = 'fastk::{VIT}.py'\nmodel = dict(losses=dict(mine=dict(type='NotebookLoss')))"
    )
    digests = []
    for cell in (source, f"\n\n{source}", source.replace("-1", "1"), source.replace("N *", "N +")):
        exec(cell, {"__name__": "__main__"})
        digests.append(get_code_digest())
    assert [digests.index(digest) for digest in digests] == [0, 0, 2, 3]


def test_code_digest_follows_fastks_training_source():
    copy = shutil.copytree(Path(package.__file__).parent, "fastk")

    def compute_digest():
        program = "from fastk.runs.code import describe_code; print(describe_code({})['digest'])"
        environment = os.environ | {"PYTHONPATH": str(Path.cwd())}
        return subprocess.check_output([sys.executable, "-c", program], env=environment)

    def append_line(name, line):
        with Path(copy, name).open("a") as file:
            file.write(f"{line}\n")

    before = compute_digest()
    append_line("models/losses/cross_entropy.py", "# A comment.")
    append_line("reporting/report.py", "UNUSED = 1")
    assert compute_digest() == before
    append_line("models/losses/cross_entropy.py", "CrossEntropyLoss.reads = ()")
    assert compute_digest() != before


def test_sweep_reruns_a_job_of_other_code_and_keeps_the_old_run(fastk, captures, plugin):
    command = "benchmark", write_sweep("mine.py"), "--data", captures, "--seeds", 0
    job = Path("work_dirs/sweep/m/mine/seed_0")
    assert fastk(*command).code == 0
    old_scores = (job / "scores/target.csv").read_text()
    edit_file("lab/constants.py", "-1.0", "1.0")

    result = fastk(*command, 1)
    assert (job / "scores/target.csv").read_text() != old_scores
    assert "the code of lab.constants changed" in result.err
    assert (job / "superseded/run/scores/target.csv").read_text() == old_scores
    assert package.load(job / "superseded/run").model
    assert read_results(job)["code"] == read_results(job.with_name("seed_1"))["code"]
    assert "2 runs a cell" in result.out
    assert "2 runs a cell" in fastk("report", "work_dirs/sweep").out

    edit_file("lab/constants.py", "1.0", "1.0  # A comment.")
    assert "2 jobs: 2 finished" in fastk(*command, 1, "--dry-run").out


@pytest.mark.parametrize("protocol", ["own_data", "own_leave_domain"])
def test_sweep_reruns_a_job_of_other_data(fastk, data, protocol):
    options = OPTIONS | ({} if protocol == "own_data" else {"protocol.target": None})
    command = "benchmark", write_sweep(VIT, protocols=[protocol], options=options), "--data", data
    assert fastk(*command).code == 0
    os.utime(data / "a/live/a0/0.png")
    assert "1 jobs: 1 finished" in fastk(*command, "--dry-run").out
    replace_image(data)
    assert "1 jobs: 1 outdated" in fastk(*command, "--dry-run").out
    assert fastk(*command).code == 0
    job = Path(f"work_dirs/sweep/m/{protocol}/seed_0", "" if protocol == "own_data" else "target_c")
    (old_run,) = (file.parent for file in Path("work_dirs").glob("**/superseded/run/results.json"))
    old_run /= "" if protocol == "own_data" else "target_c"
    assert read_results(job)["data"] != read_results(old_run)["data"]


def interrupt_training(fastk, monkeypatch, command, step_count):
    take_step = FASLoop._run_step
    steps = iter(range(step_count))

    def take_step_or_interrupt(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        take_step(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(FASLoop, "_run_step", take_step_or_interrupt)
        assert fastk(*command).code == 130


@pytest.mark.parametrize("is_finished", [False, True])
def test_resume_rejects_other_code(fastk, captures, plugin, monkeypatch, is_finished):
    command = (
        "train",
        "mine.py",
        "--data",
        captures,
        "--work-dir",
        "run",
        *format_cfg_options(OPTIONS),
    )
    if is_finished:
        fastk(*command)
    else:
        interrupt_training(fastk, monkeypatch, command, step_count=3)
    edit_file("lab_helper.py", "1.0", "2.0")
    result = fastk(*command, "--resume")
    assert (result.code, "the code of lab_helper changed" in result.err) == (2, True)
    edit_file("lab_helper.py", "2.0", "1.0")
    assert fastk(*command, "--resume").code == 0


def test_resume_rejects_data_that_changed_after_a_finished_fold(fastk, data, monkeypatch):
    options = format_cfg_options(OPTIONS | {"protocol.target": None})
    command = "train", VIT, "--data", data, "--protocol", "own_leave_domain", *options
    interrupt_training(fastk, monkeypatch, command, step_count=8)  # the length of the first fold
    shutil.rmtree(f"work_dirs/{VIT}/target_b")
    replace_image(data)
    result = fastk(*command, "--resume")
    assert (result.code, "the target_a target data changed" in result.err) == (2, True)


def test_sweep_treats_a_run_without_a_code_digest_as_outdated(fastk, captures):
    stored = TESTS_DIRECTORY / "stored/format_2/sweep_run"
    shutil.copytree(stored, "work_dirs/sweep/m/frozen/seed_0")
    result = fastk("benchmark", write_sweep(VIT), "--data", captures, "--dry-run")
    assert "1 jobs: 1 outdated" in result.out


def test_resume_rejects_other_initial_weights(fastk, captures):
    command = "train", VIT, "--data", captures, *format_cfg_options(OPTIONS)
    fastk(*command, "--work-dir", "source")
    fine_tune = *command, "load_from=source", "--work-dir", "run", "--resume"
    assert fastk(*fine_tune).code == 0
    shutil.rmtree("source")
    fastk(*command, "--work-dir", "source", "--seed", 1)
    assert "the content of load_from changed" in fastk(*fine_tune).err
