"""The mod, as `install` writes it into the plugin."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path

import claude_notify as core


def mod_text() -> str:
    def command(argument: str) -> str:
        if sys.platform == "win32":
            return json.dumps([*core.python_command(core.SCRIPT, core.lasting_python()), argument])
        # A mod's children are not told which Claude Code they belong to.
        return json.dumps(["/bin/sh", "-c", f"export CLAUDE_PID=$PPID; {core.shell_command(argument)}"])

    commands = {"BRIDGE_COMMAND": command("--bridge"), "REPORT_COMMAND": command("--report")}
    return re.sub(
        "|".join(commands),
        lambda name: commands[name[0]],
        Path(__file__).with_name("mod.js").read_text(encoding="utf-8"),
    )
