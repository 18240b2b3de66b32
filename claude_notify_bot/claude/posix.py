"""What the bot needs of Linux and macOS themselves."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import os
import pwd
import queue
import shlex
import signal
import subprocess
from pathlib import Path
from typing import Any

import claude_notify as core
from callback_server import start_thread
from claude_notify import Problem
from claude_notify_bot.wording import say

LOGIN_SECONDS = 10
MARKER = b"environment:"
PRINT_ENVIRONMENT = 'import json, os; print(); print("environment:", json.dumps(dict(os.environ)))'


class ProcessTree:
    """A process and all that it starts, as a session."""

    def __init__(self, command: list[str], **options: Any) -> None:
        self.process = subprocess.Popen(command, start_new_session=True, **options)

    def has(self, pid: int) -> bool:
        try:
            return os.getsid(pid) == self.process.pid
        except OSError:
            return False

    def end(self) -> None:
        self.process.terminate()  # Claude Code then ends its own children


def login_environment(shell: str, lang: str) -> dict[str, str]:
    """What a new terminal would have. Raises Problem."""
    user = pwd.getpwuid(os.getuid())
    shell = shell if os.path.isabs(shell) and os.path.exists(shell) else user.pw_shell
    basics = {"HOME": str(Path.home()), "USER": user.pw_name, "LOGNAME": user.pw_name, "SHELL": shell}
    command = shlex.join([sys.executable, "-I", "-S", "-c", PRINT_ENVIRONMENT])
    process = subprocess.Popen(
        [f"-{os.path.basename(shell)}", "-i", "-c", command],  # the dash makes any shell a login shell
        executable=shell,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=Path.home(),
        env={**basics, "PATH": "/usr/local/bin:/usr/bin:/bin", "TERM": "dumb"},
        start_new_session=True,
    )
    printed: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:  # up to our line only, since an agent that a start-up file starts keeps the pipe open
        assert process.stdout
        with process.stdout as output:
            printed.put(next((line for line in output if line.startswith(MARKER)), b""))
        process.wait()

    start_thread(read)
    try:
        environment = core.parse_object(printed.get(timeout=LOGIN_SECONDS).removeprefix(MARKER))
    except queue.Empty:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        environment = {}
    if not environment:
        raise Problem(say(lang, "no_login", shell, LOGIN_SECONDS))
    return environment
