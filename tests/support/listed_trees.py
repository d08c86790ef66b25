"""Small trees of empty files for HiFiMask, UniAttackData and SiW, with their protocols' lists."""

from itertools import product

from support.public_trees import write_lines
from support.training import touch_files

SPLITS = ("train", "dev", "test")  # a subject's number starts with its split's index
UNIATTACK_IMAGES = {  # by the pattern of a path: its species and its method
    "live/africa/{}/real.rssdk/color/0070.jpg": ("", ""),
    "spoof/africa/{}/cloth-indoor/color/0012.jpg": ("physical", "cloth-indoor"),
    "adv-attacks/fgtm/ai_fgtm_africa-112x112/{}/0057.jpg": ("adversarial", "fgtm"),
    "DaGAN/africa_faces/{}-To-CA-900/27.jpg": ("edited", "dagan"),
    "OneShotTH/africa/{}-To-ref2/27.jpg": ("edited", "oneshotth"),
    "InsightFace/africa/{}-To-EA-900/real.rssdk/color/0123.jpg": ("edited", "insightface"),
}
HIFIMASK_TYPES = {  # by protocol: the types that train and validate, and those that are tested
    "1": ("0123", "0123"),
    "2.1": ("023", "01"),
    "2.2": ("013", "02"),
    "2.3": ("012", "03"),
    "3": ("013", "0123"),
}


def write_hifimask(root):
    for index, split in enumerate(SPLITS):
        clips = [f"1_{index}{n}_{kind}_2_6_1" for n, kind in product((1, 2), range(4))]
        touch_files(root / "Data", *(f"{clip}/{n:04}.png" for clip in clips for n in range(4)))
        for protocol, types in HIFIMASK_TYPES.items():
            listed = [clip for clip in clips if clip[5] in types[split == "test"]]
            lines = (f"CASIA_HiFiMask/Data/{clip} {int(clip[5] != '0')}" for clip in listed)
            write_lines(root / f"protocol/CASIA_HiFiMask@p{protocol}_video_{split}.txt", lines)
    return root


def write_uniattack(root):
    """Also writes an image that is in no list, and repeats a line, as the owner's lists do."""
    for index, split in enumerate(SPLITS):
        paths = [path.format(f"AF-{index}0{n}") for path in UNIATTACK_IMAGES for n in (1, 2)]
        touch_files(root / "Data", *paths, "live/africa/AF-999/real.rssdk/color/0070.jpg")
        physical, digital = paths[:4], paths[:2] + paths[4:]
        lists = {
            "1": paths + paths[:1],
            "2.1": physical if split == "test" else digital,
            "2.2": digital if split == "test" else physical,
        }
        for protocol, listed in lists.items():
            lines = (f"UniAttackData/Data/{path} {int('live' not in path)}" for path in listed)
            write_lines(root / f"protocol/UniAttackData@p{protocol}_image_{split}.txt", lines)
    return root


def write_siw(root):
    for split, people in {"Train": range(1, 6), "Test": range(6, 8)}.items():
        for person, kind in product(people, ("1-1", "2-1", "3-1", "3-2", "3-3", "3-4")):
            directory = "live" if kind == "1-1" else "spoof"
            touch_files(root, f"{split}/{directory}/00{person}/00{person}-1-{kind}-1.mov")
    return root


def write_all(root):
    write_hifimask(root / "CASIA_HiFiMask")
    write_uniattack(root / "UniAttackData")
    write_siw(root / "SiW")
    videos = product((2, 3, 4, 13, 14), ("G", "Ps", "Vl"))
    return touch_files(root, *(f"ROSE/{n}/{kind}_NT_HW_wg_E_{n}_1.mp4" for n, kind in videos))
