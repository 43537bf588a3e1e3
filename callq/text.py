"""Anyone's text, made safe to store and to show; and the phrases that the console and the dashboard share."""

import re

SHORT_ID = 8

# Compiled on first use, which a process that only pushes never comes to.
_CONTROL = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def storable(text: str, limit: int) -> str:
    """Text without lone surrogates, which JSON cannot hold, and with its middle cut out if it is too long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def as_text(text: object) -> str:
    """Safe for one line of a terminal or a log."""
    text = str(text)
    return text if text.isprintable() else re.sub(_CONTROL, lambda match: ascii(match[0])[1:-1], text)


def as_lines(text: object) -> list[str]:
    return [as_text(line.expandtabs(4)) for line in str(text).split("\n")]


def jobs_text(count: int) -> str:
    return f"{count:,} job{'' if count == 1 else 's'}"


def queue_text(queue: str | None) -> str:
    return "every queue" if queue is None else f'"{as_text(queue)}"'
