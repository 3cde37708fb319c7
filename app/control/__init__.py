"""Ways for a test to steer a running simulator."""
