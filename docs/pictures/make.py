"""Draws the pictures in this directory from the synthetic sweep. It needs Chromium on the PATH.

fastk benchmark demo && python docs/pictures/make.py
"""

import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from fastk.reporting.figures.drawing import write_figure

SWEEP = Path("work_dirs/demo").absolute()
METHODS = ("Zero-shot_CLIP", "CoOp", "CCPE")


def save_picture(source: Path, name: str, width: int) -> None:
    picture = Image.open(source).convert("RGB")
    picture.thumbnail((width, 10 * width), Image.Resampling.LANCZOS)
    if name.endswith(".png"):
        picture = picture.quantize(method=Image.Quantize.FASTOCTREE)
    picture.save(Path(__file__).with_name(name), optimize=True, quality=80)


with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
    temporary_path = Path(directory, "picture.png")
    flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
    page = browser.new_page(viewport={"width": 1280, "height": 1310})
    page.goto((SWEEP / "report.html").as_uri())
    page.screenshot(path=temporary_path)
    save_picture(temporary_path, "report.png", 1280)
    write_figure(
        "attention", [SWEEP / name / "demo/target_tablet" for name in METHODS], temporary_path
    )
    save_picture(temporary_path, "attention.jpg", 900)
    write_figure("umap", [SWEEP / "CCPE"], temporary_path)
    save_picture(temporary_path, "umap.png", 1440)
