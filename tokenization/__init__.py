"""Text to token ids and back: tokenizers, chat templates, and the model files that they come from."""
