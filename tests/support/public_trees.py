"""The official file names of the other public datasets. Generators yield (path, is live)."""

import json
from itertools import cycle, islice, product

import h5py
import numpy as np

from support.training import draw_image, write_image

WMCA_ATTACKS = {  # videos, and the type_instrument codes that they cycle through
    "glasses": (75, "1_01 1_04 1_05 1_06 1_07 1_15 1_16"),
    "rigidmask": (137, "1_02 1_13 1_14 2_12 2_17"),
    "fakehead": (122, "2_01 2_07"),
    "papermask": (71, "2_08 2_11"),
    "flexiblemask": (379, "2_18 2_75 2_99"),
    "print": (200, "3_01 3_04 3_06 3_09 3_11 3_14"),
    "replay": (348, "3_05 3_10 3_15 4_01 4_18"),
}
WMCA_SPLITS = {"train": (124, 441), "dev": (108, 449), "eval": (115, 442)}
SURF_CUTS = ("01_e_s", "02_e_b", "03_en_s", "04_en_b", "05_enm_s", "06_enm_b")
SURF_FRAMES = {"Training": (8942, 20324), "Val": (2994, 6614), "Testing": (17458, 40252)}
CEFA_CLIPS = ("1_1_1", "3_1_2", "3_2_2", "3_1_4")
SIW_MV2 = {"Print": "Paper", "Mask_PaperMask": "Mask_Paper", "Makeup_Cosmetic": "Makeup_Co"}


def write_lines(path, lines, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\r\n" for line in lines), encoding=encoding, newline="")


def iterate_wmca_rows(step=1):
    """Yields (path without suffix, is live, split) for every `step`th video."""
    codes = [code for n, kinds in WMCA_ATTACKS.values() for code in islice(cycle(kinds.split()), n)]
    attacks = iter(codes[i * 5 % len(codes)] for i in range(len(codes)))  # mixed over the splits
    for split_index, (split, counts) in enumerate(WMCA_SPLITS.items()):
        for live, count in zip((True, False), counts, strict=True):
            for i in range(count):
                code = "0_00" if live else next(attacks)
                name = f"{100 * split_index + i % 25:03}_{i // 25:02}_000_{code}"
                if i % step == 0:
                    yield f"face-station/17.01.18/{name}", live, split


def iterate_wmca(step=1):
    for name, live, _ in iterate_wmca_rows(step):
        yield f"WMCA_preprocessed_RGB/WMCA/{name}.hdf5", live


def write_wmca_list(root):
    rows = (
        f"{name},{int(not live)},{'bonafide' if live else 'attack/x'},{split}"
        for name, live, split in iterate_wmca_rows()
    )
    write_lines(root / "PROTOCOL-grandtest.csv", rows, "utf-8-sig")


def iterate_surf_newer():
    people = {"Training": range(300), "Val": range(300, 400), "Testing": range(400, 1000)}
    for split, subjects in people.items():
        cuts = SURF_CUTS[3:] if split == "Training" else SURF_CUTS[:3]
        for person, clip in product(subjects, ("real", *cuts)):
            if person < 997 or clip == "real":  # nine test clips are missing from the release
                part = "real_part" if clip == "real" else "fake_part"
                name = f"Data/{split}/{part}/CLKJ_AS{person:04}/{clip}.rssdk/color/0015.jpg"
                yield name, clip == "real"


def iterate_surf_challenge(frames=SURF_FRAMES, people=300):
    for split, (live_count, spoof_count) in frames.items():
        for i in range(live_count + spoof_count):
            live = i < live_count
            if split == "Training":
                part, clip = ("real", "real") if live else ("fake", SURF_CUTS[3 + i // people % 3])
                yield f"{split}/{part}_part/CLKJ_BS{i % people:04}/{clip}.rssdk/color/{i}.jpg", live
            else:
                yield f"{split}/{i // 1000:04}/{i:06}-color.jpg", live


def write_surf_lists(root, files):
    for directory, prefix in (("Val", "val"), ("Testing", "test")):
        rows = (
            f"{name} {name.replace('color', 'ir')} {name.replace('color', 'depth')} {int(live)}"
            for name, live in files
            if name.startswith(directory)
        )
        write_lines(root / f"{prefix}_private_list.txt", rows)


def iterate_cefa(people=range(500), frames=(1,), top="Ethnicity", colour="color"):
    races = enumerate(("AF", "CA", "EA"), start=1)
    for (n, race), person, clip, frame in product(races, people, CEFA_CLIPS, frames):
        directory = f"{top}/{race}/{race}-{person:03}/{n}_{person:03}_{clip}"
        yield f"{directory}/{colour}/{frame:04}.jpg", clip == "1_1_1"


def iterate_siw():
    name_templates = [f"{s}-{{}}-{m}-{n}" for s, m, n in product((1, 2), range(1, 5), range(1, 4))]
    splits = {"Train": (range(1, 91), 714, 1703), "Test": (range(91, 166), 599, 1462)}
    for split, (people, live_count, spoof_count) in splits.items():
        for directory, count in (("live", live_count), ("spoof", spoof_count)):
            for i, (template, person) in enumerate(islice(product(name_templates, people), count)):
                name = f"{person:03}-{template.format(1 if directory == 'live' else 2 + i % 2)}"
                suffix = ".mov" if i % 9 else ".m.mov"
                yield f"{split}/{directory}/{person:03}/{name}{suffix}", directory == "live"


def iterate_siw_mv2():
    yield from ((f"Live/Live_{n}.mov", True) for n in range(785))
    for n, (directory, stem) in zip(range(915), cycle(SIW_MV2.items())):
        yield f"Spoof/{directory}/{stem}_{n}.mov", False


def iterate_rose():
    kinds = ("Ps", "Pq", "Vl", "Vm", "Mc", "Mf", "Mu")
    train, test = (*range(2, 8), *range(9, 13)), (*range(13, 19), *range(20, 24))
    for people, live_count in ((train, 448), (test, 449)):
        for n, person in zip(range(live_count + 1300), cycle(people)):
            kind = "G" if n < live_count else kinds[n % 7]
            camera = ("HS", "5s", "ZTE")[n % 3]
            yield (
                f"{person}/{kind}_{'NT' if n % 2 else 'T'}_{camera}_wg_E_{person}_{n}.mp4",
                n < live_count,
            )


def iterate_celeba(train=60, test=20):
    for n in range(train + test):
        split, suffix = ("train", "jpg") if n < train else ("test", "png")
        yield f"Data/{split}/{n // 6}/{'spoof' if n % 3 else 'live'}/{n:06}.{suffix}", not n % 3


def write_celeba_lists(root, files):
    """Writes the label lists. Every attack has the species "phone"."""
    for split in ("train", "test"):
        labels = {
            name: [1] * 40 + [0, 0, 0, 0] if live else [0] * 40 + [9, 1, 1, 1]
            for name, live in files
            if f"/{split}/" in name
        }
        write_lines(root / f"metas/intra_test/{split}_label.json", [json.dumps(labels)])


def write_recording(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["FrameIndexes/0"] = "0"
        for number, frame in enumerate(frames):
            file[f"Frame_{number}/array"] = frame.transpose(2, 0, 1)
    return path


def write_wcs(data_root):
    """Writes a few subjects of each WCS dataset, as valid HDF5 and JPEG files."""
    rng = np.random.default_rng(0)
    for name, live in iterate_wmca(step=51):
        write_recording(data_root / "WMCA" / name, [draw_image(live, rng) for _ in range(12)])
    surf = list(iterate_surf_challenge(dict.fromkeys(SURF_FRAMES, (24, 24)), people=4))
    write_surf_lists(data_root / "CASIA-SURF", surf)
    for directory, files in (
        ("CASIA-SURF", surf),
        ("CeFA", iterate_cefa((0, 200, 201), range(1, 13))),
    ):
        for name, live in files:
            padded_image = np.pad(draw_image(live, rng), ((16, 16), (16, 32), (0, 0)))
            write_image(data_root / directory / name, padded_image)
    return data_root
