"""The official file names of the four OCIM datasets. Each generator yields (path, is live)."""

from itertools import product

import numpy as np

from support.training import draw_image, touch_files, write_video

MSU_TRAIN = (2, 3, 5, 6, 7, 8, 9, 11, 12, 21, 22, 34, 53, 54, 55)
MSU_TEST = (1, 13, 14, 23, 24, 26, 28, 29, 30, 32, 33, 35, 36, 37, 39, 42, 48, 49, 50, 51)


def iterate_oulu(subject_count=None):
    users = {"Train": range(1, 21), "Dev": range(21, 36), "Test": range(36, 56)}
    for split, subjects in users.items():
        conditions = list(product(range(1, 7), range(1, 4)))[:subject_count]
        for user, (phone, session), file in product(
            subjects[:subject_count], conditions, range(1, 6)
        ):
            yield f"{split}_files/{phone}_{session}_{user:02}_{file}.avi", file == 1


def iterate_casia(subject_count=None):
    files = [*map(str, range(1, 9)), *(f"HR_{n}" for n in range(1, 5))]
    for split, subjects in {"train": range(1, 21), "test": range(1, 31)}.items():
        for subject, file in product(subjects[:subject_count], files):
            yield f"{split}_release/{subject}/{file}.avi", file in ("1", "2", "HR_1")


def iterate_replay(subject_count=None):
    attacks = [("print", "highdef", "photo")]
    attacks += [
        (device, device, medium)
        for device in ("mobile", "highdef")
        for medium in ("photo", "video")
    ]
    clients = {"train": range(1, 16), "devel": range(16, 31), "test": [31, *range(101, 120)]}
    for split, subjects in clients.items():
        for client, light in product(subjects[:subject_count], ("adverse", "controlled")):
            client_name = f"client{client:03}_session01"
            yield f"enroll/{split}/{client_name}_webcam_enroll_{light}.mov", True
            for take in (1, 2):
                yield f"{split}/real/{client_name}_webcam_authenticate_{light}_{take}.mov", True
            for support, (device, source, medium) in product(("fixed", "hand"), attacks):
                name = f"attack_{device}_{client_name}_{source}_{medium}_{light}.mov"
                yield f"{split}/attack/{support}/{name}", False


def iterate_msu(subject_count=None):
    cameras = {"android": "mp4", "laptop": "mov"}.items()
    for client, (camera, suffix) in product(
        MSU_TRAIN[:subject_count] + MSU_TEST[:subject_count], cameras
    ):
        client_name = f"client{client:03}_{camera}_SD"
        yield f"scene01/real/real_{client_name}_scene01.{suffix}", True
        for kind in ("ipad_video", "iphone_video", "printed_photo"):
            yield f"scene01/attack/attack_{client_name}_{kind}_scene01.{suffix}", False


TREES = {"oulu": iterate_oulu, "casia": iterate_casia, "replay": iterate_replay, "msu": iterate_msu}
DIRECTORIES = {
    "oulu": "OULU-NPU",
    "casia": "CASIA-FASD",
    "replay": "Replay-Attack",
    "msu": "MSU-MFSD/MSU-MFSD-Publish",
}


def write_msu_lists(root):
    for split, clients in (("train", MSU_TRAIN), ("test", MSU_TEST)):
        text = "".join(f"{client:02}\r\n" for client in clients)
        (root / f"{split}_sub_list.txt").write_bytes(text.encode())


def write_names(root, dataset):
    """Writes the whole dataset as empty files."""
    touch_files(root, *(name for name, _ in TREES[dataset]()))
    if dataset == "msu":
        write_msu_lists(root)
    return root


def write_videos(data_root):
    """Writes two subjects of each split of each dataset, as video in that dataset's codec."""
    rng = np.random.default_rng(0)
    for dataset, tree in TREES.items():
        root = data_root / DIRECTORIES[dataset]
        for name, live in tree(subject_count=2):
            codec = {"casia": "mpeg4", "msu": "libx264" if "android" in name else "prores"}
            frames = [draw_image(live, rng) for _ in range(16)]
            write_video(root / name, frames, codec.get(dataset, "mjpeg"))
    write_msu_lists(data_root / DIRECTORIES["msu"])
    return data_root
