from .comparison import Comparison as Comparison, compare as compare
from .external_images import score_images as score_images
from .runs import Report as Report, evaluate as evaluate, score as score
