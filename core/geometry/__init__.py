"""Projection, rays and sampling, on plain tensors and cameras."""
