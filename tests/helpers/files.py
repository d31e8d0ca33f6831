"""Readers, editors and comparisons of output files."""

import json
import math

import numpy as np
from PIL import Image


def compute_psnr(first, second):
    return -10 * math.log10(max(float(((first - second) ** 2).mean()), 1e-20))


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


def read_png(path):
    return np.asarray(Image.open(path)) / 255
