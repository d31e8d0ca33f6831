"""The Numba rasterizer, shader and ray caster of procedural scenes."""
