"""Plays vLLM 0.35's engine core, behind vLLM's own frontend."""
