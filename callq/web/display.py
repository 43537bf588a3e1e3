"""Anyone's values as short text. The templates escape it."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice

from callq import durations
from callq.info import JobInfo
from callq.text import as_lines

_BRACKETS = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", dict: "{}"}
_DEEPEST = 20


def visible(thing: object) -> object:
    """Control characters spelt out, so that none can hide or reorder the text around it."""
    if type(thing) is str and not thing.isprintable():
        return "\n".join(as_lines(thing))
    return "" if thing is None else thing


def cut(text: str, most: int = 200) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def cut_middle(text: str, most: int = 12_000) -> str:
    """For a traceback, whose end matters as much as its start."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n… {len(text) - most:,} characters are not shown …\n{text[-most // 2 :]}"


def _pieces(thing: object, most: int, depth: int = 0) -> Iterator[str]:
    if isinstance(thing, str | bytes):
        yield repr(thing[: most + 1])
    elif isinstance(thing, int) and thing.bit_length() > 4000:
        yield f"<an integer of {thing.bit_length():,} bits>"
    elif isinstance(thing, list | tuple | set | frozenset | dict) and thing:
        opening, closing = iter(_BRACKETS.get(type(thing), "[]"))
        yield opening
        for index, item in enumerate(thing if depth < _DEEPEST else ()):
            yield ", " * bool(index)
            yield from _pieces(item, most, depth + 1)
            if isinstance(thing, dict):
                yield ": "
                yield from _pieces(thing[item], most, depth + 1)
        yield "…" if depth == _DEEPEST else "," * (isinstance(thing, tuple) and len(thing) == 1)
        yield closing
    else:
        yield str(thing) if isinstance(thing, datetime) else repr(thing)


def value(thing: object, most: int = 2000) -> str:
    """Like `repr`, but it reads no more of a huge value than it shows."""
    text = ""
    for piece in _pieces(thing, most):
        if len(text := text + piece) > most:
            break
    return cut(text, most)


def arguments(job: JobInfo, most: int = 90) -> str:
    named = (f"{cut(str(name), most)}={value(each, most)}" for name, each in job.kwargs.items())
    return cut(", ".join(islice(chain((value(each, most) for each in job.args), named), 12)), most)


def number(count: float) -> str:
    return f"{count:,.0f}"


def compact(count: float) -> str:
    for size, unit in (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{unit}"
    return f"{count:.3g}"


def percent(part: float, whole: float) -> str:
    share = 100 * part / whole if whole else 0
    return "<0.1%" if 0 < share < 0.1 else f"{share:.1f}%".replace(".0%", "%")


def duration(seconds: float) -> str:
    return durations.show(max(seconds, 0))


def age(seconds: float) -> str:
    return duration(max(round(seconds), 1))


def relative(moment: datetime) -> str:
    ahead = moment.timestamp() - time.time()
    if abs(ahead) < 1:
        return "just now"
    length = age(abs(ahead) if abs(ahead) < 60 else abs(ahead) // 60 * 60)
    return f"in {length}" if ahead > 0 else f"{length} ago"


def stamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
