"""Which files are images: the one list of extensions, and the signatures of those that have another."""

import re

DECODED = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".png", ".apng", ".gif", ".webp"),
    *(".avif", ".bmp", ".dib", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".tga", ".pcx", ".psd", ".qoi"),
    *(".sgi", ".ras", ".dds", ".ico"),
}
"""Pillow reads these by itself."""

NOT_DECODED = {
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".raf", ".orf"),
    *(".rw2", ".pef", ".srw", ".x3f", ".3fr", ".iiq", ".exr", ".jxr", ".dcm", ".svg"),
}
"""Pillow cannot read these. Of a camera's raw file, it may give the thumbnail."""

PLUGINS = {
    **dict.fromkeys([".heic", ".heif", ".hif"], ("pillow_heif", "pillow-heif")),
    ".jxl": ("pillow_jxl", "pillow-jxl-plugin"),
}
"""The module and the package with which Pillow reads these."""

EXTENSIONS = DECODED | NOT_DECODED | PLUGINS.keys()

NOTES = {
    *(".txt", ".json", ".xml", ".caption", ".xmp", ".aae", ".ini", ".db"),
    *(".npy", ".npz", ".pt", ".mat", ".pkl", ".py"),
}
"""There may be one beside each image, so they are not opened to see whether they are images."""

HEAD_BYTES = 32
_SIGNATURES = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
    rb"|(?P<tif>II[*+]\0|MM\0[*+])|(?P<bmp>BM....\0\0)|(?P<ppm>P[1-6]\s+(?:#|\d+\s+\d))"
    rb"|(?P<jp2>....jP  |\xffO\xffQ)|(?P<avif>....ftyp(?:avi|m[is]f1.*avi))"
    rb"|(?P<heic>....ftyp(?:he[iv]|m[is]f1))|(?P<jxl>\0\0\0\x0cJXL |\xff\n)",
    re.DOTALL,
)


def extension_by_content(data: bytes) -> str | None:
    """The usual extension of an image that starts so."""
    found = _SIGNATURES.match(data, 0, HEAD_BYTES)
    return found and f".{found.lastgroup}"
