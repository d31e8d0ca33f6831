from .pipeline import Reconstruction as Reconstruction, reconstruct as reconstruct
