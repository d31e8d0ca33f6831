"""The dense representation: a voxel grid, rendered by ray marching."""
