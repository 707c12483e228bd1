"""Decoding and cropping images. The results are NumPy arrays, for any transform of your own."""

from mploader.vision.crops import CenterCrop, RandomResizedCrop
from mploader.vision.decoding import decode_image
from mploader.vision.folders import find_images

__all__ = ["CenterCrop", "RandomResizedCrop", "decode_image", "find_images"]
