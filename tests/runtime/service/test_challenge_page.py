"""The challenge on the service's page, in Chromium at a phone's width."""

import json
from base64 import b64encode

import cv2
import pytest
from playwright.sync_api import expect

from support.browser import open_page, write_webcam_frames
from support.heads import render_head
from support.serving import start_service

PHONE = dict(width=390, height=750)
# Replaces the webcam by a head that turns towards the side of the screen where the arrow is drawn.
STEER_WEBCAM = """async (urls) => {
  const images = urls.map((src) => Object.assign(new Image(), { src }));
  await Promise.all(images.map((image) => image.decode()));
  const canvas = Object.assign(document.createElement("canvas"), { width: 160, height: 120 });
  const arrow = document.getElementById("challenge-arrow"), middle = (images.length - 1) / 2;
  let index = middle;
  setInterval(() => {
    const { left, right } = arrow.getBoundingClientRect();
    let target = middle;
    if (arrow.checkVisibility({ visibilityProperty: true })) {
      target = left + right < innerWidth ? images.length - 1 : 0;
    }
    index += Math.sign(target - index);
    canvas.getContext("2d").drawImage(images[index], 0, 0);
  }, 40);
  navigator.mediaDevices.getUserMedia = async () => (window.stream = canvas.captureStream());
}"""


@pytest.fixture(scope="module")
def server(scene_export, tmp_path_factory):
    options = ["--import", "support.marker_detector"]
    options += ["--cfg-options", "protocol.crop.detector.type=Markers"]
    with start_service(scene_export, tmp_path_factory.mktemp("server"), *options) as server:
        yield server


def steer_webcam(page):
    """The angles rise towards the head's own left."""
    files = [cv2.imencode(".png", render_head(angle)[..., ::-1])[1] for angle in range(-42, 43, 3)]
    page.evaluate(STEER_WEBCAM, [f"data:image/png;base64,{b64encode(f).decode()}" for f in files])


def start_challenge(page):
    page.get_by_role("button", name="Take the challenge").click()
    page.get_by_role("button", name="Start", exact=True).click()


def test_head_that_follows_the_arrows_passes(chromium, server):
    with open_page(chromium, server.url, viewport=PHONE) as page:
        steer_webcam(page)
        start_challenge(page)
        expect(page.locator("#challenge-prompt")).to_have_text("Passed")
        expect(page.locator("#challenge-progress")).to_have_js_property("value", 4)
        expect(page.locator("#challenge-reference")).to_have_js_property("naturalWidth", 160)
        assert page.evaluate("stream.active") is False
        assert page.locator("#challenge").evaluate("e => e.scrollWidth") == PHONE["width"]


def test_still_head_fails_and_may_try_again(chromium, server):
    camera = write_webcam_frames([render_head()] * 2)
    with open_page(chromium, server.url, camera, viewport=PHONE) as page:
        start_challenge(page)
        expect(page.locator("#challenge-arrow")).to_be_visible()
        expect(page.locator("#challenge-prompt")).to_have_text("Not finished")
        expect(page.locator("#challenge-detail")).to_contain_text("did not turn in time")
        expect(page.locator("#challenge-reference")).to_be_hidden()
        page.get_by_role("button", name="Try again").click()
        expect(page.get_by_role("button", name="Start", exact=True)).to_be_focused()


def test_unknown_reason_has_a_prompt_and_closing_deletes_the_challenge(chromium, server):
    answer = dict(instruction="new_reason", completed_turn_count=0, turn_count=4, label=None)
    with open_page(chromium, server.url, viewport=PHONE) as page:
        steer_webcam(page)
        page.route("**/frames", lambda route: route.fulfill(body=json.dumps(answer)))
        start_challenge(page)
        expect(page.locator("#challenge-prompt")).to_have_text("Adjust the camera")
        with page.expect_response(lambda response: response.request.method == "DELETE") as deletion:
            page.get_by_role("button", name="Close").click()
        assert (deletion.value.status, page.evaluate("stream.active")) == (204, False)
