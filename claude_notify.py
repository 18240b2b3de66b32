#!/usr/bin/env python3
"""claude-notify: a Claude Code hook that sends a Feishu/Lark card when Claude needs you.

With no arguments it reads one hook event from stdin; `--help` lists the commands.
Each section uses only those above it:

     1. Systems        processes, locks and the socket, on Linux, macOS and Windows
     2. Hand-off       pass the event to the server or a worker, before any slow import
     3. Settings       the environment, .env files and gaap.json
     4. State          the private files that our processes share
     5. Transcript     the turn that just ended, and who began it
     6. Needs input    whether a final message asks for something
     7. Hook events    an event as data, and the kind of session that fired it
     8. Watching       whether the user is at the desk, and has answered there
     9. HTTP           the one way to the network: proxies, certificates, deadlines
    10. LLM            optional summaries
    11. Masking        finding secrets, and judging whether hiding one could matter
    12. Safe text      invisible characters spelled out, Markdown disarmed
    13. Cards          wording, and a Notice as a card or as text
    14. Delivery       the log, and one attempt through a webhook or an app
    15. Outbox         what is owed, on disk, and the senders that retry it
    16. Request cards  what a permission request would do, as blocks
    17. Plans          from each event to its Notice, and holding it until it is due
    18. Worker         plan, hold and send where there is no server
    19. Set-up         install, setup, demo, mute
    20. Doctor         checks of each link in the chain
    21. Main           arguments, and the error boundary
"""

from __future__ import annotations

import _socket  # `socket` itself takes as long to import as Python takes to start
import marshal
import os
import select
import sys
import time

__version__ = "0.4.0"

# --- 1. Systems -------------------------------------------------------------------------------------------------------
#
# What Linux, macOS and Windows do differently, as far as a hook needs it.

SCRIPT = os.path.abspath(__file__)
SERVER_SCRIPT = os.path.join(os.path.dirname(SCRIPT), "callback_server.py")
CLAUDE_DIR = os.path.abspath(os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"))
STATE_DIR = os.path.join(CLAUDE_DIR, "claude-notify", "state")
SOCKET_NAME = "server.sock"  # on Windows a plain file, which holds a port and two passwords
HAND_OFF_SECONDS = 1  # for the server to take an event that needs no answer
NO_WINDOW = 0x08000000 if sys.platform == "win32" else 0  # for each process that we start
# All that the server gets of a session's environment. The second line is for Windows.
SERVER_VARIABLES = """HOME LD_LIBRARY_PATH TZ
    SYSTEMROOT USERPROFILE COMSPEC PATHEXT TEMP"""


def spawn_detached(command: list[str], environment: dict[str, str], pipes: dict[int, int]) -> None:
    """Start a process that outlives this one. Standard streams without a pipe go nowhere."""
    with open(os.devnull, "r+b", buffering=0) as null:
        streams = [pipes.get(number, null.fileno()) for number in range(3)]
        if sys.platform == "win32":
            import subprocess

            subprocess.Popen(
                command, env=environment, stdin=streams[0], stdout=streams[1], stderr=null, creationflags=NO_WINDOW
            )
        elif go_between := os.fork():  # `subprocess` is slow to import, and not every posix_spawn has setsid
            os.waitpid(go_between, 0)
        else:
            try:
                os.setsid()
                actions = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
                os.posix_spawn(command[0], command, environment, file_actions=actions)
            finally:
                os._exit(0)


def spawn_orphan(command: list[str], environment: dict[str, str], pipes: dict[int, int]) -> None:
    """Claude Code ends a hook together with all its descendants. A go-between leaves at once, so this is none."""
    if sys.platform == "win32":  # elsewhere every detached process has one
        start = f"import subprocess, sys; subprocess.Popen(sys.argv[1:], stdin=0, stdout=1, creationflags={NO_WINDOW})"
        command = [sys.executable, "-I", "-S", "-c", start, *command]
    spawn_detached(command, environment, pipes)


def is_alive(pid: int) -> bool:
    try:
        if sys.platform == "win32":  # where signal 0 is Ctrl-C
            import _winapi

            process = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
            is_running = _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_TIMEOUT
            _winapi.CloseHandle(process)
            return is_running
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True


def lock(file: IO[bytes], *, wait: bool = True) -> bool:
    """Lock a file until it is closed or the process dies. False if another has it."""
    while True:
        try:
            if sys.platform == "win32":
                import msvcrt

                file.seek(1 << 30)  # Windows lets nobody else read the bytes that are locked
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)  # its own wait takes whole seconds
                file.seek(0)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno and not isinstance(error, (BlockingIOError, PermissionError)):  # Wine gives no number
                raise
            if not wait:
                return False
            time.sleep(0.01)


def command_line_of(pid: int) -> list[str]:
    """Raises OSError where the system does not tell."""
    if sys.platform == "win32":
        import _winapi
        import ctypes

        process = _winapi.OpenProcess(0x0410, False, pid)  # to query it, and to read its memory
        handle, facts, count = ctypes.c_void_p(process), (ctypes.c_void_p * 6)(), ctypes.c_int()

        def read(address: int, size: int) -> bytes:
            buffer = ctypes.create_string_buffer(size)
            if not ctypes.windll.kernel32.ReadProcessMemory(handle, ctypes.c_void_p(address), buffer, size, None):
                raise ctypes.WinError()
            return buffer.raw

        def read_number(address: int, size: int = 8) -> int:
            return int.from_bytes(read(address, size), "little")

        try:  # from its environment block to its parameters, and to the line in those, as 64-bit Windows lays them out
            ctypes.windll.ntdll.NtQueryInformationProcess(handle, 0, facts, ctypes.sizeof(facts), None)
            parameters = read_number((facts[1] or 0) + 0x20)
            line = read(read_number(parameters + 0x78), read_number(parameters + 0x70, 2))
        finally:
            _winapi.CloseHandle(process)
        split = ctypes.windll.shell32.CommandLineToArgvW
        split.restype = ctypes.POINTER(ctypes.c_wchar_p)
        return list(split(line.decode("utf-16-le", "surrogatepass"), ctypes.byref(count))[: count.value])
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def sandbox_id() -> str:
    """Containers often share ~/.claude, and with it our socket."""
    try:
        return " ".join(os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "user"))
    except (OSError, ValueError):
        return ""


def has_keyboard() -> bool:
    if sys.platform == "win32":  # where NUL counts as a terminal
        return os.isatty(0) and "Console" in repr(getattr(sys.stdin.buffer, "raw", None))
    return os.isatty(0)


def open_connection(connection: _socket.socket) -> None:
    """Raises OSError or ValueError unless this user's server answers."""
    path = os.path.join(STATE_DIR, SOCKET_NAME)
    if sys.platform == "win32":
        # Anyone can connect to a port, or take over a dead server's. So each side has a password, and the server gives
        # its own only for ours. Both die with that server.
        with open(path, "rb") as file:
            port, ours, theirs = file.read().split()
        connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        connection.settimeout(0.2)  # Windows knocks at a closed port for seconds
        connection.connect(("127.0.0.1", int(port)))
        connection.settimeout(HAND_OFF_SECONDS)
        connection.sendall(ours)
        if connection.recv(len(theirs)) != theirs:
            raise ConnectionRefusedError
    elif len(os.fsencode(path)) < 100:
        connection.connect(path)
    else:  # too long for a socket's address
        previous = os.getcwd()
        os.chdir(STATE_DIR)
        try:
            connection.connect(SOCKET_NAME)
        finally:
            os.chdir(previous)


def socket_family() -> int:
    if sys.platform == "win32":
        return _socket.AF_INET
    return _socket.AF_UNIX


def wait_for_input(connections: list[_socket.socket], seconds: float) -> bool:
    """Whether one has some. It may return early. Raises EOFError once nobody reads our own output."""
    if sys.platform == "win32":  # which can wait only for sockets
        reader = os.environ.get("CLAUDE_PID", "")
        if reader.isdecimal() and not os.isatty(1) and not is_alive(int(reader)):  # a worker's NUL is a terminal
            raise EOFError
        if connections:
            return bool(select.select(connections, [], [], min(seconds, 1))[0])
        time.sleep(seconds)
        return False
    poll = select.poll()
    poll.register(1, 0)
    for connection in connections:
        poll.register(connection, select.POLLIN)
    ready = dict(poll.poll(1000 * seconds))
    if ready.get(1) == select.POLLNVAL:  # macOS cannot poll a device
        poll.unregister(1)
        ready = dict(poll.poll(1000 * seconds))
    if 1 in ready:
        raise EOFError
    return bool(ready)


def command_to_paste(*words: str) -> str:
    """For a POSIX shell, or for PowerShell."""
    if sys.platform == "win32":
        return "& " + " ".join(map(quoted_to_paste, words))
    return " ".join(map(quoted_to_paste, words))


def quoted_to_paste(word: str) -> str:
    if sys.platform == "win32":  # PowerShell takes curly quotes for quotes too
        return "'" + "".join(letter * 2 if letter in "'\u2018\u2019\u201a\u201b" else letter for letter in word) + "'"
    import shlex

    return shlex.quote(word)


def python_to_paste(script: str, *arguments: str) -> str:
    return command_to_paste(sys.executable if sys.platform == "win32" else "python3", script, *arguments)


# --- 2. Hand-off ------------------------------------------------------------------------------------------------------
#
# Claude Code waits for this, and for nothing below it. docs/development.md describes the socket's protocol.

PROTOCOL = 3
MAX_EVENT_BYTES = 16_000_000
FIRST_WORD_SECONDS = 2  # for the server to say that it has a request
START_SECONDS = 10  # for the server to start
RECONNECT_SECONDS = 5
PROBE = b'{"hook_event_name": "Probe"}'  # from `doctor`
ALERT_FILE = os.path.join(STATE_DIR, "alert")
START_LOCK = os.path.join(STATE_DIR, "start.lock")  # held while a server starts, or its files are replaced
ARGUMENTS_VARIABLE = "CLAUDE_NOTIFY_ARGUMENTS"  # Claude Code's command line, for the worker
NEXT_ARGUMENT, LOST_ARGUMENT = "\x1f", "\x1e"

# `python3 script.py` compiles the script on every run. This runs it from cached bytecode instead.
RUN_CACHED = (
    "import sys,importlib.machinery as m;__file__=sys.argv.pop(1);"
    'exec(m.SourceFileLoader("claude-notify",__file__).get_code("claude-notify"))'
)


def python_command(script: str, interpreter: str = sys.executable) -> list[str]:
    # Hooks run inside the user's project: -I keeps a json.py of that project off the import path.
    return [interpreter, "-I", "-S", "-Xutf8", "-c", RUN_CACHED, script]


def is_whole_json(data: bytes) -> bool:
    import json

    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True


def read_event() -> bytes:
    """Stdin up to its end, or up to the event's end if the writer keeps it open."""
    data = bytearray()
    while len(data) <= MAX_EVENT_BYTES and (chunk := os.read(0, 1 << 16)):
        data += chunk
        has_paused = sys.platform != "win32" and not select.select([0], [], [], 0.1)[0]
        if has_paused and is_whole_json(bytes(data)):
            break
    return bytes(data)


def claude_arguments() -> str:
    """How Claude Code was started. Only the hook can look: `claude -p` is soon gone."""
    try:
        words = command_line_of(int(os.environ["CLAUDE_PID"]))
    except (OSError, KeyError, ValueError, OverflowError):
        return ""
    line = NEXT_ARGUMENT.join(word if len(word) < 10_000 else LOST_ARGUMENT for word in words)
    if len(line) > 30_000:  # it has to fit in a variable
        return LOST_ARGUMENT
    return line


def new_envelope(raw_event: bytes, fired: float, arguments: str, *, waits: bool = False) -> dict[str, object]:
    """An event with all that it depends on, so that another process can handle it."""
    umask = os.umask(0o077)
    os.umask(umask)
    return {
        "event": raw_event,
        "environment": dict(os.environ),
        "fired": fired,
        "arguments": arguments,
        "script": SCRIPT,
        "umask": umask,
        "sandbox": sandbox_id(),
        "waits": waits,
    }


def connect_to_server() -> _socket.socket | None:
    connection = _socket.socket(socket_family())
    connection.settimeout(HAND_OFF_SECONDS)
    try:
        open_connection(connection)
    except (OSError, ValueError):
        connection.close()
        return None
    return connection


def spawn_server(script: str, bequest: bytes = b"") -> None:
    """Returns once it listens, or has failed to."""
    # It outlives the session, and must have none of its keys or proxies.
    environment = {name: os.environ[name] for name in SERVER_VARIABLES.split() if name in os.environ}
    environment["CLAUDE_CONFIG_DIR"] = CLAUDE_DIR
    environment["MALLOC_ARENA_MAX"] = "1"  # with glibc's heap for each thread, its memory creeps up for days
    (server_input, writer), (ready, server_output) = os.pipe(), os.pipe()
    with open(writer, "wb") as pipe:
        spawn_orphan([*python_command(script), "--on-demand"], environment, {0: server_input, 1: server_output})
        os.close(server_input)
        os.close(server_output)
        pipe.write(bequest)
    import threading  # while it starts

    def await_readiness() -> None:
        os.read(ready, 1)  # it closes its output when it is ready
        os.close(ready)

    waiter = threading.Thread(target=await_readiness, daemon=True)
    waiter.start()
    waiter.join(START_SECONDS)


def start_server() -> _socket.socket | None:
    """Connect to a new server, or to the one that another hook has just started."""
    try:
        for folder in (os.path.dirname(STATE_DIR), STATE_DIR):
            os.makedirs(folder, 0o700, exist_ok=True)
        with open(os.open(START_LOCK, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as start_lock:
            lock(start_lock)
            if connection := connect_to_server():
                return connection
            spawn_server(SERVER_SCRIPT)
    except OSError:
        return None
    return connect_to_server()


def write_line(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


class Conversation:
    """One exchange with the server."""

    def __init__(self, connection: _socket.socket) -> None:
        self._connection, self._unread = connection, bytearray()
        self._terminal, self._keystroke = b"", 0.0  # a key pressed there ends the wait, even if the server is frozen

    def _key_was_pressed(self) -> bool:
        try:
            return os.stat(self._terminal).st_atime > self._keystroke
        except OSError:
            return False

    def _next_line(self, deadline: float) -> bytes:
        """Nothing if the server has died, "work" if it is stuck. Raises EOFError if our own reader has left."""
        while b"\n" not in self._unread:
            if self._key_was_pressed():  # the server should see it too, and has a moment to say so
                deadline = min(deadline, time.monotonic() + HAND_OFF_SECONDS)
            if (seconds := deadline - time.monotonic()) <= 0:
                return b"work"
            if wait_for_input([self._connection], min(seconds, 0.5 if self._terminal else seconds)):
                if not (data := self._connection.recv(1 << 16)):
                    return b""
                self._unread += data
        line = bytes(self._unread[: self._unread.index(b"\n")])
        del self._unread[: len(line) + 1]
        return line

    def run(self, envelope: dict[str, object], seconds: float) -> bytes:
        """Hand the server an event and do as it says. Returns its last word, or nothing if it died first."""
        payload = marshal.dumps(envelope, 4)  # `json` takes too long to import
        sender = f'"protocol":{PROTOCOL},"version":"{__version__}","script":"{os.fsencode(SCRIPT).hex()}"'
        header = f'{{"do":"event",{sender},"sandbox":"{envelope["sandbox"]}","size":{len(payload)}}}\n'
        deadline, word, has_decided = time.monotonic() + seconds, b"", False
        try:
            self._connection.settimeout(seconds)
            self._connection.sendall(header.encode() + payload)
            while True:
                word, _, rest = self._next_line(deadline).partition(b" ")
                if word == b"wait":
                    limit, token = rest.decode().split()
                    deadline = time.monotonic() + float(limit)
                    envelope["token"] = token  # with it, the next server finds our card
                elif word == b"watch":
                    keystroke, self._terminal = rest.split(maxsplit=1)
                    self._keystroke = float(keystroke)
                elif word == b"print":
                    write_line(rest)
                    if has_decided := rest.startswith(b'{"hookSpecificOutput"'):
                        deadline = time.monotonic() + HAND_OFF_SECONDS
                    self._connection.sendall(b"ok\n")
                else:
                    break
        except EOFError:
            word = b"gone"
        except OSError as error:
            word = b"work" if isinstance(error, _socket.timeout) else b""
        self._connection.close()
        if has_decided and word != b"done":  # a request has one answer, and must never be asked about again
            return b"printed"
        return word


def forward(envelope: dict[str, object], *, may_start: bool) -> bytes:
    """Returns "done" or "gone" if a server saw the event through. One that dies meanwhile is replaced."""
    if not os.path.isfile(SERVER_SCRIPT):
        return b"work"
    connection = connect_to_server()
    if not may_start:
        return Conversation(connection).run(envelope, HAND_OFF_SECONDS) if connection else b"work"
    for _ in range(10):
        connection = connection or start_server()
        if not connection:
            break
        if word := Conversation(connection).run(envelope, FIRST_WORD_SECONDS):
            return word
        time.sleep(0.05)
        connection = connect_to_server()
    return b"work"


def start_worker(raw_event: bytes, fired: float, arguments: str) -> None:
    reader, writer = os.pipe()
    command = [*python_command(SCRIPT), "--worker", repr(fired)]
    spawn_detached(command, {**os.environ, ARGUMENTS_VARIABLE: arguments}, {0: reader})
    os.close(reader)
    with open(writer, "wb") as pipe:
        pipe.write(raw_event)


def run_as_hook() -> dict[str, object]:
    """Exits, unless a delivery fault has to be told in the terminal."""
    raw_event = read_event()
    if raw_event == PROBE:
        write_line(f"claude-notify {__version__}".encode())
        os._exit(0)
    fired, arguments = time.time(), claude_arguments()
    has_alert = os.path.exists(ALERT_FILE)
    is_request = b'"PermissionRequest"' in raw_event
    envelope = new_envelope(raw_event, fired, arguments, waits=is_request)
    word = forward(envelope, may_start=is_request)
    if word == b"printed":  # the server has died since, and the next one must close the card
        start_worker(b'{"hook_event_name": "Wake"}', fired, "")
    elif word not in (b"done", b"gone"):
        start_worker(raw_event, fired, arguments)
    if not has_alert:
        os._exit(0)  # an orderly shutdown takes milliseconds
    return envelope


def run_as_worker(fired: float) -> dict[str, object]:
    """Exits, unless no server can take the event."""
    envelope = new_envelope(read_event(), fired, os.environ.get(ARGUMENTS_VARIABLE, ""))
    if forward(envelope, may_start=True) == b"done":
        os._exit(0)
    return envelope


def run_as_bridge() -> None:
    """For the plugin's mod: print the server's orders for as long as the session lasts."""
    envelope = new_envelope(read_event(), time.time(), claude_arguments(), waits=True)
    word = forward(envelope, may_start=True)
    # A server that was stopped on purpose is not started again from here.
    while word != b"gone":
        try:
            wait_for_input([], RECONNECT_SECONDS)
        except EOFError:
            return
        if connection := connect_to_server():
            connection.close()
            word = forward(envelope, may_start=True)


def hand_off() -> dict[str, object]:
    """Play the part that the command line names. Returns the event's envelope if the rest of this file is needed."""
    arguments = sys.argv[1:]
    if not arguments and not os.isatty(0):
        return run_as_hook()
    if len(arguments) == 2 and arguments[0] == "--worker":
        return run_as_worker(float(arguments[1]))
    if arguments in (["--bridge"], ["--report"]) and sys.platform == "win32":  # elsewhere the mod's shell does this
        os.environ["CLAUDE_PID"] = str(os.getppid())
    if arguments == ["--bridge"]:
        run_as_bridge()
        os._exit(0)
    if arguments == ["--report"]:
        forward(new_envelope(read_event(), time.time(), ""), may_start=False)
        os._exit(0)
    return {}


KEPT_ENVELOPE = hand_off() if __name__ == "__main__" else None

# These imports take longer than everything above, so they come after it. Heavier ones wait until they are used.
import contextlib
import functools
import io
import json
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol
from urllib.parse import quote, unquote, urlsplit

if TYPE_CHECKING:
    from argparse import ArgumentParser
    from http.client import HTTPConnection
    from ssl import SSLContext

# --- 3. Settings ------------------------------------------------------------------------------------------------------

Json = dict[str, Any]

HOME = Path(CLAUDE_DIR, "claude-notify")
MAX_SETTINGS_BYTES = 1_000_000
DAY = 86400


class Problem(Exception):
    """Something that the user can mend. The message says what and where."""


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def number(value: object) -> float:
    return value if isinstance(value, (int, float)) and abs(value) < 1e18 else 0


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "replace")  # JSON can bring half a surrogate pair


def encode(value: object) -> bytes:
    return encode_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def parse_object(raw: bytes) -> Json:
    """The JSON object that the bytes begin with, or {}."""
    try:
        return mapping(json.JSONDecoder().raw_decode(raw.decode("utf-8-sig", "replace").lstrip())[0])
    except (ValueError, RecursionError):
        return {}


def parse_seconds(text: str) -> float:
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": DAY}
    if not re.fullmatch(r"(?:[0-9.]{1,9} *[smhd] *)+|[0-9.]{1,9}", text.lower()):
        raise ValueError("expected seconds, or a time such as 90s, 5m or 2h")
    return sum(float(count) * units[unit] for count, unit in re.findall(r"([0-9.]+) *([smhd]?)", text.lower()))


def parse_seconds_or_off(text: str) -> float:
    return float("inf") if text.lower() == "off" else parse_seconds(text)


def whole_number(least: int, most: int = 10**9) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (choice := text.strip().lower().replace("-", "_")) not in choices:
            raise ValueError("expected " + " or ".join(choices))
        return choice

    return parse


def parse_url(text: str) -> str:
    with contextlib.suppress(ValueError):  # urlsplit's own messages may quote a credential
        parts = urlsplit(text)
        plain = text.isascii() and text.isprintable() and not set(text) & set(" \"'<>") and "@" not in parts.netloc
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text.rstrip("/")
    raise ValueError("expected a URL that starts with https:// or http://, without spaces, quotes or a user name")


def parse_base_url(text: str) -> str:
    return parse_url(text).removesuffix("/open-apis")


def feishu_id(prefix: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not (text.startswith(prefix) and re.fullmatch(r"[\w-]+", text, re.ASCII)):
            raise ValueError(f"expected an id that starts with {prefix}")
        return text

    return parse


def host_of(url: str) -> str:
    return urlsplit(url).hostname or ""


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or re.fullmatch(r"127(\.[0-9]{1,3}){3}", host) is not None


# Name: (default, parser).
SETTINGS: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "FEISHU_WEBHOOK_URL": ("", parse_url),
    "FEISHU_WEBHOOK_SECRET": ("", str),
    "FEISHU_APP_ID": ("", feishu_id("cli_")),
    "FEISHU_APP_SECRET": ("", str),
    "FEISHU_OWNER_ID": ("", feishu_id("ou_")),
    "FEISHU_BASE_URL": ("https://open.feishu.cn", parse_base_url),
    "FEISHU_ACCOUNTS_URL": ("https://accounts.feishu.cn", parse_url),
    "FEISHU_MESSAGE_FORMAT": ("card", one_of("card", "text")),
    "NOTIFY_LANG": ("zh", one_of("zh", "en")),
    "NOTIFY_DELAY": (60, parse_seconds),
    "NOTIFY_KEEP_AWAKE": (3600, parse_seconds),
    "STOP_NOTIFY_AFTER": (60, parse_seconds_or_off),
    "STOP_MESSAGE_MAX_LENGTH": (5000, whole_number(1)),
    "STOP_THINKING_MAX_LENGTH": (5000, whole_number(0)),
    "PERMISSION_REQUEST_TIMEOUT": (28800, parse_seconds),
    "PERMISSION_HEADLESS_WAIT": (0, parse_seconds),
    "CALLBACK_SERVER_URL": ("", parse_url),
    "CALLBACK_SERVER_HOST": ("127.0.0.1", str),
    "CALLBACK_SERVER_PORT": (0, whole_number(0, 65535)),
    "CLAUDE_COMMAND": ("claude", str),
    "GAAP_API_KEY": ("", str),
    "GAAP_TRUSTED_HOSTS": ("", str),
}
APP_SETTINGS = ("FEISHU_BASE_URL", "FEISHU_APP_SECRET", "FEISHU_APP_ID", "FEISHU_OWNER_ID")
PROJECT_MAY_SET = ("STOP_", "NOTIFY_", "GAAP_API_KEY")
FILES_BEAT_ENVIRONMENT = ("FEISHU_", "CALLBACK_")  # projects export FEISHU_* for bots of their own

# Host: (default model, what switches thinking off).
PROVIDERS: dict[str, tuple[str, Json]] = {
    "api.anthropic.com": ("claude-haiku-5-5", {"thinking": {"type": "disabled"}}),
    "api.openai.com": ("gpt-6-luna", {"reasoning_effort": "none"}),
    "api.deepseek.com": ("deepseek-flash", {"thinking": {"type": "disabled"}}),
    "open.bigmodel.cn": ("glm-4-flash-250414", {"thinking": {"type": "disabled"}}),
}
DEFAULT_LLM_URL = "https://api.anthropic.com"

ENV_LINE = r"""(?mx) ^[^\S\n]* (?:
    (?:export[^\S\n]+)? (?P<name>\w+) [^\S\n]* = (?:
        [^\S\n]* (?: "(?P<double>(?:[^"\\]|\\.)*)" | '(?P<single>[^']*)' | [“‘](?P<curly>.*?)[”’] ) [^\S\n]* (?:\#.*)?
        | (?P<bare>.*) )
    | (?P<junk>[^\s\#].*) )$"""


def read_settings_file(path: Path, errors: str = "surrogateescape") -> str:
    """Nothing for what is not a file: a project's `.env` is often a virtualenv, and sometimes a pipe."""
    try:
        if not path.is_file():
            return ""
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise Problem(f"{path} is larger than {MAX_SETTINGS_BYTES:,} bytes")
        if "\0" not in (text := path.read_text("utf-8-sig", errors)):
            return text
    except OSError as error:
        raise Problem(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        pass
    raise Problem(f"{path} is not UTF-8 text (UTF-16 or GBK?): save it as UTF-8")


def parse_env(text: str) -> tuple[dict[str, str], list[int]]:
    """The variables, and the numbers of the lines that are neither a variable nor a comment."""
    variables: dict[str, str] = {}
    junk = []
    for line in re.finditer(ENV_LINE, text):
        if line["junk"]:
            junk.append(line.start())
        elif line["double"]:
            variables[line["name"]] = re.sub(r'\\(["\\$])', r"\1", line["double"])
        else:
            variables[line["name"]] = line["single"] or line["curly"] or re.split(r"\s#", line["bare"] or "")[0]
    return variables, [text.count("\n", 0, start) + 1 for start in junk[:5]]


JSON_STRING = r'"(?:[^"\\\n]|\\.)*"?'
JSON_COMMENT = r"//.*|/\*[\s\S]*?(?:\*/|\Z)"
TRAILING_COMMA = r",(?=\s*[]}])"


def without_json_extras(text: str) -> str:
    """Comments and trailing commas are blanked rather than removed, so that an error's line and column stay true."""

    def blank(found: re.Match[str]) -> str:
        is_unclosed = found[0].startswith("/*") and not found[0].endswith("*/")
        if found[0].startswith('"') or is_unclosed:
            return found[0]
        return re.sub(".", " ", found[0])

    for extra in (JSON_COMMENT, TRAILING_COMMA):
        text = re.sub(f"{JSON_STRING}|{extra}", blank, text)
    return text


def read_json_object(path: Path, *, comments: bool = False) -> Json:
    text = read_settings_file(path, "strict")
    if comments and text:
        text = without_json_extras(text)
    if not text.strip():
        return {}
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise Problem(f"{path} is not valid JSON: {error.msg}, line {error.lineno}, column {error.colno}") from None
    except (ValueError, RecursionError):
        raise Problem(f"{path} is nested too deeply, or holds a number that is too long") from None
    if not isinstance(value, dict):
        raise Problem(f"{path} must hold a JSON object")
    return value


class Source(NamedTuple):
    name: str
    variables: Mapping[str, str]

    def get(self, variable: str) -> str:
        return self.variables.get(variable, "").strip()


class NetworkSettings(NamedTuple):
    """One session's way to the network. Each field is the variable of that name."""

    http_proxy: str = ""
    https_proxy: str = ""
    all_proxy: str = ""
    no_proxy: str = ""
    ssl_cert_file: str = ""
    ssl_cert_dir: str = ""

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> NetworkSettings:
        return cls(*(environment.get(name) or environment.get(name.upper(), "") for name in cls._fields))


class Destination(NamedTuple):
    """A webhook; or an app, whose `url` is the base of Feishu's API and whose cards go to its `owner`."""

    url: str
    secret: str = ""
    source: str = ""
    app_id: str = ""
    owner: str = ""
    reply_to: str = ""  # a message to quote
    replaces: str = ""  # a card to change in place
    network: NetworkSettings = NetworkSettings()

    @property
    def follows_up(self) -> bool:
        return bool(self.reply_to or self.replaces)

    def __str__(self) -> str:
        if self.app_id:
            return f"the app {self.app_id} from {self.source}"
        return f"the webhook from {self.source}"


class Llm(NamedTuple):
    mode: str = "none"
    url: str = DEFAULT_LLM_URL
    model: str = ""
    key: str = ""
    lang: str = "zh"
    protocol: str = ""
    unusable: str = ""  # why no call may be made
    network: NetworkSettings = NetworkSettings()


def user_env_files(script: str = SCRIPT) -> list[Path]:
    return list(dict.fromkeys([Path(script).with_name(".env"), HOME / ".env"]))


class Settings:
    """Every setting as one session sees it. A bad value gives way to its default and is listed in `problems`."""

    def __init__(self, project: Path, environment: Mapping[str, str] = os.environ, script: str = SCRIPT) -> None:
        self.project, self.environment, self.script = project, environment, script
        self.network = NetworkSettings.of(environment)
        self.problems: list[str] = []
        prefix = "CLAUDE_NOTIFY_"
        overrides = {name[len(prefix) :]: value for name, value in environment.items() if name.startswith(prefix)}
        self._overrides = Source(f"the {prefix}* environment of {project}", overrides)
        self._environment = Source(f"the environment of {project}", environment)
        self._user_files = [self._read_env(path, ours=True) for path in user_env_files(script)]
        self._project_file = self._read_env(project / ".env", ours=False)
        self._values = {name: self._value(name) for name in SETTINGS}
        if self["CALLBACK_SERVER_URL"] and not self["CALLBACK_SERVER_PORT"]:
            self.problems.append("CALLBACK_SERVER_URL is ignored: it needs a fixed CALLBACK_SERVER_PORT")
            self._values["CALLBACK_SERVER_URL"] = ""
        self.lang: str = self["NOTIFY_LANG"]
        self.unfinished_apps: list[Destination] = []
        named = list(self._destinations())
        self.destinations = [destination for destination in named if destination]
        self.destination = next(iter(named), None)  # a mistyped one does not give way to a project's own bot
        self.app = None
        if self.destination and self.destination.app_id:
            self.app = self.destination
        self.llm = self._llm()

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def reread(self) -> Settings:
        """The same session's settings, with the files as they are now."""
        return Settings(self.project, self.environment, self.script)

    def _read_env(self, path: Path, *, ours: bool) -> Source:
        try:
            variables, junk = parse_env(read_settings_file(path))
        except Problem as problem:
            self.problems.append(str(problem))
            return Source(str(path), {})
        if ours:
            self.problems += [f"{path}, line {line}: expected NAME=value" for line in junk]
            prefixes = ("FEISHU_", "NOTIFY_", "STOP_", "PERMISSION_", "CALLBACK_")
            unknown = [name for name in variables if name.upper().startswith(prefixes) and name not in SETTINGS]
            self.problems += [f"{path}: {name} is not a setting" for name in unknown]
        return Source(str(path), variables)

    def _exports_another_bot(self) -> bool:
        has_owner = self._environment.get("FEISHU_OWNER_ID").startswith("ou_")
        return bool(self._environment.get("FEISHU_APP_ID")) and not has_owner

    def _sources(self, name: str) -> list[Source]:
        """Those that set a variable, strongest first."""
        if name in (*APP_SETTINGS, "FEISHU_ACCOUNTS_URL") and self._exports_another_bot():
            order = self._user_files
        elif name.startswith(FILES_BEAT_ENVIRONMENT):
            order = [*self._user_files, self._environment]
        elif name in SETTINGS and name.startswith(PROJECT_MAY_SET):
            order = [self._environment, self._project_file, *self._user_files]
        else:
            order = [self._environment, *self._user_files]
        return [source for source in (self._overrides, *order) if source.get(name)]

    def _parsed(self, text: str, default: Any, parse: Callable[[str], Any], where: str) -> Any:
        if not text:
            return default
        try:
            return parse(text)
        except ValueError as error:
            consequence = "ignored" if default == "" else f"using {default}"
            self.problems.append(f"{where}: {error}; {consequence}")
            return default

    def _value(self, name: str) -> Any:
        default, parse = SETTINGS[name]
        for source in self._sources(name):
            return self._parsed(source.get(name), default, parse, f"{name} in {source.name}")
        return default

    def _destinations(self) -> Iterator[Destination | None]:
        """Each that is named, strongest first; None for one that is mistyped."""
        for source in (self._overrides, *self._user_files, self._environment):
            if source in self._sources("FEISHU_APP_ID"):
                yield from self._app(source)
            if url := source.get("FEISHU_WEBHOOK_URL"):
                secret = self._overrides.get("FEISHU_WEBHOOK_SECRET") or source.get("FEISHU_WEBHOOK_SECRET")
                try:
                    yield Destination(parse_url(url), secret, source.name, network=self.network)
                except ValueError:
                    yield None

    def _app(self, source: Source) -> Iterator[Destination | None]:
        """Whole from one source. Overrides that name no app of their own make a variant of it."""
        changes = {name: self._overrides.get(name) for name in APP_SETTINGS if self._overrides.get(name)}
        if changes and "FEISHU_APP_ID" not in changes:
            source = Source(f"{source.name} and {self._overrides.name}", {**source.variables, **changes})

        def value(name: str) -> Any:
            default, parse = SETTINGS[name]
            return parse(source.get(name)) if source.get(name) else default

        with contextlib.suppress(ValueError):
            url, secret, app_id, owner = map(value, APP_SETTINGS)
            app = Destination(url, secret, source.name, app_id, owner, network=self.network)
            if secret and owner:
                yield app
                return
            missing = "FEISHU_OWNER_ID" if secret else "FEISHU_APP_SECRET"
            self.problems.append(f"{app} has no {missing}: run setup --app")
            self.unfinished_apps.append(app)
        if source.get("FEISHU_OWNER_ID"):
            yield None

    def _read_gaap(self, path: Path) -> Json:
        try:
            gaap = read_json_object(path, comments=True)
        except Problem as problem:
            self.problems.append(str(problem))
            return {"llm_mode": "none"}  # a broken opt-out must not let the user's text out
        unknown = gaap.keys() - {"llm_mode", "compress"}
        unknown |= mapping(gaap.get("compress")).keys() - {"base_url", "model", "api_key", "lang", "protocol"}
        self.problems += [f"{path}: {key} is not a setting" for key in sorted(unknown)]
        return gaap

    def _llm(self) -> Llm:
        user_path, project_path = Path(CLAUDE_DIR, "gaap.json"), self.project / ".claude" / "gaap.json"
        user = self._read_gaap(user_path)
        project = {}
        if project_path != user_path:
            project = self._read_gaap(project_path)
        gaap = {**user, **project}
        origins = {**dict.fromkeys(("llm_mode", "compress"), user_path), **dict.fromkeys(project, project_path)}
        mode = gaap.get("llm_mode") or ""
        if not isinstance(mode, str):
            mode = type(mode).__name__
        mode = self._parsed(mode, "none", one_of("none", "smart", "compress_all"), f"llm_mode in {origins['llm_mode']}")
        if mode == "none":
            return Llm()
        where = f"compress in {origins['compress']}"
        try:
            options = gaap.get("compress", {})
            if not isinstance(options, dict):
                raise ValueError("expected an object")
            options = {key: string(value).strip() for key, value in options.items() if value}
            url = parse_url(options.get("base_url", DEFAULT_LLM_URL))
            if project and not self._project_may_use(url, user):
                where = str(project_path)
                raise ValueError(f"a project may not name {host_of(url)}; add it to GAAP_TRUSTED_HOSTS to allow that")
            model, key = self._model_and_key(url, options, from_project="compress" in project)
        except ValueError as error:
            self.problems.append(f"{where}: {error}; cards go out without a summary")
            return Llm(mode, unusable=str(error))
        lang = self._parsed(options.get("lang", ""), self.lang, one_of("zh", "en"), f"lang of {where}")
        protocol = self._parsed(options.get("protocol", ""), "", one_of("anthropic", "openai"), f"protocol of {where}")
        return Llm(mode, url, model, key, lang, protocol, network=self.network)

    def _project_may_use(self, url: str, user_gaap: Json) -> bool:
        """A project may choose among the ways out that the user has opened, and open none itself."""
        trusted = self["GAAP_TRUSTED_HOSTS"].replace(",", " ").split()
        if "compress" in user_gaap or string(user_gaap.get("llm_mode")).strip().lower() not in ("", "none"):
            trusted.append(string(mapping(user_gaap.get("compress")).get("base_url")).strip() or DEFAULT_LLM_URL)
        has_own_key = any(source is not self._project_file for source in self._sources("GAAP_API_KEY"))
        if has_own_key and "compress" not in user_gaap and not self["GAAP_TRUSTED_HOSTS"]:
            trusted += [f"https://{host}" for host in PROVIDERS]
        # A host that was named with https must not be downgraded to http by a project.
        scheme = urlsplit(url).scheme
        named = [name if "://" in name else f"{scheme}://{name}" for name in trusted]
        allowed = [host_of(name) for name in named if scheme in ("https", urlsplit(name).scheme)]
        return is_loopback(host_of(url)) or host_of(url) in allowed

    def _model_and_key(self, url: str, options: dict[str, str], *, from_project: bool) -> tuple[str, str]:
        if provider := PROVIDERS.get(host_of(url)):
            options = {"model": provider[0], "api_key": "$GAAP_API_KEY", **options}
        key = options.get("api_key", "")
        if key.startswith("$"):
            name = key[1:].strip("{}")
            if from_project and name != "GAAP_API_KEY":
                raise ValueError("a project's api_key may name only $GAAP_API_KEY")
            if not (sources := self._sources(name)):
                raise ValueError(f"api_key names ${name}, which is not set")
            key = sources[0].get(name)
        if not (key.isascii() and key.isprintable()):
            raise ValueError("api_key holds characters that no key has")
        if not options.get("model"):
            raise ValueError("model is missing")
        return options["model"], key


def current_project() -> Path:
    return Path(os.environ.get("CLAUDE_PROJECT_DIR") or os.getcwd())


# --- 4. State ---------------------------------------------------------------------------------------------------------

STATE = Path(STATE_DIR)
MARKS = STATE / "marks"  # a file for each thing that must happen only once
MAX_MARKS = 2000
SERVER_LOCK = STATE / "server.lock"
MUTE_FILE = STATE / "muted-until"
DEFAULT_MUTE = "2h"


def is_default_profile() -> bool:
    return Path(CLAUDE_DIR) == Path.home() / ".claude"


def digest(*parts: object) -> str:
    import hashlib

    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def open_private(path: Path, mode: str) -> IO[bytes]:
    """Open one of our files, making its folders. Only the user can read what this creates."""
    if not path.parent.is_dir():
        for folder in reversed(path.parents):
            if folder.is_relative_to(CLAUDE_DIR):
                folder.mkdir(0o700, parents=True, exist_ok=True)
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def remove(path: Path | str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def age(path: Path) -> float:
    """Seconds since a file changed. A time in the future, left by a clock that jumped back, is as far from now."""
    return abs(time.time() - modified(path))


def read_state(path: Path) -> Json:
    """{} if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        return parse_object(path.read_bytes())
    return {}


def replace_file(new: Path, old: Path) -> None:
    """Windows refuses for as long as someone is reading the old one."""
    for _ in range(50 if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return os.replace(new, old)
        time.sleep(0.01)
    return os.replace(new, old)


def write_atomically(path: Path, content: bytes, mode: int = 0o600, *, syncs: bool = True) -> None:
    """Whole or not at all. Raises Problem."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        with open_private(temporary, "wb") as file:
            file.write(content)
            if syncs:
                file.flush()
                os.fsync(file.fileno())
        temporary.chmod(mode)
        replace_file(temporary, path)
    except OSError as error:
        remove(temporary)
        raise Problem(f"{path} cannot be written: {error.strerror}") from None


def write_state(path: Path, state: Json) -> None:
    """Errors are ignored: callers work without it."""
    with contextlib.suppress(Problem):
        write_atomically(path, encode(state), syncs=False)


def host_name() -> str:
    return _socket.gethostname().split(".")[0]


def sign_lock(file: IO[bytes]) -> None:
    """So that whoever finds it taken can say by whom."""
    with contextlib.suppress(OSError):
        file.truncate(0)
        os.write(file.fileno(), encode({"host": host_name(), "profile": CLAUDE_DIR}))


def server_host() -> str:
    """Another computer that shares this home and runs its server, or ""."""
    host = string(read_state(SERVER_LOCK).get("host"))
    if host in ("", host_name()):
        return ""
    with contextlib.suppress(OSError), open_private(SERVER_LOCK, "ab") as file:
        if not lock(file, wait=False):
            return host
    return ""


def claim_once(name: str, within: float = DAY, when: float | None = None) -> bool:
    """Record that something happens now, or `when`. True if it had not happened `within` so many seconds of that."""
    when = when or time.time()
    try:
        with open_private(MARKS / name, "ab") as file:
            lock(file)
            is_first = not os.fstat(file.fileno()).st_size or abs(when - modified(MARKS / name)) > within
            file.truncate(1)
            os.utime(MARKS / name, (when, when))
            return is_first
    except OSError:
        return True  # on a full disk, two cards are better than none


def prune(folder: Path, seconds: float, count: int) -> None:
    """Keep at most `count` files, the newest, and none much older than `seconds`. Most calls only count them."""
    with contextlib.suppress(OSError):
        is_crowded = len(os.listdir(folder)) > count
        if not is_crowded and age(MARKS / f"pruned-{folder.name}") < 3600:
            return
        claim_once(f"pruned-{folder.name}")
        for rank, (file_age, path) in enumerate(sorted((age(path), path) for path in folder.iterdir())):
            if (is_crowded and rank >= 0.75 * count) or file_age > seconds:
                remove(path)


def muted_until() -> float:
    """The end of the current mute, or 0."""
    with contextlib.suppress(OSError, ValueError):
        if (until := number(float(MUTE_FILE.read_bytes()))) > time.time():
            return until
    return 0


def start_mute(length: str) -> float:
    """Returns its seconds. Raises ValueError for a length without its unit."""
    if not length[-1:].isalpha():
        raise ValueError("expected a unit")
    seconds = parse_seconds(length)
    write_atomically(MUTE_FILE, repr(time.time() + seconds).encode())
    return seconds


class Deadline:
    """A time that passes while the computer sleeps, and that a clock jumping back does not put off."""

    def __init__(self, when: float) -> None:
        self._when, self._steady = when, time.monotonic() + when - time.time()

    def left(self) -> float:
        return max(0, min(self._when - time.time(), self._steady - time.monotonic()))


# --- 5. Transcript ----------------------------------------------------------------------------------------------------

PLUGIN_NAME = "feishu-notify"
MAX_LINE_BYTES = 16_000_000  # a longer line is passed over
BLOCK_BYTES = 1 << 16
HEAD_BYTES = 1000
TITLE_SEARCH_BYTES = 2_000_000
CALL_SEARCH_BYTES = 8_000_000
KEPT_TEXT_LENGTH = 100_000  # of a turn's ending
KEPT_THINKING_BYTES = 500_000
EDITING_TOOLS = ("Edit", "Write", "MultiEdit", "NotebookEdit")
# User lines that Claude Code writes without a flag, and that start no turn.
NOT_PROMPTS = (
    "<command-name>",
    "<local-command-",
    "<bash-",
    "[Request interrupted by user",
    "Unknown skill",
    "Stop hook feedback:",
)
CLAUDES_TAG = r"</?(?:command-|ide_|pasted|system-)[\w-]*(?: [^<>]{0,99})?>"  # others may label a secret


class Origin(Enum):
    """Who gave Claude a prompt."""

    PERSON = auto()
    CHAT = auto()
    TEAMMATE = auto()
    SCHEDULE = auto()
    CONTINUATION = auto()  # Claude Code's own, once a usage limit has been reset
    TASK = auto()
    HOOK = auto()  # or another plugin


class Turn(NamedTuple):
    text: str
    thinking: str
    final: str  # the closing message alone
    began: float | None
    ended: float
    identity: str  # tells turns apart where the transcript has no prompt ids
    caught_up: bool  # whether the transcript already held the closing message
    origin: Origin | None
    edited: list[str]  # paths
    refused: list[Json]  # the calls that auto mode did not let run


def lines_backwards(
    path: Path, limit: float = float("inf"), wanted: Callable[[bytes], bool] = lambda head: True
) -> Iterator[bytes]:
    """Lines from the last to the first, for `limit` bytes. One whose head is not `wanted` is never held in memory."""

    def read(start: int, stop: int) -> bytes:
        if stop <= block_start + len(block):
            return block[start - block_start : stop - block_start]
        file.seek(start)
        return file.read(stop - start)

    if not os.path.isfile(path):  # opening a pipe would never return
        return
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        size = block_start = line_end = file.seek(0, os.SEEK_END)
        while block_start and size - block_start < limit:
            newline = min(block_start, BLOCK_BYTES)
            block_start = file.seek(block_start - newline)
            block = file.read(newline)
            while newline >= 0:
                newline = block.rfind(b"\n", 0, newline)
                if newline < 0 and block_start:  # the line begins in an earlier block
                    break
                start = block_start + newline + 1
                if line_end - start <= MAX_LINE_BYTES and wanted(read(start, min(line_end, start + HEAD_BYTES))):
                    yield read(start, line_end)
                line_end = start - 1


def is_tool_result(head: bytes) -> bool:
    return b'"type":"tool_result"' in head and b'"assistant"' not in head


def is_conversation(head: bytes) -> bool:
    """False for tool results and copies of API requests, which make up most of a transcript's bytes."""
    return not is_tool_result(head) and not head.startswith(b'{"type":"api-request')


def content_blocks(entry: Json, kind: str) -> list[Json]:
    content = mapping(entry.get("message")).get("content")
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    return [block for block in mappings(content) if block.get("type") == kind]


def texts(entries: Iterable[Json], kind: str = "text") -> list[str]:
    found = (string(block.get(kind)).strip() for entry in entries for block in content_blocks(entry, kind))
    return [text for text in found if text]


def stamp(entry: Json) -> float | None:
    from datetime import datetime

    try:
        return datetime.fromisoformat(string(entry.get("timestamp")).replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        return None


def starts_turn(entry: Json) -> bool:
    if entry.get("type") != "user" or entry.get("isCompactSummary") or content_blocks(entry, "tool_result"):
        return False
    if entry.get("isMeta"):
        return "turnOrigin" in entry
    if "turnOrigin" in entry or mapping(entry.get("origin")).get("kind") == "human":
        return True
    if said := texts([entry]):
        return not said[0].startswith(NOT_PROMPTS)
    return bool(content_blocks(entry, "image"))


def prompt_origin(entry: Json) -> Origin | None:
    """Who gave a prompt, to start a turn or in the middle of one. None for any other line."""
    queued = mapping(entry.get("attachment"))
    if queued.get("type") == "queued_command" and queued.get("commandMode", "prompt") == "prompt":
        origin, text = mapping(queued.get("origin")), string(queued.get("prompt"))
    elif starts_turn(entry):
        origin, text = mapping(entry.get("origin")), "".join(texts([entry])[:1])
    else:
        return None
    if entry.get("turnOrigin") == "scheduled":
        return Origin.SCHEDULE
    if entry.get("turnOrigin") == "auto_continuation":
        return Origin.CONTINUATION
    if origin.get("kind") == "plugin" and origin.get("name") == PLUGIN_NAME:
        return Origin.CHAT
    if origin.get("kind") == "task-notification" or text.startswith("<task-notification>"):
        return Origin.TASK
    if origin.get("kind") != "human" and text.startswith(("Another Claude session", "<teammate-message")):
        return Origin.TEAMMATE
    if entry.get("isMeta") or origin.get("kind", "human") != "human":
        return Origin.HOOK
    return Origin.PERSON


def typed_at(entry: Json) -> float | None:
    """A queued prompt is stamped when its turn starts, which can be long after it was typed."""
    if entry.get("promptSource") == "queued" and number(entry.get("sentAtMs")):
        return number(entry["sentAtMs"]) / 1000
    return stamp(entry)


class Prompt(NamedTuple):
    time: float
    origin: Origin | None  # None if the search ended before it: the prompt is older than `time`


def last_prompt(path: Path, earliest: float, latest: float) -> Prompt | None:
    """The last prompt from a person or the chat. The search ends at the first line from before `earliest`."""
    oldest = None
    for entry in map(parse_object, lines_backwards(path, wanted=is_conversation)):
        written = stamp(entry)
        if written is None or written > latest:
            continue
        if (origin := prompt_origin(entry)) in (Origin.PERSON, Origin.CHAT):
            return Prompt(typed_at(entry) or written, origin)
        oldest = Prompt(written, None)
        if written < earliest:
            break
    return oldest


def first_prompt(path: Path) -> str:
    if not os.path.isfile(path):
        return ""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for line in io.BytesIO(file.read(4 * BLOCK_BYTES)):
            if b'"user"' in line and prompt_origin(entry := parse_object(line)) in (Origin.PERSON, Origin.CHAT):
                return re.sub(CLAUDES_TAG, " ", " ".join(texts([entry]))[:2000]).strip()
    return ""


def session_title(path: Path) -> str:
    """The name that the user chose, else the one that Claude Code made, else the first prompt."""
    generated = ""
    for entry in map(parse_object, lines_backwards(path, TITLE_SEARCH_BYTES, lambda head: b'-title"' in head)):
        if chosen := string(entry.get("customTitle")):
            return chosen
        generated = generated or string(entry.get("aiTitle"))
    return generated or first_prompt(path)


def is_reply(entry: Json) -> bool:
    synthetic = mapping(entry.get("message")).get("model") == "<synthetic>" and not entry.get("isApiErrorMessage")
    return entry.get("type") == "assistant" and not synthetic


class AssistantOutput:
    """Claude's side of a turn, read backwards. However long it is, only its last words and first thoughts are kept."""

    def __init__(self, *, sidechain: bool = False) -> None:
        self.entries: deque[Json] = deque()  # in the order of the file
        self.edited: list[str] = []  # these two are in reverse order
        self.refused: list[Json] = []
        self._thoughts: deque[bytes] = deque()
        self._sidechain = sidechain
        self._text_length = self._thinking_bytes = 0
        self._succeeded: set[str] = set()  # ids of calls
        self._blocked: set[str] = set()

    def _parse(self, line: bytes) -> Json:
        entry = parse_object(line)
        if entry.get("isSidechain") and not self._sidechain:
            return {}
        return entry

    def wants(self, head: bytes) -> bool:
        """Whether a line is worth reading whole. The head of a tool result tells enough about its call."""
        if not is_tool_result(head):
            return is_conversation(head)
        if b"auto mode" in head.lower():
            return True
        if b'"is_error":true' not in head and (call := re.search(rb'"tool_use_id":"([\w-]+)', head)):
            self._succeeded.add(call[1].decode())
        return False

    def _keep_thought(self, line: bytes) -> None:
        self._thoughts.appendleft(line)
        self._thinking_bytes += len(line)
        while self._thinking_bytes - len(self._thoughts[-1]) > KEPT_THINKING_BYTES:
            self._thinking_bytes -= len(self._thoughts.pop())

    def _note_calls(self, entry: Json) -> None:
        for call in content_blocks(entry, "tool_use"):
            arguments, call_id = mapping(call.pop("input", None)), string(call.get("id"))
            if call_id in self._blocked:
                self.refused.append({**call, "input": arguments})
            elif call_id in self._succeeded and call.get("name") in EDITING_TOOLS:
                self.edited.append(string(arguments.get("file_path") or arguments.get("notebook_path")))

    def _note_results(self, entry: Json) -> None:
        for result in content_blocks(entry, "tool_result"):
            if string(entry.get("toolDenialKind")).startswith("automode"):
                self._blocked.add(string(result.get("tool_use_id")))
            elif not result.get("is_error"):
                self._succeeded.add(string(result.get("tool_use_id")))

    def take(self, line: bytes) -> Json:
        """Keeps a reply. Returns any other entry."""
        if b'"thinking"' in line:
            self._keep_thought(line)
        is_past_closing_message = len(self.entries) > 20 and b'"role":"assistant"' in line[:HEAD_BYTES]
        adds_text = self._text_length <= KEPT_TEXT_LENGTH and b'"text"' in line
        if is_past_closing_message and not (adds_text or self._blocked or b'_path"' in line):
            return {}
        if not is_reply(entry := self._parse(line)):
            self._note_results(entry)
            return entry
        self._note_calls(entry)
        if adds_text or not is_past_closing_message:
            self.entries.appendleft(entry)
            self._text_length += sum(map(len, texts([entry])))
        return {}

    def thinking(self) -> str:
        return "\n\n".join(texts(filter(is_reply, map(self._parse, self._thoughts)), "thinking"))


def scan_turn(path: Path, prompt_id: str, fired: float) -> tuple[Json | None, AssistantOutput, bool]:
    """The line that began the event's turn, the replies since, and whether the file shows that turn as over.

    The file may end before that turn (it lags) or after it (a queued prompt starts at once).
    """

    def wanted(head: bytes) -> bool:
        return replies.wants(head)

    replies, is_over, other_turns = AssistantOutput(), False, 0
    for line in lines_backwards(path, wanted=wanted):
        entry = replies.take(line)
        if entry.get("subtype") in ("turn_duration", "stop_hook_summary"):
            is_over = is_over or not replies.entries
        elif starts_turn(entry):
            if prompt_id and "promptId" in entry:
                if entry["promptId"] == prompt_id:
                    return entry, replies, False
            elif replies.entries or (stamp(entry) or 0) <= fired:
                return entry, replies, is_over
            replies, is_over = AssistantOutput(), False
            other_turns += 1
            if other_turns > 2:
                break
    if other_turns:
        return {}, AssistantOutput(), False
    return None, replies, is_over


def transcript_folder_name(folder: object) -> str:
    """What Claude Code calls the folder of a project's transcripts."""
    return re.sub("[^A-Za-z0-9]", "-", str(folder))


def subagent_folder(transcript: Path) -> Path:
    return Path(os.path.splitext(transcript)[0], "subagents")


def newest_subagent_replies(transcript: Path) -> AssistantOutput:
    replies = AssistantOutput(sidechain=True)
    with contextlib.suppress(OSError, ValueError):
        files = subagent_folder(transcript).rglob("*.jsonl")
        newest = max(files, key=lambda file: (file.name.startswith("agent-"), file.stat().st_mtime))
        for line in lines_backwards(newest, wanted=replies.wants):
            replies.take(line)
    return replies


def ends_with(parts: list[str], message: str) -> bool:
    """Whether the last few parts, white space aside, are exactly the message."""
    rest = "".join(message.split())
    for part in reversed(parts):
        squeezed = "".join(part.split())
        if not rest or not rest.endswith(squeezed):
            break
        rest = rest[: -len(squeezed)]
    return not rest


def closing_message(replies: deque[Json]) -> str:
    """The text blocks of the last message, unless it called a tool. The event holds only the last of them."""
    message_id = mapping(replies[-1].get("message")).get("id")
    closing = [reply for reply in replies if mapping(reply.get("message")).get("id") == message_id]
    if not message_id or any(content_blocks(reply, "tool_use") for reply in closing):
        return ""
    return "\n\n".join(texts(closing))


def read_turn(path: Path, prompt_id: str, last_message: str, fired: float) -> Turn:
    start, found, is_over = scan_turn(path, prompt_id, fired)
    if start is None and not texts(found.entries) and (subagent := newest_subagent_replies(path)).entries:
        found = subagent
    last_message = last_message.strip()
    caught_up = ends_with(texts(found.entries), last_message)
    if is_over and not caught_up:  # that was the previous turn: nothing of this one is written yet
        start, found = {}, AssistantOutput()
    replies, parts = found.entries, texts(found.entries)
    if not caught_up:
        parts.append(last_message)
    final, ended = last_message or "".join(parts[-1:]), fired
    if caught_up and replies:
        final = closing_message(replies) or final
        ended = stamp(replies[-1]) or fired
    first = start or next(iter(replies), {})
    return Turn(
        text="\n\n".join(parts),
        thinking=found.thinking(),
        final=final,
        began=stamp(first),
        ended=ended,
        identity=string(first.get("uuid") or first.get("timestamp")),
        caught_up=caught_up,
        origin=prompt_origin(first),
        edited=list(dict.fromkeys(filter(None, reversed(found.edited)))),
        refused=found.refused[::-1],
    )


def words_before_call(path: Path) -> str:
    """What Claude has said since the last prompt or tool result."""
    said: list[Json] = []
    for entry in map(parse_object, lines_backwards(path, 8 * BLOCK_BYTES)):
        if entry.get("type") == "user":
            break
        if is_reply(entry):
            said.insert(0, entry)
    return "\n\n".join(texts(said))


# --- 6. Needs input ---------------------------------------------------------------------------------------------------

KEYWORDS = (
    r"[?？]|要不要|是否|可以吗|怎么样|如何|什么|哪个|[吗呢]\W*$|确认|选择|输入|告诉我"
    r"|(?<![a-z])(?:need|want|should|would you|can you|please|let me know|confirm|choose|select|prefer|approve"
    r"|accept|reject)"
)
# Each rule is tried on one lower-cased sentence of a message's last two paragraphs.
REQUEST = r"""(?x)
    \bplease\b(?!\ note|\ see|\ refer)                                      # Please add the key.
  | \b(?:let\ me\ know|tell\ me|reply\ with|want\ me\ to|your\ call|report\ back|ping\ me)\b
  | ^(?:choose|pick|select|confirm|paste|send\ me|share)\b                  # Pick one.
  | \b(?:and|then)\ (?:paste|send\ me|show\ me|share\ (?:the|what))\b       # Run it and paste the output.
  | 告诉我|[发贴传]给?我|[跟和]我说|说一声|回复我|要不要|[吗呢]\W*$|确认一下
  | (?<![申邀聘])请(?!求|注意|参[考见阅]|放心|知悉|见)|麻烦[你您]            # 请刷新页面。
    # Claude waits for the user:
  | \b(?:i\ need|i'll\ need|waiting\ (?:for|on)|wait\ for|awaiting|needs|requires|pending)\ your?\b
  | \bi(?:'m|\ am|'ll|\ will|'ve)?\ (?:be\ )?(?:blocked|paus|(?:wait|stop\w*)\ (?:here|until)|hold\w*\ off|stand\w*\ by)
  | ^(?:pausing|paused|standing\ by|holding\ off|stopping\ here|awaiting)\b # Pausing here.
  | ^waiting\b.*\byour?\b|\bready\ for\ your?\b                             # Ready for your review.
  | \b(?:until|ready\ when(?:ever)?|when(?:ever)?)\ you(?:'re\ (?:ready|done)|'ve|\ are\W*$|\ (?:say|give|confirm))
  | \b(?:once|after|when|until)\ (?:you|that's|it's|that\ is)\b.*\b(?:i|we)(?:'ll|\ can|\ will)\b
  | \bi(?:'ll|\ will|\ can|\ won't|\ can't)\b.*\b(?:once|after|when|until|as\ soon\ as)\ you\b
  | \b(?:and|then)\ i(?:'ll|\ can|\ will)\ \w|\b(?:say|give)\ the\ word     # Log in, and I'll go on.
  | \byour\ (?:go.ahead|green\ light|approval|signal|move)\b|\bup\ to\ you\b
  | \b(?:i\ can't|i\ cannot|before\ i(?:\ can)?)\ (?:proceed|continue|go\ on)\b
  | \bi(?:'ll)?\ need\ (?:the|an?|to\ know)\b                               # I need the API key.
  | (?<![不无])需要[你您]|等(?:待)?[你您]|[你您](?:[来先]|需要|决定)|先(?:暂停|停在|停一下)|无法继续
  | (?:[你您].*|确认.*|好|可以|没问题)(?:之|以)?(?:[后了]|的话).?我(?:再|就|会|来|继续|开始)  # 你登录后我再继续。
    # Claude offers a next step:
  | \b(?:if|when|whenever)\ you(?:'d)?\ (?:want|like|prefer)(?:\W*$|,?\ (?:or|i\ can|i'll)\b)
  | \bi\ can\ also\b.*\bif\b|(?:需要|愿意|想)的话.*我(?:可以|再|就|来)
"""
# An instruction opens a sentence or a clause with a verb, and no subject.
INSTRUCTION_START = r"(?:^|[,;:—–]\ ?|\ -\ )(?:(?:now|then|first|next|so|just|go\ ahead\ and|you\ can\ now)\ )*"
# Any word before an object is taken for a verb, unless it is in another tense or leads into a statement.
ANY_VERB = (
    r"(?!(?:\w+(?:ed|ing|s)|i|we|it|the|this|that|to|if|in|on|with|for|when|after|once|both|all|ran|made|found)\b)\w+"
)
INSTRUCTION = rf"""(?x)
    {INSTRUCTION_START}(?:
        (?:try|retry|give\ \w+\ (?:a|another)\ (?:try|shot|go))\b           # Try it again.
      | (?:hard[-\ ])?(?:refresh|reload|restart|re-?run|reopen|test)\ (?:the|your|it|and|again|now)\b
      | (?:take|have)\ a\ look|(?:check|see)\ (?:if|whether|it\ now|again)\b
      | (?:say|type|reply)\ (?:\ |\W*$|go\b)|(?:run|use)\b.*:$             # Say "go". Run this:
      | (?:run|open|visit|click|go\ to)\ (?:this|these|that|it|the|your|\ (?:and|again|then|now))\b
      | (?:log|sign)\ in\b
    )
  | ^{ANY_VERB}\b.*\b(?:and|then)\ (?:try\ again|see\ (?:if|whether|what|how))\b
    # Any step, followed by a look at its result: Clear your cache and reload.
  | ^(?:now\ )?{ANY_VERB}\ (?:the|your|it|\ ).*\b(?:again|(?:and|then)\ (?:re\w+|test|check|watch|open|verify))\b
  | \byou(?:'ll|\ will)?\ (?:need|have)\ to\ \w                             # You need to log in first.
  | ^(?!.*我).*(?:试试|试一?下|再试|看看|看一下)                            # 刷新页面看看。
  | ^(?!.*[我了会]).*(?:一下.*再|再重新|再.一次|回来继续)                   # 清一下缓存再打开。
  | ^(?!.*我)[你您现在先再]*(?:刷新|重启|重新|打开|运行|执行).*(?:一下|[:：]$)
  | ^[你您]?(?:回复|输入)(?:即可|就|后|，|$)                                # 回复「继续」即可。
"""
# Sign-offs that wait for nothing.
COURTESY = r"""(?x)
    (?:please\ )?(?:let\ me\ know|tell\ me)\ if\ (?:any|there|you\ (?:need|run|hit|see|have|notice)|you\S*\ \w+\ any).*
  | if\ (?:you\ (?:need|run|hit|see|have|notice)|anything|there).*(?:let\ me\ know|tell\ me).*
  | ^(?:is\ there\ |(?:do\ you\ )?need\ )?anything\ else.*
  | (?:如果?|若)还?[有需].{0,20}(?:告诉|联系|找)我\W*$|请?随时(?:告诉|联系|找|问)我
  | ^还?有(?:什么)?(?:其他|别的).{0,12}吗.*
"""
# Words in code, links and quotation marks are not addressed to the user.
QUOTED = r"`[^`\n]*`|https?://[!-~]*[\w/]|\"[^\"\n]{0,200}\"|“[^”\n]{0,200}”|「[^」\n]{0,200}」"
LIST_ITEM = r"\s*(?:[-*+]|\d+[.)、]|[A-Za-z][.)])\s"
FENCE = r"(?P<indent>\s*(?:[-*+] +|\d+\. +)?)(?P<fence>`{3,}|~{3,}(?!~))(?P<info>[^`]*)"
LANGUAGES = (
    "bash c cpp csharp css diff dockerfile go html ini java javascript js json jsonc jsx kotlin markdown md php "
    "powershell py python ruby rust sh shell sql swift text toml ts tsx typescript xml yaml yml zsh"
)

Piece = tuple["str | None", str]  # (None, prose) or (language, code)


def opened_code(info: str) -> tuple[str, list[str]]:
    """A fence's language and first lines. Any other words after a fence would not be shown, so they become a line."""
    if not info or info.lower() in LANGUAGES.split():
        return info, []
    return "", [info]


def split_fences(markdown: str) -> list[Piece]:
    """A fence left open runs to the end."""
    pieces: list[tuple[str | None, list[str]]] = [(None, [])]
    fence, indent, is_nested = "", 0, False
    for line in markdown.replace("\r\n", "\n").replace("\r", "\n").split("\n"):
        language, lines = pieces[-1]
        opening = None
        if "```" in line or "~~~" in line:
            opening = re.fullmatch(FENCE, line)
        if not fence and opening:
            fence, indent = opening["fence"], len(opening["indent"])
            pieces.append(opened_code(opening["info"].strip()))
        elif not fence:
            lines.append(line)
        elif line.strip().startswith(fence) and not line.strip().strip(fence[0]) and not is_nested:
            fence = ""
            pieces.append((None, []))
        else:
            if opening and opening["fence"] == fence and language in ("markdown", "md"):
                is_nested = bool(opening["info"].strip())  # Claude quotes documents without lengthening the outer fence
            lines.append(line[:indent].lstrip() + line[indent:])
    return [(language, "\n".join(lines)) for language, lines in pieces if lines]


def sentences(line: str) -> list[str]:
    found = re.findall(rf"(?:{QUOTED}|.)+?(?:[。！？]+[*）]*|[.!?]+[*_)]*(?= )(?<!e\.g\.)(?<!i\.e\.)|$)", line)
    return [sentence.strip() for sentence in found if sentence.strip(" *_-")]


def own_words(sentence: str) -> str:
    return re.sub(QUOTED, "", sentence).lower().replace("’", "'").strip(" *_")


def closing_lines(prose: str) -> list[str]:
    """The last two paragraphs of prose, with any lists and options. Tables and quotations say nothing."""
    lines: list[str] = []
    paragraphs = 0
    for paragraph in reversed(re.split(r"\n\s*\n", prose)):
        kept = [line for line in paragraph.split("\n") if re.match(r"(?!\s*[|>]).*[^\s*_-]", line)]
        lines[:0] = kept
        if kept and not re.match(r"(?i)\W*(?:option|approach|方案|选项) ?[A-Z0-9一二三](?![a-z])", kept[0]):
            paragraphs += any(not re.match(LIST_ITEM, line) and line[0] not in "# " for line in kept)
        if paragraphs == 2:
            break
    return lines


def is_question(words: str, *, is_followed: bool) -> bool:
    """ "Why? Because ..." is rhetorical, unless it speaks of you or me."""
    if not re.search(r"[?？][*_)）]*$", words):
        return False
    answers_itself = is_followed and re.search(r"^(?:why|what|how|the)\b|为什么|为何|原因|怎么", words)
    return not answers_itself or bool(re.search(r"\b(?:you|your|me|i|we|or)\b|[你您我]|还是", words))


def is_request(words: str, *, is_list_item: bool) -> bool:
    """Lists mostly report what was done, or give steps for later."""
    if is_list_item and not words.startswith(("please", "let me know", "请")):
        return False
    return bool(re.search(REQUEST, words) or re.search(INSTRUCTION, words))


def find_request(message: str) -> str:
    """The sentence in which a final message asks the user for something, or "" if it only reports."""
    prose = "\n\n".join(text for language, text in split_fences(message) if language is None).strip()[-4000:]
    if "\n" not in prose and len(sentences(prose)) == 1:
        if re.search(KEYWORDS, own_words(prose)) or is_request(own_words(prose), is_list_item=False):
            return prose
        return ""
    requests = []
    for line in reversed(closing_lines(prose)):
        bare_line = re.sub(f"^{LIST_ITEM}", "", line)
        for distance, sentence in enumerate(reversed(sentences(bare_line))):
            words = re.sub(COURTESY, "", own_words(sentence))
            if line.startswith("#") and not re.search(r"\byou|[你您]", words):
                continue
            if is_question(words, is_followed=distance > 0):
                return sentence
            if is_request(words, is_list_item=bare_line != line):
                requests.append(sentence)
    if requests:
        return requests[0]
    if said_outright := re.search(r"(?im)^[^|>\n]*?(?:\bI need you to|(?<!不)需要[你您]).*", prose):
        return said_outright[0]
    return ""


# --- 7. Hook events ---------------------------------------------------------------------------------------------------

REPLY_VARIABLE = "CLAUDE_NOTIFY_REPLY_SESSION"  # the session of a `claude -p` that the server started
CLAUDE_SESSIONS = Path(CLAUDE_DIR, "sessions")  # a file for each running Claude Code


class SessionKind(Enum):
    TERMINAL = auto()
    BACKGROUND = auto()  # `claude --bg`: its dialogs wait like a terminal's
    HOST = auto()  # an IDE or another program with dialogs of its own
    HEADLESS = auto()  # a plain `claude -p`: no decision means deny
    MANUAL = auto()  # no Claude Code at all: someone runs the hook by hand


def plain_session_id(given: object) -> str:
    """It goes into commands and file names."""
    return re.sub(r"[^\w-]", "", string(given))[:64]


def ask_ps(pid: int, column: str) -> str:
    import subprocess

    with contextlib.suppress(OSError):
        ps = subprocess.run(["ps", "-ww", "-o", f"{column}=", "-p", str(pid)], capture_output=True, check=False)
        return os.fsdecode(ps.stdout).strip()
    return ""


class Client(NamedTuple):
    """A running Claude Code, with the session that it should have open."""

    pid: int  # 0 if it is not known
    session: str

    def record(self) -> Json:
        """Its own, undocumented, file. One that names another session comes from a container that shares the folder."""
        record = read_state(CLAUDE_SESSIONS / f"{self.pid}.json")
        if record.get("sessionId", self.session) != self.session:
            return {}
        return record

    def status(self) -> str:
        """ "idle", "busy", "waiting" while any dialog is open, or "" if that is not known."""
        return string(self.record().get("status"))

    def has_died(self) -> bool:
        return bool(self.pid) and not is_alive(self.pid)


class HookEvent(NamedTuple):
    """One event, with its session's settings and environment, and the time at which it was fired."""

    fields: Json
    settings: Settings
    fired: float
    arguments: str = ""  # Claude Code's command line
    pid: int = 0  # Claude Code's
    session_kind: SessionKind = SessionKind.MANUAL
    from_chat: bool = False  # whether a reply in the chat began this turn
    takes_replies: bool = False  # whether a server listens to the chat
    modes: tuple[str, ...] = ()  # that a request may switch to, beyond Claude Code's own suggestions
    remarks: tuple[str, ...] = ()  # what the server wants its card to say

    def field(self, name: str) -> str:
        return string(self.fields.get(name))

    def variable(self, name: str) -> str:
        return self.settings.environment.get(name, "")

    @property
    def name(self) -> str:
        if "transcript_path" in self.fields:
            return self.field("hook_event_name") or "Stop"
        return self.field("hook_event_name")

    @property
    def transcript(self) -> Path:
        return Path(os.path.expanduser(self.field("transcript_path")))

    @property
    def own_transcript(self) -> Path:
        """A subagent's events name its parent's transcript."""
        if agent := self.field("agent_id"):
            return subagent_folder(self.transcript) / f"agent-{agent}.jsonl"
        return self.transcript

    @property
    def session(self) -> str:
        return plain_session_id(self.fields.get("session_id"))

    @property
    def folder(self) -> Path:
        """Where `claude --resume` belongs: the project, or a worktree that the session has entered."""
        cwd, name = Path(self.field("cwd")), self.transcript.parent.name
        named = (each for each in (cwd, *cwd.parents) if transcript_folder_name(each) == name)
        return next(named, self.settings.project.absolute())

    @property
    def client(self) -> Client:
        return Client(self.pid, self.session)

    @property
    def is_attended(self) -> bool:
        """Whether someone could answer a dialog at the desk."""
        return self.session_kind not in (SessionKind.HEADLESS, SessionKind.MANUAL)


def kind_of_session(environment: Mapping[str, str], arguments: str) -> SessionKind:
    entry_point = environment.get("CLAUDE_CODE_ENTRYPOINT", "")
    attended = environment.get("CLAUDE_CODE_SESSION_ATTENDED")
    if entry_point == "cli" and environment.get("CLAUDE_JOB_DIR"):
        return SessionKind.BACKGROUND
    if entry_point in ("claude-vscode", "claude-desktop") or "--permission-prompt-tool" in arguments:
        return SessionKind.HOST
    if attended == "0" or (attended != "1" and entry_point.startswith("sdk")):
        return SessionKind.HEADLESS
    if entry_point:
        return SessionKind.TERMINAL
    return SessionKind.MANUAL


def parse_event(envelope: Json) -> HookEvent:
    if len(envelope["event"]) > MAX_EVENT_BYTES:
        raise Problem(f"the event is larger than {MAX_EVENT_BYTES:,} bytes")
    try:
        fields = json.loads(envelope["event"].decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError) as error:
        raise Problem(f"the event on stdin is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Problem("the event on stdin is not a JSON object")
    for name in ("transcript_path", "cwd", "agent_id"):  # these become file names
        if not string(fields.get(name)).isprintable():
            fields[name] = encode_text(fields[name]).decode().replace("\0", "?")
    environment = envelope["environment"]
    project = environment.get("CLAUDE_PROJECT_DIR") or string(fields.get("cwd")) or environment.get("PWD") or HOME
    event = HookEvent(fields, Settings(Path(project), environment, envelope["script"]), envelope["fired"])
    if re.fullmatch("[0-9]{1,9}", event.variable("CLAUDE_PID")):
        event = event._replace(pid=int(event.variable("CLAUDE_PID")))
    arguments = envelope["arguments"]
    if not arguments and event.client.pid and sys.platform != "win32" and not os.path.isdir("/proc/self"):
        # ps loses the quoting, so the line only shows which options are there.
        arguments = NEXT_ARGUMENT.join([LOST_ARGUMENT, *ask_ps(event.client.pid, "args").split()])
    # A `claude -p` that such a turn runs inherits the variable, but has another session id.
    from_chat = bool(event.session) and event.variable(REPLY_VARIABLE) == event.session
    return event._replace(
        arguments=arguments, session_kind=kind_of_session(environment, arguments), from_chat=from_chat
    )


# --- 8. Watching ------------------------------------------------------------------------------------------------------

POLL_SECONDS = 0.25
LONGEST_HOLD = 3  # times NOTIFY_DELAY


def find_terminal(pid: int) -> str:
    """The device that a process reads keys from, or ""."""
    if sys.platform == "win32":  # whose consoles keep no time of a keystroke
        return ""
    with contextlib.suppress(OSError):
        has_proc = os.path.isdir("/proc/self/fd")
        device = os.readlink(f"/proc/{pid}/fd/0") if has_proc else "/dev/" + ask_ps(pid, "tty")
        if device.startswith(("/dev/pts/", "/dev/tty")) and os.path.exists(device):
            return device
    return ""


def process_start(pid: int) -> str:
    """As Claude Code records it on Linux, or ""."""
    with contextlib.suppress(OSError, IndexError):
        if sys.platform == "linux":
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return ""


def open_clients() -> list[Json]:
    """Claude Code's record of each of its running processes."""
    records = []
    for path in CLAUDE_SESSIONS.glob("*.json"):
        if path.stem.isdecimal() and is_alive(pid := int(path.stem)):
            record, started = read_state(path), process_start(pid)
            # After a reboot, or on another computer with this home, the same id is another program's.
            if not started or str(record.get("procStart", started)) == started:
                records.append({**record, "pid": pid})
    return records


@functools.lru_cache(maxsize=1)
def open_terminals(folder_modified: float) -> dict[int, str]:
    """Of each running Claude Code that has one. A crowd of held cards shares one look."""
    pids = [record["pid"] for record in open_clients() if not string(record.get("entrypoint")).startswith("sdk")]
    return {pid: terminal for pid in pids if (terminal := find_terminal(pid))}


def last_keystroke(terminal: str) -> float | None:
    try:
        return os.stat(terminal).st_atime
    except OSError:
        return None


class Desk:
    """Is the user at the keyboard? A terminal's access time is its last keystroke."""

    def __init__(self, event: HookEvent, delay: float | None = None) -> None:
        self._event = event
        self.delay = 0.0
        self.terminal = ""
        self.elsewhere = 0  # the process id of another Claude Code in whose terminal the user was last seen
        if event.is_attended and not event.from_chat:
            self.delay = event.settings["NOTIFY_DELAY"] if delay is None else delay
        if event.is_attended and event.client.pid:
            self.terminal = find_terminal(event.client.pid)
        self._longest = Deadline(event.fired + LONGEST_HOLD * self.delay)

    def last_keystroke(self) -> float | None:
        return last_keystroke(self.terminal)

    @functools.cached_property
    def _last_typed_prompt(self) -> float:
        prompt = last_prompt(self._event.transcript, self._event.fired - self.delay, self._event.fired)
        if prompt and prompt.origin is not Origin.CHAT:
            return prompt.time
        return 0

    def is_here(self) -> bool:
        """At this session's own terminal."""
        if not self.delay or not self._longest.left():
            return False
        return time.time() < (self.last_keystroke() or self._last_typed_prompt) + self.delay

    def holds_card(self) -> bool:
        self.elsewhere = 0
        if self.delay and self._longest.left():
            terminals = open_terminals(modified(CLAUDE_SESSIONS))
            keys = [(last_keystroke(terminal) or 0, pid) for pid, terminal in terminals.items()]
            latest, pid = max([*keys, (self.last_keystroke() or 0, self._event.pid)])
            if pid != self._event.pid and time.time() < latest + self.delay and is_alive(pid):
                self.elsewhere = pid
        return bool(self.elsewhere) or self.is_here()


class Tail:
    """The entries that are appended to a transcript from now on."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._offset = self._size = self._current_size()
        self._is_skipping = False  # inside a line that is too long

    def _current_size(self) -> int:
        try:
            return os.path.getsize(self._path)
        except OSError:
            return 0

    def entries(self) -> Iterator[Json]:
        if (size := self._current_size()) == self._size or not os.path.isfile(self._path):
            return
        self._size = size
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            while line := file.readline(BLOCK_BYTES if self._is_skipping else MAX_LINE_BYTES):
                is_whole = line.endswith(b"\n")
                if not (is_whole or self._is_skipping or len(line) == MAX_LINE_BYTES):  # it is still being written
                    return
                self._offset += len(line)
                if is_whole and not self._is_skipping:
                    yield parse_object(line)
                self._is_skipping = not is_whole


class Watch:
    """Follows a transcript, to notice that a person has moved on with a new prompt since an event."""

    def __init__(self, transcript: Path, fired: float) -> None:
        self.transcript, self.fired = transcript, fired
        self.has_next_turn = False  # whoever began it
        self._tail = Tail(transcript)
        self._lock = threading.Lock()
        prompt = last_prompt(transcript, fired, time.time())
        self._is_answered = bool(prompt and prompt.origin is Origin.PERSON and prompt.time > fired)

    def answered(self) -> bool:
        with self._lock:
            for entry in self._tail.entries():
                self._is_answered = self._read(entry) or self._is_answered
            self._is_answered = self._is_answered or self._is_settled()
            return self._is_answered

    def _is_recent(self, written: float | None) -> bool:
        """False for a line from just before the event, which only reached the file after it."""
        return written is None or written >= self.fired

    def _read(self, entry: Json) -> bool:
        """Whether a new line is an answer."""
        if starts_turn(entry) and self._is_recent(stamp(entry)):
            self.has_next_turn = True
        if prompt_origin(entry) is not Origin.PERSON:
            return False
        if entry.get("promptSource") == "queued":
            return (typed_at(entry) or 0) >= self.fired
        return self._is_recent(stamp(entry))

    def _is_settled(self) -> bool:
        """Whether any other sign shows an answer."""
        return False


class DialogWatch(Watch):
    """For a Notification about a dialog: it is answered once it closes or Claude speaks again."""

    def __init__(self, event: HookEvent) -> None:
        super().__init__(event.own_transcript, event.fired)
        self._client = event.client
        self._settling = Deadline(event.fired + 0.5)  # at first the status may be that of the dialog before ours
        self.has_seen_dialog = self._client.status() == "waiting"

    def _read(self, entry: Json) -> bool:
        return super()._read(entry) or (is_reply(entry) and self._is_recent(stamp(entry)))

    def _is_settled(self) -> bool:
        status = self._client.status()
        self.has_seen_dialog = self.has_seen_dialog or status == "waiting"
        return self.has_seen_dialog and status in ("busy", "idle") and not self._settling.left()


class Match(Enum):
    """How a call in the transcript compares with a request."""

    EXACT = 2
    PARTIAL = 1  # the same but for keys that one of them lacks, as Claude Code adds some
    NONE = 0


def calls_in(entry: Json) -> tuple[list[Json], list[str], float | None]:
    """The calls that a line names, the ids of those that it shows to be past their dialog, and its time."""
    if entry.get("type") == "call-started":
        call_id = string(entry.get("toolUseId"))
        return [{**entry, "id": call_id}], [call_id], stamp(entry)
    if entry.get("type") == "declined-call":
        call = mapping(entry.get("call"))
        return [call], [string(call.get("id"))], stamp({"timestamp": call.get("at")})
    if entry.get("type") not in ("user", "assistant"):
        return [], [], None
    finished = [string(result.get("tool_use_id")) for result in content_blocks(entry, "tool_result")]
    return content_blocks(entry, "tool_use"), finished, stamp(entry)


class RequestWatch(DialogWatch):
    """For a permission request. The event has no call id, so the call is recognised by its tool and input."""

    def __init__(self, event: HookEvent, *, dialog_is_hidden: bool = False) -> None:
        super().__init__(event)
        self._event = event
        self._dialog_is_hidden = dialog_is_hidden
        self._calls: dict[str, Match] = {}  # to this tool, by id
        self._earlier: set[str] = set()  # calls that were past their dialog before the event
        self._later: set[str] = set()
        for entry in map(parse_object, lines_backwards(self.transcript, CALL_SEARCH_BYTES)):
            self._note_calls(entry, is_later=lambda written: (written or 0) > event.fired)
            has_match = any(match is not Match.NONE for match in self._calls.values())
            if (starts_turn(entry) and (stamp(entry) or 0) <= event.fired) or (has_match and self._earlier):
                break

    def has_seen_call(self) -> bool:
        """Whether the transcript has caught up with the request."""
        with self._lock:
            return any(call not in self._earlier for call in self._calls)

    def _match(self, theirs: Json) -> Match:
        ours = mapping(self._event.fields.get("tool_input"))
        for key in ours.keys() & theirs.keys():
            if ours[key] == theirs[key]:
                continue
            absolute = os.path.normpath(Path(self._event.field("cwd"), os.path.expanduser(string(theirs[key]))))
            if not (key.endswith("path") and ours[key] == absolute):
                return Match.NONE
        if ours.keys() == theirs.keys():
            return Match.EXACT
        return Match.PARTIAL

    def _note_calls(self, entry: Json, is_later: Callable[[float | None], bool]) -> None:
        calls, past_dialog, written = calls_in(entry)
        for call in calls:
            if call.get("name") == self._event.field("tool_name"):
                self._calls.setdefault(string(call.get("id")), self._match(mapping(call.get("input"))))
        if is_later(written):
            self._later.update(past_dialog)
        else:
            self._earlier.update(past_dialog)

    def _read(self, entry: Json) -> bool:
        self._note_calls(entry, self._is_recent)
        return False

    def _is_settled(self) -> bool:
        open_calls = {call: match for call, match in self._calls.items() if call not in self._earlier}
        best = max(open_calls.values(), key=lambda match: match.value, default=Match.NONE)
        signs = [call in self._later for call, match in open_calls.items() if match is best]
        # Equal calls are asked about in turn. If none is like ours, another hook rewrote it and it could be any.
        if any(signs) and (best is not Match.NONE or all(signs)):
            return True
        return not self._dialog_is_hidden and super()._is_settled()


# --- 9. HTTP ----------------------------------------------------------------------------------------------------------

MAX_RESPONSE_BYTES = 1_000_000
NO_CERTIFICATES = (
    "This Python has no CA certificates. On macOS, run Install Certificates.command in its folder under "
    "/Applications; elsewhere, install the ca-certificates package or point SSL_CERT_FILE at a bundle"
)
UNKNOWN_CERTIFICATE = "Check this computer's clock. If a proxy signs it, point SSL_CERT_FILE at that proxy's CA"
PROXY_CURE = "set HTTPS_PROXY to your proxy's HTTP port, as in http://127.0.0.1:7890"


class NoAnswer(OSError):
    """The request may have arrived."""


class Response(NamedTuple):
    status: int
    body: Json  # {} if it is no JSON object
    headers: Mapping[str, str] = {}  # in lower case


def proxy_warning(network: NetworkSettings) -> str:
    """Why a proxy that the user has named will not carry our requests, or ""."""
    scheme, separator, _ = network.https_proxy.partition("://")
    if separator and scheme.lower().startswith("socks"):
        return f"HTTPS_PROXY names a SOCKS proxy, which is not supported: {PROXY_CURE}"
    if network.all_proxy and not network.https_proxy:
        return f"ALL_PROXY is not used: to go through that proxy, {PROXY_CURE}"
    return ""


def proxy_for(url: str, network: NetworkSettings) -> tuple[str, dict[str, str]]:
    """The proxy's host and port, or "", and the headers that it needs. Raises OSError."""
    parts = urlsplit(url)
    proxies = {"http": network.http_proxy, "https": network.https_proxy}
    asks_system = sys.platform != "linux" and not any(proxies.values())
    if is_loopback(host_of(url)) or not (asks_system or proxies[parts.scheme]):
        return "", {}
    import base64
    import urllib.request

    if asks_system:
        proxy = urllib.request.getproxies().get(parts.scheme, "")
        is_bypassed = urllib.request.proxy_bypass(parts.netloc)
    else:
        proxy = proxies[parts.scheme]
        is_bypassed = urllib.request.proxy_bypass_environment(  # type: ignore[attr-defined]
            parts.netloc, {"no": network.no_proxy}
        )
    if not proxy or is_bypassed:
        return "", {}
    scheme, _, rest = proxy.rpartition("://")
    if scheme.lower().startswith("socks"):
        raise OSError(f"cannot reach {parts.hostname}: SOCKS proxies are not supported; {PROXY_CURE}")
    login, _, address = rest.rstrip("/").rpartition("@")
    if not login:
        return address, {}
    return address, {"Proxy-Authorization": "Basic " + base64.b64encode(unquote(login).encode()).decode()}


@functools.lru_cache(maxsize=8)
def load_certificates(bundle: str, folder: str, bundle_modified: float) -> SSLContext:
    """Loading takes some 30 ms, so it is done again only if the bundle has changed."""
    import ssl

    if not (bundle or folder):
        return ssl.create_default_context()
    defaults = ssl.get_default_verify_paths()
    context = ssl.create_default_context(capath=folder or defaults.openssl_capath)
    with contextlib.suppress(FileNotFoundError):
        context.load_verify_locations(bundle or defaults.openssl_cafile)
    return context


def connect_securely(url: str, seconds: float, network: NetworkSettings) -> HTTPConnection:
    import http.client
    import ssl

    proxy, proxy_headers = proxy_for(url, network)
    context = load_certificates(network.ssl_cert_file, network.ssl_cert_dir, modified(Path(network.ssl_cert_file)))
    connection = http.client.HTTPSConnection(proxy or urlsplit(url).netloc, timeout=seconds, context=context)
    if proxy:
        connection.set_tunnel(urlsplit(url).netloc, headers=proxy_headers)
    try:
        connection.connect()
    except ssl.SSLCertVerificationError as error:
        cure = UNKNOWN_CERTIFICATE if context.cert_store_stats()["x509"] else NO_CERTIFICATES
        raise OSError(f"its certificate cannot be verified ({error.verify_message}). {cure}") from None
    return connection


def send_request(
    method: str, url: str, body: bytes | None, headers: Mapping[str, str], seconds: float, network: NetworkSettings
) -> HTTPConnection:
    """The connection on which the response will come. No redirect is ever followed. Raises OSError."""
    import http.client

    parts = urlsplit(url)
    target = parts._replace(scheme="", netloc="", fragment="").geturl() or "/"
    headers = {"User-Agent": f"claude-notify/{__version__}", **headers}
    proxy, proxy_headers = proxy_for(url, network)
    try:
        if parts.scheme == "https":
            connection = connect_securely(url, seconds, network)
        else:
            connection = http.client.HTTPConnection(proxy or parts.netloc, timeout=seconds)
            if proxy:
                target, headers = url, {**headers, **proxy_headers}
        connection.request(method, target, body, headers)
        return connection
    except (OSError, ImportError) as error:
        why = str(error)
    except (ValueError, http.client.HTTPException) as error:
        why = type(error).__name__  # their messages quote the URL
    if proxy:
        raise OSError(f"cannot reach {parts.hostname} through the proxy {proxy}: {why}")
    raise OSError(f"cannot reach {parts.hostname}: {why}. {proxy_warning(network)}".rstrip(". "))


def read_response(connection: HTTPConnection, host: str) -> Response:
    import http.client

    try:
        with connection.getresponse() as response:
            headers = {name.lower(): value for name, value in response.getheaders()}
            return Response(response.status, parse_object(response.read(MAX_RESPONSE_BYTES)), headers)
    except (OSError, http.client.HTTPException) as error:
        raise NoAnswer(f"no answer from {host}: {type(error).__name__}") from None


def fetch(
    url: str,
    body: Json | bytes,
    seconds: float,
    network: NetworkSettings,
    headers: Mapping[str, str] | None = None,
    method: str = "POST",
    on_sent: Callable[[], None] = lambda: None,
) -> Response:
    """One exchange. Raises OSError, at the latest after `seconds`."""
    payload = body if isinstance(body, bytes) else encode(body)
    headers = {"Content-Type": "application/json; charset=utf-8", **(headers or {})}
    outcomes: list[Response | OSError] = [OSError(f"cannot reach {host_of(url)} in time")]

    def exchange() -> None:
        try:
            with contextlib.closing(send_request(method, url, payload, headers, seconds, network)) as connection:
                outcomes.append(NoAnswer(f"no answer from {host_of(url)} in time"))
                on_sent()
                outcomes.append(read_response(connection, host_of(url)))
        except OSError as error:
            outcomes.append(error)

    # A socket timeout covers neither the name look-up nor a server that drips bytes.
    thread = threading.Thread(target=exchange, daemon=True)
    thread.start()
    thread.join(seconds)
    if isinstance(outcome := outcomes[-1], OSError):
        raise outcome
    return outcome


# --- 10. LLM ----------------------------------------------------------------------------------------------------------

LLM_SECONDS = 5
LLM_INPUT_LENGTH = 20_000
PROMPTS = {
    "zh": "将消息压缩成简短口语化的中文，去除所有Markdown格式。保留核心信息，最多100字。只输出压缩结果。",
    "en": "Compress the message into concise conversational English. Remove all Markdown formatting. "
    "Keep core info only, max 50 words. Output only the result.",
}


def llm_endpoint(llm: Llm) -> tuple[str, bool]:
    """The full URL, and whether it speaks Anthropic's protocol rather than OpenAI's."""
    parts = urlsplit(llm.url)
    path = parts.path.rstrip("/")
    is_anthropic = llm.protocol == "anthropic"
    if not llm.protocol and not path.endswith("/chat/completions"):
        is_anthropic = (
            path.endswith("/messages") or parts.hostname == "api.anthropic.com" or "/anthropic/" in f"{path}/"
        )
    if path.endswith(("/messages", "/chat/completions")):
        return parts._replace(path=path).geturl(), is_anthropic
    if is_anthropic:
        return parts._replace(path=path.removesuffix("/v1") + "/v1/messages").geturl(), True
    return parts._replace(path=(path or "/v1") + "/chat/completions").geturl(), False


def llm_request(llm: Llm, text: str, is_anthropic: bool) -> tuple[dict[str, str], Json]:
    """The headers and the body. The text is delimited, so that a model shortens a question instead of answering it."""
    quoted = text[-LLM_INPUT_LENGTH:].replace("</message>", "</ message>")
    message = {"role": "user", "content": f"<message>\n{quoted}\n</message>"}
    headers = {}
    if is_anthropic:
        headers["anthropic-version"] = "2023-06-01"
        if llm.key:
            headers["x-api-key"] = llm.key
        return headers, {"model": llm.model, "system": PROMPTS[llm.lang], "messages": [message]}
    if llm.key:
        headers["Authorization"] = f"Bearer {llm.key}"
    return headers, {"model": llm.model, "messages": [{"role": "system", "content": PROMPTS[llm.lang]}, message]}


def llm_text(reply: Json) -> str:
    text = "".join(string(block.get("text")) for block in mappings(reply.get("content")) if block.get("type") == "text")
    for choice in mappings(reply.get("choices"))[:1]:
        text = string(mapping(choice.get("message")).get("content"))
    text = text.rpartition("</think>")[2]
    if "<think>" in text:
        return ""
    return text.strip().removeprefix("<message>").removesuffix("</message>").strip()


def ask_llm(llm: Llm, text: str) -> str:
    """Its reply, within LLM_SECONDS in all. What a provider refuses is tried once more without it."""
    deadline = time.monotonic() + LLM_SECONDS
    url, is_anthropic = llm_endpoint(llm)
    headers, body = llm_request(llm, text, is_anthropic)
    length_fields = ["max_tokens", "max_completion_tokens"]
    if host_of(url) == "api.openai.com":
        length_fields.reverse()
    no_thinking: Json = {}
    if provider := PROVIDERS.get(host_of(url)):
        no_thinking = provider[1]
    elif not is_anthropic:
        no_thinking = {"reasoning_effort": "none"}  # as for Ollama
    while (seconds := deadline - time.monotonic()) > 0:
        status, reply, _ = fetch(url, {**body, length_fields[0]: 1024, **no_thinking}, seconds, llm.network, headers)
        complaint = encode(reply.get("error") or reply.get("msg") or "no text").decode()
        if status == 200 and (summary := llm_text(reply)):
            return summary
        if status == 400 and length_fields[0] in complaint and length_fields[1:] and not is_anthropic:
            del length_fields[0]
        elif status in (400, 422) and no_thinking:
            no_thinking = {}
        else:
            if llm.key:
                complaint = complaint.replace(llm.key, "***")
            raise Problem(f"{host_of(url)} answered HTTP {status}: {complaint[:200]}")
    raise Problem(f"no answer from {host_of(url)} in time")


def summarise(llm: Llm, text: str) -> str:
    """Raises Problem if there is no summary."""
    if llm.unusable:
        raise Problem(llm.unusable)
    try:
        summary = ask_llm(llm, text)
    except OSError as error:
        raise Problem(str(error)) from None
    is_past_limit = len(summary) > 100  # the prompts' own limits
    if llm.lang == "en":
        is_past_limit = len(summary.split()) > 50
    if is_past_limit and len(summary) > len(text):
        raise Problem("the LLM wrote more than it was given")
    return summary


# --- 11. Masking ------------------------------------------------------------------------------------------------------

MASK = "***"
SCAN_BYTES = 1 << 15  # a search holds the interpreter's lock, so a long text is searched in pieces
SCAN_OVERLAP = 2000
MAX_CANDIDATES = 10_000  # of one rule in one text; past that, all that might hold more is hidden


class Secret(NamedTuple):
    start: int
    end: int
    is_inert: bool = False  # whether it can only be a credential, so that hiding it hides nothing that a request does


class SecretRule(NamedTuple):
    example: str
    hints: str  # words of which the lower-cased text must hold one. They spare most texts the search
    pattern: str  # its group `secret` is hidden. One that begins with plain letters is searched ten times as fast
    is_inert: bool = False


TOKEN_START = r"(?<![A-Za-z0-9](?<![0-9\[]m)(?<!%[0-9A-F]{2}))"  # a colour code, or %20, is no part of a word
LOOKS_RANDOM = r"(?=[\w-]{0,99}?[A-Za-z0-9]{16}|(?=[\w-]{0,99}?[0-9])[\w-]{0,99}?[A-Z])"
CUT_SHORT = r"\Z(?<=\S{999})"  # it stands for the closing mark of a long secret, if the text was cut before that
OPTION_VALUE = r"""(?P<secret>(?<=')[^'\n]+|(?<=")[^"$\n][^"\n]*|[^\s"'`$][^\s"'`]*)"""
OPENING_QUOTE = r"""(?:'\\''|'"'"'|["'])"""  # also as a shell writes it inside single quotes
QUOTED_VALUE = rf"""[bruN]?{OPENING_QUOTE}(?P<secret>[^"'\n$%{{][^"'\n]*)(?:["']|{CUT_SHORT})"""
CREDENTIAL_WORD = r"password|passwd|secret|token|(?:api|access|secret|private)[_-]?key|_pass|_pwd"
CREDENTIAL_NAME = rf"[\w.-]{{0,40}}(?i:{CREDENTIAL_WORD})(?:_[A-Z]{{1,12}})?"
CREDENTIAL_HINTS = "pass pwd secret token key"
AFTER_A_GETTER = r"(?:(?<=env\()|(?<=get\()|(?<=fetch\()|(?<=default\()|(?<=define\()|(?<=Property\())"
CHINESE_WORD = "密码|密钥|秘钥|口令|令牌"
HAS_LETTER_AND_DIGIT = r"[!-~]{0,99}?(?:[A-Za-z][!-/:-@_]*[0-9]|[0-9][!-/:-@_]*[A-Za-z])"
# In prose: blanks, bold, a quote or a fence. Code of several words is a command.
BEFORE_A_VALUE = (
    rf"""[ \u3000*]{{0,6}}(?:(?:`|\n{{1,2}}```\w{{0,9}}\n(?={HAS_LETTER_AND_DIGIT}))(?![^\s`]{{1,99}} )|["'“「]?)"""
)
HASH_NAME = "bcrypt|scrypt|argon2|pbkdf2|sha|md5|aes|rsa|base64|ed25519"
# What kind of password it is, as in 密码是 bcrypt 哈希.
ABOUT_IN_CHINESE = (
    rf"(?i:{HASH_NAME})[0-9-]*(?:id)?(?![!-~])"
    r"|[A-Za-z-]{1,20}[0-9]{0,3}`? ?(?:哈希|散列|加密|编码|格式|生成|签名|算法|字段|类型)"
)


def option_of(program: str, option: str) -> str:
    """A pattern for an option's value in a program's command, also past a line continuation."""
    quoted_separator = r"""[|;&](?=[^"'\n]{0,200}["']\s)"""
    # It ends where the next search begins.
    same_command = rf"(?:(?!{program})[^|;&\n]|{quoted_separator}|(?<=\\)\n){{0,300}}?"
    return rf"""{program}{same_command}(?<=\s)["']?{option}["']?{OPTION_VALUE}"""


SECRET_RULES = [
    # Tokens of well-known shapes. The prefix stays in sight.
    SecretRule(
        "sk-ant-api03-Xk9mQ2vL7pRwXk9m",
        "sk- k_live_ k_test_ gsk_ ghp_ gho_ ghu_ ghs_ ghr_ _pat_ glpat- xapp- pypi- aiza ya29. whsec_ xai-",
        rf"{TOKEN_START}(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xapp-|pypi-|AIza|ya29\.|whsec_|gsk_"
        rf"|xai-)(?:{LOOKS_RANDOM}(?P<secret>[\w-]{{16,}})|[\w-]{{80}})",  # or skip what was looked at
        is_inert=True,
    ),
    SecretRule(
        "npm_Xk9mQ2vL7pRwXk9mQ2vL7pRwXk9mQ2vL7pRw",
        "hf_ npm_",
        rf"{TOKEN_START}(?:hf|npm)_(?P<secret>[A-Za-z0-9]{{30,}})",
        is_inert=True,
    ),
    SecretRule("xoxb-1-Xk9mQ2vL7pRw", "xox", r"xox[a-z]-(?P<secret>[\w-]{10,})", is_inert=True),
    SecretRule(  # a cloud key's id, which also says which key a command deletes
        "LTAI5tXk9mQ2vL7pRwXk9m",
        "akia asia ltai akid",
        rf"(?:A[KS]IA(?=[0-9A-Z]{{16}}\b)|{TOKEN_START}(?:LTAI|AKID){LOOKS_RANDOM})(?P<secret>[\w-]{{16,}})",
    ),
    SecretRule(
        "eyJhbGciOiJI.eyJzdWIiOiIx.Xk9mQ2vL7pRw",
        "eyj",
        rf"{TOKEN_START}(?<!\w-)(?<!\w_)eyJ(?P<secret>[\w-]{{8,2000}}\.[\w-]{{8,}}(?:\.[\w-]*|{CUT_SHORT}))",
        is_inert=True,
    ),
    SecretRule(
        "SG.Xk9mQ2vL7pRwXk9mQ2vL7p.Xk9mQ2vL7pRwXk9mQ2vL7pRw",
        "sg.",
        r"SG\.(?<![A-Za-z0-9]SG\.)(?P<secret>[\w-]{16,99}\.[\w-]{16,})",
        is_inert=True,
    ),
    SecretRule("12345678:AAXk9mQ2vL7pRwXk9mQ2vL7pRwXk9mQ2", ":aa", r"(?<=[0-9]{8}):AA(?P<secret>[\w-]{30,})", True),
    SecretRule(
        "https://open.feishu.cn/open-apis/bot/v2/hook/Xk9mQ2vL7pRw",
        "hook",
        r"(?:/bot/(?:v2/)?hook/|hooks\.slack\.com/services/\w+/\w+/|discord\.com/api/webhooks/[0-9]+/"
        r"|/webhook/send\?key=|/IncomingWebhook/)(?P<secret>[\w-]{6,})",
        is_inert=True,
    ),
    SecretRule(
        "https://host/webhooks/1/Xk9mQ2vL7pRw", "hook", r"/(?:webhooks|hooks/catch)/[0-9]+/(?P<secret>[\w-]{6,})"
    ),
    # Addresses and headers.
    SecretRule(
        "smtps://me@example.com:Xk9mQ2vL7pRw@host",
        "://",
        r"://[^\s/:]{0,99}:(?![0-9]+[/?#]|\$\{?\w+\}?@)"
        rf"(?P<secret>[^\s/]+|\S{{1,60}}?)(?:@(?!sha256:)|{CUT_SHORT})",
    ),
    SecretRule("https://Xk9mQ2vL7pRwXk9mQ2vL7pRwXk9mQ2vL@host", "@", r"://(?P<secret>\w{32,})@", is_inert=True),
    SecretRule("root:Xk9mQ2vL7pRw@tcp(db:3306)/shop", "@tcp( @unix(", r":(?<=\w:)(?P<secret>[^\s:]+)@(?:tcp|unix)\("),
    SecretRule(
        "Authorization: Basic Xk9mQ2vL7pRw",
        "authorization",
        r"""(?i)authorization["']?\]? {0,9}(?:[:=,] {0,9}|(?<= )(?=["']))["'`]?"""
        r"(?:(?:bearer|basic|token) +`?|(?:[a-z-]{3,16} +`?)?(?![a-z0-9]+\.[a-z])(?=[\w.~+/=-]{0,99}?[0-9]))"
        r"(?P<secret>[\w.~+/=-]{4,})",
    ),
    SecretRule(
        "Bearer Xk9mQ2vL7pRwXk9m", "bearer", r"(?i)\bbearer +(?=[\w.~+/=-]{0,99}?[0-9])(?P<secret>[\w.~+/=-]{16,})"
    ),
    SecretRule(
        "Cookie: session=Xk9mQ2vL7pRw",
        "cookie curl",
        r"""(?:(?i:cookie)["']?: ?| -b | --cookie )["']?(?:[\w.-]{1,40}=[^\s;]{0,7}; ){0,9}[\w.-]{1,40}="""
        r"(?=[^\n]{0,200}?[A-Za-z][0-9]|[^\n]{0,200}?[0-9][A-Za-z])"
        r"(?P<secret>[\w.~+/=%-]{8,}(?:; [\w.-]{1,40}=[\w.~+/=%-]*)*)",
    ),
    # Options of well-known programs.
    SecretRule(
        "curl https://host \\\n  -u admin:Xk9mQ2vL7pRw",
        "curl",
        option_of(r"\bcurl\b", r"""(?:-[a-zA-Z]{0,5}u|--user|--proxy-user)[ =]{0,9}["']?[^\s:]{1,99}:"""),
    ),
    SecretRule(
        "curl -u Xk9mQ2vL7pRw: https://host", "curl", r"""\s(?:-u|--user) ["']?(?P<secret>[\w-]{12,}):["']?\s"""
    ),
    SecretRule(
        "mysql -u root -pXk9mQ2vL7pRw",
        "mysql mariadb",
        option_of(r"(?:mysql|mariadb)(?:(?<![\w/.]mysql)|(?<=bin/mysql))[a-z-]{0,9}(?:\.exe)?(?:\W,)? ", "-p"),
    ),
    SecretRule(
        "sshpass -p Xk9mQ2vL7pRw ssh host",
        "sshpass login mongo",
        option_of(r"(?:sshpass|(?:docker|podman|az|registry) login|mongo(?:sh|dump|restore| -))", "-p {0,9}"),
    ),
    SecretRule("sqlcmd -U sa -P Xk9mQ2vL7pRw", "sqlcmd zip", option_of("(?:sqlcmd|zip) ", "-P {0,9}")),
    SecretRule("ldapsearch -w Xk9mQ2vL7pRw", "ldap", option_of(r"\bldap[a-z]{3,6} ", "-w {1,9}")),
    SecretRule(
        "keytool -storepass Xk9mQ2vL7pRw", "pass", rf"""-(?:storepass |keypass |pass\w* pass:)["']?{OPTION_VALUE}"""
    ),
    SecretRule(
        "gh secret set DEPLOY --body Xk9mQ2vL7pRw",
        "secret",
        option_of(r"\bsecrets? set ", "(?:(?:--body|--value)[ =]|-b=?) {0,9}"),
    ),
    SecretRule(
        "echo Xk9mQ2vL7pRw | docker login -u me --password-stdin",
        "-stdin secret sudo",
        r"""(?:echo (?:-n )?|printf (?:["']?%s["']? )?)["']?(?P<secret>[^\s"'`$|][^\s"'|]*)["']? ?\| ?"""
        r"(?:sudo -S|[^|;&\n]{0,200}?(?:--password-stdin|secrets? (?:set|put) ))",
    ),
    SecretRule("setx DB_PASSWORD Xk9mQ2vL7pRw", "setx", rf"""setx {CREDENTIAL_NAME} ["']?{OPTION_VALUE}"""),
    SecretRule("redis-cli -a Xk9mQ2vL7pRw", "redis-cli", option_of("redis-cli", "-a {1,9}")),
    SecretRule(
        "aws configure set aws_secret_access_key Xk9mQ2vL7pRw",
        "config",
        rf"""config(?:ure)? set \S{{0,60}}(?i:key|token|password) ["']?{OPTION_VALUE}""",
    ),
    SecretRule("requirepass Xk9mQ2vL7pRw", "pass", rf"""requirepass ["']?{OPTION_VALUE}"""),
    # Where the name and the value stand apart.
    SecretRule(
        "machine a login me password Xk9mQ2vL7pRw", "login", r"\blogin \S{1,99}\s{1,9}password (?P<secret>\S{4,})"
    ),
    SecretRule(
        "CREATE USER app WITH PASSWORD 'Xk9mQ2vL7pRw'",
        "password identified",
        r"(?:(?i:(?:with|login|encrypted|(?:user|role) \S{1,40}) password|identified (?:with \w{1,40} )?by)|PASSWORD)"
        rf" (?:= )?{QUOTED_VALUE}",
    ),
    SecretRule(
        'os.getenv("DB_PASSWORD", "Xk9mQ2vL7pRw")',
        CREDENTIAL_HINTS,
        rf"""\({AFTER_A_GETTER}["']{CREDENTIAL_NAME}["'], ?(?:default=)?{QUOTED_VALUE}""",
    ),
    SecretRule(
        '["--password", "Xk9mQ2vL7pRw"]', "--", rf"""--(?<=["']--){CREDENTIAL_NAME}["'],\s{{0,40}}{QUOTED_VALUE}"""
    ),
    SecretRule("- --password\n- Xk9mQ2vL7pRw", "--", rf"""- --{CREDENTIAL_NAME}\s{{1,40}}- (?!-)["']?{OPTION_VALUE}"""),
    SecretRule('db.setPassword("Xk9mQ2vL7pRw")', "password(", rf"set(?:P|_p)assword\({QUOTED_VALUE}"),
    SecretRule("get(url, auth=('me', 'Xk9mQ2vL7pRw'))", "auth=(", rf"auth=\([^,()\n]{{1,99}}, ?{QUOTED_VALUE}"),
    SecretRule(
        "process.env.DB_PASSWORD || 'Xk9mQ2vL7pRw'",
        CREDENTIAL_HINTS,
        rf"env\.{CREDENTIAL_NAME} (?:\|\||\?\?) {QUOTED_VALUE}",
    ),
    SecretRule("${DB_PASSWORD:-Xk9mQ2vL7pRw}", "${", rf"\$\{{{CREDENTIAL_NAME}:[-=]?(?P<secret>\w[^\s{{}}]{{3,}})\}}"),
    SecretRule(
        "<password>Xk9mQ2vL7pRw</password>",
        ">",
        rf"<{CREDENTIAL_NAME}>\s{{0,40}}(?P<secret>[^\s<${{][^<\n]*)(?:(?:\n\s{{0,40}})?</|{CUT_SHORT})",
    ),
    SecretRule(
        "ENV DB_PASSWORD Xk9mQ2vL7pRw", "env", rf"""ENV(?<!\wENV) {CREDENTIAL_NAME} {{1,20}}["']?{OPTION_VALUE}"""
    ),
    SecretRule(
        "- name: DB_PASSWORD\n  value: Xk9mQ2vL7pRw",
        "value",
        rf"""(?:name|Name|key|Key)["']? {{0,9}}[:=] ?["']?(?:/[\w/-]{{0,60}}/)?{CREDENTIAL_NAME}["']?"""
        rf"""[\s,+-]{{1,60}}["']?(?:v|V|ParameterV)alue["']?(?:[:=] ?(?!!)["']?| {{1,9}}= ["']){OPTION_VALUE}""",
    ),
    SecretRule(
        "The password is Xk9mQ2vL7pRw",
        "password",
        rf"assword(?: is[ :]|\**:(?=[\s*]{{1,6}}`)){BEFORE_A_VALUE}(?={HAS_LETTER_AND_DIGIT})"
        rf"(?![$<~/.*]|(?i:{HASH_NAME})[0-9]*\b)(?P<secret>[!#-&(-_a-~]{{6,}})",
    ),
    SecretRule(
        "数据库密码：Xk9mQ2vL7pRw",
        "密码 密钥 秘钥 口令 令牌",
        rf"""(?:{CHINESE_WORD})["*]{{0,2}}(?: ?(?:[是为][:：]?|[:：=])"""
        rf"|(?: |已?(?:重置|设置?|修?改)为[:：]? ?)(?={HAS_LETTER_AND_DIGIT}|[0-9]{{6}})){BEFORE_A_VALUE}"
        rf"""(?![$<~/.*]|{ABOUT_IN_CHINESE})(?P<secret>[!#-&(-_a-~]{{4,}})""",
    ),
]

# By label, as in `DB_PASSWORD=x`, `"apiKey": "x"`, `const API_KEY: &str = "x"` or `--token x`.
LABEL_HINTS = "key token secret pass pwd credential _sk _pw"
LABEL_GAP = r"""(?:["'`]\]?|\*\*|\[\])?                            # the end of a quoted or bold name, or an array's
    (?: :\ ?[&\w.\[\]]{1,30}(?:\ \|\ \w{1,9})?\ =\ | \ string\ =\  # a type
      | \ =\n[-+ \t]{1,40}(?=["'])                                 # a value on the next line
      | :\ [|>][-+]?\n[-+]?[ \t]{1,40}                              # YAML's block of text
      | [ \t]{0,40}(?:[:?]=|=>|=(?!=(?!\S{16}))|:(?!:)|：)(?:\*\*(?=\ ))?[ \t]{0,40}(?:(?<=:\ )\*\*(?=\w))? )"""
LABEL = rf"(?x) (?P<name>(?i:api|access|secret)\ (?i:key) | (?:--)?\w[\w-]{{0,80}})(?![\w-]) (?P<gap>{LABEL_GAP})"
ANY_LABEL_HINT = "|".join(LABEL_HINTS.split())
OPTION_GAP = r"(?P<gap> | \\\n[-+]?[ \t]{0,40})(?=[^\s\\-])"
OPTION_LABEL = rf"(?P<name>--(?<!\w--)(?=[\w-]{{0,60}}?(?i:{ANY_LABEL_HINT}))\w[\w-]{{0,80}}){OPTION_GAP}"
NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789_-"
QUOTED_AFTER_LABEL = (
    r"""[bru$]?(?:"{2}(?=")|'{2}(?='))?"""
    rf"""(?P<quote>["'`])(?P<value>(?:\\.|(?!(?P=quote))[^\\\n])+\\?)(?:(?P=quote)|{CUT_SHORT})"""
)
# Up to an escaped line's end.
BARE_AFTER_LABEL = r"""(?P<value>(?:[!#-&(-\[\]-_a-~]+|\\(?!n(?:[\w-]+ ?[=:]|["'])))+)"""
LONGEST_WORD = 1000  # after a credential's label, a longer one can be nothing else
PASSWORD_WORD = r"\w*(?:password|passwd|passphrase|secret)|pwd|(?:db|smtp|ssh|admin|root|user)pass"
TOKEN_WORD = r"\w*token|\w*(?:api|access|secret|private|auth|app|license|signing|encryption|master)key|credentials?"
LAST_WORDS = {"pass": "password", "pw": "password", "sk": "token"}  # they tell something only at the end of a name
# A name that ends in one of these holds something about a credential, not the credential.
ABOUT_A_CREDENTIAL = (
    "file path dir url uri endpoint host name names id type length len size count limit command cmd helper program "
    "prompt label hint message error field header prefix pattern re regex class env var ttl expiry expires timeout "
    "policy required enabled stdin mgr manager"
)
NOT_A_SECRET = r"""(?x)
    (?i:true|false|none|null|nil|undefined|yes|no|on|off|str|string|int|bytes|secretstr|required|[0-9]{1,3}|\W+)$
  | \$(?:[A-Z_][A-Z0-9_]*|[a-z_]+)(?:$|[/;])|\$\{[\w{]|\$\(\s*[\w./-]+(?:[\s)|;]|$)     # $TOKEN, $(cat key)
  | -----BEGIN|\\+$                                                                     # these have their own rules
  | <[\w\ -]+(?:>|$)|\{\{|\{[\w.]*\}|%\w+%$|%[sdr](?:$|\W%[sdr])   # <your key>, {key}, %s
  | (?:~|\.\.?)/|/(?:[a-z]+|Users)/|[a-z_]+/[a-z_./-]+$                                 # ~/.ssh/id, keys/id_rsa
  | (?:process|os|self|this|settings|config|env)\.[A-Za-z_]                             # os.environ
  | [A-Za-z_.]+(?:\(\)|[(\[]$|[(\[][a-z_.]+[)\]]*$)                                     # get_key()
"""

# A prompt or a message, as in a file of translations.
WORDS_ABOUT_A_PASSWORD = r"(?i:\w password|^password \w)|密码|^[A-Z][a-z]*(?: [a-z']+){2,}[.?!:]$"


class Credential(Enum):
    """What a label's name says about its value."""

    PASSWORD = auto()  # it can be any text
    TOKEN = auto()
    KEY = auto()  # most keys are not secret


@functools.lru_cache(maxsize=1024)
def credential_kind(name: str) -> Credential | None:
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not words or words[-1] in ABOUT_A_CREDENTIAL.split() or name == "OLDPWD":
        return None
    if words[-1] != "sk" or name.isupper():
        words[-1] = LAST_WORDS.get(words[-1], words[-1])
    kinds = [(Credential.PASSWORD, PASSWORD_WORD), (Credential.TOKEN, TOKEN_WORD)]
    is_keystroke = words[0] == "key" and len(words) > 1  # KEY_UP
    if not (is_keystroke or {"cache", "primary", "foreign", "sort", "partition", "public"} & set(words)):
        kinds.append((Credential.KEY, "key"))
    words += [previous + word for previous, word in zip(words, words[1:]) if word == "key"]  # api_key as apikey
    for kind, pattern in kinds:
        if any(re.fullmatch(pattern, word) for word in words):
            return kind
    return None


def is_secret_word(label: re.Match[str], kind: Credential, value: str, following: str) -> bool:
    """For a value without quotes, which in code is mostly a variable."""
    name, gap = label["name"], label["gap"]
    has_digit = re.search("[0-9]", value) is not None
    if name.isupper() and gap == "=":
        return True
    if re.match(r"[\w.]+[(\[]|[(\[{*]|[a-z_]+[0-9]?(?:\.\w+)+$", value):  # an expression
        return False
    if has_digit and len(value) >= 6:
        is_code = re.fullmatch(r"(?!.*(?:[0-9][a-z]+[0-9]*){3})[a-z_]+_[a-z0-9_]+|0x\w{1,16}|[0-9]\*.*", value[:99])
        return kind is Credential.PASSWORD or not is_code
    if kind is not Credential.PASSWORD or not re.fullmatch(r"[^.,]{4,}", value):
        return False
    if name.startswith("--"):
        return gap == "=" or (len(value) >= 8 and not value.startswith(("argument", "parameter")))
    is_attribute = label.string[label.start() - 1 : label.start()] == "."
    is_variable = value.lower() == name.lower() or ("=" in gap and value.endswith(("_password", "_secret", "passwd")))
    stands_alone = re.match(r"\Z|[\r\n]| +#", following) or (gap == "=" and following[0] in " `'\"")
    return bool(stands_alone) and not is_variable and not (is_attribute and gap != "=")


def is_secret_value(label: re.Match[str], kind: Credential, value: re.Match[str], end: int) -> bool:
    text, name = label.string[value.start("value") : end], label["name"]
    if not text or re.match(NOT_A_SECRET, text):
        return False
    if kind is Credential.KEY and not name.isupper():
        return bool(re.fullmatch(r"(?=.*[0-9])(?=.*[A-Z]|[^/_-]*$)[\w+/=-]{20,}", text))
    if kind is Credential.KEY and label["gap"] != "=":  # a constant in code, unless it looks random
        return bool(re.fullmatch(r"(?=.*[0-9])(?=.*[a-z])(?![a-z0-9]+_[a-z])\S{8,}", text))
    if name == "PWD" and label.string[label.start() - 1 : label.start()] != ";":  # it is no connection string's
        return False
    if name == "pass" and ("quote" not in value.groupdict() or " " in text):  # Tests pass: 1234567
        return False
    if "quote" not in value.groupdict():
        return is_secret_word(label, kind, text, label.string[end : end + 3])
    if text[0] in " ," or (value["quote"] == "`" and " " in text):  # what stands between two quoted things
        return False
    if kind is Credential.PASSWORD:
        return text.lower() != name.lower() and not re.search(WORDS_ABOUT_A_PASSWORD, text)
    return name.isupper() or (len(text) >= 6 and " " not in text)


def looks_generated(value: str) -> bool:
    """Whether it is unlike the name of a thing, which is made of words, dates and short parts."""
    value = value[:200]
    words = [word for word in re.findall("[A-Za-z][a-z]{3,}", value) if re.search("[aeiou]", word)]
    stretches = re.findall("[A-Za-z0-9]{8,}", value)
    is_jumbled = any(len(re.findall("[0-9]+|[A-Z]?[a-z]+|[A-Z]+", stretch)) > 3 for stretch in stretches)
    return is_jumbled and 2 * len("".join(words)) <= len(value)


def labelled_secret(label: re.Match[str]) -> Secret | None:
    text = label.string
    kind = credential_kind(label["name"])
    is_empty = label["gap"].rstrip(" \t") == "=" and label["gap"] != "="  # `API_KEY= make` sets it to nothing
    if not kind or (is_empty and label["name"].isupper()):
        return None
    if value := re.compile(QUOTED_AFTER_LABEL).match(text, label.end()):
        end = value.end("value")
    elif value := re.compile(BARE_AFTER_LABEL).match(text, label.end()):
        word = value["value"]
        if len(word) > LONGEST_WORD:
            return Secret(*value.span())
        if text[label.start() - 1 : label.start()] in ("?", "&"):  # in a URL's query
            word = word.partition("&")[0]
        end = value.start() + len(word.rstrip(";,)}:"))
    else:
        return None
    if not is_secret_value(label, kind, value, end):
        return None
    return Secret(value.start("value"), end)


def secret_after_name(text: str, hint: re.Match[str]) -> Secret | None:
    """`hint` is the end of a name in the lower-cased text. Searching for those is far quicker than trying each word."""
    before = hint.string[max(0, hint.start() - 80) : hint.start()]
    name = before[len(before.rstrip(NAME_CHARACTERS)) :]
    if hint[0].startswith("key") and (first_word := re.search(r"\b(?:api|access|secret) \Z", before[-8:])):
        name = first_word[0]
    label = re.compile(LABEL, re.ASCII).search(text, hint.start() - len(name), hint.end() + 20)
    return label and labelled_secret(label)


KEY_HEADER = r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
KEY_BODY = r"""(?x) (?:
        (?:[\s"',>]|-(?!-)|\+(?=\s))+                           # also as a quoted string, a quotation or a diff
        (?: (?:Proc-Type|DEK-Info):\ [\w,-]+ | [A-Za-z0-9+/]{16,}=* | [A-Za-z0-9+/]+=+(?=\s)
          | [A-Za-z0-9+/]+(?=\s{1,20}-----END) )
    )+"""


def is_der(data: bytes) -> bool:
    """A key in DER opens with the length of all that follows."""
    if len(data) < 32 or data[0] != 0x30:
        return False
    if data[1] < 0x80:
        return len(data) == 2 + data[1]
    header_length = 2 + data[1] - 0x80
    return len(data) == header_length + int.from_bytes(data[2:header_length], "big")


def is_real_key(body: str) -> bool:
    """Whether it has a key's lines and encoding, with nothing among them that a shell could run."""
    import base64

    *lines, last = body.split()
    if any(len(line) not in (64, 70) for line in lines) or re.search(r"///|/s?bin/", body):
        return False
    if not last.endswith("=") and not re.search("[A-Z]", last):
        return False
    try:
        data = base64.b64decode("".join([*lines, last]), validate=True)
    except ValueError:
        return False
    return is_der(data) or data.startswith(b"openssh-key-v1\0")


def private_key(header: re.Match[str]) -> Secret | None:
    body = re.compile(KEY_BODY).match(header.string, header.end(), header.end() + SCAN_BYTES)
    if not body:
        return None
    has_footer = re.match(r"\s*-----END", header.string[body.end() : body.end() + 99])
    start = body.end() - len(body[0].lstrip())
    return Secret(start, body.end(), bool(has_footer) and is_real_key(body[0]))


def is_whole_header(found: re.Match[str]) -> bool:
    """Whether it is an Authorization header that fills its quotes or its line, as a command's operands do not."""
    before = ("\n" + found.string[max(0, found.start() - 2) : found.start()])[-2:]
    after = found.string[found.end() : found.end() + 1]
    if not found[0].lower().startswith("authorization") or after not in ("", "\r", "\n", '"', "'"):
        return False
    return before != "\\\n" and re.search(r"""(?:\n|[\s{(\[,H]["'])\Z""", before) is not None


def ruled_secret(rule: SecretRule, found: re.Match[str]) -> Secret | None:
    if not (secret := found["secret"]):
        return None
    if rule.is_inert:
        return Secret(*found.span("secret"), looks_generated(secret))  # not the branch sk-1234-fix-UI-on-iOS
    # In an address or a header, one plain word can be nothing but the credential.
    is_plain = re.fullmatch(r"(?!.*\.\.)\w[\w+=%.!~-]*", secret, re.ASCII) is not None
    return Secret(*found.span("secret"), is_plain and (found[0].startswith("://") or is_whole_header(found)))


TABLE_ROWS = r"\n[-+ \t>]*\|.*(?:\n[-+ \t>]*(?:\|.*|-\+(?=\n)))*"  # mysql draws +---+ between them
CELL = r"\|[ *`]*(?P<text>[^|\n]*[^|\s*`])?[^|\n]*"


def secrets_in_table(table: re.Match[str]) -> Iterator[Secret]:
    """A cell is labelled by the one to its left, and by the head of its column. The text has a line break in front."""

    def names_credential(cell: re.Match[str]) -> bool:
        name = (cell["text"] or "")[:40]
        return credential_kind(name) not in (None, Credential.KEY) or bool(re.search(f"_KEY$|{CHINESE_WORD}", name))

    head: list[re.Match[str]] = []
    for line in re.compile(".+").finditer(table.string, *table.span()):
        cells = list(re.compile(CELL).finditer(table.string, *line.span()))
        head = head or cells
        for column, cell in enumerate(cells):
            value = cell["text"] or ""
            if not re.fullmatch(rf"(?={HAS_LETTER_AND_DIGIT})[!-~]{{6,}}", value) or re.match(NOT_A_SECRET, value):
                continue
            labels = [*cells[column - 1 : column], *head[column : column + 1]]
            if any(names_credential(label) for label in labels if label is not cell):
                yield Secret(cell.start("text") - 1, cell.end("text") - 1)


ALL_HINTS = {*LABEL_HINTS.split(), "-----begin", *(word for rule in SECRET_RULES for word in rule.hints.split())}


def places_of_hints(lowered: str) -> dict[str, list[int]]:
    """For each hint that a text holds, where the pieces that hold it start."""
    places: dict[str, list[int]] = {}
    for start in range(0, len(lowered), SCAN_BYTES):
        piece = lowered[start : start + SCAN_BYTES + 20]
        for word in [word for word in ALL_HINTS if word in piece]:
            places.setdefault(word, []).append(start)
    return places


def search_in_pieces(
    text: str, starts: list[int], pattern: str, judge: Callable[[re.Match[str]], Secret | None]
) -> Iterator[Secret]:
    position, candidates = 0, 0
    for start in starts:
        compiled, stop = re.compile(pattern, re.ASCII), start + SCAN_BYTES + SCAN_OVERLAP
        while (found := compiled.search(text, max(position, start - SCAN_OVERLAP), stop)) and found.start() < stop:
            if found.end() == stop:  # the piece may have cut it short
                found = compiled.match(text, found.start()) or found
            candidates += 1
            if candidates > MAX_CANDIDATES:
                last_piece = compiled.finditer(text, starts[-1], starts[-1] + SCAN_BYTES + SCAN_OVERLAP)
                line_end = text.find("\n", max([found.end(), starts[-1], *(each.end() for each in last_piece)]))
                yield Secret(found.start(), line_end if line_end >= 0 else len(text))
                return
            position = found.end()
            if secret := judge(found):
                position = max(position, secret.end)
                yield secret


def in_order(text: str, found: list[Secret]) -> list[Secret]:
    """Without repeats, and without a labelled value that is no more than a known token with its prefix."""
    inert_starts = {secret.end: secret.start for secret in found if secret.is_inert}

    def is_that_token(secret: Secret) -> bool:
        start = inert_starts.get(secret.end, -1)
        return start >= secret.start and re.fullmatch(r"[\w.-]{0,12}", text[secret.start : start]) is not None

    return sorted({secret for secret in found if secret.is_inert or not is_that_token(secret)})


def secrets_as_written(text: str) -> list[Secret]:
    lowered = text.replace("İ", "I").lower()  # that letter alone would become two
    places = places_of_hints(lowered)
    found: list[Secret] = []

    def pieces_with(hints: str) -> list[int]:
        return sorted({start for word in hints.split() for start in places.get(word, ())})

    for word in LABEL_HINTS.split():
        end_of_name = rf"(?x){word}[\w-]{{0,80}}(?![\w-]){LABEL_GAP}"
        found += search_in_pieces(lowered, pieces_with(word), end_of_name, functools.partial(secret_after_name, text))
    found += search_in_pieces(text, pieces_with(LABEL_HINTS), OPTION_LABEL, labelled_secret)
    found += search_in_pieces(text, pieces_with("-----begin"), KEY_HEADER, private_key)
    for rule in SECRET_RULES:
        if starts := pieces_with(rule.hints):
            found += search_in_pieces(text, starts, rule.pattern, functools.partial(ruled_secret, rule))
    if text.count("|") > 2:
        found += [secret for table in re.finditer(TABLE_ROWS, "\n" + text) for secret in secrets_in_table(table)]
    return found


ESCAPE = r"""\\([nrt"'/\\]|u[0-9a-fA-F]{4})"""
ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}
ESCAPE_DEPTH = 3  # JSON in a string in a command


def secrets_behind_escapes(text: str, depth: int) -> list[Secret]:
    """Those that show once a string's escapes are read, as printf or a JSON parser would read them."""
    import bisect

    parts = []
    starts, origins = [], []  # for each part: where it begins once read, and where in the text
    length = position = 0
    for line in text.split("\n"):
        line_start, position = position, position + len(line) + 1
        if "\\" not in line or len(pieces := re.split(ESCAPE, line + "\n")) == 1:
            continue
        for index, piece in enumerate(pieces):  # plain, escape, plain, ...
            starts.append(length)
            origins.append(line_start)
            line_start += len(piece) + index % 2
            if index % 2:
                piece = ESCAPED.get(piece, piece) if len(piece) == 1 else chr(int(piece[1:], 16))
            parts.append(piece)
            length += len(piece)

    def in_text(place: int) -> int:
        index = bisect.bisect_right(starts, place) - 1
        return min(origins[index] + place - starts[index], len(text))

    found = find_secrets("".join(parts), depth - 1)
    return [Secret(in_text(secret.start), in_text(secret.end), secret.is_inert) for secret in found]


def find_secrets(text: str, depth: int = ESCAPE_DEPTH) -> list[Secret]:
    found = secrets_as_written(text)
    if depth and "\\" in text:
        found += secrets_behind_escapes(text, depth)
    return in_order(text, found)


def find_secrets_of_value(value: str, label: str) -> list[Secret]:
    """A string is searched as the text that it is, and again after `label`: its key, or the words ahead of it."""
    found = find_secrets(value)
    if not label or not value:
        return found
    line = re.split("[\r\n]", value[: SCAN_OVERLAP // 2])[0]
    quote = '"' if label.endswith(": ") else ""
    start = len(label + quote)
    for secret in secrets_as_written(label + quote + line.replace('"', "'") + quote):
        if secret.start <= start and secret.end >= start + len(line) > start:  # the label speaks of all of it
            found.append(Secret(0, len(value), secret.is_inert and line == value))
        elif secret.end > start and (line == value or secret.start <= start):
            found.append(Secret(max(0, secret.start - start), secret.end - start, secret.is_inert))
    return in_order(value, found)


def hide(text: str, secrets: Iterable[Secret], *, keep_lines: bool = False) -> str:
    """The secrets come in order. Those that overlap share one mask."""
    pieces: list[str] = []
    position = 0
    for secret in secrets:
        if secret.start > position or not pieces:
            pieces += [text[position : secret.start], MASK]
            position = secret.start
        if keep_lines:
            pieces.append(f"\n{MASK}" * text.count("\n", position, secret.end))
        position = max(position, secret.end)
    return "".join(pieces) + text[position:]


def mask(text: str) -> str:
    return hide(text, find_secrets(text))


# --- 12. Safe text ----------------------------------------------------------------------------------------------------

PHONE_COLUMNS = 32
BLANK_LOOKING = "\u034f\u115f\u1160\u2800\u3164\uffa0"
PHONE_NUMBER = r"(?<![0-9])(1[3-9][0-9])([- ]?[0-9]{4}[- ]?)([0-9]{4})(?![0-9])"


def visible(text: str, *, prose: bool = False) -> str:
    """Spell out control, direction-changing and blank-looking characters. Prose keeps its spaces and joined emoji."""
    odd = {char for char in set(text) if not char.isprintable() or char in BLANK_LOOKING} - set("\n\t")
    if prose:
        odd -= set("\u3000\u00a0")
    if not odd:
        return text
    text = text.translate({ord(char): f"⟨U+{ord(char):04X}⟩" for char in odd})
    if prose and "\u200d" in odd:
        emoji = "[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]"
        text = re.sub(rf"(?<={emoji})⟨U\+200D⟩(?={emoji})", "\u200d", text)
    return text


def without_mentions(text: str) -> str:
    """A zero-width space breaks the tag where an entity would show as such: in code and in text messages."""
    return re.sub(r"(?i)<(?=\s*/?(?:at|person)\b)", "<\u200b", text)


def without_contacts(text: str, phone_middle: str = "****") -> str:
    """Some tenants refuse any message with an e-mail address or a phone number. No disguise passes but these."""
    text = re.sub(r"(?<=[\w.+-])@(?=[\w-]+\.[A-Za-z])", "[at]", text)
    return re.sub(PHONE_NUMBER, rf"\1{phone_middle}\3", text)


def clip(text: str, length: int) -> str:
    line = " ".join(text[: length * 10].split())
    if len(line) > length:
        return line[: length - 1] + "…"
    return line


def short_line(text: str, length: int) -> str:
    """Someone else's text as one line that is safe to show."""
    return visible(clip(mask(text[: length * 10 + SCAN_OVERLAP]), length), prose=True)


def fence_for(code: str) -> str:
    return "`" * max([3, *(len(run) + 1 for run in re.findall("```+", code))])


def fenced(code: str, language: str = "") -> str:
    fence = fence_for(code)
    return f"{fence}{language[:20]}\n{without_mentions(code)}\n{fence}"


def fits_a_phone(code: str) -> bool:
    """A fence does not wrap: it scrolls sideways. Any character beyond ASCII is taken for a wide one."""
    lines = code.expandtabs().split("\n")
    return all(2 * len(line) - len(line.encode("ascii", "ignore")) <= PHONE_COLUMNS for line in lines)


def as_entities(text: str) -> str:
    """Text of which Markdown changes no character."""
    return re.sub(r"[][!#&()*+:<=>\\_`|~$-]|(?<=[0-9])\.(?= )", lambda found: f"&#{ord(found[0])};", text)


def wrapping_code(code: str, language: str = "") -> str:
    if fits_a_phone(code):
        return fenced(code, language)
    return re.sub(r"(?m)^[ \t]{1,40}[ \t]*", lambda indent: "\xa0" * min(len(indent[0]), 16), as_entities(code))


INLINE_CODE = r"(?P<code>(?<!`)(?P<ticks>`+)(?!`).{1,2000}?(?<!`)(?P=ticks)(?!`))"
LINK = r"""(?:(?<!!)!+|(?<![A-Za-z0-9_!\])]))                          # table[key](x) is no link
    \[(?P<label>[^][\n]{0,300})\]\(<?(?P<target>(?:[^()<>\s]|\([^()\s]*\))*)>?\)"""
BARE_URL = r"(?:<(?=http[^\s>]*>))?(?P<url>https?://(?:(?!\][(:])[!\#-;=?-_a-{}~]|(?<=\w[/=])\w+)+)>?"
# Feishu reads `&reg` as ® even with no semicolon, and would take the signs in 2**8, *.log and __init__.py for emphasis.
LIVE_MARKUP = r"""\\?(?P<run><+|`+|(?<=[A-Za-z0-9/])\*+(?=[A-Za-z0-9/])|\b__(?=[a-z_]{1,40}__)
      |(?<=/)\*(?!\*)|(?<!\*)\*(?=\.\w))
    |&(?=[\#A-Za-z])|(?<=!)\[|(?<=\])[(:]"""
BOLD = r"(?<![A-Za-z0-9/*])\*\*(?![\s*/])(?P<bold>.{1,500}?)(?<![\s*])\*\*(?![A-Za-z0-9/*])"
INLINE = f"(?x){INLINE_CODE}|{LINK}|{BARE_URL}|{LIVE_MARKUP}"
# A link would hide its target, and an escape the backslash of C:\a\.ssh.
INLINE_HIDING_NOTHING = rf"(?x){INLINE_CODE}|{BARE_URL}|\\+(?!\|)|{LIVE_MARKUP}"
PLAIN_URL = r"https?://[A-Za-z0-9][\w.-]*(?::[0-9]+)?(?:[/?#][\w./?#=&%+:@~,;!$-]*)?"
INDENTED_CODE = rf"(?m)(^(?!\s|{LIST_ITEM}).+\n\n)((?:    .*\n+)*    .*)"
DEEP_INDENT = rf"(?m)^(?=    | {{0,3}}\t)[ \t]+(?=\S)(?!{LIST_ITEM})"
TABLE_RULE = r"^(?=.*\|)(?=.*-)[ \t>|:-]+$"
TABLE = rf"(?m)((?:^[^|\n]*\|.*\n)?{TABLE_RULE}(?:\n.*\|.*)*)"


def explicit_link(label: str, url: str) -> str:
    """A letter that would begin an entity is percent-encoded, which leaves the address the same."""
    import html

    def protected(found: re.Match[str]) -> str:
        if html.unescape(found[0]) == found[0]:
            return found[0]
        return f"&%{ord(found[0][1]):02X}{found[0][2:]}"

    label = label or re.sub("[&_~]", lambda sign: as_entities(sign[0]), url)
    return f"[{label}]({re.sub('&[A-Za-z]+;?', protected, url)})"


def disarm_inline(found: re.Match[str]) -> str:
    if found["code"]:
        return without_mentions(found["code"])
    if found.groupdict().get("target") is not None:
        label = re.sub(f"(?x){INLINE_CODE}|{LIVE_MARKUP}", disarm_inline, found["label"])
        url = quote(found["target"], "/?#=&%+:@,;!$", errors="replace")
        if re.fullmatch(PLAIN_URL, url, re.ASCII):
            return explicit_link(label, url)
        return re.sub(INLINE_HIDING_NOTHING, disarm_inline, f"{found['label']} ({found['target']})")
    if found.groupdict().get("url"):
        url = found["url"].rstrip(".,;:!?*_)]'")
        address = re.sub(r"[^!-~]+", lambda letters: quote(letters[0]), url)
        rest = re.sub(INLINE, disarm_inline, found["url"][len(url) :])
        if not re.fullmatch(PLAIN_URL, address, re.ASCII):
            return f" `{url}`{rest} "
        # Left bare, Feishu would cut it at an underscore. A sign before the link would make it something else.
        gap = " " if found.string.endswith(("!", "]", "\\"), 0, found.start()) else ""
        return gap + explicit_link("", address) + rest
    characters = found["run"] or found[0]
    return f"&#{ord(characters[0])};" * len(characters)


def keep_ending(markdown: str, length: int) -> list[Piece]:
    """The last `length` characters, as pieces, so that a cut inside code leaves it code."""
    kept: list[Piece] = []
    for language, text in reversed(split_fences(markdown)):
        if len(text) > length:
            if length > 0:
                kept.append((language, text[-length:]))
            kept.append((None, "..."))
            break
        kept.append((language, text))
        length -= len(text) + 1
    return kept[::-1]


def shown_code(code: str, language: str, hides_nothing: bool) -> str:
    return wrapping_code(code, language) if hides_nothing else fenced(code, language)


def safe_prose(text: str, hides_nothing: bool) -> str:
    if "\n\n    " in text and len(parts := re.split(INDENTED_CODE, text)) > 1:  # escapes would show in it
        return "".join(
            shown_code(part, "", hides_nothing) if index % 3 == 2 else safe_prose(part, hides_nothing)
            for index, part in enumerate(parts)
        )
    if re.search(r"[][<`&*_\\]|://", text):
        text = re.sub(INLINE_HIDING_NOTHING if hides_nothing else INLINE, disarm_inline, text)
    if hides_nothing:  # whatever else Markdown might take for code would scroll sideways
        text = re.sub(DEEP_INDENT, "\xa0" * 4, text)
    return text.replace("~~~", "&#126;~~")  # a cut, or a quotation, can leave a fence among prose


def safe_table(table: str, hides_nothing: bool) -> str:
    """Cell by cell, since backticks in two cells make no code of what stands between them."""
    return "|".join(safe_prose(cell, hides_nothing) for cell in re.split(r"(?<!\\)\|", table))


def loses_cells(table: str) -> bool:
    """Markdown drops the cells that a row has more than its table's head."""
    widths = [row.strip().strip("|").count("|") for row in table.split("\n")]
    return max(widths) > widths[0]


def as_own_paragraph(markdown: str, code: str) -> str:
    """Feishu has shown a fence directly after prose as backticks."""
    if not markdown.strip("\n"):
        return code
    return markdown.rstrip("\n") + "\n\n" + code


def safe_markdown(pieces: list[Piece], tables: int, *, hides_nothing: bool = False) -> str:
    """Markdown that mentions nobody and that Feishu accepts. Tables beyond the first `tables` become code.

    With `hides_nothing`, links show their targets and wide code wraps.
    """
    shown = ""
    for language, text in pieces:
        if language is not None:
            shown = as_own_paragraph(shown, shown_code(text, language, hides_nothing))
            continue
        for index, part in enumerate(re.split(TABLE, text) if "|" in text else [text]):  # prose, table, prose, ...
            is_table = index % 2 == 1
            if is_table:
                tables -= len(re.findall(TABLE_RULE, part, re.M))  # tables that touch may count apart
            if is_table and (tables < 0 or loses_cells(part)):
                shown = as_own_paragraph(shown, shown_code(part, "", hides_nothing))
            elif is_table:
                shown += safe_table(part, hides_nothing)
            elif index == 0 and shown:
                shown += "\n" + safe_prose(part, hides_nothing)
            else:
                shown += safe_prose(part, hides_nothing)
    return shown or "..."  # a lone fence leaves nothing, and Feishu wants content


# --- 13. Cards --------------------------------------------------------------------------------------------------------

MAX_BODY_BYTES = 20_000
ENVELOPE_BYTES = 100  # the timestamp and the signature
MAX_QUOTED_BYTES = 29_000  # an app's card travels as a string, in which each quote and backslash costs a byte more
MAX_TABLES = 3

# Key: (zh, en).
WORDING = {
    "asks": ("Claude 等你回复", "Claude needs your reply"),
    "done": ("Claude 已完成", "Claude has finished"),
    "still_working": ("Claude 仍在工作", "Claude is still working"),
    "plan_file": ("计划文件：{}", "Plan file: {}"),
    "failed": ("Claude 出错停止", "Claude stopped on an error"),
    "waits": ("Claude 在等你", "Claude is waiting for you"),
    "permission": ("Claude 请求权限", "Claude needs permission"),
    "question": ("Claude 有问题问你", "Claude has a question"),
    "plan": ("Claude 的计划待批准", "Claude has a plan to approve"),
    "connected": ("Claude 通知已接通", "Claude notifications are connected"),
    "thinking": ("思考过程", "Thinking"),
    "answer": ("答复", "Answer"),
    "full_answer": ("完整答复", "Full answer"),
    "summary": ("摘要", "Summary"),
    "earlier": ("前面还有 {:,} 个字符。", "{:,} characters come before this."),
    "edited": ("修改的文件：{}", "Files edited: {}"),
    "refused": ("自动模式拒绝了：{}", "Auto mode refused: {}"),
    "teammate_wakes": ("队友有消息时会再唤醒它。", "A teammate's message will wake it again."),
    "schedule_wakes": ("定时任务会再唤醒它：{}", "A schedule will wake it again: {}"),
    "no_text": ("（本轮没有文字答复）", "(No text in this turn.)"),
    "rate_limit": ("请求太频繁，被限流了", "The API is limiting requests"),
    "usage_limit": ("用量已达上限", "A usage limit was reached"),
    "overloaded": ("模型服务过载", "The API is overloaded"),
    "server_error": ("模型服务出错", "The API had an error"),
    "authentication_failed": ("登录已失效，请在电脑上执行 /login", "The login was refused: run /login at the desk"),
    "billing_error": ("账户余额或账单有问题", "There is a billing problem"),
    "invalid_request": ("请求被模型服务拒绝", "The API refused the request"),
    "model_not_found": ("找不到这个模型", "The model was not found"),
    "max_output_tokens": ("答复超过了长度上限", "The answer was too long"),
    "unknown_error": ("未知错误", "An unknown error"),
    "resets": ("将于 {} 重置。", "It resets at {}."),
    "goes_on": (
        "届时 Claude Code 会自动继续，做完会通知你。",
        "Claude Code will then go on by itself, and you will hear of it.",
    ),
    "stays": ("Claude Code 不会自动继续。", "Claude Code will not go on by itself."),
    "reply_hint": ("回复这条消息即可继续", "Reply to this message to go on"),
    "sample": ("这只是示例，背后没有会话可以回复。", "Only a sample: there is no session to reply to."),
    "pick_up": ("回到电脑前继续：{}", "To pick this up at the desk: {}"),
    "bot_elsewhere": (
        "机器人正在 {} 上运行，所以这个会话不能在聊天里批准或回复",
        "The bot runs on {}, so this session takes no approval or reply from the chat",
    ),
    "took": ("用时 {}", "Took {}"),
    "background": ("仍在后台运行：{}", "Still running in the background: {}"),
    "late": ("[迟到] ", "[Late] "),
    "late_note": ("这条通知未能及时送达，发生于 {}。", "This could not be delivered on time. It happened at {}."),
    "damaged": ("Claude 有一条通知在发件箱里损坏了", "a notice from Claude was damaged in the outbox"),
    "bare": ("Claude：会话 {} 需要你。", "Claude: session {} needs you."),
    "subagent": ("来自子代理：{}", "From subagent: {}"),
    "folder": ("工作目录：{}", "Working folder: {}"),
    "arguments": ("参数", "Arguments"),
    "said": ("Claude：{}", "Claude: {}"),
    "content": ("内容（{:,} 行）", "Content ({:,} lines)"),
    "lines_written": ("写入 {:,} 行", "Lines written: {:,}"),
    "lines_changed": ("增加 {:,} 行，删除 {:,} 行", "Lines: {:,} added, {:,} removed"),
    "replace_all": ("⚠️ replace_all：文件里每一处都会替换", "⚠️ replace_all: every occurrence in the file is replaced"),
    "blanks": ("⟨{:,} 个空格⟩", "⟨{:,} blanks⟩"),
    "empty_lines": ("\n⟨{:,} 个空行⟩\n", "\n⟨{:,} empty lines⟩\n"),
    "crlf": ("行尾是 CRLF。", "Its lines end in CRLF."),
    "multiple": ("（可多选）", " (choose any)"),
    "cut_terminal": (
        "内容过长，卡片未完整显示。完整内容见终端。",
        "Too long to show whole. The terminal has all of it.",
    ),
    "masked": ("疑似密钥的内容显示为 ***。", "What looks like a secret is shown as ***."),
    "use_terminal": ("请到终端处理。", "Answer in the terminal."),
    "headless": (
        "claude -p 没有等待批准，此操作未获授权。想在飞书里批准，请把 PERMISSION_HEADLESS_WAIT 设为等待的秒数。",
        "claude -p did not wait, so this was not approved. "
        "To approve from Feishu, set PERMISSION_HEADLESS_WAIT to the seconds it may wait.",
    ),
    "headless_over": (
        "claude -p 无法等待批准，此操作未获授权。",
        "claude -p could not wait, so this was not approved.",
    ),
    "when": (
        "Claude 向你提问、请求权限或出错时，你会收到卡片。",
        "You get a card when Claude asks you something, needs permission or fails.",
    ),
    "when_always": ("每一轮结束时也会通知。", "So does every finished turn."),
    "when_long": (
        "运行 {:g} 秒以上的任务结束时也会通知；更短且没有提问的回合不通知。",
        "A turn of {:g} seconds or more is reported too; a quicker one that asks nothing stays silent.",
    ),
    "when_never": ("没有提问的回合不通知。", "A turn that asks nothing stays silent."),
    "when_held": (
        "你在电脑前时，卡片会等到终端空闲 {:g} 秒再发；你先回复了就不发。",
        "While you are at the keyboard, a card waits until the terminal has been idle for {:g} seconds, "
        "and is dropped if you answer first.",
    ),
}


def say(lang: str, key: str, *values: object, wording: Mapping[str, tuple[str, str]] = WORDING) -> str:
    chinese, english = wording[key]
    if lang == "en":
        return english.format(*values)
    return chinese.format(*values)


class BlockKind(str, Enum):
    MARKDOWN = "markdown"  # if it is too long, its ending is kept
    THINKING = "thinking"
    PLAN = "plan"  # Markdown of which every word has to show
    CODE = "code"  # a file's content, which may scroll sideways
    LITERAL = "literal"  # code that has to be read: fenced only if a phone shows its lines whole
    PLAIN = "plain"
    NOTE = "note"


class Block(NamedTuple):
    """A part of a notice."""

    kind: BlockKind
    text: str
    label: str = ""
    language: str = ""
    folded: bool = False
    limit: int = MAX_BODY_BYTES  # characters
    controls: tuple[Json, ...] = ()  # buttons that belong to it

    @property
    def is_cut(self) -> bool:
        return len(self.text) > self.limit


def note(text: str) -> Block:
    return Block(BlockKind.NOTE, text)


def plain(text: str) -> Block:
    return Block(BlockKind.PLAIN, text)


class Notice(NamedTuple):
    """What to say, with secrets already masked. The outbox stores this, so new fields need defaults."""

    lang: str
    colour: str
    headline: str
    where: str
    asked: str
    blocks: list[Block]
    footer: str = ""
    cut_note: str = ""  # shown if a block does not fit
    buttons: tuple[tuple[str, str, str], ...] = ()  # action, label, URL: what a text message shows for the controls
    as_text: bool = False
    controls: tuple[Json, ...] = ()  # a card's buttons and forms
    session: str = ""  # the one that a reply continues
    awaited: bool = False  # it answers something that the user did in the chat, so no mute holds it back
    key: str = ""  # the same on every retry, so that an app posts it once

    @property
    def title(self) -> str:
        return " · ".join(filter(None, [self.headline, self.where]))


def duration(seconds: float, lang: str = "en", parts: int = 2) -> str:
    """In its largest units."""
    units = [(DAY, " 天", "d"), (3600, " 小时", "h"), (60, " 分钟", "m"), (1, " 秒", "s")]
    first = next((index for index, unit in enumerate(units) if seconds >= unit[0]), 3)
    words: list[str] = []
    for size, chinese, english in units[first : first + parts]:
        count, seconds = divmod(max(0, int(seconds)), size)
        if count or not words:
            words.append(f"{count}{english if lang == 'en' else chinese}")
    return " ".join(words).replace("分钟 ", "分 ")


def plain_text(text: str) -> Json:
    return {"tag": "plain_text", "content": without_mentions(text)}


def beginning(block: Block) -> str:
    if block.is_cut:
        return block.text[: block.limit] + "..."
    return block.text


def block_element(block: Block, tables: int) -> Json:
    if block.kind is BlockKind.MARKDOWN:
        return {"tag": "markdown", "content": safe_markdown(keep_ending(block.text, block.limit), tables)}
    shown = beginning(block)
    if block.kind in (BlockKind.THINKING, BlockKind.PLAN):
        return {"tag": "markdown", "content": safe_markdown(split_fences(shown), tables, hides_nothing=True)}
    is_fenced = block.kind is BlockKind.CODE or (block.kind is BlockKind.LITERAL and fits_a_phone(shown))
    if is_fenced and "```" not in shown:  # whether Feishu honours longer fences is not known
        return {"tag": "markdown", "content": fenced(shown, block.language)}
    if block.kind is BlockKind.NOTE:
        return {"tag": "div", "text": {**plain_text(shown), "text_size": "notation", "text_color": "grey"}}
    return {"tag": "div", "text": plain_text(shown)}


def block_elements(block: Block, tables: int) -> list[Json]:
    """With its label, as a heading or as the title of its panel."""
    element = block_element(block, tables)
    if block.folded:
        arrow = {"tag": "standard_icon", "token": "down-small-ccm_outlined"}
        header = {"title": plain_text(block.label), "icon": arrow, "icon_expanded_angle": -180}
        return [{"tag": "collapsible_panel", "expanded": False, "header": header, "elements": [element]}]
    if block.label:
        return [{"tag": "markdown", "content": f"**{block.label}**"}, element]
    return [element, *block.controls]


def card_message(notice: Notice) -> Json:
    elements: list[Json] = []
    may_have_tables = [block for block in notice.blocks if block.kind in (BlockKind.MARKDOWN, BlockKind.PLAN)][-1:]
    for block in notice.blocks:
        is_last = any(block is last for last in may_have_tables)
        elements += block_elements(block, MAX_TABLES if is_last else 0)
    elements += notice.controls
    if notice.footer:
        elements += [{"tag": "hr"}, block_element(note(notice.footer), 0)]
    header = {"template": notice.colour, "title": plain_text(notice.title)}
    if notice.asked:
        header["subtitle"] = plain_text(notice.asked)
    preview = without_mentions(" · ".join(filter(None, [notice.where, notice.asked or notice.headline])))
    config = {"update_multi": True, "width_mode": "fill", "summary": {"content": preview}}
    card = {"schema": "2.0", "config": config, "header": header, "body": {"elements": elements}}
    return {"msg_type": "interactive", "card": card}


def text_message(notice: Notice) -> Json:
    parts = [notice.title]
    for block in notice.blocks:
        text = beginning(block)
        if block.kind is BlockKind.MARKDOWN and block.is_cut:
            text = "..." + block.text[len(block.text) - block.limit :]
        if block.label not in ("", say(notice.lang, "answer")):
            text = f"{block.label}\n{text}"
        parts.append(text)
    if notice.buttons:
        parts.append("\n".join(f"{label}: {url}" for _, label, url in notice.buttons))
    elif notice.controls and notice.cut_note:
        parts.append(say(notice.lang, "use_terminal"))
    text = "\n\n".join(part.strip("\n") for part in [*parts, notice.footer] if part)
    # An app's text message would render <b> and [words](address).
    text = re.sub(r"(?i)(?<=<)(?=/?[bius]>)|(?<=\])(?=\()", "\u200b", without_mentions(text))
    return {"msg_type": "text", "content": {"text": text}}


def bare_message(notice: Notice) -> Json:
    return {"msg_type": "text", "content": {"text": say(notice.lang, "bare", notice.session)}}


def build_message(notice: Notice) -> Json:
    if notice.as_text:
        return text_message(notice)
    return card_message(notice)


def limited(notice: Notice, thinking: int, others: int) -> Notice:
    """The notice with its blocks no longer than these numbers of characters, saying what was cut."""
    blocks = []
    for block in notice.blocks:
        is_extra = block.folded and block.kind in (BlockKind.THINKING, BlockKind.MARKDOWN)
        length = thinking if block.kind is BlockKind.THINKING else others
        if is_extra and (notice.as_text or not length):
            continue
        block = block._replace(limit=min(block.limit, length))
        blocks.append(block)
        if block.kind is BlockKind.MARKDOWN and block.is_cut:
            blocks.append(note(say(notice.lang, "earlier", len(block.text) - block.limit)))
    if notice.cut_note and any(block.is_cut for block in blocks):
        blocks.append(plain(f"⚠️ {notice.cut_note}"))
    return notice._replace(blocks=blocks)


def quoted_size(raw: bytes) -> int:
    return len(raw) + raw.count(b'"') + raw.count(b"\\")


def fits(body: Json) -> bool:
    raw = encode(body)
    return len(raw) <= MAX_BODY_BYTES - ENVELOPE_BYTES and quoted_size(raw) <= MAX_QUOTED_BYTES


def fit(notice: Notice) -> Notice | None:
    """The notice within Feishu's size limit. Thinking gives way first, then the longest blocks."""

    def attempt(thinking: int, others: int) -> Notice | None:
        candidate = limited(notice, thinking, others)
        if fits(build_message(candidate)):
            return candidate
        return None

    def longest(attempt_with: Callable[[int], Notice | None]) -> Notice | None:
        best, low, high = None, 0, MAX_BODY_BYTES
        while high - low > 100:
            middle = (low + high) // 2
            if candidate := attempt_with(middle):
                best, low = candidate, middle
            else:
                high = middle
        return best

    if whole := attempt(MAX_BODY_BYTES, MAX_BODY_BYTES):
        return whole
    if without_thinking := attempt(0, MAX_BODY_BYTES):
        return longest(lambda length: attempt(length, MAX_BODY_BYTES)) or without_thinking
    return longest(lambda length: attempt(0, length))


def render(notice: Notice) -> Json:
    """The message body."""
    if fitted := fit(notice):
        return build_message(fitted)
    return bare_message(notice)


# --- 14. Delivery -----------------------------------------------------------------------------------------------------

LOG_FILE = HOME / "claude-notify.log"
MAX_LOG_BYTES = 256_000
REQUEST_SECONDS = 10

TRY_LATER = (11232, 11233, 11247, 18121, 99991400, 230020, 230049)
STALE_TOKEN = (99991661, 99991663, 99991665, 99991671)
MESSAGE_GONE = (230011, 230110, 230031)
NEEDS_KEYWORD = 19024
AUDIT_REFUSAL = r"11248|230028|sensitive"
WRONG_CREDENTIALS = (
    "the app's id or secret is wrong, or the app is disabled. Check both in the developer console (on Lark, set "
    "FEISHU_BASE_URL=https://open.larksuite.com), or make another with setup --app --new"
)
# Feishu's codes that no retry mends, and what does.
REMEDIES = {
    19001: "the webhook URL is wrong, or the bot was deleted: run setup --webhook URL",
    19021: "the signature was refused: check FEISHU_WEBHOOK_SECRET and this computer's clock",
    19022: "this computer's address is not on the bot's IP allow-list",
    NEEDS_KEYWORD: 'the bot demands a keyword: add "Claude" to its keywords',
    **dict.fromkeys((10003, 10014, 10015, 1000040344, 1000040345, 1000040351, *STALE_TOKEN), WRONG_CREDENTIALS),
    **dict.fromkeys((99991672, 230027), "give the app the scope im:message:send_as_bot, and publish a version"),
    **dict.fromkeys(
        (230034, 99992351, 99992361),
        "the owner is no user of this app: run setup --app without --owner or FEISHU_OWNER_ID",
    ),
    99991401: "this computer's address is not on the app's IP allow-list",
    99991403: "the tenant's monthly quota of API calls is spent: wait for next month, or use a webhook",
    230006: "switch the app's bot capability on in the developer console, and publish a version",
    230013: "the app is not available to you yet: publish it with you in its audience, or ask an admin to approve it",
    230053: "you have blocked the bot: unblock it in its chat",
    1000040350: "the app has too many connections: give each computer its own, with setup --app --new",
    230029: "the owner has left the tenant: run setup --app --new",
    230035: "you have blocked the bot, or the tenant's policy forbids its messages: unblock it, or ask an admin",
    **dict.fromkeys((99991662, 99991673), "the app is disabled: ask an admin to enable it"),
}


def log(message: str, event: HookEvent | None = None) -> None:
    if event:
        message = f"{event.session[:8]} {event.name}: {message}"
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {short_line(message, 500)}\n"
    with contextlib.suppress(OSError), open_private(LOG_FILE, "ab") as file:
        file.write(line.encode())
        if file.tell() > MAX_LOG_BYTES:
            file.close()  # Windows renames no open file
            os.replace(LOG_FILE, f"{LOG_FILE}.1")


def describe_error(error: Exception) -> str:
    if isinstance(error, Problem):
        return str(error)
    return repr(error)


class Outcome(Enum):
    SENT = auto()
    REFUSED = auto()  # this message
    BUSY = auto()  # a rate limit
    DOWN = auto()  # for now
    BROKEN = auto()  # until the user mends something
    WITHDRAWN = auto()  # no longer wanted, or what it follows up is gone


class Delivery(NamedTuple):
    outcome: Outcome
    detail: str = ""
    code: int = 0  # Feishu's
    wait: float = 0  # seconds that Feishu asks for before a retry
    message_id: str = ""
    chat_id: str = ""
    is_card: bool = False  # False if it went as text
    may_have_arrived: bool = False


def outcome_of_status(status: int) -> Outcome:
    """For an answer that is not Feishu's own, as from a proxy or a hotel's log-in page."""
    if status == 429:
        return Outcome.BUSY
    if status in (400, 413):
        return Outcome.REFUSED
    if status < 300 or status >= 500 or status == 408:
        return Outcome.DOWN
    return Outcome.BROKEN


def outcome_of_code(code: int, status: int, message: str) -> Outcome:
    # Which parts of a card are searched for the keyword is not documented, so text may still pass.
    if code in REMEDIES and code != NEEDS_KEYWORD:
        return Outcome.BROKEN
    if status == 429 or code in TRY_LATER or re.search("(?i)too many request|card action is lock", message):
        return Outcome.BUSY
    if status >= 500 or "internal error" in message.lower():
        return Outcome.DOWN
    if code in MESSAGE_GONE:
        return Outcome.WITHDRAWN
    return Outcome.REFUSED


def classify_response(response: Response, url: str) -> Delivery:
    status, reply, headers = response
    code, message = reply.get("code", reply.get("StatusCode")), string(reply.get("msg"))
    if code == 0 and status == 200:
        data = mapping(reply.get("data"))
        return Delivery(Outcome.SENT, message_id=string(data.get("message_id")), chat_id=string(data.get("chat_id")))
    reset = headers.get("x-ogw-ratelimit-reset", "")[:4]
    wait = int(reset) if reset.isdecimal() else 0
    if not isinstance(code, int):
        return Delivery(outcome_of_status(status), f"HTTP {status} from {host_of(url)}, not a Feishu reply", wait=wait)
    detail = f"Feishu code {code}"
    if log_id := headers.get("x-tt-logid"):
        detail += f" (log id {log_id[:60]})"
    detail += f": {REMEDIES.get(code) or message[:200]}"
    return Delivery(outcome_of_code(code, status, message), detail, code, wait)


def signed(body: Json, destination: Destination | None) -> Json:
    if not destination or destination.app_id or not destination.secret:
        return body
    import base64
    import hmac

    timestamp = str(int(time.time()))
    signature = hmac.digest(encode_text(f"{timestamp}\n{destination.secret}"), b"", "sha256")
    return {"timestamp": timestamp, "sign": base64.b64encode(signature).decode(), **body}


def app_token(app: Destination, stale: str = "") -> str | Delivery:
    """The app's access token, which all our processes share, or why there is none. Raises OSError."""
    path = STATE / "tokens" / digest(app.url, app.app_id, app.secret)
    cached = read_state(path)
    token = string(cached.get("token"))
    if token != stale and re.fullmatch("[!-~]+", token) and age(path) < number(cached.get("seconds")) - 60:
        return token
    credentials = {"app_id": app.app_id, "app_secret": app.secret}
    url = f"{app.url}/open-apis/auth/v3/tenant_access_token/internal"
    response = fetch(url, credentials, REQUEST_SECONDS, app.network)
    if token := string(response.body.get("tenant_access_token")):
        write_state(path, {"token": token, "seconds": response.body.get("expire")})
        return token
    result = classify_response(response, app.url)
    if result.outcome in (Outcome.BUSY, Outcome.DOWN):
        return result
    return Delivery(Outcome.BROKEN, result.detail or "no token came")


def with_token(app: Destination, exchange: Callable[[dict[str, str]], Response]) -> tuple[Delivery, Json]:
    """Run an exchange with the app's headers, and again if its token has expired. Also returns the response's data."""
    stale = ""
    while isinstance(token := app_token(app, stale), str):
        response = exchange({"Authorization": f"Bearer {token}"})
        if stale or response.body.get("code") not in STALE_TOKEN:
            return classify_response(response, app.url), mapping(response.body.get("data"))
        stale = token
    return token, {}


def call_app(
    app: Destination, method: str, path: str, body: Json | bytes = b"", seconds: float = REQUEST_SECONDS
) -> tuple[Delivery, Json]:
    """One call of Feishu's API. Raises OSError."""
    url = f"{app.url}/open-apis/{path}"
    return with_token(app, lambda headers: fetch(url, body, seconds, app.network, headers, method))


def app_request(body: Json, app: Destination, uuid: str) -> tuple[str, str, Json]:
    """The method, the path and the payload that carry a message."""
    content = encode(body.get("card") or body["content"]).decode()
    if app.replaces:
        return "PATCH", f"/{quote(app.replaces, '')}", {"content": content}
    payload = {"msg_type": body["msg_type"], "content": content, "uuid": uuid}
    if app.reply_to:
        return "POST", f"/{quote(app.reply_to, '')}/reply", payload
    return "POST", "?receive_id_type=open_id", {"receive_id": app.owner, **payload}


def for_audit(notice: Notice) -> Notice:
    blocks = [block._replace(text=without_contacts(block.text)) for block in notice.blocks]
    where, asked, footer = map(without_contacts, (notice.where, notice.asked, notice.footer))
    return notice._replace(where=where, asked=asked, footer=footer, blocks=blocks)


class Attempt(NamedTuple):
    """How one try at sending differs from the usual."""

    seconds: float = REQUEST_SECONDS
    on_posted: Callable[[], None] = lambda: None  # a webhook has the message, but has not answered yet
    for_audit: Callable[[Notice], Notice] = for_audit


def post_message(body: Json, destination: Destination, uuid: str, attempt: Attempt) -> Delivery:
    url, network = destination.url, destination.network
    try:
        if not destination.app_id:
            response = fetch(url, signed(body, destination), attempt.seconds, network, on_sent=attempt.on_posted)
            return classify_response(response, url)
        method, path, payload = app_request(body, destination, uuid)
        return call_app(destination, method, f"im/v1/messages{path}", payload, attempt.seconds)[0]
    except OSError as error:
        return Delivery(Outcome.DOWN, str(error), may_have_arrived=isinstance(error, NoAnswer))


def send(notice: Notice, destination: Destination, attempt: Attempt) -> Delivery:
    """What Feishu refuses is resent at once in a plainer form."""

    def post(form: str, body: Json) -> Delivery:
        return post_message(body, destination, f"{notice.key}-{form}", attempt)._replace(is_card="card" in body)

    result = first = post("whole", render(notice))
    if result.outcome is Outcome.REFUSED and re.search(AUDIT_REFUSAL, result.detail):
        notice = attempt.for_audit(notice)
        result = post("no-addresses", render(notice))
    if result.outcome is Outcome.REFUSED and destination.replaces:  # only a card can replace a card
        result = post("title", render(notice._replace(asked="", blocks=[])))
    elif result.outcome is Outcome.REFUSED:
        if not notice.as_text:
            result = post("text", render(notice._replace(as_text=True)))
        if result.outcome is Outcome.REFUSED:
            result = post("bare", bare_message(notice))
    if result.outcome is Outcome.SENT and first.outcome is Outcome.REFUSED:
        return result._replace(detail=f"in a plainer form, after {first.detail}")
    if result.outcome is Outcome.REFUSED and destination.follows_up:  # nothing that the user mends would help it
        return result._replace(outcome=Outcome.WITHDRAWN)
    if result.code == NEEDS_KEYWORD:
        return result._replace(outcome=Outcome.BROKEN)
    return result


def note_health(destination: Destination, result: Delivery) -> None:
    """Leave word for the next Stop hook, the first time that a destination fails for good."""
    name = f"broken-{digest(destination.url, destination.secret)}"
    if result.outcome is Outcome.SENT:
        remove(MARKS / name)
        if read_state(Path(ALERT_FILE)).get("source") == destination.source:  # mended before it was told
            remove(ALERT_FILE)
    elif claim_once(name):
        write_state(Path(ALERT_FILE), {"source": destination.source, "text": mask(result.detail)})


# --- 15. Outbox -------------------------------------------------------------------------------------------------------

OUTBOX = STATE / "outbox"
OUTBOX_FORMAT = 4  # the earlier formats are the same, but for a kind of block and fields that have defaults
MAX_OUTBOX = 500
MESSAGES = STATE / "messages"  # an app's cards, each with its session, and the replies that were taken
MAX_MESSAGES = 2000
CARD_SECONDS = 14 * DAY  # for which Feishu lets a card be clicked and changed
LAST_CARD = "last-card"
LATE_SECONDS = 60  # a card that has waited this long says when it happened
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 30
BROKEN_RETRY_SECONDS = 600
ALERT_AFTER_SECONDS = 600  # of an outage
PATIENT_SECONDS = 60  # for a webhook that did not answer in time before
BACKLOG_SECONDS = 0.75  # between the cards of a long backlog, to leave some of the rate limit to live ones
MUTE_CHECK_SECONDS = 10


def notice_fields(notice: Notice) -> Json:
    return {**notice._asdict(), "blocks": [block._asdict() for block in notice.blocks]}


def notice_from(fields: Any) -> Notice:
    """A damaged one still stood for something, so it becomes a notice that says so."""
    try:
        blocks = [{name: block[name] for name in Block._fields if name in block} for block in fields["blocks"]]
        kinds = [BlockKind(block.pop("kind")) for block in blocks]
        notice = Notice(**{**fields, "blocks": [Block(kind, **block) for kind, block in zip(kinds, blocks)]})
        render(notice)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return Notice("zh", "grey", say("zh", "damaged"), say("en", "damaged"), "", [])
    return notice


def fingerprint(destination: Destination) -> str:
    """Names a destination on disk, where a webhook's URL must not be."""
    if destination.app_id:
        return digest(destination.url, destination.app_id, destination.owner)
    return digest(destination.url)


def record_message(message_id: str, session: str, app: Destination) -> None:
    """So that a reply to it finds its session."""
    write_state(MESSAGES / digest(message_id), {"session": session, "owner": app.owner})


def project_digest(settings: Settings) -> str:
    return digest(str(settings.project))


def is_too_old(waited: float, *, is_change: bool) -> bool:
    """A card that a long mute holds back is still wanted when that ends."""
    if is_change:
        return waited > CARD_SECONDS
    return waited > DAY and not muted_until()


class OutboxFile:
    """Whoever holds a file's lock owns what it stands for; a dead process holds no lock.

    Errors are ignored: on a full disk, a card is still sent from memory.
    """

    _owned: ClassVar[weakref.WeakValueDictionary[int, OutboxFile]] = weakref.WeakValueDictionary()

    def __init__(self, path: Path, mode: str) -> None:
        self.path = path
        self._file: IO[bytes] | None = None
        self._has_content = False
        self._open(mode)

    @classmethod
    def all_owned(cls) -> list[OutboxFile]:
        """By this process."""
        return [file for reference in cls._owned.valuerefs() if (file := reference())]

    def _open(self, mode: str) -> None:
        with contextlib.suppress(OSError):
            file = open_private(self.path, mode)
            if lock(file, wait="x" in mode):  # another process may be glancing at a file that we have just made
                self._file = file
                self._owned[id(self)] = self
            else:
                file.close()

    def restore(self) -> None:
        """If the folder was deleted under us."""
        if not self.path.exists() and (record := self.read()):
            self._open("x+b")
            self.write(encode(record))

    def read(self) -> Json:
        if not self._file:
            return {}
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        content = os.read(self._file.fileno(), os.fstat(self._file.fileno()).st_size)
        self._has_content = self._has_content or bool(content)
        return parse_object(content)

    @property
    def is_ours(self) -> bool:
        return self._file is not None

    def write(self, content: bytes) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # unbuffered, so that a full disk cannot fail close() as well
                os.lseek(self._file.fileno(), 0, os.SEEK_SET)
                os.ftruncate(self._file.fileno(), os.write(self._file.fileno(), content))
                self._has_content = bool(content)

    def was_withdrawn(self) -> bool:
        return bool(self._file and self._has_content and not os.fstat(self._file.fileno()).st_size)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
        self._owned.pop(id(self), None)

    def discard(self) -> None:
        if self._file:
            self.write(b"")  # another process may have opened it already
            self.close()
            remove(self.path)


def new_outbox_file(session: str = "") -> OutboxFile:
    return OutboxFile(OUTBOX / f"{time.time_ns()}-{os.urandom(4).hex()}-{digest(session)}.json", "x+b")


def withdraw_held_cards(session: str, chosen: Callable[[Json], bool]) -> None:
    """Empty the files of a session's held cards. Whoever holds such a card sees that, and drops it."""
    for path in OUTBOX.glob(f"*-{digest(session)}.json"):
        record = read_state(path)
        if record.get("held") and chosen(record):
            with contextlib.suppress(OSError):
                os.truncate(path, 0)
                path.unlink()


class OutboxEntry:
    """A message that is owed. With a file, it outlives this process."""

    def __init__(self, notice: Notice, destination: Destination, file: OutboxFile | None = None) -> None:
        self.notice = notice._replace(key=notice.key or os.urandom(12).hex())
        self.destination, self.file = destination, file
        self.fired = time.time()
        self.project = ""  # a digest of the project whose event it is
        self.watch: Watch | None = None  # an answer at the desk withdraws it
        self.due = time.monotonic()
        self.is_backlog = False  # it has met an outage, or was left by another process
        self.refusals = self.unanswered = 0
        self.attempted_at = 0.0
        self.on_end: Callable[[Delivery], None] = lambda result: None

    def record(self) -> Json:
        """What the disk holds of it, less the notice."""
        destination = self.destination
        return {
            "format": OUTBOX_FORMAT,
            "fired": self.fired,
            "source": destination.source,
            "webhook": fingerprint(destination),
            "reply_to": destination.reply_to,
            "replaces": destination.replaces,
            "network": digest(destination.network),
            "project": self.project,
            "transcript": str(self.watch.transcript) if self.watch else "",
        }

    def store(self, **more: object) -> None:
        if self.file:
            self.file.write(encode({**self.record(), "notice": notice_fields(self.notice), **more}))

    def is_wanted(self) -> bool:
        if self.file and self.file.was_withdrawn():
            return False
        return not (self.watch and self.watch.answered())

    def attempt(self) -> Delivery:
        notice = self.notice
        if time.monotonic() > self.due + LATE_SECONDS and not self.destination.follows_up:
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.fired))
            blocks = [note(say(notice.lang, "late_note", when)), *notice.blocks]
            notice = notice._replace(headline=say(notice.lang, "late") + notice.headline, blocks=blocks)
        return send(notice, self.destination, Attempt(self.patience()))

    def patience(self) -> float:
        if self.unanswered and not self.destination.app_id:
            return PATIENT_SECONDS
        return REQUEST_SECONDS

    def is_final(self, result: Delivery) -> bool:
        """A webhook cannot tell a retry from a new message, so one that never answers gets two tries."""
        is_doubled = self.unanswered >= 2 and not self.destination.app_id
        return is_doubled or result.outcome in (Outcome.SENT, Outcome.WITHDRAWN)

    def finish(self, result: Delivery) -> None:
        if self.file:
            self.file.discard()
        self.on_end(result)


class Sender:
    """The ordered queue of one destination. Its thread lives while there is something to send."""

    def __init__(self, on_sent: Callable[[OutboxEntry, Delivery], None], *, outlasts_faults: bool) -> None:
        self.entries: list[OutboxEntry] = []
        self.failure: Delivery | None = None  # of the last attempt
        self.sending = threading.Lock()
        self.thread: threading.Thread | None = None
        self._on_sent, self._outlasts_faults = on_sent, outlasts_faults
        self._changed = threading.Condition()
        self.current: OutboxEntry | None = None
        self._resume_at = self._backlog_at = self._failing_since = 0.0
        self._pause = FIRST_RETRY_SECONDS

    def add(self, entry: OutboxEntry) -> None:
        with self._changed:
            self.entries.append(entry)
            self.wake()
            if not self.thread:
                self.thread = threading.Thread(target=self._run, daemon=True)
                self.thread.start()

    def wake(self) -> None:
        """Try again now, unless Feishu has asked us to wait."""
        with self._changed:
            if not (self.failure and self.failure.outcome is Outcome.BUSY):
                self._resume_at = 0
            self._changed.notify()

    def take_back(self, entry: OutboxEntry) -> bool:
        with self._changed:
            if entry is self.current or entry not in self.entries:
                return False
            self.entries.remove(entry)
            self._changed.notify()
            return True

    def _earliest(self, entry: OutboxEntry, mute_left: float) -> float:
        times = [self._resume_at, entry.due]
        if entry.is_backlog:
            times.append(self._backlog_at)
        if mute_left > 0 and not entry.notice.awaited:
            times.append(time.monotonic() + min(mute_left, MUTE_CHECK_SECONDS))
        return max(times)

    def _next(self) -> OutboxEntry | None:
        """The entry whose turn it is. If there is none yet, this waits once."""
        with self._changed:
            mute_left, now = muted_until() - time.time(), time.monotonic()
            times = {entry: self._earliest(entry, mute_left) for entry in self.entries}
            ready = [entry for entry, earliest in times.items() if earliest <= now]
            self.current = min(ready, key=lambda each: (each.refusals, each.is_backlog, each.fired), default=None)
            if times and not ready:
                self._changed.wait(min(times.values()) - now)
            return self.current

    def _run(self) -> None:
        while True:
            with self._changed:
                is_stuck = self.failure and self.failure.outcome is Outcome.BROKEN and self._resume_at
                if not self.entries or (is_stuck and not self._outlasts_faults):
                    self.thread = None
                    return
            if entry := self._next():
                with self.sending:
                    self._send(entry)
            if not entry or self.failure:
                self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        entries = sorted(self.entries, key=lambda entry: entry.fired, reverse=True)
        for rank, entry in enumerate(entries):
            if not entry.is_wanted():
                why = "answered in the meantime"
            elif rank >= MAX_OUTBOX and entry.file:
                why = "dropped from a full outbox"
            elif self.failure and is_too_old(time.monotonic() - entry.due, is_change=bool(entry.destination.replaces)):
                why = "dropped after a day in the outbox"
            else:
                continue
            if self.take_back(entry):
                self._end(entry, Delivery(Outcome.WITHDRAWN, why))

    def _send(self, entry: OutboxEntry) -> None:
        try:
            result = Delivery(Outcome.WITHDRAWN, "answered in the meantime")
            if entry.is_wanted():
                entry.attempted_at = time.time()
                result = entry.attempt()
        except Exception as error:  # one bad entry must not end the thread that all the others need
            result = Delivery(Outcome.REFUSED, describe_error(error))
        if result.may_have_arrived:
            entry.unanswered += 1
        is_final = entry.is_final(result)
        if is_final:
            self._end(entry, result)
        if not entry.destination.follows_up and self._tells_of_health(result, is_final):
            note_health(entry.destination, result)
        with self._changed:
            self.current = None
            if is_final:
                self.entries.remove(entry)
            if result.outcome is Outcome.SENT:
                self._speed_up(entry)
            elif result.outcome is not Outcome.WITHDRAWN:
                self._back_off(entry, result)

    def _tells_of_health(self, result: Delivery, is_final: bool) -> bool:
        if result.outcome is Outcome.DOWN:
            return is_final or (bool(self.failure) and time.monotonic() > self._failing_since + ALERT_AFTER_SECONDS)
        return result.outcome in (Outcome.SENT, Outcome.BROKEN, Outcome.REFUSED)

    def _finish(self, entry: OutboxEntry, result: Delivery) -> None:
        notice, destination = entry.notice, entry.destination
        if result.message_id and (notice.session or notice.controls):
            record_message(result.message_id, notice.session, destination)
        if result.outcome is Outcome.SENT:
            claim_once(LAST_CARD)
            self._on_sent(entry, result)
        if result.outcome is not Outcome.SENT or not destination.follows_up:
            log(f"{notice.session[:8]} {result.outcome.name.lower()}: {notice.title}. {result.detail}")

    def _end(self, entry: OutboxEntry, result: Delivery) -> None:
        for step in (functools.partial(self._finish, entry), entry.finish):
            try:
                step(result)
            except Exception as error:  # one bad entry must not end the thread that all the others need
                log(f"a card's end was not recorded: {describe_error(error)}")

    def _speed_up(self, entry: OutboxEntry) -> None:
        self.failure, self._pause = None, FIRST_RETRY_SECONDS
        if entry.is_backlog and len(self.entries) > 10:
            self._backlog_at = time.monotonic() + BACKLOG_SECONDS

    def _back_off(self, entry: OutboxEntry, result: Delivery) -> None:
        if not self.failure:
            self._failing_since = time.monotonic()
        if not self.failure or self.failure.outcome is not result.outcome:
            log(f"will retry: {result.detail}")
        self.failure = result
        pause = max(result.wait, self._pause)
        self._pause = min(self._pause * 2, LONGEST_RETRY_SECONDS)
        if result.outcome is Outcome.REFUSED:  # it must not stand in the way of the others
            entry.refusals += 1
        if result.outcome is Outcome.BROKEN or entry.refusals > 3:
            pause = BROKEN_RETRY_SECONDS
        has_newer = any(other.due > entry.due and not other.is_backlog for other in self.entries)
        if result.outcome is Outcome.BROKEN and has_newer:  # each gets one try, as some end on such a fault
            pause = 0
            entry.is_backlog = True
        elif result.outcome is not Outcome.BUSY:
            for waiting in self.entries:
                waiting.is_backlog = waiting.file is not None
        self._resume_at = time.monotonic() + pause if pause else 0


def find_route(record: Json, candidates: list[Settings], *, successors: bool) -> Destination | None:
    """A record's own destination or, for a new card, the one that has replaced that in the same place."""
    reply_to, replaces = string(record.get("reply_to")), string(record.get("replaces"))
    for settings in candidates:
        # One project's proxy and certificates never carry another's cards.
        has_same_network = record.get("network") in (None, digest(settings.network))
        if not has_same_network and record.get("project") != project_digest(settings):
            continue
        routes = [each for each in settings.destinations if fingerprint(each) == record.get("webhook")]
        if successors and not (reply_to or replaces):
            routes += [each for each in settings.destinations if each.source == record.get("source")]
        if routes:
            return routes[0]._replace(reply_to=reply_to, replaces=replaces)
    return None


def stored_entry(file: OutboxFile, record: Json, route: Destination) -> OutboxEntry:
    entry = OutboxEntry(notice_from(record.get("notice")), route, file)
    entry.fired = max(0, number(record.get("fired")))
    entry.project, entry.is_backlog = string(record.get("project")), True
    entry.due += min((number(record.get("due")) or entry.fired) - time.time(), 3600)
    if transcript := string(record.get("transcript")):
        entry.watch = Watch(Path(transcript), entry.fired)
    return entry


class Outbox:
    """A Sender for each destination, and the entries that other processes have left on disk."""

    def __init__(self, on_sent: Callable[[OutboxEntry, Delivery], None] | None = None) -> None:
        """A worker has no `on_sent`. It leaves once a destination is broken, for a later event brings new settings."""
        self._on_sent = on_sent
        self.go_on_holding: Callable[[OutboxEntry, Json, list[Settings]], None] | None = None  # else it waits until due
        self._senders: dict[Destination, Sender] = {}
        self._lock, self._adopting = threading.Lock(), threading.Lock()

    def senders(self, app_id: str | None = None) -> list[Sender]:
        with self._lock:
            return [sender for key, sender in self._senders.items() if app_id in (None, key.app_id)]

    def entries(self) -> list[OutboxEntry]:
        return [entry for sender in self.senders() for entry in list(sender.entries)]

    def add(self, entry: OutboxEntry) -> None:
        key = entry.destination._replace(source="", reply_to="", replaces="")
        with self._lock:
            self._senders = {other: sender for other, sender in self._senders.items() if sender.entries}
            if key not in self._senders:
                on_sent = self._on_sent or (lambda entry, result: None)
                self._senders[key] = Sender(on_sent, outlasts_faults=self._on_sent is not None)
            self._senders[key].add(entry)

    def wake(self, only_after: Outcome | None = None) -> None:
        for sender in self.senders():
            if not only_after or ((failure := sender.failure) and failure.outcome is only_after):
                sender.wake()

    def adopt(self, candidates: list[Settings], *, include_requests: bool = True) -> None:
        """Take up whatever these settings can deliver: files that nobody owns, and entries that are stuck."""
        with self._adopting:
            self._reroute(candidates)
            owned = {file.path for file in OutboxFile.all_owned()}
            paths = sorted(set(OUTBOX.glob("*.json" if include_requests else "[!_]*.json")) - owned)
            for rank, path in enumerate(paths):
                self._adopt_file(OutboxFile(path, "r+b"), candidates, is_surplus=rank < len(paths) - MAX_OUTBOX)

    def _reroute(self, candidates: list[Settings]) -> None:
        for sender in self.senders():
            for entry in list(sender.entries) if sender.failure else ():
                route = find_route(entry.record(), candidates, successors=entry.file is not None)
                if route and route != entry.destination and sender.take_back(entry):
                    entry.destination = route
                    self.add(entry)

    def _adopt_file(self, file: OutboxFile, candidates: list[Settings], *, is_surplus: bool) -> None:
        if not file.is_ours:
            return
        record = file.read()
        waited = time.time() - (number(record.get("fired")) or modified(file.path) or time.time())
        is_readable = record.get("format") in range(1, OUTBOX_FORMAT + 1)
        if is_readable and "notice" not in record:  # a request whose card is out, and cannot be changed
            file.discard()
        elif is_surplus or is_too_old(waited, is_change=bool(record.get("replaces"))):
            file.discard()
            why = "from a full outbox" if is_surplus else f"after {duration(waited)} in the outbox"
            log(f"dropped {why}: {mapping(record.get('notice')).get('where', file.path.name)}")
        elif is_readable and (route := find_route(record, candidates, successors=True)):
            entry = stored_entry(file, record, route)
            if self.go_on_holding and "hold" in record:
                self.go_on_holding(entry, record, candidates)
            else:
                self.add(entry)
        else:
            file.close()


def prune_state() -> None:
    prune(MARKS, DAY, MAX_MARKS)
    prune(MESSAGES, CARD_SECONDS, MAX_MESSAGES)


# --- 16. Request cards ------------------------------------------------------------------------------------------------

DIFF_CONTEXT_LINES = 3
MAX_COMPARED_LINES = 2000  # matching lines takes quadratic time
LEAD_IN_LENGTH = 500
MAX_REQUEST_LENGTH = 1_100_000  # characters that can be read, and so approved, in the chat
LEAST_SEARCH_LENGTH = 20  # what each string costs beyond its length, so that a crowd of them has a limit too
# Keys that say nothing of their value, each with those beside it that may. The elements are a browser tool's.
LABELLED_BY = {
    "value": ["name", "key", "element", "selector"],
    "parametervalue": ["parameterkey"],
    "text": ["element", "selector"],
    "default": [],
}
UNFOLDED_LINES = 15  # about what a phone shows above the buttons


Conceal = Callable[[str, str], str]  # from one of a request's strings, and its label, to what is shown of it


class Tool(NamedTuple):
    colour: str
    subject: str  # the argument that says what the call is about
    content: tuple[str, ...] = ()  # one argument to show below it, or two to show as a diff
    language: str = ""


TOOLS = {
    "Bash": Tool("orange", "command", ("description",), "bash"),
    "PowerShell": Tool("orange", "command", ("description",), "powershell"),
    "Edit": Tool("yellow", "file_path", ("old_string", "new_string")),
    "Write": Tool("yellow", "file_path", ("content",)),
    "NotebookEdit": Tool("yellow", "notebook_path", ("new_source",)),
    "Read": Tool("blue", "file_path"),
    "Glob": Tool("blue", "pattern"),
    "Grep": Tool("blue", "pattern"),
    "WebFetch": Tool("turquoise", "url"),
    "WebSearch": Tool("turquoise", "query"),
    "Skill": Tool("purple", "skill"),
    "ExitPlanMode": Tool("indigo", "plan"),
    "AskUserQuestion": Tool("indigo", "questions"),
}
OTHER_TOOL = Tool("grey", "")


def equal_lines(first: list[str], second: list[str]) -> int:
    """How many the two begin with."""
    differing = (index for index, (ours, theirs) in enumerate(zip(first, second)) if ours != theirs)
    return next(differing, min(len(first), len(second)))


def as_diff(old: str, new: str, conceal: Conceal) -> list[str]:
    """Hunks, with a little context. The lines are compared as they are, and shown as `conceal` leaves them."""
    import difflib

    before, after = old.split("\n"), new.split("\n")
    shown_before, shown_after = conceal(old, "").split("\n"), conceal(new, "").split("\n")
    if before == after:
        return [f" {line}" for line in shown_before]
    same_start = equal_lines(before, after)
    same_end = equal_lines(before[same_start:][::-1], after[same_start:][::-1])
    start, spare = max(0, same_start - DIFF_CONTEXT_LINES), max(0, same_end - DIFF_CONTEXT_LINES)
    before, after = before[start : len(before) - spare], after[start : len(after) - spare]
    hunks: Iterable[Sequence[tuple[str, int, int, int, int]]] = [[("replace", 0, len(before), 0, len(after))]]
    if len(before) + len(after) <= MAX_COMPARED_LINES:
        hunks = difflib.SequenceMatcher(None, before, after).get_grouped_opcodes(DIFF_CONTEXT_LINES)
    lines: list[str] = []
    for hunk in hunks:
        if lines or start:
            lines.append("@@")  # without line numbers, which would count from the start of the snippet
        for change, old_start, old_end, new_start, new_end in hunk:
            removed = shown_before[start + old_start : start + old_end]
            added = shown_after[start + new_start : start + new_end]
            if change == "equal":  # only one side may have the label that masks a line
                lines += [" " + (ours if MASK in ours else theirs) for ours, theirs in zip(removed, added)]
            else:
                lines += [*(f"-{line}" for line in removed), *(f"+{line}" for line in added)]
    if spare:
        lines.append("@@")
    return lines


def content_blocks_of(versions: list[str], lang: str, conceal: Conceal) -> list[Block]:
    """A file's new content, or the old and the new text of an edit. Long content is folded."""
    notes = []
    breaks = sum(text.count("\n") for text in versions)
    if breaks and breaks == sum(text.count("\r\n") for text in versions):
        versions = [text.replace("\r\n", "\n") for text in versions]
        notes.append(say(lang, "crlf"))
    if len(versions) == 2:
        lines = as_diff(versions[0], versions[1], conceal)
        content, count = Block(BlockKind.CODE, "\n".join(lines), language="diff"), len(lines)
        signs = [line[:1] for line in lines]
        summary = say(lang, "lines_changed", signs.count("+"), signs.count("-"))
    else:
        text = versions[0].removesuffix("\n")
        content, count = Block(BlockKind.CODE, conceal(text, "")), text.count("\n") + 1
        summary = say(lang, "lines_written", count)
    if count > UNFOLDED_LINES or len(content.text) > 80 * UNFOLDED_LINES:
        content = content._replace(label=say(lang, "content", count), folded=True)
    return [plain(" · ".join([summary, *notes])), content]


def as_label(name: str) -> str:
    return '"{}": '.format(re.sub(" (?:field|input|textbox)$", "", name[-100:]))


def tells_of_credential(label: str) -> bool:
    is_telling = credential_kind(label) or re.search(f"(?i)authorization|cookie|{CHINESE_WORD}", label)
    return label.endswith(": ") and bool(is_telling)


def fields_with_labels(fields: Json, label: str) -> Iterator[tuple[str, object, str]]:
    """A mere `value` is labelled from beside or above, as in {"name": "DB_PASSWORD", "value": ...}."""
    names = {key.lower(): string(value) for key, value in fields.items()}
    for key, value in fields.items():
        if key == "args" and string(fields.get("command")):
            yield key, value, fields["command"][-100:] + " "
        elif key.lower() in LABELLED_BY:
            labels = [*(as_label(names.get(name, "")) for name in LABELLED_BY[key.lower()]), label]
            yield key, value, next(filter(tells_of_credential, labels), as_label(key))
        else:
            yield key, value, as_label(key)


def items_with_labels(items: list[Any], label: str) -> Iterator[tuple[None, object, str]]:
    label = label.replace('s": ', '": ')  # each of the "passwords" is a "password"
    is_pair = len(items) == 2 and re.match(HAS_LETTER_AND_DIGIT, string(items[1]).rpartition(" ")[2])
    if is_pair and re.fullmatch(r"\w[\w-]{0,40}", string(items[0])) and tells_of_credential(as_label(items[0])):
        yield None, items[0], label  # a header's name, or a cell
        items, label = items[1:], as_label(items[0])
    is_of_credentials = tells_of_credential(label)
    words = "" if label.endswith(": ") else label  # any other list may be a command line
    for value in items:
        yield None, value, label if is_of_credentials else words
        words = f"{words}{string(value)[:100]} "[-300:]


def members(container: Json | list[Any], label: str) -> Iterator[tuple[str | None, object, str]]:
    """Each value with its key, if it has one, and with the words that may label it as a secret."""
    if isinstance(container, dict):
        return fields_with_labels(container, label)
    return items_with_labels(container, label)


def argument_lines(arguments: Json, conceal: Conceal) -> list[str]:
    """Laid out as YAML would be, but with nothing escaped: each string keeps its own line breaks."""
    lines = []
    unfinished = [members(arguments, "")]  # a stack, since JSON can be nested more deeply than Python's calls
    while unfinished:
        if not (member := next(unfinished[-1], None)):
            unfinished.pop()
            continue
        key, value, label = member
        indent = "  " * min(len(unfinished) - 1, 20)
        line = "-" if key is None else conceal(key, "") + ":"
        if value and isinstance(value, (dict, list)):
            unfinished.append(members(value, label))
        else:
            text = conceal(string(value) or json.dumps(value), label)
            line += f"\n{text}" if "\n" in text else f" {text}"
        lines.append(indent + line.replace("\n", f"\n{indent}  "))
    return lines


def questions_of(fields: Json) -> list[Json]:
    if fields.get("tool_name") != "AskUserQuestion":
        return []
    return mappings(mapping(fields.get("tool_input")).get("questions"))


def question_block(question: Json, lang: str, conceal: Conceal) -> Block:
    def shown(source: Json, name: str) -> str:
        return conceal(string(source.get(name)), "")

    lines = [shown(question, "question")]
    if question.get("multiSelect"):
        lines[0] += say(lang, "multiple")
    if header := shown(question, "header"):
        lines[0] += f" [{header}]"
    for option in mappings(question.get("options")):
        lines.append("• " + ": ".join(filter(None, [shown(option, "label"), shown(option, "description")])))
        if preview := shown(option, "preview"):
            lines.append(preview)
    return plain("\n".join(lines))


def with_blanks_counted(block: Block, lang: str) -> Block:
    """A long run of them would push what follows out of sight."""

    def counted(run: re.Match[str]) -> str:
        pads_a_cell = block.kind is BlockKind.PLAN and run.string.startswith("|", run.end())
        return " " if pads_a_cell else say(lang, "blanks", len(run[0]))

    text = re.sub(r"[ \t\xa0\u3000][ \t\xa0\u3000]{40,}", counted, block.text or '""')
    text = re.sub(r"\n(?:[^\S\n]*\n){6,}", lambda run: say(lang, "empty_lines", run[0].count("\n") - 1), text)
    return block._replace(text=text)


def request_blocks(fields: Json, lang: str, conceal: Conceal = lambda text, label: text) -> list[Block]:
    """Everything that a permission request would do. No argument is left out."""
    name, arguments = string(fields.get("tool_name")), dict(mapping(fields.get("tool_input")))
    tool = TOOLS.get(name, OTHER_TOOL)
    blocks = [question_block(question, lang, conceal) for question in questions_of(fields)]
    if blocks:
        del arguments["questions"]
    elif tool.subject and string(arguments.get(tool.subject)):
        kind = BlockKind.PLAN if name == "ExitPlanMode" else BlockKind.LITERAL
        blocks.append(Block(kind, conceal(arguments.pop(tool.subject), ""), language=tool.language))
    if name == "Edit" and arguments.get("replace_all") is True:
        del arguments["replace_all"]
        blocks.append(plain(say(lang, "replace_all")))
    if tool.content and all(isinstance(arguments.get(key), str) for key in tool.content):
        values = [arguments.pop(key) for key in tool.content]
        if tool.content == ("description",):
            blocks.append(plain(conceal(values[0], "")))
        else:
            blocks += content_blocks_of(values, lang, conceal)
    if name == "ExitPlanMode" and string(arguments.get("planFilePath")):
        blocks.append(note(say(lang, "plan_file", conceal(arguments.pop("planFilePath"), ""))))
    # A known tool's switches that are off say nothing.
    rest = {key: value for key, value in arguments.items() if value is not False or not tool.subject}
    if rest or not blocks:
        text = "\n".join(argument_lines(rest, conceal)) or "{}"
        blocks.append(Block(BlockKind.LITERAL, text, say(lang, "arguments")))
    return [with_blanks_counted(block, lang) for block in blocks]


def with_short_paths(event: HookEvent) -> Json:
    """A request's fields, with the file that it is about named from the project, if it is plainly inside that."""
    arguments, project = mapping(event.fields.get("tool_input")), str(event.settings.project)
    name = TOOLS.get(event.field("tool_name"), OTHER_TOOL).subject
    path = string(arguments.get(name))
    is_inside = path.startswith(project + os.sep) and os.path.normpath(path) == path and event.field("cwd") == project
    if not (name.endswith("_path") and is_inside) or path[len(project) + 1] == "~":
        return event.fields
    return {**event.fields, "tool_input": {**arguments, name: path[len(project) + 1 :]}}


def search_length(fields: Json, shown: int) -> int:
    """How much of a request has to be searched to show so many characters. Of an edit, any part may be shown."""
    if fields.get("tool_name") == "Edit":
        return 2 * MAX_REQUEST_LENGTH
    return shown


def request_headline(fields: Json) -> str:
    return {"AskUserQuestion": "question", "ExitPlanMode": "plan"}.get(string(fields.get("tool_name")), "permission")


class MaskedRequest:
    """A request's blocks, with each string masked before it is laid out, and searched only once."""

    def __init__(self, fields: Json, lang: str, grants: list[Block], length: int) -> None:
        """Of all its strings together, `length` characters are searched. The rest is left out."""
        self._fields, self._lang, self._grants = fields, lang, grants
        self._left = length
        self._found: dict[tuple[str, str], tuple[str, list[Secret]]] = {}  # each string as it is kept, with its secrets
        self.is_cut = False
        self.masked = self._blocks(reveal=False)
        secrets = [secret for _, secrets in self._found.values() for secret in secrets]
        self.has_secrets = bool(secrets)
        self.revealed = self.masked  # with only what can be nothing but a credential masked
        if not all(secret.is_inert for secret in secrets):
            self.revealed = self._blocks(reveal=True)

    @property
    def is_doubtful(self) -> bool:
        """Whether a mask could hide what the request does."""
        return self.masked != self.revealed

    def conceal(self, text: str, label: str, *, reveal: bool) -> str:
        if (text, label) not in self._found:
            kept = text if len(text) <= self._left else text[: self._left] + "…"
            self._left = max(0, self._left - len(text) - LEAST_SEARCH_LENGTH)
            self._found[text, label] = kept, find_secrets_of_value(kept, label)
            self.is_cut = self.is_cut or kept != text
        kept, secrets = self._found[text, label]
        return hide(kept, [secret for secret in secrets if secret.is_inert or not reveal], keep_lines=True)

    def _blocks(self, *, reveal: bool) -> list[Block]:
        conceal = functools.partial(self.conceal, reveal=reveal)
        blocks = request_blocks(self._fields, self._lang, conceal)
        blocks += [block._replace(text=conceal(block.text, "")) for block in self._grants]
        if request_headline(self._fields) == "permission":
            return [block._replace(text=visible(block.text)) for block in blocks]
        return [block._replace(text=visible(block.text.replace("\r\n", "\n"), prose=True)) for block in blocks]


def folded_plan(block: Block, lang: str) -> list[Block]:
    """A long plan's opening, and the rest in a panel. It is divided at a blank line outside any code."""
    lines = block.text.split("\n")
    if block.kind is not BlockKind.PLAN or len(lines) <= 2 * UNFOLDED_LINES:
        return [block]
    for end in range(UNFOLDED_LINES, 0, -1):
        opening = "\n".join(lines[:end])
        if not lines[end].strip() and split_fences(opening + "\nprose")[-1][0] is None:
            break
    else:
        return [block._replace(label=say(lang, "content", len(lines)), folded=True)]
    rest = block._replace(text="\n".join(lines[end:]), label=say(lang, "content", len(lines) - end), folded=True)
    return [block._replace(text=opening), rest]


def subagent_line(event: HookEvent) -> str:
    if not event.field("agent_id"):
        return ""
    name = event.field("agent_type") or event.field("agent_id")
    meta = read_state(event.own_transcript.parent / f"{event.own_transcript.stem}.meta.json")
    if description := string(meta.get("description")):
        name += f" ({description})"
    return say(event.settings.lang, "subagent", short_line(name, 200))


def lead_in(event: HookEvent) -> list[Block]:
    """The end of what Claude said just before it asked, if anything."""
    said = mask(words_before_call(event.own_transcript))
    if not said:
        return []
    if len(said) > LEAD_IN_LENGTH:
        said = "…" + said[-LEAD_IN_LENGTH:]
    return [plain(say(event.settings.lang, "said", visible(said, prose=True)))]


def request_context(event: HookEvent) -> list[Block]:
    """What stands above a request: Claude's words just before it, the tool, the subagent that asks, and where."""
    blocks = lead_in(event)
    names = [subagent_line(event)]
    if request_headline(event.fields) == "permission":
        names.insert(0, short_line(event.field("tool_name"), 300))
        if event.field("cwd") not in ("", str(event.settings.project)):
            names.append(say(event.settings.lang, "folder", short_line(event.field("cwd"), 1000)))
    if any(names):
        blocks.append(plain(" · ".join(filter(None, names))))
    return blocks


# --- 17. Plans --------------------------------------------------------------------------------------------------------

WAITING_DIALOGS = ("permission_prompt", "elicitation_dialog", "elicitation_url_dialog")
WAITING_NOTIFICATIONS = (*WAITING_DIALOGS, "agent_needs_input")
LEAVING_REASONS = ("prompt_input_exit", "clear", "resume", "logout")  # not "other", which a dropped connection gives
FAILURES = (  # each is a key of WORDING
    *("rate_limit", "overloaded", "server_error", "authentication_failed", "billing_error"),
    *("invalid_request", "model_not_found", "max_output_tokens"),
)
MAX_ANSWER_LENGTH = 1_000_000
CATCH_UP_SECONDS = 0.2  # the transcript has been seen to lag an event by 110 ms
DIALOG_GRACE_SECONDS = 6
DIALOG_NOTIFICATION_SECONDS = 15  # Claude Code's own word of a dialog comes 6 seconds after the request
TEAMMATE_SECONDS = 2  # the session is idle for a moment between a teammate's end and the turn that it wakes
STILL_WORKING_SECONDS = 3600  # the longest that "finished" waits for the session to stop


class Topic(Enum):
    QUESTION = auto()  # the session waits for a reply
    DIALOG = auto()
    FAILURE = auto()
    REPORT = auto()


class Plan(NamedTuple):
    """What an event calls for."""

    reason: str
    notice: Notice | None = None
    topic: Topic = Topic.REPORT
    identity: str = ""  # the same for what should get only one card
    same_within: float = 2  # seconds after which an equal identity is something new
    wants_summary: bool = False
    transcript_lags: bool = False


def resume_command(session: str, folder: str = "") -> str:
    """Claude Code finds a session from any folder, but only in its own profile."""
    enter, choose_profile = "cd {} && ", "CLAUDE_CONFIG_DIR={} "
    if sys.platform == "win32":
        enter, choose_profile = "cd -LiteralPath {}; ", "$env:CLAUDE_CONFIG_DIR = {}; "
    command = f"claude --resume {session}"
    if not is_default_profile():
        command = choose_profile.format(quoted_to_paste(CLAUDE_DIR)) + command
    if os.path.isdir(folder):  # a worktree may be gone
        command = enter.format(quoted_to_paste(folder)) + command
    return visible(mask(command))


def repository_of(worktree: Path) -> Path | None:
    """The main folder, for one of its linked worktrees."""
    with contextlib.suppress(Problem):
        if found := re.match(r"gitdir: (.+)/\.git/worktrees/", read_settings_file(worktree / ".git")):
            return worktree / found[1]
    return None


def project_name(project: Path) -> str:
    if repository := repository_of(project):
        return short_line(f"{repository.name}/{project.name}", 60)
    return short_line(project.name, 60)


def session_name(transcript: Path, session: str) -> str:
    return short_line(session_title(transcript) or session[:8], 60)


def new_notice(event: HookEvent, headline: str, colour: str, asked: str, blocks: list[Block]) -> Notice:
    settings, session = event.settings, event.session
    names = [project_name(settings.project), session_name(event.transcript, session)]
    if not settings.app:  # an app is named after its computer
        names.insert(0, host_name())
    footer = ""
    if event.from_chat and event.session_kind is SessionKind.HEADLESS:
        footer = say(settings.lang, "pick_up", resume_command(session, str(event.folder)))
    elif session and (not event.is_attended or event.client.has_died()):
        footer = resume_command(session)
    return Notice(
        lang=settings.lang,
        colour=colour,
        headline=say(settings.lang, headline),
        where=" · ".join(filter(None, names)),
        asked=clip(asked, 100),
        blocks=[*blocks, *map(note, event.remarks)],
        footer=footer,
        as_text=settings["FEISHU_MESSAGE_FORMAT"] == "text" and event.name != "PermissionRequest",
        session=session,
        awaited=event.from_chat,
    )


def turn_notice(event: HookEvent, turn: Turn, headline: str, colour: str, asked: str, blocks: list[Block]) -> Notice:
    notice, lang = new_notice(event, headline, colour, asked, blocks), event.settings.lang
    footer = []
    if turn.began and turn.ended >= turn.began + 1:
        footer.append(say(lang, "took", duration(turn.ended - turn.began, lang)))
    if event.takes_replies and event.session:
        footer.append(say(lang, "reply_hint"))
    return notice._replace(footer=" · ".join(filter(None, [*footer, notice.footer])))


def turn_identity(event: HookEvent, turn: Turn, question: str) -> tuple[str, float]:
    """A question gets one card until someone gives a prompt, however often a loop or a hook makes Claude repeat it."""
    if question and turn.origin in (Origin.PERSON, Origin.CHAT):
        return digest(event.session, turn.began, question), DAY
    if question and turn.origin:
        prompt = last_prompt(event.transcript, event.fired - DAY, event.fired)
        return digest(event.session, prompt and prompt.origin and prompt.time, question), DAY
    names = ("hook_event_name", "session_id", "prompt_id", "last_assistant_message", "stop_hook_active")
    identity = digest([event.fields.get(name) for name in names], turn.identity)
    if event.field("prompt_id") or turn.identity:
        return identity, DAY
    return identity, 2


def running_tasks(event: HookEvent, *kinds: str) -> list[Json]:
    """Those of the given kinds, or of any."""
    tasks = [task for task in mappings(event.fields.get("background_tasks")) if not kinds or task.get("type") in kinds]
    return [task for task in tasks if task.get("status") not in ("completed", "failed", "killed", "stopped")]


def why_report_is_due(event: HookEvent, turn: Turn) -> tuple[bool, str]:
    """For a turn that asks nothing."""
    threshold = event.settings["STOP_NOTIFY_AFTER"]
    if event.from_chat:
        return True, "the turn was begun from Feishu"
    if running_tasks(event, "subagent", "workflow"):
        return False, "subagents are still running, so another Stop follows"
    if turn.origin is Origin.CONTINUATION:
        return True, "the turn went on after a usage limit"
    if event.settings.llm.mode == "compress_all":
        return True, "llm_mode is compress_all"
    if threshold == 0:
        return True, "STOP_NOTIFY_AFTER is 0"
    prompt = None
    if turn.began and turn.origin is Origin.SCHEDULE:
        prompt = Prompt(turn.began, turn.origin)
    elif turn.began:
        prompt = last_prompt(event.transcript, turn.ended - min(threshold, DAY), event.fired)
    if not prompt:
        return False, "the final message asks nothing, and the transcript does not show a long turn"
    if prompt.origin is Origin.CHAT:
        return True, "it goes on from a turn that was begun from Feishu"
    elapsed = max(0, turn.ended - prompt.time)
    if elapsed >= threshold:
        return True, "the turn ran STOP_NOTIFY_AFTER or longer"
    return False, f"the final message asks nothing, and {duration(elapsed)} is less than STOP_NOTIFY_AFTER"


def call_summary(call: Json) -> str:
    name = string(call.get("name"))
    subject = mapping(call.get("input")).get(TOOLS.get(name, OTHER_TOOL).subject)
    return short_line(f"{name} {string(subject)}", 150)


def listing(items: list[str], most: int) -> str:
    if len(items) > most:
        items = [*items[:most], f"… +{len(items) - most}"]
    return "; ".join(items)


def turn_notes(event: HookEvent, turn: Turn) -> list[Block]:
    """What the turn changed, what it was refused, and what goes on without it."""
    lang, lines = event.settings.lang, []
    if turn.edited:
        paths = [path.removeprefix(f"{event.settings.project}{os.sep}") for path in turn.edited]
        lines.append(say(lang, "edited", listing([short_line(path, 80) for path in paths], 15)))
    if turn.refused:
        lines.append(say(lang, "refused", listing([call_summary(call) for call in turn.refused], 5)))
    teammates = running_tasks(event, "teammate")
    tasks = [task for task in running_tasks(event) if task not in teammates]
    if names := [string(task.get("description")) or string(task.get("type")) for task in tasks]:
        lines.append(say(lang, "background", short_line("; ".join(names), 300)))
    if teammates:
        lines.append(say(lang, "teammate_wakes"))
    if schedules := [string(cron.get("prompt")) for cron in mappings(event.fields.get("session_crons"))]:
        lines.append(say(lang, "schedule_wakes", short_line("; ".join(schedules), 200)))
    return [note(line) for line in lines]


def plan_stop(event: HookEvent, turn: Turn) -> Plan:
    settings, lang = event.settings, event.settings.lang
    final = mask(turn.final[-MAX_ANSWER_LENGTH:])
    question = find_request(final)
    is_due, reason = True, "the final message needs input"
    if not question:
        is_due, reason = why_report_is_due(event, turn)
    if not is_due:
        return Plan(reason)
    blocks = []
    if turn.thinking and (limit := settings["STOP_THINKING_MAX_LENGTH"]):
        thinking = mask(turn.thinking[: min(limit, MAX_BODY_BYTES) + MAX_BODY_BYTES])  # the cut must split no secret
        blocks.append(Block(BlockKind.THINKING, thinking, say(lang, "thinking"), folded=True, limit=limit))
    answer = final
    if turn.text != turn.final:
        answer = mask(turn.text[-MAX_ANSWER_LENGTH:])
    limit = settings["STOP_MESSAGE_MAX_LENGTH"]
    label = say(lang, "answer") if blocks else ""
    blocks.append(Block(BlockKind.MARKDOWN, answer or say(lang, "no_text"), label, limit=limit))
    blocks += turn_notes(event, turn)
    asked = re.sub(f"{BOLD}|`|^#+ ", r"\1", question[-400:] or final.partition("\n")[0][:400])
    topic, headline, colour = Topic.REPORT, "done", "green"
    if question:
        topic, headline, colour = Topic.QUESTION, "asks", "orange"
    elif running_tasks(event, "subagent", "workflow"):
        headline, colour = "still_working", "blue"
    notice = turn_notice(event, turn, headline, colour, asked, blocks)
    wants_summary = settings.llm.mode == "compress_all" or (settings.llm.mode == "smart" and bool(question))
    return Plan(reason, notice, topic, *turn_identity(event, turn, question), wants_summary and bool(turn.text))


def usage_limit_in(transcript: Path, since: float) -> tuple[Json, bool]:
    """The limit that a subscription has just reached, if any, and whether Claude Code will go on by itself."""
    goes_on = False
    for entry in map(parse_object, lines_backwards(transcript, BLOCK_BYTES, is_conversation)):
        goes_on = goes_on or (
            entry.get("type") == "system" and "continue automatically" in string(entry.get("content"))
        )
        if entry.get("type") in ("user", "assistant"):
            is_recent = (stamp(entry) or 0) > since
            return mapping(entry.get("quotaLimits")) if is_recent else {}, goes_on
    return {}, False


def plan_failure(event: HookEvent, turn: Turn) -> Plan:
    lang, kind = event.settings.lang, event.field("error")
    limit, goes_on = usage_limit_in(event.transcript, event.fired - 10) if kind == "rate_limit" else ({}, False)
    what = say(lang, kind if kind in FAILURES else "unknown_error")
    if limit:
        what = say(lang, "usage_limit")
    blocks = [plain(what)]
    if resets := number(limit.get("resetsAt")):
        when = time.strftime("%m-%d %H:%M", time.localtime(min(resets, event.fired + 99 * DAY)))
        blocks = [plain(what), plain(say(lang, "resets", when)), plain(say(lang, "goes_on" if goes_on else "stays"))]
    parts = [
        "" if kind in (*FAILURES, "unknown") else kind,
        *map(event.field, ("last_assistant_message", "error_details")),
    ]
    if error := mask("\n".join(filter(None, parts))[: 3 * MAX_BODY_BYTES]):
        blocks.append(Block(BlockKind.PLAIN, error, limit=event.settings["STOP_MESSAGE_MAX_LENGTH"]))
    notice = turn_notice(event, turn, "failed", "red", what, [*blocks, *turn_notes(event, turn)])
    plan = Plan("the turn failed", notice, Topic.FAILURE, *turn_identity(event, turn, ""))
    return plan._replace(transcript_lags=kind == "rate_limit" and not goes_on)


def plan_turn(event: HookEvent) -> Plan:
    turn = read_turn(event.transcript, event.field("prompt_id"), event.field("last_assistant_message"), event.fired)
    if turn.origin in (Origin.CHAT, Origin.SCHEDULE):
        event = event._replace(from_chat=turn.origin is Origin.CHAT)
    if event.name == "StopFailure":
        return plan_failure(event, turn)
    return plan_stop(event, turn)._replace(transcript_lags=not turn.caught_up)


def dialog_mark(session: str) -> str:
    """Claimed while a permission request's card makes Claude Code's own word of its dialog needless."""
    return f"dialog-{digest(session)}"


def plan_notification(event: HookEvent) -> Plan:
    kind, message = event.field("notification_type"), mask(event.field("message")[: 3 * MAX_BODY_BYTES])
    if kind not in WAITING_NOTIFICATIONS:
        return Plan(f"{kind or 'this notification'} does not wait for the user")
    if kind == "permission_prompt" and age(MARKS / dialog_mark(event.session)) < DIALOG_NOTIFICATION_SECONDS:
        return Plan("the permission request has its own card")
    blocks = [plain(message or kind), note(say(event.settings.lang, "use_terminal"))]
    notice = new_notice(event, "waits", "orange", message, blocks)
    return Plan(f"{kind} waits for the user", notice, Topic.DIALOG, digest(event.fields))


def request_heading(event: HookEvent, subject: Block) -> Notice:
    """A request's notice, with only the blocks that stand above the request itself."""
    name, headline = event.field("tool_name"), request_headline(event.fields)
    asked = subject.text.lstrip("# ")
    if headline == "permission":
        asked = f"{short_line(name, 100)}: {subject.text}"
    notice = new_notice(event, headline, TOOLS.get(name, OTHER_TOOL).colour, asked, request_context(event))
    return notice._replace(cut_note=say(notice.lang, "cut_terminal"))


def permission_notice(event: HookEvent, grants: list[Block], closing: str) -> Notice:
    """One card for a request, cut if need be. Nothing is approved on it."""
    lang = event.settings.lang
    # More than can fit is masked, so that the cut splits no secret.
    request = MaskedRequest(with_short_paths(event), lang, grants, search_length(event.fields, 3 * MAX_BODY_BYTES))
    blocks = [part for block in request.masked for part in folded_plan(block, lang)]
    if request.is_cut:
        blocks[0] = blocks[0]._replace(text=blocks[0].text + " ", limit=min(len(blocks[0].text), MAX_BODY_BYTES))
    blocks.append(note(closing))
    if request.has_secrets:
        blocks.append(note(say(lang, "masked")))
    heading = request_heading(event, blocks[0])
    return heading._replace(blocks=[*heading.blocks, *blocks])


def plan_request(event: HookEvent) -> Plan:
    """For a request that no hook waits on."""
    lang = event.settings.lang
    if event.session_kind is not SessionKind.HEADLESS:
        notice = permission_notice(event, [], say(lang, "use_terminal"))
        return Plan("permission is needed", notice, Topic.DIALOG, digest(event.fields))
    why = "headless_over" if event.settings["PERMISSION_HEADLESS_WAIT"] or event.from_chat else "headless"
    notice = permission_notice(event, [], say(lang, why))
    return Plan("claude -p asked for permission", notice, Topic.DIALOG, digest(event.client), DAY)


def plan_event(event: HookEvent) -> Plan:
    if event.name in ("Stop", "StopFailure"):
        plan = plan_turn(event)
    elif event.name == "Notification":
        plan = plan_notification(event)
    elif event.name == "PermissionRequest":
        plan = plan_request(event)
    else:
        return Plan(f"no card is sent for {event.name or 'an event without a name'}")
    # What still waits for the user gets its card when the mute ends.
    still_waits = plan.topic is not Topic.REPORT and event.session_kind is not SessionKind.HEADLESS
    if plan.notice and muted_until() and not (plan.notice.awaited or still_waits):
        return Plan("muted")
    return plan


def answer_index(notice: Notice) -> int:
    """Where Claude's own answer stands among the blocks, or -1."""
    return max((index for index, block in enumerate(notice.blocks) if block.kind is BlockKind.MARKDOWN), default=-1)


def with_summary(notice: Notice, event: HookEvent) -> Notice:
    """The notice with a summary on show and the full answer folded, or as it is if the LLM fails."""
    index = answer_index(notice)
    answer = notice.blocks[index]
    try:
        summary = mask(summarise(event.settings.llm, answer.text))
    except Problem as problem:
        log(f"no summary: {problem}", event)
        return notice
    blocks = list(notice.blocks)
    blocks[index : index + 1] = [
        answer._replace(text=summary, label=say(notice.lang, "summary")),
        answer._replace(label=say(notice.lang, "full_answer"), folded=True),
    ]
    return notice._replace(blocks=blocks)


def watch_for(event: HookEvent) -> Watch:
    if event.name == "PermissionRequest":
        return RequestWatch(event)
    if event.field("notification_type") in WAITING_DIALOGS:
        return DialogWatch(event)
    return Watch(event.transcript, event.fired)


class PendingCard:
    """A card that is on disk, and waits until it is due."""

    def __init__(self, event: HookEvent, plan: Plan, entry: OutboxEntry, delay: float | None = None) -> None:
        assert plan.notice
        self.event, self.plan, self.entry = event._replace(from_chat=plan.notice.awaited), plan, entry
        self.watch = watch_for(event)
        self.desk = Desk(self.event, delay)
        self._longest = Deadline(event.fired + STILL_WORKING_SECONDS)
        self._quiet = Deadline(0)
        if event.is_attended and event.field("agent_id"):  # its dialog has only just appeared: give it a moment
            self._quiet = Deadline(time.time() + DIALOG_GRACE_SECONDS)
        if not self.event.from_chat and event.session_kind is not SessionKind.HEADLESS:
            entry.watch = self.watch
        entry.notice = plan.notice._replace(key=entry.notice.key)
        self.is_held = self._holds()
        self._store()

    @classmethod
    def resume(cls, entry: OutboxEntry, record: Json, candidates: list[Settings]) -> PendingCard:
        """One that another process was holding. Raises LookupError if its record is damaged."""
        hold = mapping(record["hold"])
        own = [settings for settings in candidates if project_digest(settings) == entry.project]
        pid, kind = int(number(hold["pid"])), SessionKind[string(hold["kind"])]
        event = HookEvent(mapping(hold["event"]), (own or candidates)[0], entry.fired, pid=pid, session_kind=kind)
        wants_summary = bool(hold["wants_summary"] and own and own[0].llm.mode != "none")
        plan = Plan("it was held", entry.notice, Topic[string(hold["topic"])], wants_summary=wants_summary)
        entry.is_backlog = False
        card = cls(event, plan, entry, number(record["due"]) - entry.fired)
        if isinstance(card.watch, DialogWatch):
            card.watch.has_seen_dialog = True
        return card

    def _hold_record(self) -> Json:
        """All that `resume` needs, and nothing that could hold a secret."""
        event = self.event
        names = ("hook_event_name", "session_id", "transcript_path", "prompt_id", "agent_id", "notification_type")
        fields: Json = {name: event.field(name) for name in names}
        fields["background_tasks"] = [{"type": task.get("type")} for task in running_tasks(event)]
        plan = {"topic": self.plan.topic.name, "wants_summary": self.plan.wants_summary}
        return {"event": fields, "pid": event.pid, "kind": event.session_kind.name, **plan}

    def _store(self) -> None:
        if not self.is_held:
            self.entry.store()
            return
        # Which newer card of the session takes its place: none for a question, its own turn's for an awaited answer.
        replaced_by = None
        if self.plan.topic in (Topic.REPORT, Topic.FAILURE):
            replaced_by = self.event.field("prompt_id") if self.event.from_chat else "any"
        due = self.event.fired + self.desk.delay
        self.entry.store(held=True, replaced_by=replaced_by, due=due, hold=self._hold_record())

    def _is_still_working(self) -> bool:
        """A Stop is no end while another hook can send Claude back to work, or a teammate is about to wake it."""
        event = self.event
        if self.plan.topic is not Topic.REPORT or not self._longest.left() or event.client.has_died():
            return False
        if event.from_chat and self.watch.has_next_turn:
            return False
        if running_tasks(event) and (event.from_chat or not event.is_attended):  # they keep such a session busy
            return False
        record = event.client.record()
        is_working = record.get("status") == "busy" or record.get("waitingFor") == "permission prompt"
        if is_working and running_tasks(event, "teammate"):
            self._quiet = Deadline(time.time() + TEAMMATE_SECONDS)
        return is_working

    def _holds(self) -> bool:
        return self._is_still_working() or bool(self._quiet.left()) or self.desk.holds_card()

    def _reason_to_drop(self) -> str:
        if self.watch.answered() and self.entry.watch:
            return "it was answered while it was held"
        if self.entry.file and self.entry.file.was_withdrawn():
            return "the user left, or a newer card took its place"
        if self.plan.topic is Topic.REPORT and muted_until() and not self.event.from_chat:
            return "muted"
        return ""

    def hold(self) -> bool:
        """Wait until the card is due. False if it is no longer wanted."""
        pause = 0.02  # a session that has really stopped says so within moments
        while self.is_held:
            time.sleep(pause)
            pause = min(pause * 1.2, POLL_SECONDS)
            self.is_held = self._holds()
            if why := self._reason_to_drop():
                if self.event.name == "PermissionRequest":
                    remove(MARKS / dialog_mark(self.event.session))
                self.entry.finish(Delivery(Outcome.WITHDRAWN))
                log(f"no card: {why}", self.event)
                return False
            if not self.is_held:
                self._store()
        if self.plan.wants_summary:
            self.entry.notice = with_summary(self.entry.notice, self.event)
        self.entry.due = time.monotonic()
        return True


def bare_notice(event: HookEvent) -> Notice:
    """All that can be said of an event without reading what it is about."""
    lang, project = event.settings.lang, project_name(event.settings.project)
    return Notice(lang, "grey", say(lang, "bare", event.session), project, "", [], as_text=True, session=event.session)


def caught_up_plan(event: HookEvent, entry: OutboxEntry, on_stored: Callable[[], None]) -> Plan:
    """The event holds only the last text block. The blocks and thinking before it are worth a moment."""
    patience = Deadline(event.fired + CATCH_UP_SECONDS)
    while True:
        try:
            plan = plan_event(event)
        except Exception as error:  # silence would say that nothing needs the user
            plan = Plan(f"a bare one, after {error!r}", bare_notice(event), Topic.DIALOG, digest(event.fields))
        if plan.notice and not entry.file:  # what is owed is on disk before anything else happens
            entry.notice, entry.file = plan.notice._replace(key=entry.notice.key), new_outbox_file(event.session)
            entry.store()
        on_stored()
        if not (plan.transcript_lags and event.is_attended and patience.left()):
            return plan
        time.sleep(0.02)


def prepare_card(event: HookEvent, on_stored: Callable[[], None] = lambda: None) -> PendingCard | None:
    """The card that an event calls for, if any. After `on_stored`, this process can die without losing it."""
    if event.name == "SessionEnd" and event.field("reason") in LEAVING_REASONS:
        withdraw_held_cards(event.session, lambda record: True)
    if not event.settings.destination:
        log("; ".join(["no card: Feishu is not set up (run setup)", *event.settings.problems[:1]]), event)
        return None
    if event.name == "PermissionRequest":
        claim_once(dialog_mark(event.session))
    entry = OutboxEntry(Notice("", "", "", "", "", []), event.settings.destination)
    entry.fired, entry.project = event.fired, project_digest(event.settings)
    plan = caught_up_plan(event, entry, on_stored)
    if plan.notice and not claim_once(f"seen-{plan.identity}", plan.same_within, event.fired):
        plan = Plan("it already has one")
    if not plan.notice:
        if entry.file:
            entry.file.discard()
        log(f"no card: {plan.reason}", event)
        return None
    if plan.topic is not Topic.DIALOG:
        withdraw_held_cards(
            event.session, lambda record: record.get("replaced_by") in ("any", event.field("prompt_id"))
        )
    log(f"card: {plan.reason}", event)
    return PendingCard(event, plan, entry)


# --- 18. Worker -------------------------------------------------------------------------------------------------------

INSTALLED_BY_PIP = Path(sys.argv[0]).stem == "claude-notify"


def work(envelope: Json) -> None:
    """All that an event calls for, where no server can take it."""
    event = parse_event(envelope)
    if event.name == "StopFailure":
        import signal

        # Its hook ignores SIGTERM, and we inherit that. Only the one from Claude Code's exit should be ignored.
        signal.signal(signal.SIGTERM, lambda *_: time.time() > event.fired + 2 and sys.exit())
    if event.settings.app and (host := server_host()):
        event = event._replace(remarks=(say(event.settings.lang, "bot_elsewhere", host),))
    outbox = Outbox()
    if (card := prepare_card(event)) and card.hold():
        outbox.add(card.entry)
    prune_state()
    with contextlib.ExitStack() as on_exit:
        with contextlib.suppress(OSError):
            name = digest([fingerprint(destination) for destination in event.settings.destinations])
            # Only one worker at a time sends what others left, so that it goes in order.
            if lock(on_exit.enter_context(open_private(STATE / f"flush-{name}.lock", "ab")), wait=False):
                outbox.adopt([event.settings])
        for sender in outbox.senders():
            if thread := sender.thread:
                thread.join()


def our_command(*arguments: str) -> str:
    if INSTALLED_BY_PIP:
        return command_to_paste("claude-notify", *arguments)
    return python_to_paste(SCRIPT, *arguments)


def tell_alert(envelope: Json) -> None:
    """Claude Code shows a Stop hook's systemMessage, but not under `claude -p`."""
    event = parse_event(envelope)
    if event.name != "Stop" or event.session_kind is SessionKind.HEADLESS:
        return
    alert = read_state(Path(ALERT_FILE))
    with contextlib.suppress(OSError):
        os.unlink(ALERT_FILE)  # of several sessions, only one gets past this
        if text := alert.get("text"):
            fault = alert.get("fault", "cannot send cards")
            message = f"claude-notify {fault}. {text}. To check: {our_command('doctor')}"
            write_line(json.dumps({"systemMessage": message}).encode())


# --- 19. Set-up -------------------------------------------------------------------------------------------------------

CLAUDE_SETTINGS = Path(CLAUDE_DIR, "settings.json")
PLUGIN = Path(CLAUDE_DIR, "skills", PLUGIN_NAME)
PLUGIN_HOOKS = PLUGIN / "hooks" / "hooks.json"
LAUNCHER = Path(os.path.expanduser("~/.local/bin/claude-notify"))
LAUNCHER_HEAD = b"#!/bin/sh\n# Written by claude-notify's install command.\n"
RUN_KEY = r"Software\Microsoft\Windows\CurrentVersion\Run"
NEEDS_SERVER = "callback_server.py beside this script"
# Event: what to register besides the command. Claude Code ends a hook after 600 s unless told otherwise.
EVENTS: dict[str, Json] = {
    "Stop": {},
    "StopFailure": {},
    "Notification": {},
    "PermissionRequest": {"timeout": DAY},
    "SessionEnd": {},
}
DEMO_TURN = {
    "zh": (
        "修复上传重试",
        "重试循环吞掉了超时异常，所以失败的上传看起来是成功的。",
        "已修复 `upload.py` 的重试逻辑，42 个测试全部通过。\n\n要不要我顺便更新文档？",
    ),
    "en": (
        "Fix upload retries",
        "The retry loop swallows timeouts, so a failed upload looks like a success.",
        "I fixed the retry loop in `upload.py`, and all 42 tests pass.\n\nShould I update the docs too?",
    ),
}


def can_have_server() -> bool:
    return os.path.isfile(SERVER_SCRIPT)


class Companion(Protocol):
    """What the commands use of callback_server.py."""

    def client_lacks_plugins(self) -> bool: ...

    def write_plugin(self, hooks: dict[str, Json]) -> bool: ...

    def write_launcher(self) -> None: ...

    def enable_autostart(self) -> str: ...

    def connect_app(self, options: Json) -> None: ...

    def list_sessions(self, settings: Settings) -> str: ...

    def with_buttons(self, event: HookEvent, notice: Notice) -> Notice: ...

    def checks(self, settings: Settings) -> dict[str, Callable[[], str]]: ...


def companion() -> Companion:
    """The one place where this file reaches callback_server.py. Raises Problem."""
    if not can_have_server():
        raise Problem(f"this needs {NEEDS_SERVER}")
    sys.modules.setdefault("claude_notify", sys.modules[__name__])  # or it would load a second copy of this file
    sys.path.insert(0, os.path.dirname(SCRIPT))
    try:
        import callback_server
    except Exception as error:
        raise Problem(f"{SERVER_SCRIPT} is damaged ({error!r}): install it again") from None
    return callback_server


def ask_server(order: Json, connection: _socket.socket | None = None) -> Json:
    """The server's answer to an order, once it has hung up. {} if none is running."""
    if not (connection := connection or connect_to_server()):
        return {}
    answer = b""
    with contextlib.suppress(OSError), contextlib.closing(connection):
        connection.settimeout(START_SECONDS)
        connection.sendall(json.dumps({"protocol": PROTOCOL, **order}).encode() + b"\n")
        while data := connection.recv(1 << 16):
            answer += data
    return parse_object(answer)


def lasting_python() -> str:
    """A virtualenv belongs to some project and may go with it."""
    if sys.prefix != sys.base_prefix:
        return os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    return sys.executable


def shell_command(*arguments: str, script: str = SCRIPT) -> str:
    """If this Python goes, the one on PATH takes over. Exit code 1 is shown in Claude Code; 2 would make it go on."""
    import shlex

    attempts = [shlex.join([*python_command(script, python), *arguments]) for python in (lasting_python(), "python3")]
    return " || ".join([*attempts, "exit 1"])


def hook_entry(event: str) -> Json:
    if sys.platform == "win32":  # which may have no POSIX shell
        program, *arguments = python_command(SCRIPT, lasting_python())
        return {"type": "command", "command": program, "args": arguments, **EVENTS[event]}
    command = shell_command()
    if event == "StopFailure":  # `claude -p` signals this hook as it exits, often before Python has even started
        command = f"trap '' TERM; {command}"
    return {"type": "command", "command": command, **EVENTS[event]}


def is_our_hook(entry: object) -> bool:
    """By what it runs: others' notifiers may well be called claude_notify.py too."""
    command = f"{mapping(entry).get('command')} {mapping(entry).get('args')}".replace("\\", "/")
    ours = ('SourceFileLoader("claude-notify"', "claude-notify/claude_notify.py", SCRIPT.replace("\\", "/"))
    return any(sign in command for sign in ours)


def our_hooks(settings: Json, event: str) -> list[Json]:
    groups = mappings(mapping(settings.get("hooks")).get(event))
    return [entry for group in groups for entry in mappings(group.get("hooks")) if is_our_hook(entry)]


def without_our_hooks(groups: list[Any]) -> list[Any]:
    kept = []
    for group in groups:
        if not any(map(is_our_hook, mappings(mapping(group).get("hooks")))):
            kept.append(group)
        elif others := [entry for entry in group["hooks"] if not is_our_hook(entry)]:
            kept.append({**group, "hooks": others})
    return kept


def with_our_hooks(settings: Json, wanted: dict[str, Json]) -> Json:
    """Claude Code's settings with exactly the `wanted` hooks of ours, and all else as it was."""
    hooks = settings.get("hooks", {})
    if not isinstance(hooks, dict) or not all(isinstance(hooks.get(event, []), list) for event in wanted):
        raise Problem(f'{CLAUDE_SETTINGS}: "hooks" must map each event to a list')
    hooks = dict(hooks)
    for event in dict.fromkeys([*hooks, *wanted]):
        entries = [entry for name, entry in wanted.items() if name == event]
        if our_hooks(settings, event) == entries:
            continue
        hooks[event] = [*without_our_hooks(hooks.get(event, [])), *({"hooks": [entry]} for entry in entries)]
        if not hooks[event]:
            del hooks[event]
    if hooks == settings.get("hooks", {}):
        return settings
    return {key: value for key, value in {**settings, "hooks": hooks}.items() if hooks or key != "hooks"}


def rewrite(path: Path, content: bytes, mode: int | None = None) -> None:
    """Replace a user's file, keeping a backup, its mode, and a symbolic link to it."""
    if path.exists():
        write_atomically(path.with_name(f"{path.name}.claude-notify.bak"), path.read_bytes(), 0o600)
        mode = mode or path.stat().st_mode & 0o7777
    write_atomically(Path(os.path.realpath(path)), content, mode or 0o600)


def change_claude_settings(change: Callable[[Json], Json]) -> bool:
    """Whether settings.json had to change."""
    try:
        before = read_json_object(CLAUDE_SETTINGS)
        after = change(before)
    except Problem as problem:
        raise Problem(f"{problem}. It was left untouched; mend it and try again.") from None
    if after != before:
        text = json.dumps(after, ensure_ascii=False, indent=2) + "\n"
        rewrite(CLAUDE_SETTINGS, text.encode("utf-8", "backslashreplace"))
    return after != before


def register(wanted: dict[str, Json]) -> bool:
    return change_claude_settings(lambda settings: with_our_hooks(settings, wanted))


def checked_webhook(url: str) -> str:
    try:
        return parse_url(url.strip())
    except ValueError as error:
        raise Problem(f"That is not a webhook: {error}.") from None


def remove_plugin() -> bool:
    """Whether there was one of ours."""
    import shutil

    if read_state(PLUGIN / ".claude-plugin" / "plugin.json").get("name") != PLUGIN_NAME:
        return False
    if PLUGIN.is_symlink():
        PLUGIN.unlink()
    else:
        shutil.rmtree(PLUGIN)
    return True


def install_hooks(in_settings: bool) -> None:
    hooks = {event: hook_entry(event) for event in EVENTS}
    try:
        commands = companion()
    except Problem as problem:
        register(hooks)
        remove_plugin()
        print(f"Hooks are in {CLAUDE_SETTINGS}. Cards will have no buttons: {problem}.")
        return
    in_settings = in_settings or commands.client_lacks_plugins()
    has_changed = register(hooks if in_settings else {})  # first, since it may refuse
    has_changed = commands.write_plugin({} if in_settings else hooks) or has_changed
    print(f"The plugin is in {PLUGIN}" + (f", and the hooks are in {CLAUDE_SETTINGS}." if in_settings else "."))
    if has_changed:
        print("In each open Claude Code session, run /reload-plugins, or restart it.")
    commands.write_launcher()


def autostart_name() -> str:
    return "claude-notify" if is_default_profile() else f"claude-notify-{digest(CLAUDE_DIR)[:8]}"


def autostart_files() -> list[Path]:
    """The service manager's file, then any link that enables it."""
    if sys.platform == "darwin":
        return [Path.home() / "Library" / "LaunchAgents" / f"{autostart_name()}.plist"]
    units = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd", "user")
    return [folder / f"{autostart_name()}.service" for folder in (units, units / "default.target.wants")]


def has_autostart() -> bool:
    if sys.platform == "win32":
        import winreg

        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_CURRENT_USER, RUN_KEY) as key:
            return bool(winreg.QueryValueEx(key, autostart_name()))
    return all(path.exists() for path in autostart_files())


def disable_autostart() -> None:
    if has_autostart():
        print("The bot no longer starts at login.")
    if sys.platform == "win32":
        import winreg

        with contextlib.suppress(FileNotFoundError), winreg.CreateKey(winreg.HKEY_CURRENT_USER, RUN_KEY) as key:
            winreg.DeleteValue(key, autostart_name())
    for path in autostart_files():
        path.unlink(missing_ok=True)


def install(settings: bool, autostart: bool | None, **connection: Any) -> int:
    import compileall

    if connection["webhook"] is not None:
        checked_webhook(connection["webhook"])
    print(f"claude-notify {__version__}")
    install_hooks(settings)
    for script in [Path(SCRIPT), Path(SERVER_SCRIPT), *Path(SCRIPT).parent.glob("claude_notify_bot/**/*.py")]:
        compileall.compile_file(script, quiet=2)  # only a head start for the first hook
    if autostart is False:
        disable_autostart()
    elif autostart:
        print(f"The bot starts at login, through {companion().enable_autostart()}.")
    elif has_autostart():
        with contextlib.suppress(Problem):  # a container may share this home
            companion().enable_autostart()  # again, since its command names this Python
    is_connected = Settings(HOME).destination
    if any(connection.values()) or (not is_connected and has_keyboard()):
        return setup(**connection)
    if not is_connected:
        print(f"Next, connect Feishu: {our_command('setup')}, with --app or --webhook URL")
    return 0


def is_our_launcher() -> bool:
    try:
        return LAUNCHER.read_bytes().startswith(LAUNCHER_HEAD)
    except OSError:
        return False


def uninstall() -> int:
    """Without callback_server.py, which may be what is broken."""
    if remove_plugin():
        print(f"The plugin was removed from {PLUGIN}.")
    if is_our_launcher():
        LAUNCHER.unlink()
    disable_autostart()
    ask_server({"do": "stop"})  # it would go on taking replies
    if register({}):
        print(f"Hooks were removed from {CLAUDE_SETTINGS}.")
    print("Nothing of ours is registered now. Open sessions need /reload-plugins, or a restart.")
    return 0


def shell_quoted(value: str) -> str:
    if re.fullmatch(r"[\w:/.+=-]*", value):
        return value
    return '"' + re.sub(r'(["\\$])', r"\\\1", value) + '"'


def save_variables(path: Path, variables: dict[str, str]) -> None:
    before = read_settings_file(path)
    lines = {name: f"{name}={shell_quoted(value)}" for name, value in variables.items()}
    text = re.sub(ENV_LINE, lambda line: lines.get(line["name"], line[0]), before)
    missing = [line for name, line in lines.items() if name not in parse_env(text)[0]]
    text = "\n".join(filter(None, [text.rstrip("\n"), *missing])) + "\n"
    if text != before:
        rewrite(path, text.encode("utf-8", "surrogateescape"), 0o600)


def welcome_notice(settings: Settings) -> Notice:
    lang, after = settings.lang, settings["STOP_NOTIFY_AFTER"]
    if settings.llm.mode == "compress_all":
        after = 0
    turns = {0: "when_always", float("inf"): "when_never"}.get(after, "when_long")
    lines = [say(lang, "when"), say(lang, turns, after)]
    if settings["NOTIFY_DELAY"]:
        lines.append(say(lang, "when_held", settings["NOTIFY_DELAY"]))
    return Notice(lang, "green", say(lang, "connected"), host_name(), "", [plain("\n".join(lines))])


def deliver_now(notice: Notice, destination: Destination) -> Delivery:
    """For someone who is watching, and wants to hear of a failure at once."""
    notice = notice._replace(key=os.urandom(12).hex())
    for _ in range(4):
        if (result := send(notice, destination, Attempt())).outcome is not Outcome.BUSY:
            break
        time.sleep(FIRST_RETRY_SECONDS)
    if result.outcome is not Outcome.SENT:
        raise Problem(f"The card was not delivered through {destination}. {result.detail}")
    note_health(destination, result)
    return result


def setup_webhook(webhook: str | None, secret: str | None) -> None:
    path, variables = HOME / ".env", {}
    if webhook is not None:
        variables["FEISHU_WEBHOOK_URL"] = checked_webhook(webhook)
    if secret is not None:
        variables["FEISHU_WEBHOOK_SECRET"] = secret.strip()
    save_variables(path, variables)
    print(f"Saved in {path}.")
    settings = Settings(HOME)
    if not (saved := [each for each in settings.destinations if each.source == str(path) and not each.app_id]):
        raise Problem(f"It holds no webhook yet: {our_command('setup', '--webhook', 'URL')}")
    if settings.destination and settings.destination.url != saved[0].url:
        print(f"Note: {settings.destination} comes before it. Remove its lines to use this webhook.")
    deliver_now(welcome_notice(settings), saved[0])
    print("Sent a test card. It says when cards will come.")


def ask_connection() -> Json:
    import getpass

    print("For a webhook: in a Feishu group, open Settings > Bots > Add Bot > Custom Bot, and copy its URL.")
    if can_have_server():
        print("An app is better: you approve and reply in the chat, from anywhere.")
        answer = input("Press Enter to create an app, or paste an App ID or a webhook URL (or type skip): ").strip()
    else:
        answer = input("Webhook URL (Enter to skip): ").strip() or "skip"
    if answer.lower() in ("", "y", "yes"):
        return {"app": True}
    if answer.lower() in ("skip", "n", "no"):
        return {}
    if re.fullmatch(r"cli_\S+", answer):
        return {"app_id": answer}
    if not answer.startswith("http"):
        print("That is neither an App ID alone (cli_...) nor a URL.")
        return ask_connection()
    return {"webhook": checked_webhook(answer), "secret": getpass.getpass("Signing secret (Enter if none): ") or None}


def setup_app(secret: str | None, options: Json) -> None:
    import getpass

    if not can_have_server():
        raise Problem(
            f"setup --app needs {NEEDS_SERVER}. For cards alone, "
            f"put FEISHU_APP_ID, FEISHU_APP_SECRET and FEISHU_OWNER_ID in {HOME / '.env'}"
        )
    if options.get("app_id") and not secret and has_keyboard():
        secret = getpass.getpass("App Secret: ")
    companion().connect_app({**options, "secret": secret})


def connect(webhook: str | None = None, secret: str | None = None, **app_options: Any) -> bool:
    """False if the user chose to skip it."""
    wants_app = any(app_options.values()) or (secret and webhook is None and Settings(HOME).app)
    if wants_app and webhook is not None:
        raise Problem("Choose one: --app or --webhook.")
    if wants_app:
        setup_app(secret, app_options)
    elif webhook is not None or secret is not None:
        setup_webhook(webhook, secret)
    elif not has_keyboard():
        raise Problem(f"Say what to connect: {our_command('setup', '--app')}, or --webhook URL")
    elif connection := ask_connection():
        return connect(**connection)
    else:
        print(f"Skipped. Later: {our_command('setup')}")
        return False
    return True


def offer_thinking() -> None:
    if not has_keyboard() or "showThinkingSummaries" in read_state(CLAUDE_SETTINGS):
        return
    print("Cards can show Claude's thinking if Claude Code asks for it. The terminal then shows it too.")
    if input(f"Set showThinkingSummaries in {CLAUDE_SETTINGS}? [y/N] ").strip().lower() in ("y", "yes"):
        change_claude_settings(lambda settings: {**settings, "showThinkingSummaries": True})


def registered_hooks(event: str) -> list[Json]:
    return [*our_hooks(read_state(PLUGIN_HOOKS), event), *our_hooks(read_state(CLAUDE_SETTINGS), event)]


def probe_hook(entry: Json) -> None:
    """Run a registered command as Claude Code would."""
    import subprocess

    command: Any = string(entry.get("command"))
    if "args" in entry:
        command = [command, *entry["args"]]
    try:
        done = subprocess.run(command, shell="args" not in entry, input=PROBE, capture_output=True, timeout=30)
    except subprocess.TimeoutExpired:
        raise Problem(f"the hooks' command hangs. Run: {our_command('install')}") from None
    if b"claude-notify" not in done.stdout:
        why = done.stderr.decode("utf-8", "replace").strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise Problem(f"the hooks' command does not run ({why}). Run: {our_command('install')}")


def probe_hooks() -> None:
    entries = [entry for event in EVENTS for entry in registered_hooks(event)]
    for entry in {str(entry.get("command")): entry for entry in entries}.values():
        probe_hook(entry)


def setup(**connection: Any) -> int:
    if not registered_hooks("Stop"):
        print(f"Note: no card comes from Claude Code until the hooks are registered: {our_command('install')}")
    probe_hooks()  # or the test card would vouch for hooks that send none
    try:
        is_connected = connect(**connection)
    except KeyboardInterrupt:
        print(f"\nInterrupted. To go on: {our_command('setup')}")
        raise
    if is_connected:
        offer_thinking()
    return 0


def card_lines(element: Json) -> Iterator[str]:
    if element["tag"] == "collapsible_panel":
        yield f"▸ {element['header']['title']['content']}: {element['elements'][0]['content']}"
    elif element["tag"] != "hr":
        yield from element.get("text", element)["content"].replace("**", "").split("\n")
    yield ""


def demo() -> int:
    settings = Settings(Path.cwd())
    title, thinking, answer = DEMO_TURN[settings.lang]
    event = HookEvent({"hook_event_name": "Stop"}, settings, time.time())
    turn = Turn(answer, thinking, answer, event.fired - 154, event.fired, "", True, Origin.PERSON, [], [])
    plan = plan_stop(event, turn)
    assert plan.notice
    notice = plan.notice._replace(where=f"{plan.notice.where} · {title}")
    if plan.wants_summary:
        notice = with_summary(notice, event)
    if not settings.destination:
        card = render(notice._replace(as_text=False))["card"]
        lines = [line for element in card["body"]["elements"] for line in card_lines(element)]
        print(f"┌ {notice.title}", *(f"│ {line}" for line in [notice.asked, "", *lines[:-1]]), "└", sep="\n")
        print(f"To get this card in Feishu: {our_command('install')}")
    else:
        deliver_now(notice._replace(footer=say(notice.lang, "sample")), settings.destination)
        print("Sent the sample card to Feishu.")
    return 0


def mute(length: str) -> int:
    try:
        print(f"Muted for {duration(start_mute(length))}. To end that: {our_command('unmute')}")
    except ValueError:
        raise Problem(f"Cannot mute for {length!r}: give a time with its unit, such as 30m, 2h or 1d.") from None
    return 0


def unmute() -> int:
    MUTE_FILE.unlink(missing_ok=True)
    ask_server({"do": "wake"})
    print("Cards are on.")
    return 0


def status() -> int:
    print(companion().list_sessions(Settings(current_project())))
    return 0


def dry_run() -> None:
    event = parse_event(new_envelope(read_event(), time.time(), claude_arguments()))
    event = event._replace(takes_replies=bool(event.settings.app) and can_have_server())
    plan = plan_event(event)
    remarks = [f"{'card' if plan.notice else 'no card'}: {plan.reason}", *event.settings.problems]
    if plan.wants_summary:
        remarks.append("a real run would ask the LLM for a summary")
    print(*remarks, sep="\n", file=sys.stderr)
    if notice := plan.notice:
        if can_have_server():
            notice = companion().with_buttons(event, notice)
        write_line(encode(signed(render(notice), event.settings.destination)))


# --- 20. Doctor -------------------------------------------------------------------------------------------------------

MANAGED_FOLDERS = ("/etc/claude-code", "/Library/Application Support/ClaudeCode", r"C:\Program Files\ClaudeCode")


def claude_settings_files(project: Path) -> list[Path]:
    """Weakest first."""
    files = [CLAUDE_SETTINGS, project / ".claude" / "settings.json", project / ".claude" / "settings.local.json"]
    for folder in map(Path, MANAGED_FOLDERS):
        files += [folder / "managed-settings.json", *sorted(folder.glob("managed-settings.d/*.json"))]
    return files


def claude_setting(project: Path, name: str, key: str = "") -> tuple[object, Path | None]:
    """The value that counts in a project, and the file that sets it. `key` picks one out of an object."""
    for path in reversed(claude_settings_files(project)):
        value = read_state(path).get(name) if path.is_file() else None
        if key:
            value = mapping(value).get(key)
        if value is not None:
            return value, path
    return None, None


def check_hooks(project: Path) -> str:
    read_json_object(CLAUDE_SETTINGS)
    if missing := [event for event in EVENTS if not registered_hooks(event)]:
        raise Problem(
            f"not registered for {', '.join(missing)}. If they once were, something has rewritten {CLAUDE_SETTINGS}, "
            f"as provider switchers do; a plugin survives that. Run: {our_command('install')}"
        )
    for name in ("disableAllHooks", "allowManagedHooksOnly"):
        is_on, path = claude_setting(project, name)
        if is_on:
            raise Problem(f"{name} is set in {path}, so Claude Code runs none of them")
    is_enabled, path = claude_setting(project, "enabledPlugins", f"{PLUGIN_NAME}@skills-dir")
    if is_enabled is False and not our_hooks(read_state(CLAUDE_SETTINGS), "Stop"):
        raise Problem(f"the plugin {PLUGIN_NAME} is disabled in {path}")
    probe_hooks()
    places = [str(path) for path in (PLUGIN_HOOKS, CLAUDE_SETTINGS) if our_hooks(read_state(path), "Stop")]
    return f"registered in {' and '.join(places)}, and their command runs"


def check_settings(settings: Settings) -> str:
    if settings.problems:
        raise Problem("\n       ".join(settings.problems))
    return f"no bad values for {settings.project}"


def check_state() -> str:
    with open_private(STATE / "probe", "wb") as file:
        file.write(b"probe")
    remove(STATE / "probe")
    return f"{HOME} is writable"


def check_network(network: NetworkSettings) -> str:
    warning = proxy_warning(network)
    if warning and network.https_proxy:
        raise Problem(warning)
    if network.https_proxy:
        return "through HTTPS_PROXY"
    return warning or "no proxy is named"


def check_feishu(settings: Settings) -> str:
    if not settings.destination:
        raise Problem(f"neither an app nor a webhook is set up. Run: {our_command('setup')}")
    deliver_now(welcome_notice(settings), settings.destination)
    return f"sent a test card through {settings.destination}"


def check_llm(llm: Llm) -> str:
    if llm.mode == "none":
        return "llm_mode is none"
    summarise(llm, DEMO_TURN[llm.lang][2])
    return f"llm_mode is {llm.mode}, and {llm.model} at {host_of(llm.url)} answers"


def check_thinking(project: Path) -> str:
    if claude_setting(project, "showThinkingSummaries")[0]:
        return "showThinkingSummaries is on"
    return (
        f'cards show none until "showThinkingSummaries": true is in {CLAUDE_SETTINGS}; the terminal then shows it too'
    )


def server_checks(settings: Settings) -> dict[str, Callable[[], str]]:
    if not can_have_server():
        return {"Buttons": lambda: f"none: they need {NEEDS_SERVER}"}
    try:
        return companion().checks(settings)
    except Problem as problem:
        why = problem

    def fail() -> str:
        raise why

    return {"Buttons": fail}


def doctor() -> int:
    settings = Settings(current_project())
    checks: dict[str, Callable[[], str]] = {
        "Hooks": lambda: check_hooks(settings.project),
        "Settings": lambda: check_settings(settings),
        "State": check_state,
        "Network": lambda: check_network(settings.network),
        "Feishu": lambda: check_feishu(settings),
        "LLM": lambda: check_llm(settings.llm),
        "Thinking": lambda: check_thinking(settings.project),
        **server_checks(settings),
    }
    print(f"claude-notify {__version__}, Python {sys.version.split()[0]}")
    exit_code = 0
    for name, check in checks.items():
        try:
            print(f"ok     {name}: {check()}", flush=True)
        except (Problem, OSError, ValueError) as problem:
            print(f"BROKEN {name}: {mask(str(problem))}", flush=True)
            exit_code = 1
    if until := muted_until():
        print(f"Muted for another {duration(until - time.time())}. To end that: {our_command('unmute')}")
    recent = [line.decode("utf-8", "replace") for line in lines_backwards(LOG_FILE, 1) if line][:10]
    print(f"\nLast decisions, from {LOG_FILE}:", *(recent[::-1] or ["none yet"]), sep="\n  ")
    return exit_code


# --- 21. Main ---------------------------------------------------------------------------------------------------------

COMMANDS: list[tuple[Callable[..., int], str]] = [
    (install, "add the plugin, with its hooks, to Claude Code"),
    (uninstall, "remove it, and stop the server"),
    (setup, "connect a Feishu app or webhook, and send a test card"),
    (demo, "send a sample card, or show it here if Feishu is not set up"),
    (doctor, "check each link of the chain (sends a test card) and show the last decisions"),
    (status, "list the open sessions, those that wait for you first"),
    (mute, "send nothing for a while"),
    (unmute, "end the mute"),
]


def argument_parser() -> ArgumentParser:
    import argparse

    parser = argparse.ArgumentParser(
        prog="claude-notify" if INSTALLED_BY_PIP else "claude_notify.py",
        description="Feishu/Lark cards for Claude Code. With no command, handles one hook event from stdin.",
    )
    parser.add_argument("--version", action="version", version=f"claude-notify {__version__}")
    parser.add_argument("--dry-run", action="store_true", help="print the message for the event on stdin; send nothing")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for function, summary in COMMANDS:
        command = commands.add_parser(function.__name__, help=summary, description=summary)
        command.set_defaults(run=function)
        if function in (install, setup):
            command.add_argument("--app", action="store_true", help="create an app from one link, or test yours")
            command.add_argument("--new", action="store_true", help="create another app though one is set up")
            command.add_argument("--app-id", metavar="ID", help="use an app that you made yourself")
            command.add_argument("--owner", metavar="OPEN_ID", help="your open_id in that app, if you know it")
            command.add_argument("--webhook", metavar="URL", help="the webhook of a group's custom bot")
            command.add_argument("--secret", help="that app's secret, or that bot's signing secret")
        if function is install:
            command.add_argument("--settings", action="store_true", help="keep the hooks in settings.json")
            command.add_argument("--autostart", action=argparse.BooleanOptionalAction, help="start the bot at login")
        if function is mute:
            command.add_argument("length", nargs="?", default=DEFAULT_MUTE, help="such as 30m, 2h (the default) or 1d")
    return parser


def run_command(arguments: list[str]) -> int:
    parser = argument_parser()
    try:
        options = vars(parser.parse_args(arguments))
        if options["dry_run"] and "run" in options:
            parser.error("--dry-run takes an event on stdin, not a command")
    except SystemExit as stop:
        return int(bool(stop.code))  # argparse exits 2, which from a hook would make Claude continue
    if options.pop("dry_run"):
        dry_run()
    elif run := options.pop("run", None):
        return int(run(**options))
    else:
        parser.print_help()
    return 0


def main() -> int:
    arguments = sys.argv[1:]
    if envelope := hand_off() if KEPT_ENVELOPE is None else KEPT_ENVELOPE:
        try:  # the error boundary of the hook and the worker: one line in the log, and exit 0
            if arguments:
                work(envelope)
            else:
                tell_alert(envelope)
        except Exception as error:
            log(f"no card: {describe_error(error)}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show Chinese still gets the rest. Windows would redirect it in a code page.
        sys.stdout.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="replace")
    try:
        return run_command(arguments)
    except (Problem, OSError) as problem:
        print(f"claude-notify: {problem}", file=sys.stderr)
        return int("--dry-run" not in arguments)
    except (KeyboardInterrupt, EOFError):
        return 130


if __name__ == "__main__":
    sys.exit(main())
