"""The baseline architecture."""
