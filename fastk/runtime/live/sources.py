"""A camera, a stream or a video, read on its own thread so that only the newest frame waits."""

import time
from collections.abc import Callable
from contextlib import closing
from os import PathLike, fspath
from pathlib import Path
from threading import Condition, Event, Thread

import cv2
import numpy as np

from fastk.errors import UserError
from fastk.runtime.live.streams import READ_TIMEOUT_SECONDS, UNLIMITED, NetworkStream
from fastk.runtime.media.images import UnreadableError
from fastk.runtime.media.opening import open_capture, try_file
from fastk.runtime.media.video import TimedFrames, VideoReader
from fastk.runtime.prediction.redaction import redact_source

ReadPixels = Callable[[], np.ndarray]  # converts a frame to RGB, which a dropped frame never needs
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 4.0
EXPECTED_SOURCES = "A source is a camera's number or device, a stream's address or a video."


class Camera:
    """A local camera, by its index or its Video4Linux device file."""

    is_recording = False

    def __init__(self, device: int | Path) -> None:
        self._device = device
        self._capture: cv2.VideoCapture | None = None

    def open_device(self) -> cv2.VideoCapture:
        if self._capture is None:
            if isinstance(self._device, int):
                self._capture = cv2.VideoCapture(self._device)
            else:
                self._capture = cv2.VideoCapture(str(self._device), cv2.CAP_V4L2)
        return self._capture

    def iterate_timed_frames(self) -> TimedFrames:
        capture, self._capture = self.open_device(), None
        try:
            if not capture.isOpened():
                raise UnreadableError("it is not connected, or another program is using it")
            while True:
                has_frame, image = capture.read()
                if not has_frame:
                    return
                yield None, cv2.cvtColor(image, cv2.COLOR_BGR2RGB).view
        finally:
            capture.release()


def _open_source(
    source: int | str | PathLike[str], ca_file: str | Path | None
) -> tuple[str, Camera | VideoReader]:
    """Returns the source's printable name, and its reader."""
    text = str(source) if isinstance(source, int) else fspath(source)
    if isinstance(source, int | str) and text.strip().isdecimal():
        return f"camera {int(text)}", Camera(int(text))
    scheme, separator, _ = text.strip().partition("://")
    if separator and scheme.isalnum():
        stream = NetworkStream(text.strip(), ca_file)
        return stream.name, stream
    if (name := redact_source(text)) != text:
        raise UserError(f"The source is {name}. {EXPECTED_SOURCES}")
    path = Path(text).expanduser()
    if path.is_char_device():
        return text, Camera(path)
    media = try_file(lambda path: open_capture(path, limits=UNLIMITED), path)
    if isinstance(media, VideoReader):
        return text, media
    cause = media if isinstance(media, UnreadableError) else f"{path} is an image. Use predict"
    raise UserError(f"{cause}. {EXPECTED_SOURCES}")


class LiveSource:
    """A context manager that reads frames. A camera or a stream that disconnects is reopened.

    Attributes:
        name: Of a URL, only its scheme, host and port.
    """

    def __init__(self, source: int | str | PathLike[str], ca_file: str | Path | None) -> None:
        self.name, self._reader = _open_source(source, ca_file)
        self._newest_frame: tuple[float, ReadPixels] | None = None
        self._final_error: Exception | None = None
        self._is_interrupted = False
        self._retry_seconds = 0.0  # until the first frame
        self._changed, self._stop_event = Condition(), Event()
        self._thread = Thread(target=self._run_reader, daemon=True)

    def __enter__(self) -> LiveSource:
        if isinstance(self._reader, Camera):
            self._reader.open_device()  # macOS asks for permission only on the main thread
        self._start_time = time.monotonic()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join(READ_TIMEOUT_SECONDS + 1)

    def get_time(self) -> float:
        """Seconds since the source was opened."""
        return time.monotonic() - self._start_time

    def request_interrupt(self, *_: object) -> None:
        """A signal handler that makes the next `read_frame` raise KeyboardInterrupt."""
        self._is_interrupted = True

    def read_frame(self, timeout: float) -> tuple[float, np.ndarray] | None:
        """Returns the newest frame's time and pixels, or None after `timeout` seconds.

        Raises EOFError at the end of a recording.
        """
        if self._is_interrupted:
            raise KeyboardInterrupt
        with self._changed:
            self._changed.wait_for(lambda: self._newest_frame or self._final_error, timeout)
            frame, self._newest_frame = self._newest_frame, None
            if not frame and self._final_error:
                raise self._final_error
        if not frame:
            return None
        frame_time, read_pixels = frame
        return frame_time, read_pixels()

    def _read_frames(self) -> None:
        offset = None  # from a recording's timestamps to this clock
        with closing(self._reader.iterate_timed_frames()) as frames:
            for seconds, read_pixels in frames:
                if seconds is not None:
                    if (
                        offset is None
                        or abs(seconds + offset - self.get_time()) > READ_TIMEOUT_SECONDS
                    ):
                        offset = self.get_time() - seconds  # at the start, or after a gap
                    self._stop_event.wait(seconds + offset - self.get_time())
                if self._stop_event.is_set():
                    return
                self._retry_seconds = MIN_RETRY_SECONDS
                with self._changed:
                    self._newest_frame = self.get_time(), read_pixels
                    self._changed.notify()

    def _read_with_retries(self) -> None:
        while True:
            cause = None
            try:
                self._read_frames()
            except UnreadableError as error:
                cause = str(error)
            if not self._retry_seconds or (self._reader.is_recording and cause):
                raise UserError(f"{self.name} cannot be read: {cause or 'it holds no frame'}.")
            self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
            if self._reader.is_recording or self._stop_event.wait(self._retry_seconds):
                raise EOFError

    def _run_reader(self) -> None:
        try:
            self._read_with_retries()
        except Exception as error:  # `read_frame` raises it in the caller's thread
            with self._changed:
                self._final_error = error
                self._changed.notify()
