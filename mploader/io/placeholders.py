"""What is found in place of a file that was never fetched: a Git LFS pointer, or a sign-in page."""

import re

from mploader.io.damage import Damage, is_transient, unless_unreadable
from mploader.io.files import File

HEAD_BYTES = 512
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(ext-.*\n)*oid sha256:")
_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?(\s|<\?xml[^>]*>|<!--[^>]*-->)*<(!doctype\s+html|html|head)[\s>]", re.I
)


def is_web_page(data: bytes) -> bool:
    return _PAGE.match(data, 0, HEAD_BYTES) is not None


def refuse_placeholder(data: bytes, allow_html: bool = False) -> None:
    """`data` is a file's content, or its start."""
    if _POINTER.match(data, 0, HEAD_BYTES):
        raise Damage("it is a Git LFS pointer, and not the data; run `git lfs pull` to fetch that")
    if not allow_html and is_web_page(data):
        raise Damage(
            "it is an HTML page, and not the data. A server may send one to ask for a sign-in, so "
            "check the URL that it came from, and your credentials. If that URL is a folder's, end "
            "it with /*, or with / for from_parquet"
        )


def explained(file: File, error: Exception) -> Exception:
    """The better reason why a file cannot be read at all, if it is a placeholder. Else `error`."""
    head = b""
    if not is_transient(error):
        with unless_unreadable(), file.raw(peek=True) as stream:
            head = stream.read(HEAD_BYTES)
    try:
        refuse_placeholder(head)
    except Damage as damage:
        return damage
    return error
