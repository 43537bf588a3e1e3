"""A contender's worker, with every process that it starts."""

import subprocess
import sys
from contextlib import suppress

import psutil


class Worker:
    """Runs `python ARGUMENTS` until the `with` block ends."""

    def __init__(self, arguments, folder, env):
        self.log = folder / "worker.log"
        with self.log.open("ab") as log:
            self.process = psutil.Popen(
                [sys.executable, *arguments],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        # Some peers take seconds to stop politely, and the store is about to be thrown away.
        for process in self.tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def alive(self):
        return self.process.poll() is None

    def tree(self):
        # By descent rather than by group, as callq's runner has a session of its own.
        return [self.process, *self.process.children(recursive=True)] if self.alive() else []

    def memory(self):
        """The whole tree's PSS in bytes. Only Linux has PSS; elsewhere this is the unshared memory."""
        usages = [process.memory_full_info() for process in self.tree()]
        return sum(getattr(usage, "pss", usage.uss) for usage in usages)

    def last_words(self):
        return self.log.read_text(errors="replace")[-2000:]
