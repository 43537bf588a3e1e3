"""Real servers on free loopback ports, which the tests start and end themselves."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import redis

from support.waiting import wait_until

# Debian keeps PostgreSQL's programs off the PATH, and scripts/servers.sh puts Valkey beside the checkout.
_FOLDERS = [
    *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True),
    str(Path(__file__).parents[2] / ".venv-valkey/bin"),
]


def program(*names):
    """The path of a server's program. A missing one skips the test on a laptop, and fails it in CI."""
    for name in names:
        if path := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", *_FOLDERS])):
            return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")


# Below the ports that the system hands out, and apart for each process: a port lies unbound while its server starts.
_ports = count(os.getpid() * 997)


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := 12_000 + next(_ports) % 20_000)):
            return port


class Server:
    """A subclass gives `command()`, `answers()` and `url`. Its data outlasts `stop`, until `close`."""

    def __init__(self):
        self.port = free_port()
        self.folder = tempfile.mkdtemp(prefix="callq-")
        self.process = None
        self.popen_options = {}

    def start(self):
        with open(os.path.join(self.folder, "server.log"), "a") as log:
            options = {"cwd": self.folder, "stdout": log, "stderr": log, **self.popen_options}
            self.process = subprocess.Popen(self.command(), **options)
        wait_until(lambda: self.process.poll() is not None or self.answers(), 60)
        assert self.process.poll() is None, self.log()
        return self

    def log(self):
        with open(os.path.join(self.folder, "server.log")) as log:
            return log.read()

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close()


class Redis(Server):
    def __init__(self, *options, binary="redis-server"):
        self.binary = program(binary)
        super().__init__()
        self.options = options
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        return [self.binary, "--port", str(self.port), "--bind", "127.0.0.1", "--save", "", *map(str, self.options)]

    def call(self, *command):
        with redis.Redis.from_url(f"redis://127.0.0.1:{self.port}", protocol=2) as client:
            return client.execute_command(*command)

    def answers(self):
        try:
            return self.call("PING")
        except (redis.AuthenticationError, redis.ResponseError):
            return True
        except redis.ConnectionError:
            return False
