"""Adapters that give the checks one interface to each kind of plugin."""
