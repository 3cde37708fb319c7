"""A request on its way through the cluster, and the sequences that stand for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvcache.scope import BASE_SCOPE, CacheScope, LoraAdapter
from kvcache.tokens import TokenBlocks
from replay.tokens import RecordedPlan, UnspelledBlocks, UnspelledPlan
from replay.trace import Turn
from replay.workers import Leg, Pool


@dataclass(eq=False, slots=True)
class Request:
    turn: Turn
    later_turns: list[Turn]
    arrival_time: int
    source: Leg | None = None  # at a prefill worker
    sink: Leg | None = None  # at the worker that streams the reply
    is_cancelled: bool = False
    release_time: int | None = None  # of the source's blocks


class LegFactory:
    def __init__(self, adapters: Mapping[str, LoraAdapter], *, spells_tokens: bool) -> None:
        self._adapters = dict(adapters)
        self._spells_tokens = spells_tokens

    def create(self, request: Request, pool: Pool, now: int) -> Leg:
        """A request for no tokens is prefilled all the same, so it gets one that nobody sees."""
        turn, scope = request.turn, self._scope(request.turn)
        max_tokens = min(turn.output.length or 1, pool.max_output_tokens(turn.prompt.length))
        if self._spells_tokens:
            tokens = TokenBlocks(turn.prompt.spell(0, turn.prompt.length), pool.hasher, scope)
            leg = Leg(turn.id, tokens, RecordedPlan(turn.output), max_tokens, now, turn.priority)
        else:
            tokens = UnspelledBlocks(turn.prompt, turn.output, pool.hasher, scope)
            leg = Leg(turn.id, tokens, UnspelledPlan(), max_tokens, now, turn.priority)
        leg.request = request
        return leg

    def _scope(self, turn: Turn) -> CacheScope:
        if turn.lora is None:
            return CacheScope(None, turn.cache_salt) if turn.cache_salt else BASE_SCOPE
        # An adapter that no flag declared is taken as loaded, with its name for a path.
        unlisted = LoraAdapter(turn.lora, turn.lora, len(self._adapters) + 1)
        return CacheScope(self._adapters.setdefault(turn.lora, unlisted), turn.cache_salt)
