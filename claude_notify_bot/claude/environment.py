"""A session's environment once memory has lost it: the login shell's, if that would send it the same way."""

from __future__ import annotations

import contextlib
import functools
import hmac
import os
import re
import secrets
import threading
from collections.abc import Mapping
from pathlib import Path

import claude_notify as core
from claude_notify import Json, Problem, mapping, string
from claude_notify_bot.claude.system import login_environment
from claude_notify_bot.wording import say

DIGEST_KEY = core.STATE / "digest-key"
KEY_LOCK = threading.Lock()
# They only name files, and a login shell cannot know them for a session that set its own.
KEPT_VARIABLES = r"PATH|SHELL|LANG|CLAUDE_CONFIG_DIR|XDG_CONFIG_HOME|GIT_CONFIG_(?:GLOBAL|SYSTEM|NOSYSTEM)"
# They choose the gateway, the provider or the proxy, or may limit Claude Code. It shows hooks no OAuth token.
GUARDED_VARIABLES = r"""(?x) ANTHROPIC_\w+ | CLAUDE_(?!CONFIG_DIR$|CODE_OAUTH_TOKEN$)\w+ | DISABLE_\w+ | MAX_\w+_TOKENS
    | (?i:(?:HTTPS?|ALL|NO)_PROXY) | AWS_(?:PROFILE|(?:DEFAULT_)?REGION|ENDPOINT_URL\w*)
    | CLOUD_ML_REGION | VERTEX_REGION_\w+ | GOOGLE_CLOUD_PROJECT"""
CREDENTIALS = r"\w+_(?:KEY|TOKEN|SECRET)"  # they are renewed, so it only counts whether there is one


@functools.cache
def digest_key() -> bytes:
    with KEY_LOCK:  # or two sessions that speak at once would each make one
        if not string(core.read_state(DIGEST_KEY).get("key")):
            core.write_state(DIGEST_KEY, {"key": secrets.token_hex(32)})
        return string(core.read_state(DIGEST_KEY).get("key")).encode()


def keyed_digest(text: str) -> str:
    return hmac.new(digest_key(), core.encode_text(text), "sha256").hexdigest()[:24]


@functools.cache
def machine() -> str:
    """Tells apart computers that share a home. A Mac has no such file, and changes its name with the network."""
    with contextlib.suppress(OSError):
        return keyed_digest(Path("/etc/machine-id").read_text())
    return ""


def guards_of(environment: Mapping[str, str]) -> dict[str, str]:
    is_guarded, is_credential = re.compile(GUARDED_VARIABLES).fullmatch, re.compile(CREDENTIALS).fullmatch
    guarded = {name: value for name, value in environment.items() if value and is_guarded(name)}
    return {name: "set" if is_credential(name) else keyed_digest(value) for name, value in guarded.items()}


def traces_of(environment: Mapping[str, str]) -> Json:
    """All of an environment that may be on disk."""
    is_kept = re.compile(KEPT_VARIABLES).fullmatch
    kept = {name: value for name, value in environment.items() if is_kept(name)}
    return {"kept": kept, "guards": guards_of(environment), "machine": machine(), "host": core.host_name()}


def changed_guard(traces: Json, environment: Mapping[str, str]) -> str:
    """The first guarded variable that is not as it was, or ""."""
    before, now = mapping(traces.get("guards")), guards_of(environment)
    return next((name for name in sorted({*before, *now}) if before.get(name) != now.get(name)), "")


def environment_from(traces: Json, lang: str) -> dict[str, str]:
    """Raises Problem."""
    if traces.get("machine") != machine():
        raise Problem(say(lang, "other_host", string(traces.get("host")), core.host_name()))
    kept = {name: str(value) for name, value in mapping(traces.get("kept")).items()}
    login = login_environment(kept.get("SHELL", ""), lang)
    login.pop("CLAUDE_CONFIG_DIR", None)
    # Version managers make some of PATH's folders anew for each shell.
    folders = dict.fromkeys([*os.get_exec_path(kept), *os.get_exec_path(login)])
    return {**login, **kept, "PATH": os.pathsep.join(folders)}
