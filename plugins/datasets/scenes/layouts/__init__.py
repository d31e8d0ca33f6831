"""Generators that arrange meshes, lights and cameras into one kind of scene each."""
