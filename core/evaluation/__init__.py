"""Scores a model beside trivial baselines."""
