"""Claude Code's processes, files and mod. Nothing here knows of Feishu."""
