"""The progress bar."""

import math
from typing import Any

from jaxobj._core.process import uninterrupted

_QUIET_SECONDS = 3.0


class Bar:
    """It appears once training has taken a while. Time spent compiling never counts."""

    def __init__(self, is_wanted: bool) -> None:
        self.rounds: int | None = None  # in all, once that is known
        self.done = 0
        self.shown: Any = None
        self.wait = _QUIET_SECONDS if is_wanted else math.inf

    def expect(self, rounds: int) -> None:
        """So many more."""
        self.rounds = self.done + rounds
        if self.shown is not None:
            self.shown.total = self.rounds

    def report(self, rounds: int, seconds: float, has_compiled: bool) -> None:
        """A stretch of so many `rounds` has ended, after so many `seconds`."""
        self.done += rounds
        if self.shown is not None:
            if has_compiled:
                self.shown.unpause()  # it forgets the time since it was last drawn
            else:
                self.shown.update(self.done - self.shown.n)
        elif not has_compiled and self.done != self.rounds:
            self.wait -= seconds
            if self.wait <= 0:
                with uninterrupted():
                    from tqdm import tqdm

                self.shown = tqdm(total=self.rounds, initial=self.done, unit="round", leave=False)

    def close(self) -> None:
        if self.shown is not None:
            self.shown.close()
