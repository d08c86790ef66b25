"""A Predictor crosses process boundaries, and the public functions can be inspected."""

import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import fastk
from support.paths import TESTS_DIRECTORY
from support.scenes import draw_scene
from support.training import write_image, write_video

FORK_SCRIPT = """
import os, signal, sys
import fastk, support.patch_detector

predictor = fastk.Predictor(sys.argv[1])
expected = predictor(["a.png"] * 8)[0].score
if os.fork() == 0:
    signal.alarm(20)
    actual = predictor(["a.png"] * 8)[0].score
    del predictor
    sys.exit(0 if abs(actual - expected) < 1e-4 else 3)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", ["scenes", "run"])
def test_forked_child_predicts_and_exits(scene_export, name):
    write_image(Path("a.png"), draw_scene((True, 10, 20, 60)))
    variables = {"PYTHONPATH": str(TESTS_DIRECTORY), "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", FORK_SCRIPT, scene_export.with_name(name)]
    assert subprocess.run(command, env=os.environ | variables).returncode == 0


LATE_THREAD_SCRIPT = """
import sys, threading
import fastk, support.patch_detector

predictor = fastk.Predictor(sys.argv[1])
print(predictor("a.avi").score)
threading.Thread(
    target=lambda: threading.main_thread().join() or print(predictor("a.avi").score)
).start()
"""


def test_thread_predicts_a_clip_after_the_main_thread_ends(scene_export):
    write_video(Path("a.avi"), [draw_scene((True, 10, 20, 60))] * 5)
    output = subprocess.check_output([sys.executable, "-c", LATE_THREAD_SCRIPT, scene_export])
    expected, actual = map(float, output.split())
    assert actual == expected


def test_pickle_keeps_the_threshold_and_overrides(scene_export):
    model = fastk.load(scene_export, overrides={"protocol.crop.margin": 0.2}, threshold=-3)
    predictor, image = fastk.Predictor(model), draw_scene((True, 10, 20, 60))
    restored = pickle.loads(pickle.dumps(predictor))
    assert restored(image, "rgb") == predictor(image, "rgb")
    assert restored(image, "rgb").score != fastk.Predictor(scene_export)(image, "rgb").score


@pytest.mark.parametrize("name", [name for name in fastk.__all__ if name != "__version__"])
def test_public_signatures_resolve(name):
    member = getattr(fastk, name)
    methods = [method for _, method in inspect.getmembers(member, inspect.isfunction)]
    for function in [member, *methods]:
        assert inspect.signature(function).parameters
