from .generation import generate_capture as generate_capture, generate_scene as generate_scene
from .kinds import KINDS as KINDS
from .scene import Scene as Scene
