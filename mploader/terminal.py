"""Users' text, made safe to show."""

import re

_URL = re.compile(r"""://[^\s'"<>]+""")
_PASSWORD = re.compile(r"^(://[^/:@]*:)[^/]*@")
_PARAMETER = re.compile(r"([?&][^=&?]*=)([^&]*)")
_SECRET_NAME = re.compile("sig|token|key|cred|secret|auth|pass|policy|hmac|jwt|code", re.IGNORECASE)
_LONGEST_PLAIN_VALUE = 15


def printable(text: object) -> str:
    """With control characters spelled out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in without_secrets(str(text)))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def without_secrets(text: str) -> str:
    """With stars for the passwords in URLs, and for the values in them that may be signatures."""
    return _URL.sub(lambda url: _PARAMETER.sub(_starred, _PASSWORD.sub(r"\1***@", url[0])), text)


def _starred(parameter: re.Match[str]) -> str:
    name, value = parameter[1], parameter[2].rstrip(":,.;)")
    is_secret = _SECRET_NAME.search(name) or len(value) > _LONGEST_PLAIN_VALUE
    return f"{name}***{parameter[2][len(value) :]}" if is_secret else parameter[0]
