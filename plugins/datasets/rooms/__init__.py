"""Procedural rooms of boxes, ellipsoids and cylinders, ray traced with exact depth and normals."""
