from .atomic import atomic_write_path as atomic_write_path, write_atomically as write_atomically
from .images import to_pil_image as to_pil_image
from .locking import hold_lock as hold_lock
from .manifests import compute_file_checksum as compute_file_checksum
from .outputs import write_output_directory as write_output_directory, write_output_file as write_output_file
from .tensor_files import (
    find_tensor_file_error as find_tensor_file_error,
    load_tensors as load_tensors,
    open_tensors as open_tensors,
    read_header as read_header,
    save_tensors as save_tensors,
    write_tensor_output as write_tensor_output,
)
from .versioned import read_versioned_json as read_versioned_json, write_versioned_json as write_versioned_json
