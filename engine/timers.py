"""Where sequences sit out their delays."""

from heapq import heappop, heappush

from engine.duration import MILLISECOND
from engine.sequence import Sequence


class Timers:
    """Sequences that share a `due_time` share a heap entry."""

    def __init__(self) -> None:
        self._heap: list[int] = []
        self._sleepers: dict[int, dict[Sequence, None]] = {}

    def add(self, seq: Sequence) -> None:
        if (sleepers := self._sleepers.get(seq.due_time)) is None:
            sleepers = self._sleepers[seq.due_time] = {}
            heappush(self._heap, seq.due_time)
        sleepers[seq] = None

    def discard(self, seq: Sequence) -> None:
        if sleepers := self._sleepers.get(seq.due_time):
            sleepers.pop(seq, None)

    def next_time(self) -> int | None:
        heap = self._heap
        while heap and not self._sleepers[heap[0]]:
            del self._sleepers[heappop(heap)]
        return heap[0] if heap else None

    def add_cohort(self, cohort: dict[Sequence, None], due_time: int) -> None:
        if self._sleepers.setdefault(due_time, cohort) is cohort:
            heappush(self._heap, due_time)
        else:
            self._sleepers[due_time] |= cohort

    def pop_due(self, now: int) -> list[tuple[int, dict[Sequence, None]]]:
        heap, due = self._heap, []
        while heap and heap[0] <= now:
            due.append((heap[0], self._sleepers.pop(heappop(heap))))
        return due


_CROWD = 64  # running sequences
_BEAT = 2 * MILLISECOND
_LEAST_BEATS = 8  # in a gap


def fall_in_step(seq: Sequence, gap: int, num_running: int) -> bool:
    """In a crowd, move a sequence's next token to the nearest beat, which it then keeps with the others on it.

    Waking up for a token costs a wall clock more than the token does, and a real batch is in step anyway.
    Return whether it moved.
    """
    if num_running < _CROWD:
        return False
    beat = max(1, gap // max(_LEAST_BEATS, gap // _BEAT))
    phase = (seq.due_time + beat // 2) % gap
    seq.due_time += beat // 2 - phase % beat
    seq.in_step = True
    return True
