from .alignment import Alignment as Alignment, align_frame as align_frame, stack_views as stack_views
from .capture import (
    INVALID_POSE as INVALID_POSE,
    LOST_POSE as LOST_POSE,
    MAX_FRAMES as MAX_FRAMES,
    Capture as Capture,
    Decoder as Decoder,
    ExcludedFrame as ExcludedFrame,
    decode_frame as decode_frame,
    frame_cameras as frame_cameras,
    get_natural_sort_key as get_natural_sort_key,
    load_labelled_views as load_labelled_views,
    load_masked_views as load_masked_views,
    load_views as load_views,
    require_mostly_valid_poses as require_mostly_valid_poses,
    sort_frames_by_name as sort_frames_by_name,
    stack_poses as stack_poses,
    validate_frame_count as validate_frame_count,
)
from .conventions import Convention as Convention, are_poses as are_poses, to_homogeneous as to_homogeneous
from .files import (
    find_image as find_image,
    find_image_directory as find_image_directory,
    find_mask as find_mask,
    list_images as list_images,
)
from .frame import Frame as Frame, Labels as Labels
from .images import (
    fit_lens_to_image as fit_lens_to_image,
    open_image as open_image,
    read_image_size as read_image_size,
    read_map as read_map,
    to_rgb as to_rgb,
)
from .lens import Lens as Lens, build_lens as build_lens, require_image_size as require_image_size
from .loading import (
    FrameImage as FrameImage,
    iterate_frame_images as iterate_frame_images,
    load_frame_images as load_frame_images,
)
from .selection import (
    compute_embedding_distances as compute_embedding_distances,
    embed_poses as embed_poses,
    find_frames as find_frames,
    select_context_frames as select_context_frames,
)
from .transforms import read_cameras as read_cameras, read_capture as read_capture
from .writing import (
    copy_frame_files as copy_frame_files,
    generate_noise_image as generate_noise_image,
    perturb_pose as perturb_pose,
    write_altered_capture as write_altered_capture,
    write_capture as write_capture,
)
