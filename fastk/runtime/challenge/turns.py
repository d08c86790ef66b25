"""Gives the instructions of a challenge one at a time, and checks each against the head's pose."""

from random import Random

from fastk.runtime.challenge.pose import Pose, PoseFilter
from fastk.runtime.challenge.states import FACE_CAMERA, TURN_LEFT, TURN_RIGHT, ChallengeFailure

MIN_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.3, 1.1  # from the end of a turn to an instruction
TURN_TIMEOUT_SECONDS = 3.0  # from an instruction to the completed turn


def draw_directions(random: Random, turn_count: int) -> list[str]:
    """Draws uniformly from the 2 ** `turn_count` - 4 sequences that are not of period 1 or 2.

    A looped recording of one turn, or of a look to each side, has such a period.
    """
    while True:
        directions = random.choices([TURN_LEFT, TURN_RIGHT], k=turn_count)
        if directions[2:] != directions[:-2]:
            return directions


class TurnSequence:
    """Each turn is a delay, an instruction once the head faces the camera, and the turn itself."""

    def __init__(self, random: Random, turn_count: int) -> None:
        self._random, self._directions = random, draw_directions(random, turn_count)
        self.instruction, self.completed_count = FACE_CAMERA, 0
        # Any turn is allowed until the head is first judged, and a completed one until it returns.
        self._allowed_directions = {TURN_LEFT, TURN_RIGHT}
        self._delay_end_time: float | None = None
        self._instruction_time = 0.0

    @property
    def is_complete(self) -> bool:
        return self.completed_count == len(self._directions)

    def check_timeout(self, timestamp: float) -> None:
        is_turning = self.instruction != FACE_CAMERA
        if is_turning and timestamp - self._instruction_time > TURN_TIMEOUT_SECONDS:
            raise ChallengeFailure("no_turn")

    def add_pose(self, pose_filter: PoseFilter, timestamp: float, is_judged: bool) -> None:
        """`is_judged` is whether the passive model could judge the latest frontal frames."""
        pose = pose_filter.pose
        if pose.is_turned:
            self._delay_end_time = None
            self._add_turn(pose)
            return
        if self._delay_end_time is None:
            delay_seconds = self._random.uniform(MIN_DELAY_SECONDS, MAX_DELAY_SECONDS)
            self._delay_end_time = timestamp + delay_seconds
        if self.instruction == FACE_CAMERA and pose.is_frontal and is_judged:
            self._allowed_directions = set()
            if timestamp >= self._delay_end_time and pose_filter.is_still:  # no turn is under way
                self.instruction = self._directions[self.completed_count]
                self._instruction_time = timestamp

    def _add_turn(self, pose: Pose) -> None:
        direction = TURN_LEFT if pose.yaw > 0 else TURN_RIGHT
        if direction == self.instruction:
            if pose.is_flat:
                raise ChallengeFailure("flat_face")
            self.instruction, self._allowed_directions = FACE_CAMERA, {direction}
            self.completed_count += 1
        elif direction not in self._allowed_directions:
            is_waiting = self.instruction == FACE_CAMERA
            raise ChallengeFailure("early_turn" if is_waiting else "wrong_turn")
