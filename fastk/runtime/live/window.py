"""Shows a live source with its decisions. It uses Tk, since the headless OpenCV has no windows."""

import numpy as np

from fastk.errors import UserError
from fastk.runtime.live.monitor import FaceState
from fastk.runtime.prediction.drawing import draw_boxes
from fastk.runtime.prediction.predictions import ADVICE

MAX_WINDOW_SIDE = 960  # pixels on the longer side
NO_DISPLAY_MESSAGE = "--show needs a desktop, and Python's Tk (on Debian, the package python3-tk)"


class Window:
    """Call it with each frame. Once the user has closed it, that raises KeyboardInterrupt."""

    def __init__(self, title: str) -> None:
        try:
            import tkinter

            self._root = tkinter.Tk()
        except Exception as error:  # ImportError, or Tk's own
            raise UserError(f"{NO_DISPLAY_MESSAGE}: {error}") from None
        self._root.title(title)
        self._view, self._advice = tkinter.Label(), tkinter.Label(font=("", 14), text="Opening")
        self._view.pack()
        self._advice.pack()
        self._is_closed = False
        self._root.protocol("WM_DELETE_WINDOW", self._mark_closed)
        for key in ("q", "<Escape>"):
            self._root.bind(key, self._mark_closed)

    def _mark_closed(self, *_: object) -> None:
        self._is_closed = True

    def __call__(self, image: np.ndarray | None, faces: list[FaceState]) -> None:
        from PIL import ImageTk

        if image is None:
            self._view.configure(image="")
            self._advice.configure(text="Waiting for the source")
        else:
            shown = [face for face in faces if face.label != "no_face"]
            marks = [
                (face.box, face.label, f"{face.face}: {face.reason or face.label or '...'}")
                for face in shown
            ]
            # Tk holds no reference to the image.
            self._photo = ImageTk.PhotoImage(
                draw_boxes(image, marks, min(1, MAX_WINDOW_SIDE / max(image.shape)))
            )
            self._view.configure(image=self._photo)
            self._advice.configure(
                text=next((ADVICE[face.reason] for face in shown if face.reason), "")
            )
        self._root.update()
        if self._is_closed:
            self._root.destroy()
            raise KeyboardInterrupt
