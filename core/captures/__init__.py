"""Posed photographs on disk."""
