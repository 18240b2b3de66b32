"""Copies the product into ~/.claude/claude-notify/, and lets claude_notify.py do the rest. install.sh runs this."""

from __future__ import annotations

import filecmp
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import claude_notify as core

HERE = Path(__file__).resolve().parent
# The hook comes last: a new one starts a new server.
PARTS = ["claude_notify_bot", "callback_server.py", "claude_notify.py"]
USAGE = """\
usage: ./install.sh                                  install or upgrade
       ./install.sh --app                            and create a Feishu app from one link
       ./install.sh --webhook URL [--secret SECRET]  or use a group's custom bot
       ./install.sh --settings                       keep the hooks in settings.json, not in the plugin
       ./install.sh --autostart, --no-autostart      start the bot at login, or no longer
       ./install.sh --uninstall                      remove the plugin, the hooks and the program
For an app that you made (--app-id, --owner) or a second one (--new), see docs/setup.md."""


def files_in(folder: Path) -> list[str]:
    paths = [folder / "claude_notify.py", folder / "callback_server.py", *(folder / PARTS[0]).rglob("*")]
    return sorted(str(path.relative_to(folder)) for path in paths if path.suffix in (".py", ".js"))


def is_up_to_date() -> bool:
    names = files_in(HERE)
    return names == files_in(core.HOME) and filecmp.cmpfiles(HERE, core.HOME, names, shallow=False)[0] == names


def copy() -> None:
    """Each part is copied aside, then renamed into place while no server can start, so none meets half an upgrade."""
    with (
        core.open_private(Path(core.START_LOCK), "ab") as start_lock,
        tempfile.TemporaryDirectory(dir=core.HOME) as work,
    ):
        for name in files_in(HERE):
            Path(work, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(HERE / name, Path(work, name))
            Path(work, name).chmod(Path(work, name).stat().st_mode & 0o700)
        core.lock(start_lock)
        if os.path.lexists(core.HOME / PARTS[0]):
            os.rename(core.HOME / PARTS[0], Path(work, "old"))
        for part in PARTS:
            os.replace(Path(work, part), core.HOME / part)


def uninstall() -> int:
    core.uninstall()
    for path in (core.HOME / part for part in [*PARTS, "__pycache__"]):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    print(f"Your settings and log stay in {core.HOME}; delete that folder to be rid of them.")
    return 0


def main(arguments: list[str]) -> int:
    os.umask(0o077)
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE.replace("./install.sh", r".\install.cmd") if sys.platform == "win32" else USAGE)
        return 0
    if arguments[:1] == ["--uninstall"]:
        return uninstall()
    if not is_up_to_date():
        copy()
    command = [sys.executable, str(core.HOME / "claude_notify.py"), "install", *arguments]
    if sys.platform != "win32":  # where exec would give the prompt back at once
        os.execv(command[0], command)
    return subprocess.call(command)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (core.Problem, OSError) as problem:
        sys.exit(f"claude-notify: {problem}")
