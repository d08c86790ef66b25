"""Opens the service's page in Chromium, with a fake webcam."""

from contextlib import contextmanager
from pathlib import Path

import av
from playwright.sync_api import expect, sync_playwright

from support.scenes import draw_scene

FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
    "--host-resolver-rules=MAP proxy.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def open_page(chromium, url, *flags, **settings):
    """Also asserts that the page requests nothing outside `url`, and raises no script error."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*FLAGS, *flags])
        page, request_urls, errors = browser.new_page(**settings), [], []
        expect.set_options(timeout=30_000)
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        expect(page.locator("#toggle")).to_be_enabled()
        yield page
    assert [other for other in request_urls if not other.startswith((url, "data:", "blob:"))] == []
    assert errors == []


def write_webcam_frames(images):
    """Returns Chromium's flag for a camera that loops over RGB `images`, at 15 a second."""
    height, width, _ = images[0].shape
    with av.open("camera.y4m", "w") as file:
        stream = file.add_stream("rawvideo", rate=15, width=width, height=height, pix_fmt="yuv420p")
        for image in images:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
    return f"--use-file-for-fake-video-capture={Path('camera.y4m').absolute()}"


def write_fake_webcam(*scenes):
    """Returns Chromium's flag for a camera that shows each list of faces for four seconds."""
    indices = range(60 * len(scenes))
    return write_webcam_frames([draw_scene(*scenes[index // 60], seed=index) for index in indices])
