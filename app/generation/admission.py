"""The limits on the queue."""

from app.errors import RequestError
from app.settings.sections import ApiSettings
from engine.core import Engine


def queue_refusal(engine: Engine, limits: ApiSettings, num_new: int) -> RequestError | None:
    scheduler, num_unfinished = engine.scheduler, engine.num_unfinished + num_new
    if limits.max_num_queued_reqs is not None and num_unfinished > limits.max_num_queued_reqs:
        return RequestError.of_status(503, "The engine is busy. Try again later, or on another instance.")
    if (limit := limits.max_waiting_queue_length) is None:
        return None
    num_slots = scheduler.settings.max_num_seqs
    if num_new > num_slots + limit:
        return RequestError(f"The request asks for {num_new} replies, but slots and queue hold {num_slots + limit}.")
    # While nobody waits, the next pass is taken to fill the free slots.
    if num_unfinished - (len(scheduler.running) if scheduler.waiting.sequences else num_slots) > limit:
        return RequestError(f"The waiting queue is full: it holds {limit} requests.", status=429, kind="RateLimitError")
    return None
