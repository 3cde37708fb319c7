"""Runs a trace through the engine on a virtual clock."""
