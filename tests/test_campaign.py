"""A short run of scripts/chaos.py, and proof that its checks can fail."""

import subprocess
import sys

import pytest

from support.project import REPOSITORY
from support.servers import program


def campaign(*options):
    command = [sys.executable, REPOSITORY / "scripts/chaos.py", *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=170)


@pytest.mark.parametrize("store", ["sqlite://", "redis://"])
def test_every_promise_holds_under_faults(store):
    if store == "redis://":
        program("redis-server")
    done = campaign("--store", store, "--seed", 7, "--jobs", 15_000, "--faults", 25)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["Every promise held."]), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("sabotage", "found"), [("lose", "was lost"), ("repeat", "was repeated"), ("throttle", "crowded")]
)
def test_a_promise_that_is_broken_on_purpose_is_caught(tmp_path, monkeypatch, sabotage, found):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = campaign("--jobs", 200, "--faults", 0, "--sabotage", sabotage)
    assert (done.returncode, found in done.stdout) == (1, True), done.stdout + done.stderr
