"""The one path from any API into the engine."""
