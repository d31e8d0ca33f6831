"""Timings beside peers. Run with `make bench` on a quiet machine."""
