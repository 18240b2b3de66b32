"""How a session was started, so that a run of ours can keep to its limits."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import claude_notify as core
from callback_server import claude_program, settings_layers
from claude_notify import HookEvent, Json, Problem, SessionKind, mapping, string
from claude_notify_bot.claude.environment import GUARDED_VARIABLES, changed_guard, environment_from, traces_of
from claude_notify_bot.wording import say

# What Claude Code adds to its children's environment. A new run that inherited it would take itself for one of them.
RUN_VARIABLES = r"""(?x) CLAUDECODE | AI_AGENT | TMUX\w*
    | CLAUDE_(?:PID|PROJECT_DIR|ENV_FILE|EFFORT|JOB_DIR|BG_\w+|PLUGIN_\w+|NOTIFY_ARGUMENTS|NOTIFY_REPLY_SESSION)
    | CLAUDE_CODE_(?:ENTRYPOINT|SSE_PORT|SESSION_\w+|LAUNCHED_BY_\w+|(?:CHILD|MESSAGING|STARTER|PERSONS)_\w+)"""
# The options that narrow what a session may do or choose its model, each with the most values that it takes.
CARRIED_OPTIONS = {
    **dict.fromkeys(["--disallowedTools", "--disallowed-tools", "--tools"], sys.maxsize),
    **dict.fromkeys(["--settings", "--setting-sources", "--agent", "--agents", "--plugin-dir", "--plugin-url"], 1),
    **dict.fromkeys(["--model", "--max-turns", "--max-budget-usd", "--permission-prompts"], 1),
    **dict.fromkeys(["--restricted", "--safe-mode", "--strict-mcp-config", "--disable-slash-commands"], 0),
    "--no-chrome": 0,
}
GATEWAY_VARIABLES = r"ANTHROPIC_\w*BASE_URL|CLAUDE_CODE_USE_(?:BEDROCK|VERTEX|FOUNDRY)"
MODES = ("plan", "dontAsk", "default", "manual", "acceptEdits", "auto", "bypassPermissions")  # narrowest first


def without_run_variables(environment: Mapping[str, str]) -> dict[str, str]:
    is_ours = re.compile(RUN_VARIABLES).fullmatch
    return {name: value for name, value in environment.items() if not is_ours(name)}


def carried_options(words: list[str]) -> list[str]:
    if "--" in words:
        words = words[: words.index("--")]
    kept = []
    wanted = 0  # values that the last option may still take
    for word in words:
        name, equals, _ = word.partition("=")
        if wanted == 1 or (wanted and not word.startswith("-")):
            kept.append(word)
            wanted -= 1
        elif name in CARRIED_OPTIONS:
            kept.append(word)
            wanted = 0 if equals else CARRIED_OPTIONS[name]
        else:
            wanted = 0
    return kept


def launch_options(event: HookEvent) -> list[str] | None:
    """None where a session's limits cannot be known."""
    words = event.arguments.split(core.NEXT_ARGUMENT)
    is_sdk_host = event.session_kind is SessionKind.HOST and event.variable("CLAUDE_CODE_ENTRYPOINT").startswith("sdk")
    # A background session's options are not on its command line, and a host's limits are in its own callbacks.
    if event.session_kind is SessionKind.BACKGROUND or "--bg-spare" in words or is_sdk_host:
        return None
    if not event.client.pid:
        return []
    if event.arguments in ("", core.LOST_ARGUMENT):
        return None
    options = carried_options(words)
    has_lost_quoting = words[0] == core.LOST_ARGUMENT  # which only a model's name is sure to survive
    if has_lost_quoting and any(word.startswith("--") and not word.startswith("--model") for word in options):
        return None
    if core.LOST_ARGUMENT in options:
        return None
    return options


@functools.lru_cache(maxsize=256)
def storable(command: str, options: tuple[str, ...]) -> Json:
    """What a record holds in place of these, if they may hold a secret. Inline JSON and URLs can hold any."""
    line = " ".join([command, *options])
    if core.mask(line) != line or any("{" in word or "://" in word for word in options):
        return {"command": core.mask(command), "options": None}
    return {}


class Launch(NamedTuple):
    """How a session runs."""

    folder: str
    transcript: str
    environment: dict[str, str] | None  # it holds keys, so it is only ever in memory. None once it is lost
    command: str
    options: list[str] | None
    mode: str  # "" if no event has named it
    umask: int
    as_of: float
    pid: int  # of its Claude Code, or 0
    mode_is_live: bool = False  # False if a Shift+Tab since then would have left no trace
    project: str = ""
    app: str = ""  # the fingerprint of the app whose owner may steer it
    is_attended: bool = False
    traces: Json | None = None  # all of its environment that may be on disk

    @classmethod
    def of(cls, event: HookEvent, umask: int) -> Launch:
        environment = without_run_variables(event.settings.environment)
        return cls(
            folder=str(event.folder),
            transcript=str(event.transcript),
            environment=environment,
            command=event.settings["CLAUDE_COMMAND"],
            options=launch_options(event),
            mode="" if event.field("agent_id") else event.field("permission_mode"),  # a subagent may have its own
            umask=umask,
            as_of=event.fired,
            pid=event.pid,
            mode_is_live=not event.is_attended,
            project=str(event.settings.project),
            app=core.fingerprint(event.settings.app) if event.settings.app else "",
            is_attended=event.is_attended,
            traces=traces_of(environment),
        )

    def record(self) -> Json:
        """All that may be on disk. Options that could hold a secret count as unknown."""
        return {**self._asdict(), "environment": None, **storable(self.command, tuple(self.options or ()))}

    @classmethod
    def from_record(cls, record: Json) -> Launch | None:
        """None if it is damaged."""
        types = {"folder": str, "transcript": str, "command": str, "mode": str, "umask": int, "pid": int}
        types.update(as_of=float, project=str, app=str)
        if not all(isinstance(record.get(name), kind) for name, kind in types.items()):
            return None
        if not all(isinstance(word, str) for word in record.get("options") or []):
            return None
        fields: Json = {"options": None, **{name: record[name] for name in cls._fields if name in record}}
        fields.update(environment=None, traces=mapping(record.get("traces")))
        return cls(**fields)


def recorded_mode(transcript: Path, after: float = 0) -> str:
    """The permission mode that the transcript last names, or "" if that was not `after` a given time."""
    for line in core.lines_backwards(transcript, core.CALL_SEARCH_BYTES, core.is_conversation):
        if b'"permissionMode"' not in line:
            continue
        entry = core.parse_object(line)
        mode = string(entry.get("permissionMode"))
        if mode and not after:
            return mode
        if mode and (written := core.stamp(entry)):
            return mode if written > after else ""
    return ""


def mode_for_run(launch: Launch, *, forks: bool) -> str:
    """Never wider than the session's own may be by now."""
    transcript = Path(launch.transcript)
    modes = [launch.mode or recorded_mode(transcript) or "default", recorded_mode(transcript, launch.as_of)]
    if forks or not launch.mode_is_live:
        modes.append("default")
    return min((mode for mode in modes if mode in MODES), key=MODES.index, default="default")


def forced_variables(launch: Launch) -> dict[str, str]:
    """What Claude Code's settings put into its environment."""
    layers = settings_layers(Path(launch.folder), launch.options or [])
    return {name: str(value) for layer in layers for name, value in mapping(layer.get("env")).items()}


def environment_of(launch: Launch, lang: str) -> dict[str, str]:
    """Its own, or else the login shell's. Raises Problem."""
    if launch.environment is not None:
        return launch.environment
    if not launch.traces:
        raise Problem(say(lang, "lost"))
    return without_run_variables(environment_from(launch.traces, lang))


def environment_for_run(launch: Launch, lang: str) -> dict[str, str]:
    """Raises Problem if the conversation would go another way, or have other limits."""
    environment, forced = environment_of(launch, lang), forced_variables(launch)
    if launch.environment is None:  # its traces are from a hook, which saw what the settings add
        guarded = {name: value for name, value in forced.items() if re.fullmatch(GUARDED_VARIABLES, name)}
        environment = without_run_variables({**environment, **guarded})
        if variable := changed_guard(launch.traces or {}, environment):
            raise Problem(say(lang, "other_environment", variable))
    for name, value in forced.items():
        if re.fullmatch(GATEWAY_VARIABLES, name) and value != environment.get(name, ""):
            raise Problem(say(lang, "other_gateway", name))
    return environment


def launch_for_run(launch: Launch, lang: str, *, resumes: bool, forks: bool) -> Launch:
    """How a run of ours goes on from a launch. Raises Problem if none may."""
    if not os.path.isdir(launch.folder):
        raise Problem(say(lang, "no_folder"))
    if launch.options is None:
        raise Problem(say(lang, "no_options"))
    environment = environment_for_run(launch, lang)
    if not claude_program(launch.command, environment):
        raise Problem(say(lang, "no_command", launch.command))
    return launch._replace(environment=environment, mode=mode_for_run(launch, forks=forks) if resumes else "")
