"""Data sets and capture readers."""
