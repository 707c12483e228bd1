"""Users' text, made safe to show."""

import re

# A password may hold a slash, as a key of AWS does; but a port or the `::` of a chain is no password.
_LOGIN = re.compile(r"(?<=://)[^\s/:@\[]*:(?:[^\s/]*|(?!:|\d*[/?#])\S{0,256}?)@")
_WEB_USER = re.compile(r"(https?://)[^\s/?#]*@", re.IGNORECASE)
"""A token is often given in the place of the name."""
_PARAMETER = re.compile(r"""([?&][^\s=&?/]*=)([^\s&"<>]*)""")
_SECRET_NAME = re.compile("sig|token|key|cred|secret|auth|pass|policy|hmac|jwt|code|access", re.I)
_LONGEST_PLAIN_VALUE = 15


def printable(text: object) -> str:
    """With control characters spelled out, so that a name cannot drive the terminal."""
    if (masked := without_secrets(str(text))).isprintable():
        return masked
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in masked)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def without_secrets(text: str) -> str:
    """With stars for the logins in URLs, and for the values in them that may be signatures.

    A URL may hold quotes and spaces, so all that follows the start of one is searched.
    """
    if (start := text.find("://")) < 0:
        return text
    text = text[:start] + _PARAMETER.sub(_starred, text[start:])
    return _LOGIN.sub("***@", _WEB_USER.sub(r"\1***@", text))


def _starred(parameter: re.Match[str]) -> str:
    name, value = parameter[1], parameter[2].rstrip(":,.;)]}'")
    is_secret = _SECRET_NAME.search(name) or len(value) > _LONGEST_PLAIN_VALUE
    return f"{name}***{parameter[2][len(value) :]}" if is_secret else parameter[0]
