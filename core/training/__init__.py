"""The trainer, and the run folder that it writes."""
