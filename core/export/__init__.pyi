from .camera_path import build_flythrough_cameras as build_flythrough_cameras
from .flythrough import write_flythrough as write_flythrough
from .frames import render_to_folder as render_to_folder
from .mesh import export_glb as export_glb, export_ply as export_ply, extract_surface as extract_surface
from .splats import SplatExport as SplatExport, export_splats as export_splats
