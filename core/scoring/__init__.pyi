from .metrics import compute_image_metrics as compute_image_metrics, compute_psnr as compute_psnr
from .perceptual import lpips_distance as lpips_distance
from .windows import aggregate_metrics as aggregate_metrics
