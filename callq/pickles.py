"""Pickling, for the values and callables that JSON cannot hold."""

import io
import pickle
import sys
from base64 import b64decode, b64encode
from functools import _lru_cache_wrapper, cache, lru_cache
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from callq.callables import SCRIPTS, path_of
from callq.errors import Rejected

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# For each class that has travelled by value: whether it was defined in this process.
_is_own: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


class OpenFile(Exception):
    pass


@cache
def _pickler() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        has_code = False

        def reducer_override(self, value: object) -> Any:
            # cloudpickle would quietly copy a readable file into memory.
            if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
                raise OpenFile
            if getattr(type(value), "holds_secrets", False):
                raise TypeError("it holds a Client, with its passwords; in a job, use callq.push")
            if type(value) is memoryview:
                raise TypeError("a memoryview would come back as bytes")
            # It would go by its name, which only this process may know.
            if isinstance(value, _lru_cache_wrapper) and not path_of(value):
                return cached, (value.__wrapped__, value.cache_parameters())
            self.has_code |= isinstance(value, CodeType)
            reduced = super().reducer_override(value)
            if isinstance(value, type) and reduced is not NotImplemented:
                _is_own.setdefault(value, True)
            return reduced

    # What a process that multiprocessing has spawned calls its __main__.
    if script := sys.modules.get("__mp_main__"):
        cloudpickle.register_pickle_by_value(script)
    return Pickler


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_class_setstate" or not module.startswith("cloudpickle"):
            return found
        # cloudpickle would give a class that comes home copies of its methods, which see stale copies of its globals.
        return lambda cls, state: cls if _is_own.setdefault(cls, False) else found(cls, state)


class _Trial(pickle.Unpickler):
    """Loads as a worker would, but leaves classes as they are: making one again would run its bases' hooks again."""

    def find_class(self, module: str, name: str) -> Any:
        if module in SCRIPTS:
            raise LookupError(f"a worker cannot import {module}.{name}; move it to a module")
        if module.startswith("cloudpickle") and name in ("_make_skeleton_class", "_make_skeleton_enum"):
            return lambda *args: sys.modules[module]._DYNAMIC_CLASS_TRACKER_BY_ID[args[-2]]
        if module.startswith("cloudpickle") and name == "_class_setstate":
            return lambda cls, state: cls
        return super().find_class(module, name)


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    """Stored pickles name this function."""
    return lru_cache(**parameters)(function)


def dump(value: object) -> dict[str, str]:
    """The value's pickle, with its type's name for people. Raises ValueError, with the reason, if it has none."""
    name = f"{type(value).__module__}.{type(value).__qualname__}"
    buffer = io.BytesIO()
    pickler = _pickler()(buffer, protocol=5)
    try:
        pickler.dump(value)
        # Some objects dump and then fail to load.
        _Trial(io.BytesIO(buffer.getvalue())).load()
    except OpenFile:
        verb = "is" if isinstance(value, io.IOBase) else "holds"
        raise ValueError(f"{verb} an open file, which cannot be stored. Pass its path instead") from None
    except Exception as error:
        raise ValueError(
            f"is a {name}, which cannot be stored ({type(error).__name__}: {error}). "
            "Pass plain data that the job can rebuild it from"
        ) from None
    record = {"type": name, "data": b64encode(buffer.getbuffer()).decode()}
    return {"python": PYTHON, **record} if pickler.has_code else record


def load(record: dict[str, str]) -> Any:
    # Another version's bytecode can load and then crash the interpreter.
    if record.get("python", PYTHON) != PYTHON:
        raise Rejected(
            f"It holds code pickled on Python {record['python']}, and this is Python {PYTHON}. "
            "Use the same version on both sides, or push a function that can be imported."
        )
    return Unpickler(io.BytesIO(b64decode(record["data"]))).load()
