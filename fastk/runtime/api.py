"""The part of the Python API that needs only the runtime."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from fastk.errors import UserError
from fastk.runtime.challenge.challenge import LivenessChallenge
from fastk.runtime.hooks import Overrides
from fastk.runtime.live.sources import LiveSource
from fastk.runtime.live.watching import Event, OnFrame, Watcher
from fastk.runtime.prediction.predictor import Predictor

__all__ = ["LivenessChallenge", "Predictor", "watch"]


def watch(
    model: Any,
    source: int | str | Path,
    threshold: float | None = None,
    apcer: float | None = None,
    bpcer: float | None = None,
    overrides: Overrides = None,
    on_frame: OnFrame | None = None,
    ca_file: str | Path | None = None,
    roi: Sequence[float] | None = None,
    face_policy: str | None = None,
    device: str | None = None,
) -> Generator[Event]:
    """Does what `fastk watch` does: follows each face, and yields an `Event` for each change.

    Frames are judged only while you wait for the next event, so handle each one quickly. Leaving
    the loop closes the source. The arguments not listed here are those of `Predictor`.

    Args:
        model: A `Predictor`, or anything that one takes.
        source: A camera's number, a stream's address, or a video, which plays at its own speed.
        on_frame: Is called after each frame, with its RGB array and each face's `FaceState`.
            While the source stalls, the array is None.
        ca_file: The PEM certificates to trust for a TLS stream, in place of the system's.
    """
    frames = LiveSource(source, ca_file)
    options: dict[str, Any] = dict(threshold=threshold, apcer=apcer, bpcer=bpcer, device=device)
    options |= dict(overrides=overrides or None, roi=roi, face_policy=face_policy)
    options = {name: value for name, value in options.items() if value is not None}
    if not isinstance(model, Predictor):
        model = Predictor(model, **options)
    elif options:
        raise UserError(f"A Predictor has its own {' and '.join(options)}. Give that to it.")
    return Watcher(model, frames, on_frame).generate_events()
