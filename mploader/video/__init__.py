"""Frames and clips of videos, as NumPy arrays.

A `source` is bytes, a path, a URL, an open file, or Hugging Face's dict of `bytes` and `path`.
"""

from mploader.video.frames import RandomClip, probe, read_frames
from mploader.video.transcoding import transcode

__all__ = ["RandomClip", "probe", "read_frames", "transcode"]
