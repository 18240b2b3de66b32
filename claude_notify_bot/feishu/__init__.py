"""Feishu's wire formats and APIs. Nothing here knows of Claude Code."""
