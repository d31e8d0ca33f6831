from .scene_model import SceneModel as SceneModel, build_record as build_record
