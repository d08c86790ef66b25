"""Holds the service's challenges, within limits of number and time."""

import asyncio
import secrets
import time
from collections.abc import Callable
from threading import Lock

from starlette.exceptions import HTTPException

from fastk.runtime.challenge.session import ChallengeSession

MAX_CHALLENGE_COUNT = 10_000
START_TIMEOUT_SECONDS = 120  # from creation to the first frame
RESULT_RETENTION_SECONDS = 60
SWEEP_INTERVAL_SECONDS = 1
ID_BYTES = 24
Clock = Callable[[], float]


class StoredChallenge:
    """One challenge. Hold `lock` to change `session` or `reference_url`.

    Attributes:
        reference_url: The best frontal frame so far, as a data URL.
        is_receiving: Whether a request for a frame is in progress.
    """

    def __init__(self, session: ChallengeSession, now: float) -> None:
        self.session, self.lock, self.is_receiving = session, Lock(), False
        self.reference_url: str | None = None
        self._expiry_time, self._has_ended = now + START_TIMEOUT_SECONDS, False

    def update_expiry(self, now: float) -> None:
        """Starts the retention period of a challenge that has just ended. Hold `lock`."""
        state = self.session.state
        if state.label and not self._has_ended:
            self._expiry_time, self._has_ended = now + RESULT_RETENTION_SECONDS, True
            if not state:
                self.reference_url = None

    def has_expired(self, now: float) -> bool:
        """A running challenge does not expire: its own time limits end it first."""
        is_running = self.session.has_started and not self._has_ended
        return not is_running and now > self._expiry_time

    def apply_timeouts(self, now: float) -> None:
        """Ends the challenge if a time limit has passed, unless a frame is being processed."""
        if self.lock.acquire(blocking=False):
            try:
                self.session.check_timeout(now)
                self.update_expiry(now)
            finally:
                self.lock.release()


class ChallengeStore:
    """Maps secret ids to challenges. Use it on one event loop."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self.clock = clock
        self._challenges: dict[str, StoredChallenge] = {}
        self._sweep_timer: asyncio.TimerHandle | None = None

    def add_challenge(self, session: ChallengeSession) -> str:
        """Returns the new challenge's id."""
        if len(self._challenges) >= MAX_CHALLENGE_COUNT:
            raise HTTPException(
                503,
                f"The service holds {MAX_CHALLENGE_COUNT} challenges. Try again, and DELETE each "
                "one after reading its result.",
                {"Retry-After": "5"},
            )
        challenge_id = secrets.token_urlsafe(ID_BYTES)
        self._challenges[challenge_id] = StoredChallenge(session, self.clock())
        self._schedule_sweep()
        return challenge_id

    def get_challenge(self, challenge_id: str) -> StoredChallenge:
        challenge, now = self._challenges.get(challenge_id), self.clock()
        if challenge:
            challenge.apply_timeouts(now)
        if challenge is None or challenge.has_expired(now):
            raise HTTPException(
                404, "The challenge does not exist, or has expired. Create another."
            )
        return challenge

    def remove_challenge(self, challenge_id: str) -> None:
        self.get_challenge(challenge_id)
        del self._challenges[challenge_id]

    def _schedule_sweep(self) -> None:
        if self._challenges and self._sweep_timer is None:
            loop = asyncio.get_running_loop()
            self._sweep_timer = loop.call_later(SWEEP_INTERVAL_SECONDS, self._remove_expired)

    def _remove_expired(self) -> None:
        """Runs on a timer, so that images are dropped even if no further request arrives."""
        now, self._sweep_timer = self.clock(), None
        for challenge in self._challenges.values():
            challenge.apply_timeouts(now)
        self._challenges = {
            challenge_id: challenge
            for challenge_id, challenge in self._challenges.items()
            if not challenge.has_expired(now)
        }
        self._schedule_sweep()
