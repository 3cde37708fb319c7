"""What the simulated model says."""
