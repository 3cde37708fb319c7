"""Sets replays up from the command line."""
