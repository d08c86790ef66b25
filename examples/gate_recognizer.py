"""Gates a face recogniser, so that the face that was judged is the face that is recognised.

python examples/gate_recognizer.py MODEL SFACE_ONNX GALLERY_DIRECTORY PHOTO

The gallery has one photo of each person, as NAME.jpg. The recogniser is OpenCV's SFace; to use
another, replace `SFaceEmbedder`. The exit status is 0 only if a known, live person is recognised.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

import fastk
from fastk.errors import UserError
from fastk.runtime.prediction.predictions import Prediction, ScoredFace

MIN_COSINE_SIMILARITY = 0.363  # OpenCV's threshold for SFace on LFW; measure your own
EmbedFace = Callable[[np.ndarray, ScoredFace], np.ndarray]


class SFaceEmbedder:
    """Aligns a face by the landmarks that fastk found, so that no second detector runs."""

    def __init__(self, model_file: Path) -> None:
        self.recognizer = cv2.FaceRecognizerSF.create(str(model_file), "")

    def __call__(self, frame: np.ndarray, face: ScoredFace) -> np.ndarray:
        """Returns a unit vector for `face`, one of a prediction's `faces`, in the BGR `frame`."""
        detection = np.float32([*face.box, *np.ravel(face.landmarks)])
        embedding = self.recognizer.feature(self.recognizer.alignCrop(frame, detection)).ravel()
        return embedding / np.linalg.norm(embedding)


class GatedRecognizer:
    """Each image is decoded once and searched once, and both models get those same pixels."""

    def __init__(self, model: str | Path, embed_face: EmbedFace) -> None:
        # "largest" is safe here, because no face but `faces[0]` ever reaches the recogniser.
        self.predictor = fastk.Predictor(model, face_policy="largest")
        self.embed_face, self.gallery = embed_face, {}

    def enroll_person(self, name: str, frame: np.ndarray) -> None:
        """Adds the largest face of a trusted photo, which need not be live."""
        if not (faces := self.predictor(frame, channels="bgr").faces):
            raise UserError(f"The gallery photo of {name!r} shows no face.")
        self.gallery[name] = self.embed_face(frame, faces[0])

    def identify_person(self, frame: np.ndarray) -> tuple[Prediction, str | None]:
        """Returns the prediction, and a name if the largest face is live and is in the gallery."""
        prediction = self.predictor(frame, channels="bgr")
        if not prediction.live:
            return prediction, None
        embedding = self.embed_face(frame, prediction.faces[0])
        similarities = {name: embedding @ enrolled for name, enrolled in self.gallery.items()}
        name = max(similarities, key=similarities.get, default=None)
        return prediction, name if name and similarities[name] >= MIN_COSINE_SIMILARITY else None


def read_frame(path: Path) -> np.ndarray:
    if (frame := cv2.imread(str(path))) is None:
        raise UserError(f"{path} is not a readable image.")
    return frame


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "sface_onnx", "gallery_directory", "photo"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    try:
        recognizer = GatedRecognizer(arguments.model, SFaceEmbedder(arguments.sface_onnx))
        for path in sorted(arguments.gallery_directory.glob("*.jpg")):
            recognizer.enroll_person(path.stem, read_frame(path))
        if not recognizer.gallery:
            raise UserError(f"{arguments.gallery_directory} holds no NAME.jpg.")
        prediction, name = recognizer.identify_person(read_frame(arguments.photo))
    except (UserError, cv2.error) as error:
        parser.error(str(error))
    rejection = "unknown person" if prediction.live else prediction.reason or prediction.label
    print(f"accepted: {name}" if name else f"rejected: {rejection}")
    return 0 if name else 1


if __name__ == "__main__":
    sys.exit(main())
