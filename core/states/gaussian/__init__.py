"""The Gaussian representation: 3D Gaussians with spherical harmonics, alpha-composited in depth order."""
