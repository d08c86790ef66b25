"""The service's page, in Chromium."""

import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from fastk import Predictor
from support.browser import open_page, write_fake_webcam
from support.scenes import draw_scene
from support.serving import start_service
from support.training import write_image, write_video

LIVE, SPOOF, BESIDE = (True, 10, 20, 60), (False, 10, 20, 60), (False, 100, 30, 50)
TOKEN = "0123456789abcdef"
# What the camera shows, from the pixels of the page's own video; and what the page says of it.
RECORDER = """() => {
  const pen = new OffscreenCanvas(160, 96).getContext("2d");
  const video = document.querySelector("video");
  window.seen = [];
  setInterval(() => {
    if (video.readyState < 2) return;
    pen.drawImage(video, 0, 0, 160, 96);
    const pixels = pen.getImageData(20, 30, 40, 40).data;
    const [red, blue] = [0, 2].map(c => pixels.reduce((sum, x, i) => sum + x * (i % 4 == c), 0));
    const shows = red + blue < 1600 * 40 ? "No face" : red > blue ? "Live" : "Spoof";
    const says = document.getElementById("verdict").textContent;
    seen.push([performance.now() / 1000, shows, says, document.querySelectorAll(".box").length]);
  }, 40);
}"""

SHORTEN_TIMEOUTS = """() => {
  const createSignal = AbortSignal.timeout.bind(AbortSignal);
  AbortSignal.timeout = (milliseconds) => createSignal(milliseconds / 10);
}"""
DELAY_REQUESTS = """(milliseconds) => {
  const sendRequest = fetch;
  window.fetch = async (...options) => {
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
    return sendRequest(...options);
  };
}"""


@pytest.fixture(scope="module")
def server(scene_export, tmp_path_factory):
    with start_service(scene_export, tmp_path_factory.mktemp("server")) as server:
        yield server


def test_decision_follows_the_webcam(chromium, scene_export):
    camera, login = write_fake_webcam([LIVE], [SPOOF], []), dict(username="", password=TOKEN)
    with (
        start_service(scene_export, ".", FASTK_TOKEN=TOKEN) as server,
        open_page(chromium, server.url, camera, http_credentials=login) as page,
    ):
        page.evaluate(RECORDER)
        page.get_by_role("button", name="Start the camera").click()
        for verdict in ("Live", "Spoof", "No face", "Live"):
            expect(page.locator("#verdict")).to_have_text(verdict)
        seen = page.evaluate("seen")
        for state, boxes in (("Live", 1), ("Spoof", 1), ("No face", 0)):
            shown = next(at for at, shows, *_ in seen if shows == state)
            said, drawn = next((at, n) for at, _, says, n in seen if says == state and at >= shown)
            assert (said - shown < 2, drawn) == (True, boxes), (state, said - shown)

        server.process.suspend()
        expect(page.locator("#verdict")).to_have_text("Waiting")
        server.process.resume()
        page.get_by_role("button", name="Stop the camera").click()
        time.sleep(0.3)
        expect(page.locator("#verdict")).to_have_text("Off")
    assert not [*server.scratch.iterdir()]


def test_each_file_gets_a_verdict_under_its_own_name(chromium, scene_export):
    predictor, phone = Predictor(scene_export), dict(width=390, height=800)
    live = write_image(Path("<b>live.png"), draw_scene(LIVE))
    both = write_image(Path("both.png"), draw_scene(LIVE, BESIDE))
    clip = write_video(Path("clip.avi"), [draw_scene(LIVE if i < 20 else SPOOF) for i in range(40)])
    Path("broken.jpg").write_text("not an image")
    Path("huge.mp4").write_bytes(bytes(2_000_001))
    with (
        start_service(scene_export, ".", "--max-megabytes", "2") as server,
        open_page(chromium, server.url, viewport=phone) as page,
    ):
        expect(page.locator("#limits")).to_contain_text("2 MB, 50 megapixels and 60 seconds")
        names = [str(live), "both.png", "clip.avi", "broken.jpg", "huge.mp4"]
        page.locator("#files").set_input_files(names)
        cards = page.locator("article")
        verdicts = ["Live", "Try again", "Spoof", "Not judged", "Not judged"]
        expect(cards.locator(".verdict")).to_have_text(verdicts)
        expect(cards.locator(".name")).to_have_text(names)
        expect(cards.locator(".note")).to_have_text(["Model: scenes"] * 4)
        shown = re.findall(r"-?\d+\.\d+", cards.nth(0).locator(".detail").inner_text())
        expected = [predictor(live).score, predictor.threshold]
        assert [*map(float, shown)] == pytest.approx(expected, abs=1e-3)
        expect(cards.nth(1).locator(".box")).to_have_text(["1: Live", "2: Spoof"])
        expect(cards.nth(1)).to_contain_text("Another face in view is not live")
        expect(cards.nth(2).locator(".chart i")).to_have_count(len(predictor(clip).faces))
        expect(cards.nth(4)).to_contain_text("over 2 MB")
        assert page.evaluate("document.documentElement.scrollWidth") == phone["width"]

        server.process.kill()
        page.locator("#files").set_input_files(both)
        expect(cards.first).to_contain_text("did not answer")


def test_card_shows_the_model_and_threshold_of_its_answer(chromium, scene_export):
    photo = write_image(Path("a.png"), draw_scene(LIVE))
    with start_service(scene_export, "first") as first, open_page(chromium, first.url) as page:
        first.process.kill()
        first.process.wait()
        options = "--threshold", "-7.5", "--port", str(first.port)
        with start_service(shutil.copytree(scene_export, "other"), "second", *options):
            page.locator("#files").set_input_files(photo)
            expect(page.locator("article")).to_contain_text("the threshold -7.500")
            expect(page.locator("article .note")).to_have_text("Model: other")
            expect(page.locator("#model")).to_contain_text("Model: other")


def test_unanswered_upload_times_out_and_the_next_proceeds(chromium, server):
    photo = write_image(Path("a.png"), draw_scene(LIVE))
    with open_page(chromium, server.url) as page:
        page.evaluate(SHORTEN_TIMEOUTS)
        page.route("**/v1/predict*", lambda route: None, times=1)
        page.locator("#files").set_input_files([photo, photo])
        expect(page.locator("article .verdict")).to_have_text(["Not judged", "Live"])
        expect(page.locator("article").first).to_contain_text("within 20 seconds")


@pytest.mark.parametrize(("delay_seconds", "expected"), [(1.1, "Live"), (2.2, "Try again")])
def test_verdict_is_steady_on_a_slow_link(chromium, server, delay_seconds, expected):
    with open_page(chromium, server.url, write_fake_webcam([LIVE])) as page:
        page.evaluate(DELAY_REQUESTS, 1000 * delay_seconds)
        page.locator("#toggle").press("Enter")
        expect(page.locator("#verdict")).to_have_text(expected)
        expect(page.locator("#toggle")).to_be_focused()
        page.evaluate(RECORDER)
        page.wait_for_timeout(2500 * delay_seconds)
        assert {verdict for _, _, verdict, _ in page.evaluate("seen")} == {expected}


def test_card_agrees_with_its_verdict_and_fits_a_phone(chromium, scene_export):
    write_image(Path("dark.png"), draw_scene(LIVE) // 3)
    write_image(Path("small.png"), draw_scene(LIVE, (False, 146, 30, 14)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(draw_scene(LIVE))).save("rotated.webp", exif=exif, lossless=True)
    options = "--cfg-options", "limits={'too_dark': 60}"
    with (
        start_service(scene_export, ".", *options) as server,
        open_page(chromium, server.url, viewport=dict(width=240, height=800)) as page,
    ):
        page.locator("#files").set_input_files(["dark.png", "small.png", "rotated.webp"])
        cards = page.locator("article")
        expect(cards.locator(".verdict")).to_have_text(["Try again", "Live", "Live"])
        expect(cards.nth(0).locator(".box")).to_have_text(["1: Try again"])
        expect(cards.nth(1).locator(".box")).to_have_text(["1: Live", "2: Ignored"])
        expect(cards.nth(1)).to_contain_text("too small to be recognised")
        expect(cards.nth(2).locator("img")).to_have_js_property("naturalWidth", 160)
        assert page.evaluate("document.documentElement.scrollWidth") == 240
