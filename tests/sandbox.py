"""A throw-away HOME and project, in which the product runs as Claude Code would run it."""

import contextlib
import json
import os
import re
import selectors
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

from stand_in import until
from transcripts import append, assistant, user

REPOSITORY = Path(__file__).resolve().parent.parent
SESSION = "5e5510aa-1111-4222-8333-444455556666"
INTERACTIVE = {"CLAUDE_CODE_ENTRYPOINT": "cli", "CLAUDE_CODE_SESSION_ATTENDED": "1"}
HEADLESS = {"CLAUDE_CODE_ENTRYPOINT": "sdk-cli", "CLAUDE_CODE_SESSION_ATTENDED": "0"}
MODULES = ["callback_server.py", "claude_notify.py"]
BOT = "claude_notify_bot"
# In place of waits that would only make the tests slow.
SHORT_TIMES = {
    "FIRST_RETRY_SECONDS": 0.1,
    "LONGEST_RETRY_SECONDS": 0.4,
    "BACKLOG_SECONDS": 0.01,
    "RECONNECT_SECONDS": 0.3,
    "TICK_SECONDS": 0.4,
    "AFTER_CLICK_SECONDS": 0.3,
    "SIGN_SECONDS": 0.3,
    "POLL_SECONDS": 0.1,
    "RECEIPT_SECONDS": 0.7,
    "STOP_PATIENCE_SECONDS": 2,
    "CATCH_UP_RETRY_SECONDS": 0.2,
    "CAPTION_SECONDS": 1.5,
    "HTTP_SECONDS": 2,
    "REGISTER_SECONDS": 2,
}


def set_constants(folder, constants):
    """Change numbers in a copy of the product."""
    found = set()
    for path in folder.rglob("*.py"):
        text = before = path.read_text(encoding="utf-8")
        for name, value in constants.items():
            text, count = re.subn(rf"(?m)^{name} = .*$", f"{name} = {value!r}", text)
            found.update([name] * count)
        if text != before:
            path.write_text(text, encoding="utf-8")
            for compiled in path.parent.glob(f"__pycache__/{path.stem}.*"):  # it may have the same second and size
                compiled.unlink()
    assert found == set(constants)


def copy_product(source, folder):
    for name in MODULES:
        shutil.copy(source / name, folder)
    shutil.copytree(source / BOT, folder / BOT, ignore=shutil.ignore_patterns("__pycache__"))


def command_line(pid):
    """It is empty for a moment while a program starts. Raises OSError for a process that runs none."""
    for _ in range(1000):
        if line := Path(f"/proc/{pid}/cmdline").read_bytes():
            break
        os.readlink(f"/proc/{pid}/exe")
        time.sleep(0.001)
    return os.fsdecode(line).replace("\0", " ")


def process_lines():
    """Each process's id and command line. The tests ask too often to start ps each time."""
    if sys.platform != "linux":
        return os.fsdecode(subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,args="])).splitlines()
    lines = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            lines.append(f"{pid} {command_line(pid)}")
    return lines


class Desk:
    """A process on a terminal of its own, standing in for an interactive Claude Code."""

    def __init__(self, box):
        self._box = box
        self._master, slave = os.openpty()
        self._device = os.ttyname(slave)
        # Opening it makes it the process's own terminal, which is what ps reports.
        self.process = box.start(["sh", "-c", 'trap "" HUP; exec sleep 600 <>"$0"', self._device], stdin=slave)
        os.close(slave)
        self.env = {**INTERACTIVE, "CLAUDE_PID": str(self.process.pid)}
        self.last_key(0)

    def last_key(self, ago):
        os.utime(self._device, (time.time() - ago, time.time()))

    def status(self, status, **fields):
        path = self._box.claude / "sessions" / f"{self.process.pid}.json"
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".new").write_text(json.dumps({"status": status, **fields}))
        path.with_suffix(".new").replace(path)

    def hang_up(self):
        os.open(self._device, os.O_RDONLY | os.O_NOCTTY)  # or another test's terminal could get its name at once
        os.close(self._master)


class Sandbox:
    def __init__(self, root, home="home"):
        self.root, self.home, self.project = root, root / home, root / "shop"
        self.claude = self.home / ".claude"
        self.folder = self.claude / "claude-notify"
        self.settings = self.claude / "settings.json"
        self.plugin = self.claude / "skills" / "feishu-notify"
        self.transcript = self.claude / "projects" / "shop" / f"{SESSION}.jsonl"
        for folder in (self.claude, self.project, root / "bin"):
            folder.mkdir(parents=True)
        (root / "bin" / "python3").symlink_to(os.path.realpath(sys.executable))
        self.env = {"HOME": str(self.home), "PATH": f"{root}/bin:/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
        self.env["SHELL"] = "/bin/sh"
        self._started, self._is_over = [], False
        self.at_exit = []  # called once its processes have been ended
        self.client_version("2.1.359")  # so that no real client is ever found

    def client_version(self, version):
        stub = self.root / "bin" / "claude"
        stub.write_text(f'#!/bin/sh\necho "{version} (Claude Code)"\n')
        stub.chmod(0o755)

    def use_client(self, program):
        (self.root / "bin" / "claude").unlink()
        (self.root / "bin" / "claude").symlink_to(program)

    def install_from(self, template):
        """A copy of another sandbox's installation, which is quicker than install.sh."""
        shutil.copytree(template.claude, self.claude, dirs_exist_ok=True)
        for path in (self.plugin / "hooks").iterdir():
            path.write_bytes(path.read_bytes().replace(bytes(template.root), bytes(self.root)))

    def reply_to(self, app, card, text="go", **fields):
        """The prompt that the stand-in `claude` gets for a reply, with how it was run."""
        count = len(self.runs)
        app.say(text, card, **fields)
        return until(lambda: self.runs[count:])[0]

    def tune(self, **constants):
        set_constants(self.folder, constants)

    def start(self, command, env=(), **options):
        if self._is_over:
            raise ValueError("the test is over")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {**pipes, "cwd": self.project, "env": {**self.env, **dict(env)}, "start_new_session": True, **options}
        self._started.append(subprocess.Popen([str(word) for word in command], **options))
        return self._started[-1]

    def run(self, command, env=(), stdin=b""):
        process = self.start(command, env)
        out, err = process.communicate(stdin if isinstance(stdin, bytes) else json.dumps(stdin).encode(), timeout=60)
        return subprocess.CompletedProcess(command, process.returncode, out.decode(errors="replace"), err.decode())

    def install(self, *arguments, env=(), check=True):
        done = self.run([REPOSITORY / "install.sh", *arguments], env)
        assert done.returncode == 0 or not check, done.stderr
        return done

    def cli(self, *arguments, **options):
        return self.run(["python3", self.folder / "claude_notify.py", *arguments], **options)

    def server(self, *arguments):
        return self.run(["python3", self.folder / "callback_server.py", *arguments])

    def configure(self, **variables):
        with (self.folder / ".env").open("a") as file:
            file.writelines(f"{name}={value}\n" for name, value in variables.items())

    def command(self, event="Stop"):
        files = [path for path in (self.plugin / "hooks/hooks.json", self.settings) if path.exists()]
        groups = [group for path in files for group in json.loads(path.read_bytes()).get("hooks", {}).get(event, [])]
        return ["sh", "-c", groups[0]["hooks"][0]["command"]]

    def event(self, name, **fields):
        common = {"session_id": SESSION, "transcript_path": str(self.transcript), "cwd": str(self.project)}
        return {**common, "hook_event_name": name, **fields}

    def turn(self, answer="Shall I go on?", seconds=5, before=()):
        """Write a turn to the transcript and return its Stop event."""
        prompt_id = str(uuid.uuid4())
        append(self.transcript, user("go", seconds, promptId=prompt_id), *before, assistant(answer))
        return self.event("Stop", prompt_id=prompt_id, last_assistant_message=answer)

    def request(self, tool="Bash", suggestions=(), **arguments):
        fields = {"tool_name": tool, "tool_input": arguments, "permission_suggestions": list(suggestions)}
        return self.event("PermissionRequest", **fields)

    def fire(self, event, env=(), wait=True):
        """Run the installed hook, which must succeed quietly. Returns its stdout."""
        done = self.run(self.command(), env, event)
        assert done.returncode == 0
        assert done.stderr == ""
        if wait:
            self.settle()
        return done.stdout

    def ask(self, event, env=()):
        """Start the installed PermissionRequest hook, without the shell that would hide its exit code."""
        process = self.start(["sh", "-c", "exec " + self.command("PermissionRequest")[2]], env)
        process.stdin.write(json.dumps(event).encode())
        process.stdin.close()
        return process

    def processes(self, word=""):
        """Ids of the live processes that run this sandbox's copy of the product."""
        lines = [line for line in process_lines() if f"{self.root}/" in line and word in line]
        ours = ("claude_notify.py", "callback_server.py", f"{self.root}/bin/claude")
        return [int(line.split()[0]) for line in lines if any(name in line for name in ours)]

    def status(self):
        """What the server says of itself, or {}."""
        with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError, ValueError):
            folder = os.open(self.folder / "state", os.O_RDONLY)
            try:  # its full path may be too long for a socket
                short_path = f"/proc/self/fd/{folder}" if sys.platform == "linux" else self.folder / "state"
                connection.connect(f"{short_path}/server.sock")
            finally:
                os.close(folder)
            connection.sendall(b'{"do": "status"}\n')
            return json.loads(connection.makefile("rb").readline())
        return {}

    def settle(self):
        """Until every event has been dealt with, and its card is sent, held, or waiting for a retry."""
        until(lambda: not self.processes("--worker") and not self.status().get("under_way"))

    def kill_server(self):
        pid = self.status()["pid"]
        os.kill(pid, signal.SIGKILL)
        return pid

    def reboot(self, app, login_has, more=""):
        """Until the bot is back, as at a login. The login shell has these variables, and none from /etc/profile."""
        self.kill()
        until(lambda: not any(link.open for link in app.links))
        lines = ["unset $(env | sed -n 's/=.*//p' | grep -iE '_proxy|^claude|^anthropic|^disable')"]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in login_has.items()]
        (self.home / ".profile").write_text("\n".join([*lines, more]) + "\n")
        assert self.server("--at-login").returncode == 0

    def requests_wait(self, count=1):
        until(lambda: self.status().get("waiting") == count and len(self.outbox) >= count)

    def files_holding(self, word):
        return [path.name for path in self.home.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]

    @property
    def has_bot(self):
        return bool(self.status().get("apps"))

    @property
    def log(self):
        path = self.folder / "claude-notify.log"
        return path.read_text(encoding="utf-8") if path.exists() else ""

    @property
    def outbox(self):
        return sorted((self.folder / "state" / "outbox").glob("*.json"))

    def card_on_disk(self, words):
        """The outbox's only file, once no bare card stands in for it any more."""

        def only_file():
            with contextlib.suppress(OSError, ValueError):
                (path,) = self.outbox
                return words.encode() in path.read_bytes() and path

        return until(only_file)

    @property
    def runs(self):
        """Each prompt that the stand-in `claude` got, with what it was started with."""
        path = self.home / "runs.jsonl"
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    def kill(self, word=""):
        while pids := self.processes(word):
            for pid in pids:  # all stand still first, so that none reacts to another's end
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def close_finished(self):
        for process in [process for process in self._started if process.returncode is not None]:
            self._started.remove(process)
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                stream.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._is_over = True
        self._end_processes()
        for finish in self.at_exit:
            finish()
        self._end_processes()  # one may have started just then
        self.close_finished()

    def _end_processes(self):
        for process in list(self._started):
            process.kill()
            process.wait()
        self.kill()


def decision(hook):
    """What a PermissionRequest hook told Claude Code, once it has left with exit code 0."""
    with selectors.DefaultSelector() as selector:
        selector.register(hook.stdout, selectors.EVENT_READ)
        assert selector.select(30), "the hook still waits"
    out = hook.stdout.read()
    assert hook.wait(30) == 0
    assert hook.stderr.read() == b""
    return json.loads(out)["hookSpecificOutput"]["decision"] if out else None


def keeps_waiting(hook):
    time.sleep(0.4)  # several of the server's looks at the terminal
    return hook.poll() is None
