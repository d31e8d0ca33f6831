"""Refines a state into Gaussians, by bounded and gated optimization against its context images."""
