from .captures import open_cameras as open_cameras, open_capture as open_capture
from .lookup import Registry as Registry
