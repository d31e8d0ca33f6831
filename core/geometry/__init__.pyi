from .gradient_error import compute_gradient_error as compute_gradient_error
from .labels import (
    classify_depth_labels as classify_depth_labels,
    get_valid_depth as get_valid_depth,
    get_valid_normals as get_valid_normals,
)
from .matrices import compute_determinant_3x3 as compute_determinant_3x3, invert_3x3 as invert_3x3
from .projection import (
    Projection as Projection,
    compute_frustum_mask as compute_frustum_mask,
    compute_pixel_centers as compute_pixel_centers,
    compute_ray_directions as compute_ray_directions,
    compute_unprojection_matrices as compute_unprojection_matrices,
    project as project,
    unproject as unproject,
)
from .reductions import average_over_views as average_over_views, sum_products as sum_products
from .resizing import (
    apply_gaussian_blur as apply_gaussian_blur,
    compute_size_with_area as compute_size_with_area,
    resize_images as resize_images,
    resize_to_area as resize_to_area,
)
from .sampling import sample_grid as sample_grid, sample_images as sample_images
from .surfaces import (
    compute_pixel_angles as compute_pixel_angles,
    compute_surface_normals as compute_surface_normals,
    normalize_vectors as normalize_vectors,
)
