"""Block hashing, the block pool, and the events that announce its contents."""
