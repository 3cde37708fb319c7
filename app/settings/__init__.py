"""One set of settings behind flags, environment variables and config files."""
