"""A multi-view stereo network that outputs one surfel for each pixel, with a calibrated depth uncertainty."""
