"""The queue of sequences that wait for admission."""

from collections.abc import Iterable
from heapq import heapify, heappop, heappush

from engine.sequence import Sequence


class WaitingQueue:
    """One lane per adapter, so that passing over the adapters beyond `max-loras` does not mean visiting their requests.

    A removed sequence stays in its heap until it surfaces or the heap is mostly such leftovers.
    """

    def __init__(self, *, by_priority: bool) -> None:
        self._by_priority = by_priority
        self._heaps: dict[str | None, list[tuple[int, int, Sequence]]] = {}
        self._num_requeued = 0
        self.sequences: set[Sequence] = set()
        self.lane_lengths: dict[str | None, int] = {}

    def add(self, seq: Sequence) -> None:
        self._push(seq, seq.priority if self._by_priority else 0)

    def requeue(self, seq: Sequence) -> None:
        """Take back a preempted sequence: at the front, or under `priority` in its place."""
        self._num_requeued += 1
        self._push(seq, seq.priority if self._by_priority else -self._num_requeued)

    def peek(self, adapters: Iterable[str] | None = None) -> Sequence | None:
        """The first in line; with `adapters`, the first that uses one of those or none."""
        heaps = self._heaps
        lanes = heaps if adapters is None else [lane for lane in (None, *adapters) if lane in heaps]
        first = None
        for lane in lanes:
            if first is None or heaps[lane][0] < first:
                first = heaps[lane][0]
        return first[2] if first else None

    def remove(self, seq: Sequence) -> None:
        """Take out the first in its lane, or any sequence that will never come back."""
        lane, waiting = seq.lora_name, self.sequences
        waiting.remove(seq)
        self.lane_lengths[lane] = length = self.lane_lengths[lane] - 1
        if not length:
            del self._heaps[lane], self.lane_lengths[lane]
            return
        heap = self._heaps[lane]
        while heap[0][2] not in waiting:
            heappop(heap)
        if len(heap) > 2 * length:
            heap[:] = [entry for entry in heap if entry[2] in waiting]
            heapify(heap)

    def _push(self, seq: Sequence, rank: int) -> None:
        lane = seq.lora_name
        heappush(self._heaps.setdefault(lane, []), (rank, seq.order, seq))
        self.lane_lengths[lane] = self.lane_lengths.get(lane, 0) + 1
        self.sequences.add(seq)
