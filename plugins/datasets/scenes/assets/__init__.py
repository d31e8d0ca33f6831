"""Procedural meshes, textures and materials, shared by all scenes."""
