"""What the bot needs of Windows itself."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
import re
import subprocess
import weakref
from ctypes import c_void_p
from typing import Any

import claude_notify as core
from claude_notify import Problem

CREATE_SUSPENDED = 4
QUERY_PROCESS = 0x0400
QUERY_AND_DUPLICATE_TOKEN = 0x000A
READ_BY_CMD = r'[&|<>^%!"\r\n]'

kernel = ctypes.WinDLL("kernel32")
kernel.CreateJobObjectW.restype = c_void_p


class ProcessTree:
    """A process and all that it starts, as a job."""

    def __init__(self, command: list[str], **options: Any) -> None:
        if command[0].lower().endswith((".cmd", ".bat")) and any(re.search(READ_BY_CMD, word) for word in command):
            raise Problem(f"cmd.exe would misread an option of {command[0]}; set CLAUDE_COMMAND to claude.exe")
        self._job = c_void_p(kernel.CreateJobObjectW(None, None))
        weakref.finalize(self, kernel.CloseHandle, self._job)
        # It waits until it is in the job, so that no child escapes.
        self.process = subprocess.Popen(command, creationflags=core.NO_WINDOW | CREATE_SUSPENDED, **options)
        handle = c_void_p(_winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, self.process.pid))
        kernel.AssignProcessToJobObject(self._job, handle)
        ctypes.windll.ntdll.NtResumeProcess(handle)
        kernel.CloseHandle(handle)

    def has(self, pid: int) -> bool:
        try:
            handle, is_in_job = c_void_p(_winapi.OpenProcess(QUERY_PROCESS, False, pid)), ctypes.c_int()
        except OSError:
            return False
        kernel.IsProcessInJob(handle, self._job, ctypes.byref(is_in_job))
        kernel.CloseHandle(handle)
        return bool(is_in_job)

    def end(self) -> None:
        kernel.TerminateJobObject(self._job, 1)
        self.process.kill()


def login_environment(shell: str, lang: str) -> dict[str, str]:
    """The user's variables as the registry has them now. No shell is asked."""
    token, block, environment = c_void_p(), c_void_p(), {}
    ctypes.windll.advapi32.OpenProcessToken(c_void_p(-1), QUERY_AND_DUPLICATE_TOKEN, ctypes.byref(token))
    is_made = ctypes.windll.userenv.CreateEnvironmentBlock(ctypes.byref(block), token, False)
    kernel.CloseHandle(token)
    if not (is_made and (address := block.value)):
        raise Problem("Windows gave no environment")
    while line := ctypes.wstring_at(address):
        address += len(line.encode("utf-16-le", "surrogatepass")) + 2
        name, _, value = line.partition("=")
        if name:
            environment[name.upper()] = value
    ctypes.windll.userenv.DestroyEnvironmentBlock(block)
    return environment
