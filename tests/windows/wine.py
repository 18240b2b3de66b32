"""A Windows home of its own under Wine, in the tree that `build` makes. Only for a test that is isolated."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import isolation
from sandbox import REPOSITORY, SESSION

PATH = r"Z:\opt\python;Z:\opt\python\Library\bin;Z:\opt\claude"


class Windows:
    def __init__(self, root):
        assert isolation.is_isolated()
        self.tree = Path(os.environ.get("TEST_WINE", "/nowhere"))
        if not (self.tree / "is-complete").exists():
            isolation.missing("needs TEST_WINE, a folder that tests/windows/build has made")
        self.drive, self._started = root / "prefix/drive_c", []
        self._errors = root / "errors"
        self.home, self.project = self.drive / "users/root", self.drive / "我的 shop"
        self.folder = self.home / ".claude/claude-notify"
        self._copy_prefix(root / "prefix")
        for source, target in (("/proc", "proc"), ("/dev", "dev"), (root, "tmp"), (REPOSITORY, "mnt")):
            subprocess.run(["mount", "--rbind", source, self.tree / target], check=True)
        self.project.mkdir()
        self._boot()

    def _boot(self):
        self._wine(["wineserver", "--persistent"]).wait()
        self._wine(["wine", "wineboot"]).wait()  # or its services would keep a test's pipes open

    def _copy_prefix(self, prefix):
        """Without the system's own files, which are large."""
        shutil.copytree(self.tree / "opt/prefix", prefix, symlinks=True, ignore=shutil.ignore_patterns("windows"))
        (self.drive / "windows").symlink_to("/opt/prefix/drive_c/windows")

    def _wine(self, command, env=(), **options):
        variables = {"HOME": "/root", "PATH": "/usr/bin", "LANG": "C.UTF-8", "WINEDEBUG": "-all", "WINEPATH": PATH}
        variables.update(env, WINEPREFIX="/tmp/prefix", WINEDLLOVERRIDES="mscoree,mshtml=")
        folder = f"/tmp/prefix/drive_c/{self.project.name}"
        enter = [
            "chroot",
            self.tree,
            "env",
            "-i",
            "-C",
            folder,
            *(f"{name}={text}" for name, text in variables.items()),
        ]
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        self._started.append(subprocess.Popen([*enter, *command], **{**quiet, **options}))
        return self._started[-1]

    def path(self, path):
        return "C:\\" + str(path.relative_to(self.drive)).replace("/", "\\")

    def start(self, *command, env=()):
        with self._errors.open("ab") as errors:  # no pipe, since Wine passes it on to every descendant
            return self._wine(["wine", *command], env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)

    def run(self, *command, env=(), stdin=b""):
        """Its exit code and its output."""
        process = self.start(*command, env=env)
        output = process.communicate(stdin, timeout=200)[0]
        return process.returncode, output.decode(errors="replace")

    def install(self, *arguments, env=()):
        return self.start("cmd", "/c", r"Z:\mnt\install.cmd", *arguments, env=env)

    def cli(self, *arguments, script="claude_notify.py"):
        return self.run("python", self.path(self.folder / script), *arguments)

    def configure(self, **variables):
        with (self.folder / ".env").open("a") as file:
            file.writelines(f"{name}={value}\n" for name, value in variables.items())

    def command(self, name):
        """The one that is registered for an event."""
        hooks = json.loads((self.home / ".claude/skills/feishu-notify/hooks/hooks.json").read_bytes())["hooks"]
        entry = hooks[name][0]["hooks"][0]
        return [entry["command"], *entry["args"]]

    def hook(self, name, **fields):
        process = self.start(*self.command(name))
        event = {"hook_event_name": name, "session_id": SESSION, "cwd": self.path(self.project), **fields}
        process.stdin.write(json.dumps(event).encode())
        process.stdin.close()
        return process

    def reboot(self):
        self._wine(["wineserver", "--kill"]).wait()
        self._wine(["wineserver", "--wait"]).wait()
        self._boot()

    def close(self):
        for path in filter(Path.exists, [self.folder / "claude-notify.log", self._errors]):
            print(path.read_text(encoding="utf-8", errors="replace"))  # shown if the test failed
        self._wine(["wineserver", "--kill"]).wait()  # of this prefix alone
        for process in self._started:
            process.kill()
            process.wait()
            for stream in filter(None, (process.stdin, process.stdout)):
                stream.close()
