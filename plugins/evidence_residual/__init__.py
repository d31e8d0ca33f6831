"""The evidence-residual architecture."""
