"""Whichever of the two modules is this system's."""

import sys

if sys.platform == "win32":
    from claude_notify_bot.claude.windows import ProcessTree, login_environment
else:
    from claude_notify_bot.claude.posix import ProcessTree, login_environment

__all__ = ["ProcessTree", "login_environment"]
