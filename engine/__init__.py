"""The deterministic core: token ids and time in, tokens and events out. No I/O, clock or global randomness."""
