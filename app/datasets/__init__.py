"""Replies from a SQLite file in llm-d-inference-sim's format, and the means to make one."""
