"""A user's project folder, and real callq processes in it."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from collections import namedtuple
from pathlib import Path

import psutil

from support.waiting import wait_until

REPOSITORY = Path(__file__).parents[2]
Mark = namedtuple("Mark", "name pid time")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Running(subprocess.Popen):
    """A process in the background, with its output in a file."""

    def __init__(self, command, log, **options):
        self.log = log
        with open(log, "wb") as file:
            super().__init__(command, **{"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, **options})

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count, explain=lambda: f"for {text!r} in:\n{self.output}")
        return self

    def finish(self):
        assert self.wait(90) == 0, self.output
        return self.output

    def stop(self):
        self.terminate()
        return self.finish()


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        shutil.copy(Path(__file__).with_name("jobs.py"), folder)

    def write(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def plugin(self, text, name="mine"):
        self.write(f"plugins/{name}.py", "import callq, jobs\n" + textwrap.dedent(text))
        self.write("callq.toml", f'plugins = ["{name}"]\n')

    def _run(self, command, status, env=None, input=""):
        options = {"input": input, "capture_output": True, "text": True, "timeout": 120}
        done = subprocess.run(command, cwd=self.folder, env=os.environ | (env or {}), **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def callq(self, *args, status=0, **options):
        return self._run([sys.executable, "-m", "callq", *map(str, args)], status, **options)

    def json(self, *args):
        return json.loads(self.callq(*args, "--json").stdout)

    def python(self, code, status=0, **options):
        return self._run([sys.executable, str(self.write("script.py", code))], status, **options)

    def drain(self, *args, **options):
        return self.callq("run", *args, **options).stdout

    def start(self, *command, env=None, **options):
        log = self.folder / f"process-{len(self.processes)}.log"
        self.processes.append(
            Running(list(map(str, command)), log, cwd=self.folder, env=os.environ | (env or {}), **options)
        )
        return self.processes[-1]

    def worker(self, *args, command="process", **options):
        return self.start(sys.executable, "-m", "callq", command, *args, **options)

    def marks(self, name=None):
        """What the jobs themselves wrote, in order."""
        path = self.folder / "marks.log"
        lines = path.read_text().rpartition("\n")[0].splitlines() if path.exists() else []
        marks = [Mark(*json.loads(line)) for line in lines]
        return [mark for mark in marks if name is None or mark.name == name]

    def names(self):
        return [mark.name for mark in self.marks()]

    def wait_for_mark(self, name, count=1):
        explain = lambda: f"for {name!r} in {self.names()[-20:]}\n" + "".join(p.output[-2000:] for p in self.processes)  # noqa: E731
        return wait_until(lambda: self.marks(name)[count - 1 :], explain=explain)[0]

    def open_gate(self, name):
        self.write(f"{name}.gate")

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate() if process.stdout else process.wait()
