"""Hypersim (Roberts et al., 2021), in its native layout."""
