"""What the roofline calculator knows of models and GPUs."""
