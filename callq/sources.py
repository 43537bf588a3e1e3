"""Where settings come from, and which source wins."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from callq.errors import SettingsError
from callq.settings import CHECKS, Settings, check

# A layer maps a setting to its checked value and the name of its source.
Layer = dict[str, tuple[Any, str]]

FILES = ("callq.toml", "pyproject.toml")
STORE = ("url", "password", "namespace")
# The root of a job's program that runs outside any project.
_WORKERS_ROOT = "CALLQ_WORKERS_ROOT"


class Process:
    """The layers that hold for this whole process."""

    def __init__(self) -> None:
        # A runner takes its worker's settings in place of the environment and the file.
        self.inherited: Settings | None = None
        self.configured: Layer = {}
        # Flags, and the store of a runner or a test. Application code that calls configure() cannot undo them.
        self.pinned: Layer = {}


process = Process()


def layer(values: Mapping[str, Any], source: str) -> Layer:
    # An empty URL is a variable that was not set, and must not hide the one that another source gives.
    given = {name: value for name, value in values.items() if value is not None and (name, value) != ("url", "")}
    return {name: (check(name, value, source), source) for name, value in given.items()}


def resolve(*layers: Layer) -> Settings:
    """The settings, with each given layer winning over those before it."""
    merged = {name: entry for given in layers for name, entry in given.items()}
    start = merged.pop("root", None)
    return apply(process.inherited or _discover(start), merged)


def inherit(settings: Settings) -> None:
    process.inherited = settings
    process.pinned = {name: (getattr(settings, name), settings.sources.get(name, "default")) for name in STORE}


def as_variables(settings: Settings) -> dict[str, str]:
    """What leads a program that a job starts to the same store. A password in the file stays there."""
    found_anyway = ("default", *FILES)
    given = [name for name in ("root", *STORE) if not settings.sources.get(name, "default").endswith(found_anyway)]
    return {_WORKERS_ROOT: settings.root} | {f"CALLQ_{name.upper()}": getattr(settings, name) for name in given}


def apply(settings: Settings, given: Layer) -> Settings:
    sources = settings.sources | {name: source for name, (_, source) in given.items()}
    return structs.replace(settings, sources=sources, **{name: value for name, (value, _) in given.items()})


def find_file(folder: str) -> str | None:
    """The nearest settings file, upward from the folder."""
    below = None
    while folder != below:
        for name in FILES:
            if os.path.isfile(path := os.path.join(folder, name)):
                return path
        folder, below = os.path.dirname(folder), folder
    return None


def _discover(start: tuple[str, str] | None) -> Settings:
    start = start or layer({"root": os.environ.get("CALLQ_ROOT") or None}, "CALLQ_ROOT").get("root")
    folder, source = start or (os.getcwd(), "default")
    path = find_file(folder)
    if not (start or path) and _WORKERS_ROOT in os.environ:
        path = find_file(folder := os.environ[_WORKERS_ROOT])
    found = layer({"url": os.environ.get("REDIS_URL")}, "REDIS_URL")
    if path:
        found |= layer(table := _read(path), path)
        if "root" in table:
            raise SettingsError(f"{path}: root says where to look for this file, so it cannot be set here. Remove it.")
    for name in CHECKS:
        variable = f"CALLQ_{name.upper()}"
        found |= layer({name: os.environ.get(variable) or None}, variable)
    return apply(Settings(), found | {"root": (os.path.dirname(path) if path else folder, source)})


def _read(path: str) -> dict[str, Any]:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            document = tomllib.loads(file.read())
    except UnicodeDecodeError:
        raise SettingsError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path}: not valid TOML: {error}.") from None
    except OSError as error:
        raise SettingsError(f"{path}: cannot be read: {error.strerror}.") from None
    if os.path.basename(path) == "pyproject.toml":
        document = tool.get("callq", {}) if isinstance(tool := document.get("tool", {}), dict) else tool
        if not isinstance(document, dict):
            raise SettingsError(f"{path}: tool.callq must be a table, written [tool.callq].")
    return document
