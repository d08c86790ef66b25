"""UniAttackData (Fang et al., 2024): physical, adversarial and edited attacks on CeFA's people."""

from pathlib import Path
from typing import ClassVar

from fastk.data.readers.listed import ListedDataset
from fastk.data.readers.public import NameFields
from fastk.registry import DATASETS
from fastk.structures import Sample

EDITS = ("dagan", "facedancer", "insightface", "oneshotth", "safa", "simswap")
SPECIES = {"live": "", "spoof": "physical", "adv-attacks": "adversarial"}
SPECIES |= dict.fromkeys(EDITS, "edited")
PERSON = r"(?P<person>(?:af|ca|ea)-\d{3})"


def _make_layout(clip_pattern: str) -> str:
    return rf"(?P<entry>(?P<video>{clip_pattern})/(?P<frame>\d+))"


@DATASETS.register_module("uniattack")
class UniAttackData(ListedDataset):
    """UniAttackData, with one sample per image. The options are those of `ListedDataset`.

    The species are the owner's three kinds. The score files' `attack_method` column is finer.
    An edit's directory is named for two people, and its subject is the first.
    """

    domain = "uniattack"
    title = "UniAttackData"
    directory_pattern = r"uniattack(data)?"
    layouts = (
        _make_layout(rf"(?P<kind>live)/[^/]+/{PERSON}/[^/]+/color"),
        _make_layout(rf"(?P<kind>spoof)/[^/]+/{PERSON}/(?P<method>[^/]+)/color"),
        _make_layout(rf"(?P<kind>adv-attacks)/(?P<method>[^/]+)/[^/]+/{PERSON}"),
        _make_layout(
            rf"(?P<kind>(?P<method>{'|'.join(EDITS)}))/[^/]+/{PERSON}-to-[^/]+(?:/[^/]+/color)?"
        ),
    )
    example = "Data/live/africa/AF-108/real.rssdk/color/0070.jpg"
    unit = "images"
    list_prefix = "UniAttackData"
    list_unit = "image"
    # Of distinct images. The lists of protocols 1, 2.1 and 2.2 repeat seven lines.
    counts_by_protocol: ClassVar = {
        "1": [(3000, 5400), (1500, 4500), (4500, 16999)],
        "1.1": [(3000, 3000), (1500, 1200), (4500, 10731)],
        "1.2": [(3000, 2998), (1500, 1200), (4500, 10735)],
        "1.3": [(3000, 3000), (1500, 1500), (4500, 9831)],
        "2.1": [(3000, 17994), (1500, 3505), (4500, 5400)],
        "2.2": [(3000, 2700), (1500, 2700), (4500, 21499)],
    }

    def parse_sample(self, path: Path, name: NameFields) -> Sample:
        split = self.splits.get(name["entry"] + path.suffix.lower(), "")
        extra = (("attack_method", name.get("method", "")),)
        return self.create_sample(
            path, SPECIES[name["kind"]], name["person"], name["video"], split, extra=extra
        )
