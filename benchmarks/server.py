"""The throwaway servers, and how to run the Redis one."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

import postgres
import redis


@contextmanager
def servers(stores):
    """Yield a URL for each of `stores` that can be had. SQLite's is "sqlite", as each trial has a file of its own."""
    with ExitStack() as stack:
        urls = {}
        for store in dict.fromkeys(stores):
            if store == "SQLite":
                urls[store] = "sqlite"
            elif store == "Redis":
                urls[store] = stack.enter_context(redis_server())
            elif postgres.INITDB:
                urls[store] = stack.enter_context(postgres.serve(free_port()))
            else:
                print("PostgreSQL is left out, as it is not installed: found no initdb.", file=sys.stderr)
        if not urls:
            sys.exit("Nothing is left to measure.")
        yield urls


@contextmanager
def redis_server():
    """Yield the URL of a new server on a free loopback port. It keeps nothing on disk."""
    port = free_port()
    url = f"redis://127.0.0.1:{port}/0"
    with tempfile.TemporaryDirectory() as folder:
        options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--appendonly", "no"]
        server = subprocess.Popen(["redis-server", *options], cwd=folder, stdout=subprocess.DEVNULL)
        try:
            wait_for(server, url)
            yield url
        finally:
            server.kill()
            server.wait()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(server, url):
    deadline = time.monotonic() + 10
    while server.poll() is None and time.monotonic() < deadline:
        try:
            # Another server may have taken the port first, and that one must never be flushed.
            if server_info(url)["process_id"] == server.pid:
                return
        except redis.ConnectionError:
            pass
        time.sleep(0.02)
    raise RuntimeError(f"redis-server did not start at {url}.")


def server_info(url):
    with redis.Redis.from_url(url) as client:
        return client.info()


def empty(url):
    if url.startswith("postgresql:"):
        postgres.empty(url)
    elif url.startswith("redis:"):
        with redis.Redis.from_url(url) as client:
            client.flushall()
