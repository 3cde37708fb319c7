"""Where sequences sit out their delays."""

from heapq import heappop, heappush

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
_MAX_COHORT = 512
_TOKENS_FOR_A_WHOLE_GAP = 100


def fall_in_step(seq: Sequence, gap: int, num_running: int) -> bool:
    """In a crowd, move a sequence's next token to the nearest beat, which it then keeps with the others on it.

    Waking up for a token costs a wall clock more than the token does, and a real batch is in step anyway. The beats
    divide the gap finely enough that the move changes the time of a reply by at most about 0.5%.
    Return whether it moved.
    """
    if num_running < _CROWD:
        return False
    num_tokens_left = seq.plan_ahead(_TOKENS_FOR_A_WHOLE_GAP)
    num_beats = max(-(-_TOKENS_FOR_A_WHOLE_GAP // num_tokens_left), num_running // _MAX_COHORT)
    beat = max(1, gap >> (num_beats - 1).bit_length())
    seq.due_time = (seq.due_time + beat // 2) // beat * beat
    seq.in_step = True
    return True
