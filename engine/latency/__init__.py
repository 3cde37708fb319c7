"""Latency models: what replaces the forward pass."""
