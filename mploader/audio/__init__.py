"""Decoding and resampling sound. The results are NumPy arrays, for any transform of your own."""

from mploader.audio.decoding import decode_audio, probe

__all__ = ["decode_audio", "probe"]
