"""Renders a head that turns, and cameras that show it to a challenge."""

from functools import cache
from random import Random

import cv2
import numpy as np

import support.marker_detector  # noqa: F401
from support.training import draw_image

MARKER_OVERRIDES = {"protocol.crop.detector.type": "Markers"}
WIDTH, HEIGHT = 160, 120
# x to the image's right, y down, and z towards the camera, in pixels from the head's centre.
LANDMARKS = np.array([(-13, -10, 20), (13, -10, 20), (0, 3, 32), (-10, 17, 20), (10, 17, 20)])
# A person who faces an unmirrored camera has their own left on the image's right.
TARGET_DEGREES = {"turn_left": 42, "turn_right": -42}
DEGREES_PER_SECOND = 90
HAIR_STYLES = {"first": (190, 350, (45, 35, 35)), "second": (190, 350, (255, 240, 255))}  # an arc


@cache
def render_head(degrees=0, live=True, person="first", center=(80, 60), scale=1.0):
    """Returns a black RGB image with a head that is turned by `degrees` to its own left."""
    mask, axes = np.zeros((HEIGHT, WIDTH), np.uint8), (round(34 * scale), round(42 * scale))
    cv2.ellipse(mask, center, axes, 0, 0, 360, 255, cv2.FILLED)
    texture = draw_image(live, np.random.default_rng(0), WIDTH)[:HEIGHT]
    image = texture * (mask[..., None] > 0)
    hair_axes = axes[0] - 7, axes[1] - 7
    cv2.ellipse(image, center, hair_axes, 0, *HAIR_STYLES[person], round(14 * scale))
    x, y, z = scale * LANDMARKS.T
    angle = np.radians(degrees)
    for point in np.column_stack([x * np.cos(angle) + z * np.sin(angle), y]) + center:
        subpixel_center = np.round(16 * point).astype(int).tolist()
        cv2.circle(
            image, subpixel_center, round(40 * scale), (0, 255, 0), cv2.FILLED, cv2.LINE_AA, 4
        )
    return image


@cache
def render_tilted_photo(degrees, head_degrees=0):
    """Returns a picture of a head, rotated by `degrees` about its vertical axis, in perspective."""
    center, distance, angle = np.array([WIDTH, HEIGHT]) / 2, 2 * WIDTH, np.radians(degrees)
    corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * center
    depths = distance + corners[:, :1] * np.sin(angle)
    projected = corners * [np.cos(angle), 1] * distance / depths
    matrix = cv2.getPerspectiveTransform(*np.float32([corners + center, projected + center]))
    return cv2.warpPerspective(render_head(head_degrees), matrix, (WIDTH, HEIGHT))


class SteeredCamera:
    """Shows a head that follows each instruction after a reaction time.

    Args:
        render: Returns the image for an angle in degrees.
        targets: The angle for each instruction. For any other, it is 0.
    """

    def __init__(
        self, render=render_head, targets=TARGET_DEGREES, speed=DEGREES_PER_SECOND, seed=0
    ):
        self.render, self._targets, self._speed, self._random = render, targets, speed, Random(seed)
        self._instruction, self._reaction_time = None, 0
        self._degrees = self._target_degrees = self._timestamp = 0

    def __call__(self, timestamp, instruction):
        if instruction != self._instruction:
            self._instruction = instruction
            self._reaction_time = self._timestamp + self._random.uniform(0.3, 0.6)
        if timestamp >= self._reaction_time:
            self._target_degrees = self._targets.get(instruction, 0)
        max_step = self._speed * (timestamp - self._timestamp)
        self._degrees += np.clip(self._target_degrees - self._degrees, -max_step, max_step)
        self._timestamp = timestamp
        return self.render(round(self._degrees))


def run_challenge(challenge, camera, frame_rate=10):
    """Returns the timestamp and the state after each frame. `camera` is as a `SteeredCamera`."""
    history, state = [], challenge.state
    while not state.label:
        timestamp = len(history) / frame_rate
        state = challenge.update(camera(timestamp, state.instruction), timestamp, channels="rgb")
        history.append((timestamp, state))
    return history
