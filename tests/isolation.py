"""Runs a test again inside a network namespace that has only loopback, and with mounts of its own."""

import os
import re
import socket
import subprocess
import sys

import pytest

UNSHARE = [
    "unshare",
    "-nm" if sys.platform == "linux" and os.geteuid() == 0 else "-rnm",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def is_isolated():
    return os.environ.get("TEST_ISOLATED") == "1" and [name for _, name in socket.if_nameindex()] == ["lo"]


def missing(what):
    """Skip, or fail where everything is meant to be installed."""
    (pytest.fail if os.environ.get("TEST_SKIP_NOTHING") else pytest.skip)(what)


def rerun_isolated(item):
    assert "TEST_ISOLATED" not in os.environ, "the namespace has more than loopback"
    env = {**os.environ, "TEST_ISOLATED": "1", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    if subprocess.run(["env", *UNSHARE, "true"], env=env, capture_output=True).returncode:
        missing("needs Linux with unshare and ip, to make a loopback-only network namespace")
    command = [*UNSHARE, sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", item.nodeid]
    done = subprocess.run(command, env=env, cwd=item.config.rootpath, capture_output=True, text=True, timeout=300)
    if reason := re.search(r"(?m)^SKIPPED \[1\] \S+ (.*)", done.stdout):
        missing(reason[1])
    if done.returncode or "1 passed" not in done.stdout:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
