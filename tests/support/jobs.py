"""The jobs that tests push. This file is copied into each test's project, where they keep a log of their own."""

import asyncio
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time

import callq

HERE = os.path.dirname(__file__)


def mark(name):
    log = os.open(os.path.join(HERE, "marks.log"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.write(log, json.dumps([name, os.getpid(), time.time()]).encode() + b"\n")
    os.close(log)


def noop(*args):
    pass


def echo(value):
    return value


def is_open(name):
    return os.path.exists(os.path.join(HERE, f"{name}.gate"))


def gated(name):
    """Runs until the test opens its gate."""
    mark(name)
    while not is_open(name):
        time.sleep(0.01)
    mark(f"{name} ended")
    return name


async def gated_async(name):
    mark(name)
    while not is_open(name):
        await asyncio.sleep(0.01)
    mark(f"{name} ended")
    return name


def fail_until_open(name):
    mark(name)
    if not is_open(name):
        raise ConnectionError(f"{name} is closed")
    return name


def boom(message="boom"):
    mark("boom")
    raise ValueError(message)


def nap(name, seconds):
    mark(name)
    time.sleep(seconds)
    mark(f"{name} ended")


def hold_the_gil(name, seconds):
    mark(name)
    ctypes.PyDLL(None).sleep(seconds)


def read_forever(name):
    mark(name)
    near, _far = socket.socketpair()
    near.recv(1)


def spin_in_c(name):
    mark(name)
    sum(range(10**14))


def start_child(name, new_session=False):
    child = subprocess.Popen(["sleep", "600"], start_new_session=new_session)
    with open(os.path.join(HERE, f"{name}.pid"), "w") as file:
        file.write(str(child.pid))
    mark(name)
    child.wait()


def die(how):
    mark(how)
    if how == "exit":
        os._exit(0)
    os.kill(os.getpid(), getattr(signal, how))


def leave(code):
    sys.exit(code)


def interrupt():
    raise KeyboardInterrupt


def total():
    return sum(callq.current_job().dependencies)


hoard = []


def leak(name):
    hoard.append(b"x" * 2**20)
    mark(name)
