"""vLLM's gRPC service. Only `gateway` is imported before a gRPC client appears."""
