"""A few captures of WMCA, CeFA, PADISI-Face and CASIA-SURF, with depth, infrared and lists."""

from itertools import product

import numpy as np

from support.public_trees import write_lines, write_recording
from support.training import draw_image, write_image

LIST_SPLITS = ("train", "val", "test")
PADISI_SPLITS = ("train", "valid", "test")
PEOPLE_PER_SPLIT = 2
SIZE = 32


def draw_planes(live, rng, size=SIZE):
    """Returns depth and infrared [2, size, size]: a dome if `live`, and otherwise a slope."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    relief = (x**2 + y**2) / 2 if live else (x + 1) / 2
    planes = [60 + 120 * relief, 200 - 120 * relief]
    return (planes + rng.normal(0, 2, (2, size, size))).astype(np.uint8)


def format_list_line(clip, colour, frame, live):
    paths = (f"{clip}/{directory}/{frame}.jpg" for directory in (colour, "depth", "ir"))
    return f"{' '.join(paths)} {int(live)}"


def write_masked_frame(root, clip, colour, frame, live, rng):
    """Writes faces on black, whose depth and infrared have another size than the colour."""
    padded = np.pad(draw_image(live, rng), ((8, 8), (16, 8), (0, 0)))
    write_image(root / clip / colour / f"{frame}.jpg", padded)
    for name, plane in zip(("depth", "ir"), draw_planes(live, rng, 24), strict=True):
        image = np.pad(plane, ((16, 0), (0, 0)))[..., None].repeat(3, axis=2)
        write_image(root / clip / name / f"{frame}.jpg", image)


def write_padisi_lists(root, rows):
    """Writes the owner's files for `rows`: (trial, ground truth, person, partition)."""
    header = "transaction_id,trial_id,trial_name"
    labels = [f"ab12,{trial},FACE_1,{code},{person}" for trial, code, person, _ in rows]
    write_lines(
        root / "padisi_USC_FACE_ground_truth.csv",
        [f"{header},ground_truth,participant_id", *labels],
    )
    splits = [f"ab12,{trial},FACE_1,{split}" for trial, *_, split in rows]
    write_lines(
        root / "padisi_USC_FACE_dataset_partition_3folds_part0.csv",
        [f"{header},partition_name", *splits],
    )


def write_wcps(data_root):
    """Each split has two people, with a live capture and an attack. Frame 2 is never listed."""
    rng = np.random.default_rng(0)
    lines = {key: [] for key in product("WCS", LIST_SPLITS)}
    padisi_rows = []
    for index, number, live in product(range(3), range(PEOPLE_PER_SPLIT), (True, False)):
        split, person = LIST_SPLITS[index], (0, 200, 300)[index] + number

        video = f"{person:03}_01_000_{'0_00' if live else '3_01'}"
        colour = [draw_image(live, rng) for _ in range(40)]
        write_recording(data_root / f"WMCA/RGB/{video}.hdf5", colour)
        cdit = [np.dstack([rgb[..., 1], *draw_planes(live, rng), rgb[..., 0]]) for rgb in colour]
        write_recording(data_root / f"WMCA/CDIT/{video}.hdf5", cdit)
        lines["W", split].append(format_list_line(f"WMCA/R/{video}", "color", "0012", live))

        part, cut = ("real", "real") if live else ("fake", "01_e_s")
        surf = f"{part}_part/{part}_{split}_part/CLKJ_AS{person:04}/{cut}.rssdk"
        cefa = f"CeFA-Race/AF/AF-{person:03}/1_{person:03}_{'1_1_1' if live else '3_1_4'}"
        for letter, title, clip, directory in (
            ("S", "CASIA-SURF", surf, "color"),
            ("C", "CeFA", cefa, "profile"),
        ):
            for frame in ("0001", "0002"):
                write_masked_frame(data_root / title, clip, directory, frame, live, rng)
            lines[letter, split].append(format_list_line(f"Top/{clip}", directory, "0001", live))

        trial = f"z{person:06}{int(live)}"
        data = np.zeros((1, 22, SIZE, SIZE), np.float32)
        data[0, 2::-1] = draw_image(live, rng).transpose(2, 0, 1) / 255
        data[0, [4, 3]] = draw_planes(live, rng) / 255
        (data_root / "PADISI-Face").mkdir(exist_ok=True)
        name = f"ID_ab12_{trial}_FACE_1" if number else trial
        np.savez(data_root / f"PADISI-Face/{name}.npz", data=data)
        padisi_rows.append((trial, "m00000" if live else "m50503", person, PADISI_SPLITS[index]))
    write_padisi_lists(data_root / "PADISI-Face", padisi_rows)
    for (letter, split), rows in lines.items():
        title = {"W": "WMCA", "C": "CeFA", "S": "CASIA-SURF"}[letter]
        write_lines(data_root / title / f"MMDG-Benchmark/{letter}-{split}.txt", rows)
    return data_root
