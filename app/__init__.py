"""The command line, the wall clock, the content of replies, and each way into the engine."""
