"""Where the commands print. Names come from users and their files, and are shown as they are."""

import re
from typing import Any

from rich.console import Console
from rich.text import Text

# Control characters but for the tab and the line feed, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """With escapes for what a terminal would obey, or an SVG file cannot hold."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class PlainConsole(Console):
    """Reads neither markup nor emoji codes, in a line or in a table."""

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, stderr=stderr)

    def render_str(self, text: str, **options: Any) -> Text:
        encodable = printable(text).encode(self.encoding, "backslashreplace")
        return super().render_str(encodable.decode(self.encoding), **options)
