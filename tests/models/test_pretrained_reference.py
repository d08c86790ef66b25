"""Real pretrained weights give the scores that a released version gave on generated faces.

These tests download 0.6 GB once. Each skips if its files are neither local nor reachable.
"""

import pytest

from fastk import Predictor
from fastk.config.loading import load_config
from fastk.data.synthetic import generate_probe_images
from fastk.errors import UserError

WHOLE_IMAGE = {"protocol.crop.detector.type": "WholeImage", "limits": None, "device": "cpu"}
# That version had no screen grid term, and nine sentences for each class.
SENTENCES = load_config("pretrained/default").model.prompts.classes
RELEASED = {f"model.prompts.classes.{name}": SENTENCES[name][:9] for name in ("live", "spoof")}
RELEASED["model.head.grid"] = 0
# MiniFASNet comes from another host than CLIP, so CLIP is also tested without it.
CLIP_ONLY = {
    "model.branches.near.backbone.pretrained": None,
    "model.branches.far.backbone.pretrained": None,
    "model.head.texture": 0,
    "model.head.offset": -3.4,
    "model.backbone.round_weights": False,
}
REFERENCES = {
    "clip": ("pretrained/tiny", CLIP_ONLY, [-2.3118, -3.6686, -1.9769]),
    "clip and minifasnet": (
        "pretrained/default",
        {"model.head.offset": -4.8},
        [-4.8026, -2.2333, 1.8051],
    ),
}


@pytest.mark.parametrize(("name", "overrides", "expected"), REFERENCES.values(), ids=REFERENCES)
def test_scores_match_the_reference(name, overrides, expected):
    try:
        predictor = Predictor(name, overrides=WHOLE_IMAGE | RELEASED | overrides)
    except UserError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    predictions = predictor([*generate_probe_images(224, 3)], channels="rgb")
    assert [prediction.score for prediction in predictions] == pytest.approx(expected, abs=5e-3)
