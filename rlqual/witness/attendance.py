"""Which rollouts and updates the witness attends. Every worker is told the same, so all decide alike."""

from dataclasses import dataclass, field

SMALL_MODEL = 5_000_000  # parameters; below this the witness is cheap, and attends more
SMALL_MODEL_VISITS = 3
SAMPLES_OF_A_SMALL_MODEL, SAMPLES_OF_A_LARGE_MODEL = 16, 6  # of one rollout on one worker


@dataclass
class Attendance:
    small_model: bool
    weights_moved: bool = False
    _seen: set[tuple[object, ...]] = field(default_factory=set)

    def rollout_is_due(self, index: int) -> bool:
        """The first, and the first after the weights have moved."""
        return self._first_time("rollout", self.weights_moved) or self._is_cheap(index)

    def update_is_due(self, index: int, signal: bool, off_policy: bool) -> bool:
        """The first with signal; the first with signal after the weights have moved; and the first off-policy one."""
        if not signal:
            return self._is_cheap(index)
        firsts = [
            self._first_time("signal"),
            self.weights_moved and self._first_time("moved"),
            self.weights_moved and off_policy and self._first_time("off-policy"),
        ]
        return any(firsts) or self._is_cheap(index)

    def sample_stride(self, samples: int) -> int:
        return max(1, -(-samples // (SAMPLES_OF_A_SMALL_MODEL if self.small_model else SAMPLES_OF_A_LARGE_MODEL)))

    def _is_cheap(self, index: int) -> bool:
        return self.small_model and index <= SMALL_MODEL_VISITS

    def _first_time(self, *occasion: object) -> bool:
        new = occasion not in self._seen
        self._seen.add(occasion)
        return new
