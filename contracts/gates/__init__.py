"""The acceptance gates, which must pass before a run of the `main` preset."""
