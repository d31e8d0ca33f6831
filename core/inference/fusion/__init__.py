"""Fuses the depth maps of a whole capture into one surfel state. Nothing here is learned."""
