"""The progress bar."""

import math
from typing import Any

from jaxobj._core.process import uninterrupted

_QUIET_SECONDS = 3.0


class Bar:
    """It appears once training has taken a while. Time spent compiling never counts."""

    def __init__(self, rounds: int, is_wanted: bool) -> None:
        self.rounds = rounds
        self.shown: Any = None
        self.wait = _QUIET_SECONDS if is_wanted else math.inf

    def report(self, done: int, seconds: float, has_compiled: bool) -> None:
        """A stretch has ended, after so many `seconds`."""
        if self.shown is not None:
            if has_compiled:
                self.shown.unpause()  # it forgets the time since it was last drawn
            else:
                self.shown.update(done - self.shown.n)
        elif not has_compiled:
            self.wait -= seconds
            if self.wait <= 0:
                with uninterrupted():
                    from tqdm import tqdm

                self.shown = tqdm(total=self.rounds, initial=done, unit="round", leave=False)

    def close(self) -> None:
        if self.shown is not None:
            self.shown.close()
