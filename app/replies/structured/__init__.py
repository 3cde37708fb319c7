"""Text that fits a JSON Schema or a regular expression."""
