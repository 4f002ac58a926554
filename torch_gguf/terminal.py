"""Makes a stranger's text safe to print."""

import re

# Controls, line and paragraph separators, overrides of the text's direction, and surrogates from invalid UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """`text` with whatever could steer a terminal escaped as in Python, apart from the characters in `keep`."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)
