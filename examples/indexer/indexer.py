"""Jobs that checksum and index the files of Python's standard library."""

import ast
import hashlib
import sysconfig
from pathlib import Path

import callq

LIBRARY = Path(sysconfig.get_path("stdlib"))


def index_file(name):
    source = (LIBRARY / name).read_bytes()
    nodes = ast.parse(source).body
    names = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {"file": name, "sha256": hashlib.sha256(source).hexdigest(), "names": names}


def check_mirror():
    """Stands in for a call to a service that is flaky."""
    if callq.current_job().tries == 1:
        raise ConnectionError("the mirror did not answer")


def write_index(path):
    entries = callq.current_job().dependencies
    lines = [f"{entry['sha256']}  {entry['file']}  {' '.join(entry['names'])}\n" for entry in entries if entry]
    Path(path).write_text("".join(lines))
    print(f"indexed {len(lines)} files in {Path(path).resolve()}")
