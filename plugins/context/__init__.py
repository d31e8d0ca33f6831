"""Context samplers and context transforms."""
