"""Readers skip hidden images and videos, and report their count."""

from pathlib import Path

import pytest

from support import public_trees
from support.training import read_csv, touch_files

HIDDEN_MEDIA = ".a.jpg", ".jpg", ".trash/deep/b.png", ".trash/.c.mp4"
NOT_COUNTED = "._a.jpg", ".DS_Store", ".git/HEAD", ".trash/._b.png", "__MACOSX/.d.jpg"


@pytest.mark.parametrize(
    ("reader", "visible", "directory"),
    [
        ("folder", ["live/1.jpg", "spoof/2.jpg"], "live"),
        ("celeba", [name for name, _ in public_trees.iterate_celeba(2, 0)], "Data/train/0/live"),
    ],
)
def test_scan_counts_hidden_media(fastk, reader, visible, directory):
    root = touch_files(Path(".parent/data"), *visible)
    touch_files(root / directory, *NOT_COUNTED)
    assert "hidden" not in fastk("scan", reader, root).err
    touch_files(root / directory, *HIDDEN_MEDIA)
    result = fastk("scan", reader, root)
    assert "4 hidden images or videos" in result.err
    assert len(read_csv(result.out)) == len(visible)
