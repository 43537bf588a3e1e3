"""A throwaway PostgreSQL server."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path

import psycopg

# Debian keeps the server's programs off the PATH.
INITDB = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)


@contextmanager
def serve(port):
    """Yield the URL of a new server with the default settings, so every commit is synced to disk."""
    # Another server may take the port first, and that one must never be emptied. It will not know this password.
    password = secrets.token_hex()
    url = f"postgresql://bench:{password}@127.0.0.1:{port}/bench"
    programs = Path(INITDB).resolve().parent
    # Unlike /tmp this is on disk, and unlike the checkout it is open to any user.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        # A session of its own, or Ctrl-C would stop it before its clients.
        options = {"cwd": folder, "stdout": subprocess.DEVNULL, "start_new_session": True}
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        Path(folder, "password").write_text(password)
        flags = "-D data -U bench --pwfile password -A scram-sha-256 -E UTF8 --locale C --no-sync"
        subprocess.run([programs / "initdb", *flags.split()], check=True, **options)
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        server = subprocess.Popen(command, stderr=subprocess.DEVNULL, **options)
        try:
            wait_for(server, url)
            yield url
        finally:
            # SIGKILL would leave its children and its shared memory behind.
            server.send_signal(signal.SIGQUIT)
            server.wait()


def wait_for(server, url):
    deadline = time.monotonic() + 30
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(psycopg.OperationalError), connect(url):
            return
        time.sleep(0.05)
    raise RuntimeError("PostgreSQL did not start.")


def connect(url):
    return psycopg.connect(url, dbname="postgres", autocommit=True, connect_timeout=10)


def version(url):
    with connect(url) as connection:
        return connection.info.parameter_status("server_version").split()[0]


def empty(url):
    with connect(url) as connection:
        connection.execute("DROP DATABASE IF EXISTS bench WITH (FORCE)")
        connection.execute("CREATE DATABASE bench")
