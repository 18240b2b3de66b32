"""Starting the bot at login."""

from __future__ import annotations

import contextlib
import os
import plistlib
import shlex
import sys
from pathlib import Path

import claude_notify as core
from callback_server import answers_to
from claude_notify import Problem, Settings
from claude_notify_bot.claude.system import login_environment

SYSTEMD_SIGN = "/run/systemd/system"  # it exists where systemd has booted the system
# The command only starts the server, which an upgrade replaces with another process. So the unit outlasts it.
UNIT = """\
# Written by claude-notify's install command.
[Unit]
Description=claude-notify's chat bot

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={}

[Install]
WantedBy=default.target
"""


def login_command() -> list[str]:
    start = core.shell_command("--at-login", script=core.SERVER_SCRIPT)
    return ["/bin/sh", "-c", f"export CLAUDE_CONFIG_DIR={shlex.quote(core.CLAUDE_DIR)}; {start}"]


def systemd_unit(command: list[str]) -> bytes:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%", "$": "$$"})
    return os.fsencode(UNIT.format(" ".join(f'"{word.translate(escapes)}"' for word in command)))


def launch_agent(label: str, command: list[str]) -> bytes:
    return plistlib.dumps({"Label": label, "ProgramArguments": command, "RunAtLoad": True, "AbandonProcessGroup": True})


def has_service_manager() -> bool:
    return sys.platform != "linux" or os.path.isdir(SYSTEMD_SIGN)


def enable_autostart() -> str:
    """Where it is registered. Raises Problem."""
    if not has_service_manager():
        start = core.python_to_paste(core.SERVER_SCRIPT, "--at-login")
        raise Problem(f"No service manager runs here, so nothing was registered. To start the bot yourself: {start}")
    if sys.platform == "win32":
        import subprocess
        import winreg

        if not core.is_default_profile() and "CLAUDE_CONFIG_DIR" not in login_environment("", "en"):
            raise Problem("The Run key sets no variable. Make CLAUDE_CONFIG_DIR one of your user's, with setx")
        python = str(Path(core.lasting_python()).with_name("pythonw.exe"))  # which opens no window
        command = subprocess.list2cmdline([python, "-I", "-Xutf8", core.SERVER_SCRIPT, "--at-login"])
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, core.RUN_KEY) as key:
            winreg.SetValueEx(key, core.autostart_name(), 0, winreg.REG_SZ, command)
        return f"HKEY_CURRENT_USER\\{core.RUN_KEY}"
    path, *links = core.autostart_files()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".plist":
        core.write_atomically(path, launch_agent(path.stem, login_command()), 0o644)
    else:
        core.write_atomically(path, systemd_unit(login_command()), 0o644)
    for link in links:  # all that `systemctl --user enable` does, which over SSH may find no manager to ask
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(path)
    return str(path)


def offer_autostart() -> None:
    if core.has_keyboard() and has_service_manager() and not core.has_autostart():
        print("After a reboot the bot hears nothing until Claude Code is opened, unless it starts at login.")
        if input("Start it at login? [y/N] ").strip().lower() in ("y", "yes"):
            print(f"The bot starts at login, through {enable_autostart()}.")


def check_autostart() -> str:
    if not has_service_manager():
        return "no service manager runs here, so after a reboot the bot starts with Claude Code"
    if not core.has_autostart():
        turn_on = core.our_command("install", "--autostart")
        line = f"off, so after a reboot the bot starts with Claude Code. To change that: {turn_on}"
    else:
        line = "the bot starts at login"
    if sys.platform == "linux" and "SSH_CONNECTION" in os.environ:
        line += ". For a start at boot, and a bot that stays after you log out, also run: loginctl enable-linger"
    return line


def start_at_login() -> None:
    """A service manager gives none of the user's proxies."""
    environment = dict(os.environ)
    with contextlib.suppress(Problem):
        environment = login_environment(os.environ.get("SHELL", ""), "en")
    settings = Settings(core.HOME, environment)
    try:
        if settings.app:
            next(answers_to("connect", settings))
    except Problem as problem:  # the network may not be up yet; the server goes on trying
        core.log(f"at login: {problem}")
