"""What a challenge answers."""

from dataclasses import dataclass, field

import numpy as np

from fastk.runtime.prediction.predictions import ScoredFace

FACE_CAMERA, TURN_LEFT, TURN_RIGHT = "face_camera", "turn_left", "turn_right"
CHALLENGE_ADVICE = {  # for each reason that only a challenge gives
    "wrong_turn": "The head turned the wrong way. Follow the arrow.",
    "early_turn": "The head turned too early. Wait for the arrow.",
    "no_turn": "The head did not turn in time. Turn further.",
    "flat_face": "The face narrowed as a tilted picture does. Turn only the head.",
    "pose_jump": "The head turned too fast. Turn more slowly.",
    "face_changed": "The picture changed suddenly. Hold the camera steady.",
    "face_lost": "The face left the picture. Keep it in view.",
    "low_frame_rate": "Frames arrived too slowly. Use a faster link or device.",
    "timeout": "The check took too long. Face the camera, and follow the arrow.",
    "low_score": "The face was not accepted as live.",
}


@dataclass(frozen=True)
class ChallengeState:
    """A challenge after its latest frame. It is true only if it has ended as live.

    Attributes:
        instruction: "face_camera", "turn_left" or "turn_right", which are the person's own left
            and right; or a retry reason to correct, such as "too_dark".
        completed_turn_count: Of `turn_count`.
        turn_count: The number of turns that the challenge asks for.
        label: None until the end; then "live", "spoof" or "retry".
        reason: Why the label is not "live".
        score: At the end, the passive model's score of the frontal frames, if it judged enough.
        reference_image: If live, the best frontal frame, in the channel order that it came in.
        reference_face: If live, the box and landmarks of the tracked face in that frame.
    """

    instruction: str
    completed_turn_count: int
    turn_count: int
    label: str | None = None
    reason: str | None = None
    score: float | None = None
    reference_image: np.ndarray | None = field(default=None, repr=False, compare=False)
    reference_face: ScoredFace | None = None

    def __bool__(self) -> bool:
        return self.label == "live"


class ChallengeFailure(Exception):
    """Ends a challenge. It never reaches the caller, who gets `reason` in the state."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
