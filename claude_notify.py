#!/usr/bin/env python3
"""claude-notify: a Claude Code hook that sends a Feishu/Lark card when Claude needs you.

With no arguments it reads one hook event from stdin; `--help` lists the commands.
Each section uses only those above it:

     1. Hand-off        pass the event to a detached worker, before any slow import
     2. Settings        the environment, .env files and gaap.json
     3. State           private files, locks and marks that our processes share
     4. Transcript      the turn that just ended
     5. When to notify  does it need input, is the user at the desk, did they answer there
     6. HTTP            the one way to the network: proxies, certificates, deadlines
     7. LLM             optional compression
     8. Safe text       secrets masked, Markdown disarmed
     9. Cards           wording, and a Notice as a card or as text
    10. Delivery        the log, webhook and app, fallbacks, retries and the outbox
    11. Events          from each hook event to its Notice
    12. Set-up          install, setup, demo, doctor, mute
    13. Main
"""

from __future__ import annotations

import os
import sys
import time

__version__ = "0.2.0"

# --- 1. Hand-off -----------------------------------------------------------------------------------------------------

SCRIPT = os.path.abspath(__file__)
CLAUDE_DIR = os.path.abspath(os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"))
USER_ENV_FILES = [os.path.join(os.path.dirname(SCRIPT), ".env"), os.path.join(CLAUDE_DIR, "claude-notify", ".env")]
ALERT_FILE = os.path.join(CLAUDE_DIR, "claude-notify", "state", "alert")
MAX_EVENT_BYTES = 16_000_000
REPLY_VARIABLE = "CLAUDE_NOTIFY_REPLY_SESSION"  # the session that a reply from the chat is running in
ARGUMENTS_VARIABLE = "CLAUDE_NOTIFY_ARGUMENTS"  # Claude Code's command line, for the worker
NEXT_ARGUMENT, LOST_ARGUMENT = "\x1f", "\x1e"

# `python3 script.py` compiles the script on every run. This runs it from cached bytecode instead.
RUN_CACHED = (
    "import sys,importlib.machinery as m;__file__=sys.argv.pop(1);"
    'exec(m.SourceFileLoader("claude-notify",__file__).get_code("claude-notify"))'
)


def python_command(script: str, interpreter: str = sys.executable) -> list[str]:
    # Hooks run inside the user's project: -I keeps a json.py of that project off the import path.
    return [interpreter, "-I", "-S", "-Xutf8", "-c", RUN_CACHED, script]


def spawn_detached(command: list[str], environment: dict[str, str], stdin: int = -1, stdout: int = -1) -> int:
    """Start a process that outlives this one and holds none of Claude Code's pipes. Returns its id."""
    with open(os.devnull, "r+b", buffering=0) as null:
        streams = [stream if stream >= 0 else null.fileno() for stream in (stdin, stdout, -1)]
        try:
            actions = [(os.POSIX_SPAWN_DUP2, stream, target) for target, stream in enumerate(streams)]
            return os.posix_spawn(command[0], command, environment, file_actions=actions, setsid=True)
        except (AttributeError, NotImplementedError):  # Windows, and builds whose posix_spawn lacks setsid
            import subprocess

            return subprocess.Popen(
                command,
                env=environment,
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                start_new_session=True,
                creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
            ).pid


def claude_pid() -> int:
    pid = os.environ.get("CLAUDE_PID", "")
    return int(pid) if pid.isdecimal() else 0


def claude_arguments() -> str:
    """How Claude Code was started, where /proc tells. A worker would look too late: `claude -p` is gone by then."""
    try:
        with open(f"/proc/{claude_pid()}/cmdline", "rb") as file:
            words = os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return ""
    line = NEXT_ARGUMENT.join(word if len(word) < 10_000 else LOST_ARGUMENT for word in words)
    return line if len(line) < 30_000 else ""  # it has to fit in a variable


def start_worker(raw_event: bytes) -> None:
    reader, writer = os.pipe()
    environment = {**os.environ, ARGUMENTS_VARIABLE: claude_arguments()}
    spawn_detached([*python_command(SCRIPT), "--worker", repr(time.time())], environment, stdin=reader)
    os.close(reader)
    with open(writer, "wb") as pipe:
        pipe.write(raw_event)


def read_stdin() -> bytes:
    return sys.stdin.buffer.read(MAX_EVENT_BYTES + 1) if sys.stdin else b""


def is_headless() -> bool:
    """Under `claude -p`, or the SDK."""
    attended = os.environ.get("CLAUDE_CODE_SESSION_ATTENDED")
    return attended == "0" or (attended != "1" and os.environ.get("CLAUDE_CODE_ENTRYPOINT", "").startswith("sdk"))


def is_interactive() -> bool:
    """Neither headless nor run by hand."""
    return bool(os.environ.get("CLAUDE_CODE_ENTRYPOINT")) and not is_headless()


def may_be_set(name: str) -> bool:
    """False if the user's settings never mention a name, which is much quicker to learn than its value."""
    for path in filter(os.path.isfile, USER_ENV_FILES):
        with open(path, "rb") as file:
            if name.encode() in file.read():
                return True
    return any(variable.endswith(name) for variable in os.environ)


def may_need_stdout(raw_event: bytes) -> bool:
    if b'"PermissionRequest"' in raw_event:
        return not is_headless() or REPLY_VARIABLE in os.environ or may_be_set("PERMISSION_HEADLESS_WAIT")
    return not is_headless() and os.path.exists(ALERT_FILE)


def hand_off_or_keep() -> bytes:
    """Exit at once unless the event may need an answer on stdout. Claude Code waits for this."""
    raw_event = b""
    try:
        raw_event = read_stdin()
        if not may_need_stdout(raw_event):
            start_worker(raw_event)
            os._exit(0)
    except OSError:
        pass  # run_hook() tries again, and can log why it failed
    return raw_event


def is_hook_call() -> bool:
    return len(sys.argv) == 1 and not os.isatty(0)


KEPT_EVENT = hand_off_or_keep() if __name__ == "__main__" and is_hook_call() else None

# These imports take longer than everything above, so they come after it. Heavier ones wait until they are used.
import contextlib
import functools
import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

if TYPE_CHECKING:
    from http.client import HTTPConnection

# --- 2. Settings -----------------------------------------------------------------------------------------------------

Json = dict[str, Any]

HOME = Path(CLAUDE_DIR, "claude-notify")
STATE = HOME / "state"
SERVER_SCRIPT = Path(SCRIPT).with_name("callback_server.py")
MAX_SETTINGS_BYTES = 1_000_000
DAY = 86400


class Problem(Exception):
    """Something that the user can mend. The message says what and where."""


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def number(value: object) -> float:
    return value if isinstance(value, (int, float)) and abs(value) < 1e18 else 0


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "replace")  # JSON can bring half a surrogate pair


def encode(value: object) -> bytes:
    return encode_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def parse_object(raw: bytes) -> Json:
    """The JSON object that the bytes begin with, or {}."""
    try:
        return mapping(json.JSONDecoder().raw_decode(raw.decode("utf-8-sig", "replace").lstrip())[0])
    except (ValueError, RecursionError):
        return {}


def parse_seconds(text: str) -> float:
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": DAY}
    if not re.fullmatch(r"(?:[0-9.]{1,9} *[smhd] *)+|[0-9.]{1,9}", text.lower()):
        raise ValueError("expected seconds, or a time such as 90s, 5m or 2h")
    return sum(float(count) * units[unit] for count, unit in re.findall(r"([0-9.]+) *([smhd]?)", text.lower()))


def parse_seconds_or_off(text: str) -> float:
    return float("inf") if text.lower() == "off" else parse_seconds(text)


def whole_number(least: int, most: int = 10**9) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (choice := text.strip().lower().replace("-", "_")) not in choices:
            raise ValueError("expected " + " or ".join(choices))
        return choice

    return parse


def parse_url(text: str) -> str:
    with contextlib.suppress(ValueError):  # urlsplit's own messages may quote a credential
        parts = urlsplit(text)
        plain = text.isascii() and text.isprintable() and not set(text) & set(" \"'<>") and "@" not in parts.netloc
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text.rstrip("/")
    raise ValueError("expected a URL that starts with https:// or http://, without spaces, quotes or a user name")


def parse_base_url(text: str) -> str:
    return parse_url(text).removesuffix("/open-apis")


def feishu_id(prefix: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not (text.startswith(prefix) and re.fullmatch(r"[\w-]+", text, re.ASCII)):
            raise ValueError(f"expected an id that starts with {prefix}")
        return text

    return parse


def host_of(url: str) -> str:
    return urlsplit(url).hostname or ""


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or re.fullmatch(r"127(\.[0-9]{1,3}){3}", host) is not None


# Name: (default, parser).
SETTINGS: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "FEISHU_WEBHOOK_URL": ("", parse_url),
    "FEISHU_WEBHOOK_SECRET": ("", str),
    "FEISHU_APP_ID": ("", feishu_id("cli_")),
    "FEISHU_APP_SECRET": ("", str),
    "FEISHU_OWNER_ID": ("", feishu_id("ou_")),
    "FEISHU_BASE_URL": ("https://open.feishu.cn", parse_base_url),
    "FEISHU_ACCOUNTS_URL": ("https://accounts.feishu.cn", parse_url),
    "FEISHU_MESSAGE_FORMAT": ("card", one_of("card", "text")),
    "NOTIFY_LANG": ("zh", one_of("zh", "en")),
    "NOTIFY_DELAY": (60, parse_seconds),
    "STOP_NOTIFY_AFTER": (60, parse_seconds_or_off),
    "STOP_MESSAGE_MAX_LENGTH": (5000, whole_number(1)),
    "STOP_THINKING_MAX_LENGTH": (5000, whole_number(0)),
    "PERMISSION_REQUEST_TIMEOUT": (28800, parse_seconds),
    "PERMISSION_HEADLESS_WAIT": (0, parse_seconds),
    "CALLBACK_SERVER_URL": ("", parse_url),
    "CALLBACK_SERVER_HOST": ("127.0.0.1", str),
    "CALLBACK_SERVER_PORT": (0, whole_number(0, 65535)),
    "CLAUDE_COMMAND": ("claude", str),
    "GAAP_API_KEY": ("", str),
    "GAAP_TRUSTED_HOSTS": ("", str),
}
APP_SETTINGS = ("FEISHU_BASE_URL", "FEISHU_APP_SECRET", "FEISHU_APP_ID", "FEISHU_OWNER_ID")
PROJECT_MAY_SET = ("STOP_", "NOTIFY_", "GAAP_API_KEY")
FILES_BEAT_ENVIRONMENT = ("FEISHU_", "CALLBACK_")  # projects export FEISHU_* for bots of their own

# Host: (default model, what switches thinking off).
PROVIDERS: dict[str, tuple[str, Json]] = {
    "api.anthropic.com": ("claude-haiku-5-5", {"thinking": {"type": "disabled"}}),
    "api.openai.com": ("gpt-6-luna", {"reasoning_effort": "none"}),
    "api.deepseek.com": ("deepseek-flash", {"thinking": {"type": "disabled"}}),
    "open.bigmodel.cn": ("glm-4-flash-250414", {"thinking": {"type": "disabled"}}),
}
DEFAULT_LLM_URL = "https://api.anthropic.com"

ENV_LINE = r"""(?mx) ^[^\S\n]* (?:
    (?:export[^\S\n]+)? (?P<name>\w+) [^\S\n]* = (?:
        [^\S\n]* (?: "(?P<double>(?:[^"\\]|\\.)*)" | '(?P<single>[^']*)' | [“‘](?P<curly>.*?)[”’] ) [^\S\n]* (?:\#.*)?
        | (?P<bare>.*) )
    | (?P<junk>[^\s\#].*) )$"""


def read_settings_file(path: Path, errors: str = "surrogateescape") -> str:
    """Nothing for what is not a file: a project's `.env` is often a virtualenv, and sometimes a pipe."""
    try:
        if not path.is_file():
            return ""
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise Problem(f"{path} is larger than {MAX_SETTINGS_BYTES:,} bytes")
        if "\0" not in (text := path.read_text("utf-8-sig", errors)):
            return text
    except OSError as error:
        raise Problem(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        pass
    raise Problem(f"{path} is not UTF-8 text (UTF-16 or GBK?): save it as UTF-8")


def parse_env(text: str) -> tuple[dict[str, str], list[int]]:
    """The variables, and the numbers of the lines that are neither a variable nor a comment."""
    variables, junk = {}, []
    for line in re.finditer(ENV_LINE, text) if text else ():
        if line["junk"]:
            junk.append(line.start())
        elif line["double"]:
            variables[line["name"]] = re.sub(r'\\(["\\$])', r"\1", line["double"])
        else:
            variables[line["name"]] = line["single"] or line["curly"] or re.split(r"\s#", line["bare"] or "")[0]
    return variables, [text.count("\n", 0, start) + 1 for start in junk[:5]]


def read_json_object(path: Path, *, comments: bool = False) -> Json:
    text = read_settings_file(path, "strict")
    try:
        for extra in (r"//.*|/\*[\s\S]*?\*/", r",(?=\s*[]}])") if comments and text else ():
            # Blanked rather than removed, so that an error's line and column stay true.
            text = re.sub(rf'("(?:[^"\\\n]|\\.)*")|{extra}', lambda m: m[1] or re.sub(".", " ", m[0]), text)
        value = json.loads(text) if text.strip() else {}
    except json.JSONDecodeError as error:
        raise Problem(f"{path} is not valid JSON: {error.msg}, line {error.lineno}, column {error.colno}") from None
    if not isinstance(value, dict):
        raise Problem(f"{path} must hold a JSON object")
    return value


class Source(NamedTuple):
    name: str
    variables: Mapping[str, str]

    def get(self, variable: str) -> str:
        return self.variables.get(variable, "").strip()


class Destination(NamedTuple):
    """A webhook; or an app, whose `url` is the base of Feishu's API and whose cards go to its `owner`."""

    url: str
    secret: str = ""
    source: str = ""
    app_id: str = ""
    owner: str = ""
    reply_to: str = ""  # a message to quote
    replaces: str = ""  # a card to change in place

    @property
    def follows_up(self) -> bool:
        return bool(self.reply_to or self.replaces)

    def __str__(self) -> str:
        return f"the {f'app {self.app_id}' if self.app_id else 'webhook'} from {self.source}"


class Llm(NamedTuple):
    mode: str = "none"
    url: str = DEFAULT_LLM_URL
    model: str = ""
    key: str = ""
    lang: str = "zh"
    protocol: str = ""
    unusable: str = ""  # why no call may be made


class Settings:
    """Every setting as one project sees it. A bad value gives way to its default and is listed in `problems`."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.problems: list[str] = []
        prefix = "CLAUDE_NOTIFY_"
        overrides = {name[len(prefix) :]: value for name, value in os.environ.items() if name.startswith(prefix)}
        self._overrides = Source(f"the {prefix}* environment of {project}", overrides)
        self._environment = Source(f"the environment of {project}", os.environ)
        user_files = dict.fromkeys(map(Path, USER_ENV_FILES))
        self._user_files = [self._read_env(path, ours=True) for path in user_files]
        self._project_file = self._read_env(project / ".env", ours=False)
        self._values = {name: self._value(name) for name in SETTINGS}
        if self["CALLBACK_SERVER_URL"] and not self["CALLBACK_SERVER_PORT"]:
            self.problems.append("CALLBACK_SERVER_URL is ignored: it needs a fixed CALLBACK_SERVER_PORT")
            self._values["CALLBACK_SERVER_URL"] = ""
        self.unfinished_apps: list[Destination] = []
        named = list(self._destinations())
        self.destinations = [destination for destination in named if destination]
        self.destination = named[0] if named else None  # a mistyped one does not give way to a project's own bot
        self.app = self.destination if self.destination and self.destination.app_id else None
        self.llm = self._llm()

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def _read_env(self, path: Path, *, ours: bool) -> Source:
        try:
            variables, junk = parse_env(read_settings_file(path))
        except Problem as problem:
            self.problems.append(str(problem))
            return Source(str(path), {})
        if ours:
            self.problems += [f"{path}, line {line}: expected NAME=value" for line in junk]
            prefixes = ("FEISHU_", "NOTIFY_", "STOP_", "PERMISSION_", "CALLBACK_")
            unknown = [name for name in variables if name.upper().startswith(prefixes) and name not in SETTINGS]
            self.problems += [f"{path}: {name} is not a setting" for name in unknown]
        return Source(str(path), variables)

    def _sources(self, name: str) -> list[Source]:
        """Those that set a variable, strongest first."""
        ours = self._environment.get("FEISHU_OWNER_ID").startswith("ou_") or not self._environment.get("FEISHU_APP_ID")
        if name in (*APP_SETTINGS, "FEISHU_ACCOUNTS_URL") and not ours:  # a project's own bot, with its own hosts
            order = self._user_files
        elif name.startswith(FILES_BEAT_ENVIRONMENT):
            order = [*self._user_files, self._environment]
        elif name in SETTINGS and name.startswith(PROJECT_MAY_SET):
            order = [self._environment, self._project_file, *self._user_files]
        else:
            order = [self._environment, *self._user_files]
        return [source for source in (self._overrides, *order) if source.get(name)]

    def _parsed(self, text: str, default: Any, parse: Callable[[str], Any], where: str) -> Any:
        try:
            return parse(text) if text else default
        except ValueError as error:
            self.problems.append(f"{where}: {error}; " + (f"using {default}" if default != "" else "ignored"))
            return default

    def _value(self, name: str) -> Any:
        default, parse = SETTINGS[name]
        for source in self._sources(name):
            return self._parsed(source.get(name), default, parse, f"{name} in {source.name}")
        return default

    def _destinations(self) -> Iterator[Destination | None]:
        """Each that is named, strongest first; None for one that is mistyped."""
        for source in (self._overrides, *self._user_files, self._environment):
            if source in self._sources("FEISHU_APP_ID"):
                yield from self._app(source)
            if url := source.get("FEISHU_WEBHOOK_URL"):
                secret = self._overrides.get("FEISHU_WEBHOOK_SECRET") or source.get("FEISHU_WEBHOOK_SECRET")
                try:
                    yield Destination(parse_url(url), secret, source.name)
                except ValueError:
                    yield None

    def _app(self, source: Source) -> list[Destination | None]:
        """Whole from one source. Overrides that name no app of their own make a variant of it."""
        changes = {name: self._overrides.get(name) for name in APP_SETTINGS if self._overrides.get(name)}
        if changes and "FEISHU_APP_ID" not in changes:
            source = Source(f"{source.name} and {self._overrides.name}", {**source.variables, **changes})
        unusable: list[Destination | None] = [None] if source.get("FEISHU_OWNER_ID") else []
        try:
            url, secret, app_id, owner = (
                SETTINGS[name][1](source.get(name)) if source.get(name) else SETTINGS[name][0] for name in APP_SETTINGS
            )
        except ValueError:
            return unusable
        app = Destination(url, secret, source.name, app_id, owner)
        if secret and owner:
            return [app]
        self.problems.append(f"{app} has no FEISHU_{'OWNER_ID' if secret else 'APP_SECRET'}: run setup --app")
        self.unfinished_apps.append(app)
        return unusable

    def _read_gaap(self, path: Path) -> Json:
        try:
            gaap = read_json_object(path, comments=True)
        except Problem as problem:
            self.problems.append(str(problem))
            return {"llm_mode": "none"}  # a broken opt-out must not let the user's text out
        unknown = gaap.keys() - {"llm_mode", "compress"}
        unknown |= mapping(gaap.get("compress")).keys() - {"base_url", "model", "api_key", "lang", "protocol"}
        self.problems += [f"{path}: {key} is not a setting" for key in sorted(unknown)]
        return gaap

    def _llm(self) -> Llm:
        user_path, project_path = Path(CLAUDE_DIR, "gaap.json"), self.project / ".claude" / "gaap.json"
        user = self._read_gaap(user_path)
        project = {} if project_path == user_path else self._read_gaap(project_path)
        gaap, where = {**user, **project}, project_path if "llm_mode" in project else user_path
        modes = one_of("none", "smart", "compress_all")
        mode = self._parsed(str(gaap.get("llm_mode") or ""), "none", modes, f"llm_mode in {where}")
        if mode == "none":
            return Llm()
        where = project_path if "compress" in project else user_path
        try:
            if not isinstance(gaap.get("compress", {}), dict):
                raise ValueError("expected an object")
            options = {key: str(value).strip() for key, value in gaap.get("compress", {}).items() if value}
            url = parse_url(options.get("base_url", DEFAULT_LLM_URL))
            if "compress" in project and not self._project_may_use(url, user):
                raise ValueError(f"a project may not name {host_of(url)}; add it to GAAP_TRUSTED_HOSTS to allow that")
            provider = PROVIDERS.get(host_of(url))
            key = self._api_key(options.get("api_key", "$GAAP_API_KEY" if provider else ""), "compress" in project)
            if not (model := options.get("model", provider[0] if provider else "")):
                raise ValueError("model is missing")
        except ValueError as error:
            self.problems.append(f"compress in {where}: {error}; cards go out uncompressed")
            return Llm(mode, unusable=str(error))
        lang = self._parsed(options.get("lang", ""), self["NOTIFY_LANG"], one_of("zh", "en"), f"lang in {where}")
        protocol = self._parsed(options.get("protocol", ""), "", one_of("anthropic", "openai"), f"protocol in {where}")
        return Llm(mode, url, model, key, lang, protocol)

    def _project_may_use(self, url: str, user_gaap: Json) -> bool:
        trusted = self["GAAP_TRUSTED_HOSTS"].replace(",", " ").split()
        if "compress" in user_gaap:
            trusted.append(string(mapping(user_gaap["compress"]).get("base_url")).strip() or DEFAULT_LLM_URL)
        # A host that was named with https must not be downgraded to http by a project.
        scheme = urlsplit(url).scheme
        named = [name if "://" in name else f"{scheme}://{name}" for name in trusted]
        named = named or [f"https://{host}" for host in PROVIDERS]
        allowed = [host_of(name) for name in named if scheme in ("https", urlsplit(name).scheme)]
        return is_loopback(host_of(url)) or host_of(url) in allowed

    def _api_key(self, key: str, from_project: bool) -> str:
        if key.startswith("$"):
            name = key[1:].strip("{}")
            if from_project and name != "GAAP_API_KEY":
                raise ValueError("a project's api_key may name only $GAAP_API_KEY")
            if not (sources := self._sources(name)):
                raise ValueError(f"api_key names ${name}, which is not set")
            key = sources[0].get(name)
        if not (key.isascii() and key.isprintable()):
            raise ValueError("api_key holds characters that no key has")
        return key


def current_project() -> Path:
    return Path(os.environ.get("CLAUDE_PROJECT_DIR") or os.getcwd())


# --- 3. State ---------------------------------------------------------------------------------------------------------

MARKS = STATE / "marks"
MAX_MARKS = 2000
MUTE_FILE = STATE / "muted-until"
DEFAULT_MUTE = "2h"


def digest(*parts: object) -> str:
    import hashlib

    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def open_private(path: Path, mode: str) -> IO[bytes]:
    """Open one of our files, making its folders. Only the user can read what this creates."""
    for folder in () if path.parent.is_dir() else reversed(path.parents):
        if folder.is_relative_to(CLAUDE_DIR):
            folder.mkdir(0o700, parents=True, exist_ok=True)
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def lock(file: IO[bytes], *, wait: bool = True) -> bool:
    """Lock a file until it is closed or the process dies. False if another has it."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except (BlockingIOError, PermissionError):
        return False
    return True


def remove(path: Path | str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def age(path: Path) -> float:
    """Seconds since a file changed. A time in the future, left by a clock that jumped back, is as far from now."""
    return abs(time.time() - modified(path))


def read_state(path: Path) -> Json:
    """{} if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        return parse_object(path.read_bytes())
    return {}


def write_state(path: Path, state: Json) -> None:
    """For what can be done without, on a full disk."""
    with contextlib.suppress(OSError), open_private(path, "wb") as file:
        file.write(encode(state))


def mark(name: str, within: float = DAY) -> bool:
    """Record that something happens now. True if it had not happened `within` the last seconds."""
    try:
        with open_private(MARKS / name, "ab") as file:
            lock(file)
            fresh = not os.fstat(file.fileno()).st_size or age(MARKS / name) > within
            file.truncate(1)
            os.utime(MARKS / name)
            return fresh
    except OSError:
        return True  # on a full disk, two cards are better than none


def prune(folder: Path, seconds: float, count: int) -> None:
    """Keep at most `count` files, the newest, and none much older than `seconds`. Most calls only count them."""
    with contextlib.suppress(OSError):
        crowded = len(os.listdir(folder)) > count
        if not crowded and age(MARKS / f"pruned-{folder.name}") < 3600:
            return
        mark(f"pruned-{folder.name}")
        for rank, (file_age, path) in enumerate(sorted((age(path), path) for path in folder.iterdir())):
            if (crowded and rank >= 0.75 * count) or file_age > seconds:
                remove(path)


def muted_until() -> float:
    """The end of the current mute, or 0."""
    with contextlib.suppress(OSError, ValueError):
        if (until := number(float(MUTE_FILE.read_bytes()))) > time.time():
            return until
    return 0


class Deadline:
    """A time that passes while the computer sleeps, and that a clock jumping back does not put off."""

    def __init__(self, when: float) -> None:
        self._when, self._steady = when, time.monotonic() + when - time.time()

    def left(self) -> float:
        return max(0, min(self._when - time.time(), self._steady - time.monotonic()))


# --- 4. Transcript ----------------------------------------------------------------------------------------------------

MAX_LINE_BYTES = 16_000_000  # a longer line is passed over
BLOCK_BYTES = 1 << 16
HEAD_BYTES = 1000
TITLE_SEARCH_BYTES = 2_000_000
KEPT_TEXT_LENGTH = 50_000  # of a turn's ending: more than twice what a card or an LLM gets
KEPT_THINKING_BYTES = 500_000
# User lines that Claude Code writes without a flag, and that start no turn.
NOT_PROMPTS = (
    "<command-name>",
    "<local-command-",
    "<bash-",
    "[Request interrupted by user",
    "Unknown skill",
    "Stop hook feedback:",
)


class Turn(NamedTuple):
    text: str
    thinking: str
    final: str  # the closing message alone
    began: float | None
    ended: float
    identity: str  # tells turns apart where the transcript has no prompt ids
    caught_up: bool  # whether the transcript already held the closing message


def lines_backwards(
    path: Path, limit: float = float("inf"), wanted: Callable[[bytes], bool] = lambda head: True
) -> Iterator[bytes]:
    """Lines from the last to the first, for `limit` bytes. One whose head is not `wanted` is never held in memory."""

    def read(start: int, stop: int) -> bytes:
        if stop <= position + len(block):
            return block[start - position : stop - position]
        file.seek(start)
        return file.read(stop - start)

    with contextlib.suppress(OSError), open(path if os.path.isfile(path) else "", "rb", buffering=0) as file:
        size = position = end = file.seek(0, os.SEEK_END)
        while position and size - position < limit:
            newline = min(position, BLOCK_BYTES)
            position = file.seek(position - newline)
            block = file.read(newline)
            while newline >= 0 and ((newline := block.rfind(b"\n", 0, newline)) >= 0 or not position):
                start = position + newline + 1
                if end - start <= MAX_LINE_BYTES and wanted(read(start, min(end, start + HEAD_BYTES))):
                    yield read(start, end)
                end = start - 1


def conversation_backwards(path: Path) -> Iterator[bytes]:
    """Without the tool results and the copies of API requests, which make up most of the bytes."""

    def wanted(head: bytes) -> bool:
        is_result = b'"type":"tool_result"' in head and b'"assistant"' not in head
        return not is_result and not head.startswith(b'{"type":"api-request')

    return lines_backwards(path, wanted=wanted)


def encoding_problem(path: Path) -> str:
    """For a transcript that an editor has saved in its own way."""
    tail = b"\n".join(reversed(list(lines_backwards(path, BLOCK_BYTES))))
    if b"{\0" in tail or tail.decode("utf-8", "ignore").encode()[:-4] not in tail:  # its end may be half written
        return "; the transcript is not UTF-8 text"
    return "; the transcript's lines end in a bare CR" if b"}\r{" in tail else ""


def content_blocks(entry: Json, kind: str) -> list[Json]:
    content = mapping(entry.get("message")).get("content")
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else mappings(content)
    return [block for block in blocks if block.get("type") == kind]


def texts(entries: Iterable[Json], kind: str = "text") -> list[str]:
    found = (string(block.get(kind)).strip() for entry in entries for block in content_blocks(entry, kind))
    return [text for text in found if text]


def stamp(entry: Json) -> float | None:
    from datetime import datetime

    try:
        return datetime.fromisoformat(string(entry.get("timestamp")).replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        return None


def starts_turn(entry: Json) -> bool:
    if entry.get("type") != "user" or entry.get("isCompactSummary") or content_blocks(entry, "tool_result"):
        return False
    if entry.get("isMeta"):
        return "turnOrigin" in entry
    if "turnOrigin" in entry or mapping(entry.get("origin")).get("kind") == "human":
        return True
    said = texts([entry])
    return not said[0].startswith(NOT_PROMPTS) if said else bool(content_blocks(entry, "image"))


def is_human_prompt(entry: Json) -> bool:
    """A prompt that a person gave, to start a turn or in the middle of one."""
    queued = mapping(entry.get("attachment"))
    if queued.get("type") == "queued_command" and queued.get("commandMode", "prompt") == "prompt":
        origin, text = queued.get("origin"), string(queued.get("prompt"))
    elif starts_turn(entry) and not entry.get("isMeta"):
        origin, text = entry.get("origin"), "".join(texts([entry])[:1])
    else:
        return False
    return mapping(origin).get("kind", "human") == "human" and not text.startswith("<task-notification>")


def typed_at(entry: Json) -> float | None:
    """A queued prompt is stamped when its turn starts, which can be long after it was typed."""
    sent = entry.get("sentAtMs")
    return sent / 1000 if entry.get("promptSource") == "queued" and isinstance(sent, (int, float)) else stamp(entry)


def last_prompt_time(path: Path, earliest: float, latest: float) -> float | None:
    """When a person last gave a prompt. The search ends at the first line from before `earliest`, with its time."""
    oldest = None
    for entry in map(parse_object, conversation_backwards(path)):
        if (written := stamp(entry)) is not None and written <= latest:
            if is_human_prompt(entry):
                return typed_at(entry)
            if (oldest := written) < earliest:
                break
    return oldest


def session_title(path: Path) -> str:
    generated = ""
    for entry in map(parse_object, lines_backwards(path, TITLE_SEARCH_BYTES, lambda head: b'-title"' in head)):
        if chosen := string(entry.get("customTitle")):
            return chosen
        generated = generated or string(entry.get("aiTitle"))
    return generated


def is_reply(entry: Json) -> bool:
    synthetic = mapping(entry.get("message")).get("model") == "<synthetic>" and not entry.get("isApiErrorMessage")
    return entry.get("type") == "assistant" and not synthetic


class Replies:
    """Claude's side of a turn, read backwards. However long it is, only its last words and first thoughts are kept."""

    def __init__(self, *, sidechain: bool = False) -> None:
        self.entries: deque[Json] = deque()  # in the order of the file
        self._thoughts: deque[bytes] = deque()
        self._sidechain, self._text_length, self._thinking_bytes = sidechain, 0, 0

    def _parse(self, line: bytes) -> Json:
        entry = parse_object(line)
        return {} if entry.get("isSidechain") and not self._sidechain else entry

    def take(self, line: bytes) -> Json:
        """Keeps a reply. Returns any other entry."""
        if b'"thinking"' in line:
            self._thoughts.appendleft(line)
            self._thinking_bytes += len(line)
            while self._thinking_bytes - len(self._thoughts[-1]) > KEPT_THINKING_BYTES:
                self._thinking_bytes -= len(self._thoughts.pop())
        past_closing_message = len(self.entries) > 20 and b'"role":"assistant"' in line[:HEAD_BYTES]
        if past_closing_message and (self._text_length > KEPT_TEXT_LENGTH or b'"text"' not in line):
            return {}
        if not is_reply(entry := self._parse(line)):
            return entry
        for call in content_blocks(entry, "tool_use"):
            call.pop("input", None)
        self.entries.appendleft(entry)
        self._text_length += sum(map(len, texts([entry])))
        return {}

    def thinking(self) -> str:
        return "\n\n".join(texts(filter(is_reply, map(self._parse, self._thoughts)), "thinking"))


def scan_turn(path: Path, prompt_id: str, fired: float) -> tuple[Json | None, Replies, bool]:
    """The line that began the event's turn, the replies since, and whether the file shows that turn as over.

    The file may end before that turn (it lags) or after it (a queued prompt starts at once).
    """
    replies, over, other_turns = Replies(), False, 0
    for line in conversation_backwards(path):
        entry = replies.take(line)
        if entry.get("subtype") in ("turn_duration", "stop_hook_summary"):
            over = over or not replies.entries
        elif starts_turn(entry):
            if prompt_id and "promptId" in entry:
                if entry["promptId"] == prompt_id:
                    return entry, replies, False
            elif replies.entries or (stamp(entry) or 0) <= fired:
                return entry, replies, over
            replies, over, other_turns = Replies(), False, other_turns + 1
            if other_turns > 2:
                break
    return ({}, Replies(), False) if other_turns else (None, replies, over)


def subagent_folder(transcript: Path) -> Path:
    return Path(os.path.splitext(transcript)[0], "subagents")


def newest_subagent_replies(transcript: Path) -> Replies:
    replies = Replies(sidechain=True)
    with contextlib.suppress(OSError, ValueError):
        files = subagent_folder(transcript).rglob("*.jsonl")
        newest = max(files, key=lambda file: (file.name.startswith("agent-"), file.stat().st_mtime))
        for line in conversation_backwards(newest):
            replies.take(line)
    return replies


def ends_with(parts: list[str], message: str) -> bool:
    """Whether the last few parts, white space aside, are exactly the message."""
    rest = "".join(message.split())
    for part in reversed(parts):
        squeezed = "".join(part.split())
        if not rest or not rest.endswith(squeezed):
            break
        rest = rest[: -len(squeezed)]
    return not rest


def read_turn(path: Path, prompt_id: str, last_message: str, fired: float) -> Turn:
    start, found, over = scan_turn(path, prompt_id, fired)
    if start is None and not texts(found.entries) and (subagent := newest_subagent_replies(path)).entries:
        found = subagent
    last_message = last_message.strip()
    caught_up = ends_with(texts(found.entries), last_message)
    if over and not caught_up:  # that was the previous turn: nothing of this one is written yet
        start, found = {}, Replies()
    replies = found.entries
    parts = texts(replies) + ([] if caught_up else [last_message])
    final = last_message or "".join(parts[-1:])
    if caught_up and replies and (message_id := mapping(replies[-1].get("message")).get("id")):
        closing = [reply for reply in replies if mapping(reply.get("message")).get("id") == message_id]
        if not any(content_blocks(reply, "tool_use") for reply in closing):
            final = "\n\n".join(texts(closing)) or final
    first = start or (replies[0] if replies else {})
    ended = (stamp(replies[-1]) if caught_up and replies else None) or fired
    identity = "" if prompt_id and "promptId" in first else string(first.get("uuid") or first.get("timestamp"))
    return Turn("\n\n".join(parts), found.thinking(), final, stamp(first), ended, identity, caught_up)


# --- 5. When to notify ------------------------------------------------------------------------------------------------

POLL_SECONDS = 0.25
CLAUDE_SESSIONS = Path(CLAUDE_DIR, "sessions")  # a file for each running Claude Code
CALL_SEARCH_BYTES = 8_000_000
KEYWORDS = (
    r"[?？]|要不要|是否|可以吗|怎么样|如何|什么|哪个|[吗呢]\W*$|确认|选择|输入|告诉我"
    r"|(?<![a-z])(?:need|want|should|would you|can you|please|let me know|confirm|choose|select|prefer|approve"
    r"|accept|reject)"
)
REQUEST = "|".join(
    [
        # Asks outright.
        r"\bplease\b(?! note| see| refer)|\b(?:let me know|tell me|reply with|say the word|want me to|your call)\b",
        r"^(?:choose|pick|select|confirm|paste|send me)\b|^try\b.*\b(?:now|again)\b",
        r"告诉我|[发贴]给我|要不要|[吗呢]\W*$|请(?:[你您]|先?(?:确认|选择|提供|回复|输入|告知|审))|确认一下",
        # Says that it is waiting for the user.
        r"\b(?:i need|i'll need|waiting (?:for|on)|awaiting|needs|requires) your?\b|\bi'm blocked\b",
        r"\bonce you\b.*\bi(?:'ll| can| will)\b|\b(?:and|then) i(?:'ll| can| will) (?:continue|proceed|retry|resume)",
        r"(?<!不)需要[你您]|等[你您].{0,6}(?:回复|确认|决定|指示|消息)|[你您](?:来|需要)(?:确认|决定|选)|确认后.?我",
        # Offers a next step.
        r"\b(?:if|when|whenever) you(?:'d)? (?:want|like|prefer)(?:\W*$|,? (?:or|i can|i'll)\b)",
        r"(?:需要|愿意|想)的话.*我(?:可以|再|就|来)",
    ]
)
# Sign-offs that wait for nothing.
COURTESY = (
    r"(?:please )?(?:let me know|tell me) if (?:any|there|you (?:need|run|hit|see|have|notice)|you\S* \w+ any).*"
    r"|if (?:you (?:need|run|hit|see|have|notice)|anything|there).*(?:let me know|tell me).*"
    r"|^(?:is there |(?:do you )?need )?anything else.*"
    r"|(?:如果?|若)还?[有需].{0,20}(?:告诉|联系|找)我\W*$|随时(?:告诉|联系|找|问)我|^还?有(?:什么)?(?:其他|别的).{0,12}吗.*"
)
# Words in code, links and quotation marks are not addressed to the user.
QUOTED = r"`[^`\n]*`|https?://[!-~]*[\w/]|\"[^\"\n]{0,200}\"|“[^”\n]{0,200}”|「[^」\n]{0,200}」"
LIST_ITEM = r"\s*(?:[-*+]|\d+[.)、]|[A-Za-z][.)])\s"


FENCE = r"(\s*(?:[-*+] +|\d+\. +)?)(`{3,}|~{3,}(?!~)) *([\w+#-]*)(?:[^\w`][^`]*)?"


def split_fences(markdown: str) -> list[tuple[str | None, str]]:
    """Markdown as pieces: (None, prose) or (language, code). A fence left open runs to the end."""
    pieces: list[tuple[str | None, list[str]]] = [(None, [])]
    fence, indent, nested = "", 0, False
    for line in markdown.replace("\r\n", "\n").replace("\r", "\n").split("\n"):
        language, lines = pieces[-1]
        opening = re.fullmatch(FENCE, line) if "```" in line or "~~~" in line else None
        if not fence and opening:
            fence, indent = opening[2], len(opening[1])
            pieces.append((opening[3], []))
        elif not fence:
            lines.append(line)
        elif line.strip().startswith(fence) and not line.strip().strip(fence[0]) and not nested:
            fence = ""
            pieces.append((None, []))
        else:
            if opening and opening[2] == fence and language in ("markdown", "md"):
                nested = bool(opening[3])  # Claude quotes documents without lengthening the outer fence
            lines.append(line[:indent].lstrip() + line[indent:])
    return [(language, "\n".join(lines)) for language, lines in pieces if lines]


def sentences(line: str) -> list[str]:
    found = re.findall(rf"(?:{QUOTED}|.)+?(?:[。！？]+[*）]*|[.!?]+[*_)]*(?= )(?<!e\.g\.)(?<!i\.e\.)|$)", line)
    return [sentence.strip() for sentence in found if sentence.strip(" *_-")]


def own_words(sentence: str) -> str:
    return re.sub(QUOTED, "", sentence).lower().replace("’", "'").strip(" *_")


def closing_lines(prose: str) -> list[str]:
    """The last two paragraphs of prose, with any lists and options. Tables and quotations say nothing."""
    lines: list[str] = []
    paragraphs = 0
    for paragraph in reversed(re.split(r"\n\s*\n", prose)):
        kept = [line for line in paragraph.split("\n") if line.strip(" -*_") and line.lstrip()[0] not in "|>"]
        lines[:0] = kept
        if kept and not re.match(r"(?i)\W*(?:option|approach|方案|选项) ?[A-Z0-9一二三](?![a-z])", kept[0]):
            paragraphs += any(not re.match(LIST_ITEM, line) and line[0] not in "# " for line in kept)
        if paragraphs == 2:
            break
    return lines


def find_request(message: str) -> str:
    """The sentence in which a final message asks the user for something, or "" if it only reports."""
    prose = "\n\n".join(text for language, text in split_fences(message) if language is None).strip()[-4000:]
    if "\n" not in prose and len(sentences(prose)) == 1:
        return prose if re.search(f"{KEYWORDS}|{REQUEST}", own_words(prose)) else ""
    requests = []
    for line in reversed(closing_lines(prose)):
        item = re.match(LIST_ITEM, line)
        for distance, sentence in enumerate(reversed(sentences(line[item.end() :] if item else line))):
            words = re.sub(COURTESY, "", own_words(sentence))
            if line.startswith("#") and not re.search(r"\byou|[你您]", words):
                continue
            if re.search(r"[?？][*_)）]*$", words):
                # "Why? Because ..." is rhetorical, unless it speaks of you or me.
                answers_itself = distance and re.search(r"^(?:why|what|how|the)\b|为什么|为何|原因|怎么", words)
                if not answers_itself or re.search(r"\b(?:you|your|me|i|we|or)\b|[你您我]|还是", words):
                    return sentence
            elif (not item or words.startswith(("please", "let me know", "请"))) and re.search(REQUEST, words):
                requests.append(sentence)
    if not requests and (blocked := re.search(r"(?im)^[^|>\n]*?(?:\bI need you to|(?<!不)需要[你您]).*", prose)):
        return blocked[0]  # said outright, it counts wherever it stands
    return requests[0] if requests else ""


class Hook(NamedTuple):
    """One event, the settings of its project, and when it was fired."""

    event: Json
    settings: Settings
    fired: float

    def field(self, name: str) -> str:
        return string(self.event.get(name))

    @property
    def kind(self) -> str:
        return self.field("hook_event_name") or ("Stop" if "transcript_path" in self.event else "")

    @property
    def transcript(self) -> Path:
        return Path(os.path.expanduser(self.field("transcript_path")))

    @property
    def session(self) -> str:
        return re.sub(r"[^\w-]", "", self.field("session_id"))[:64]

    @property
    def folder(self) -> Path:
        """Where `claude --resume` belongs: the project, or a worktree that the session has entered."""
        cwd, name = Path(self.field("cwd")), self.transcript.parent.name
        named = (each for each in (cwd, *cwd.parents) if re.sub("[^A-Za-z0-9]", "-", str(each)) == name)
        return next(named, self.settings.project.absolute())

    @property
    def from_chat(self) -> bool:
        """Whether a reply in the chat began this turn. A `claude -p` that the turn runs has another id."""
        return bool(self.session) and os.environ.get(REPLY_VARIABLE) == self.session

    @property
    def muted(self) -> bool:
        return bool(muted_until()) and not self.from_chat


def ask_ps(pid: int, column: str) -> str:
    import subprocess

    with contextlib.suppress(OSError):
        ps = subprocess.run(["ps", "-ww", "-o", f"{column}=", "-p", str(pid)], capture_output=True, check=False)
        return os.fsdecode(ps.stdout).strip()
    return ""


def find_terminal(pid: int) -> str:
    """The device that a process reads keys from, or ""."""
    with contextlib.suppress(OSError):
        device = os.readlink(f"/proc/{pid}/fd/0") if os.path.isdir("/proc/self/fd") else "/dev/" + ask_ps(pid, "tty")
        if device.startswith(("/dev/pts/", "/dev/tty")) and os.path.exists(device):
            return device
    return ""


class Desk:
    """Is the user at the keyboard? A terminal's access time is its last keystroke, to within 8 seconds."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._delay: float = hook.settings["NOTIFY_DELAY"] if is_interactive() else 0
        self._longest = Deadline(hook.fired + 3 * self._delay)
        self._last_prompt: float | None = None
        self.terminal = find_terminal(claude_pid()) if is_interactive() and claude_pid() else ""

    def last_keystroke(self) -> float | None:
        try:
            return os.stat(self.terminal).st_atime
        except OSError:
            return None

    def notice_next_keystroke(self) -> None:
        """Linux does not move an access time that is under 8 seconds old, so make it that old."""
        with contextlib.suppress(OSError):
            status = os.stat(self.terminal)
            if status.st_atime > time.time() - 8:
                os.utime(self.terminal, (time.time() - 8, status.st_mtime))

    def holds_card(self) -> bool:
        if not self._delay or not self._longest.left():
            return False
        if (active := self.last_keystroke()) is None:
            if self._last_prompt is None:
                fired = self._hook.fired
                self._last_prompt = last_prompt_time(self._hook.transcript, fired - self._delay, fired) or 0
            active = self._last_prompt
        return time.time() < active + self._delay


def dialog_status() -> str:
    """Claude Code's own, undocumented, word for the session: "waiting" while any dialog is open."""
    return string(read_state(CLAUDE_SESSIONS / f"{claude_pid()}.json").get("status"))


def session_mark(session: str, what: str) -> str:
    return f"{what}-{digest(session)}"


def open_requests(hook: Hook) -> int:
    """How many permission requests of this session have a card, or a process that will send one."""
    return sum(age(cover) < 15 for cover in MARKS.glob(session_mark(hook.session, "covered") + "-*"))


class Watch:
    """Follows the transcript from now on, to notice that the user has moved on with a new prompt or has left."""

    def __init__(self, hook: Hook, transcript: Path | None = None) -> None:
        self._hook = hook
        self._transcript = transcript or hook.transcript
        self._offset = os.path.getsize(self._transcript) if os.path.isfile(self._transcript) else 0
        self._moved_on = MARKS / session_mark(hook.session, "moved-on")
        self._moved_on_at = modified(self._moved_on)
        self._answered = hook.fired <= self._moved_on_at <= time.time()

    def answered(self) -> bool:
        moved_on = modified(self._moved_on) not in (self._moved_on_at, 0)
        self._answered = self._answered or moved_on or self._sees_answer(self._appended())
        return self._answered

    def _appended(self) -> list[Json]:
        try:
            if os.path.getsize(self._transcript) <= self._offset:
                return []
            with open(self._transcript, "rb") as file:
                file.seek(self._offset)
                lines = [line for line in file if line.endswith(b"\n")]
        except OSError:
            return []
        self._offset += sum(map(len, lines))
        return [parse_object(line) for line in lines if len(line) <= MAX_LINE_BYTES]

    def _is_recent(self, written: float | None) -> bool:
        """False for a line from just before the event, which only reached the file after it."""
        return written is None or not self._hook.fired - 5 < written < self._hook.fired

    def _sees_answer(self, entries: list[Json]) -> bool:
        return any(
            (typed_at(entry) or 0) >= self._hook.fired
            if entry.get("promptSource") == "queued"
            else self._is_recent(stamp(entry))
            for entry in entries
            if is_human_prompt(entry)
        )


class DialogWatch(Watch):
    """For a Notification about a dialog: it is answered once it closes or Claude speaks again."""

    def __init__(self, hook: Hook, transcript: Path | None = None) -> None:
        super().__init__(hook, transcript)
        self._dialog_seen = dialog_status() == "waiting"
        self._settling = Deadline(hook.fired + 0.5)  # at first the status may be that of the dialog before ours

    def _dialog_closed(self) -> bool:
        status = dialog_status()
        self._dialog_seen = self._dialog_seen or status == "waiting"
        return self._dialog_seen and status in ("busy", "idle") and not self._settling.left()

    def _sees_answer(self, entries: list[Json]) -> bool:
        spoke = any(is_reply(entry) and self._is_recent(stamp(entry)) for entry in entries)
        return self._dialog_closed() or spoke or super()._sees_answer(entries)


class RequestWatch(DialogWatch):
    """For a permission request. The event has no call id, so the call is recognised by its tool and input."""

    def __init__(self, hook: Hook, *, dialog_hidden: bool = False) -> None:
        agent = hook.field("agent_id")
        super().__init__(hook, subagent_folder(hook.transcript) / f"agent-{agent}.jsonl" if agent else None)
        self._dialog_hidden = dialog_hidden
        self._cover = f"{session_mark(hook.session, 'covered')}-{os.getpid()}"
        self._calls: dict[str, int] = {}  # id of each call to this tool: its likeness to ours
        self._earlier: set[str] = set()  # calls that were past their dialog before the event
        self._later: set[str] = set()
        for line in lines_backwards(self._transcript, CALL_SEARCH_BYTES):
            entry = parse_object(line)
            self._read(entry, appended=False)
            if starts_turn(entry) or (any(self._calls.values()) and self._earlier):
                break
        self.answered()

    def answered(self) -> bool:
        if super().answered():
            self.uncover()
        elif age(MARKS / self._cover) > 2:  # tells a Notification that this wait has its card
            mark(self._cover)
        return self._answered

    def uncover(self) -> None:
        remove(MARKS / self._cover)

    def _likeness(self, theirs: Json) -> int:
        """2: our input. 1: ours but for keys that one lacks, as Claude Code adds some. 0: another input."""
        ours, cwd = mapping(self._hook.event.get("tool_input")), self._hook.field("cwd")
        agrees = all(
            ours[key] == value
            or (key.endswith("path") and ours[key] == os.path.normpath(Path(cwd, os.path.expanduser(string(value)))))
            for key, value in theirs.items()
            if key in ours
        )
        return agrees + (agrees and ours.keys() == theirs.keys())

    def _read(self, entry: Json, *, appended: bool) -> None:
        calls, written = content_blocks(entry, "tool_use"), stamp(entry)
        past_dialog = [string(result.get("tool_use_id")) for result in content_blocks(entry, "tool_result")]
        if entry.get("type") == "call-started":
            calls, past_dialog = [{**entry, "id": entry.get("toolUseId")}], [string(entry.get("toolUseId"))]
        elif entry.get("type") == "declined-call":
            call = mapping(entry.get("call"))
            calls, past_dialog, written = [call], [string(call.get("id"))], stamp({"timestamp": call.get("at")})
        elif entry.get("type") not in ("user", "assistant"):
            return
        for call in calls:
            if call.get("name") == self._hook.field("tool_name"):
                self._calls.setdefault(string(call.get("id")), self._likeness(mapping(call.get("input"))))
        (self._later if appended and self._is_recent(written) else self._earlier).update(past_dialog)

    def _sees_answer(self, entries: list[Json]) -> bool:
        for entry in entries:
            self._read(entry, appended=True)
        open_calls = {call: likeness for call, likeness in self._calls.items() if call not in self._earlier}
        best = max(open_calls.values(), default=0)
        signs = [call in self._later for call, likeness in open_calls.items() if likeness == best]
        # Equal calls are asked about in turn. If none is like ours, another hook rewrote it and it could be any.
        settled = any(signs) and (best > 0 or all(signs))
        return settled or (not self._dialog_hidden and self._dialog_closed())


# --- 6. HTTP ---------------------------------------------------------------------------------------------------------

MAX_RESPONSE_BYTES = 1_000_000
NO_CERTIFICATES = (
    "This Python has no CA certificates. On macOS, run Install Certificates.command in its folder under "
    "/Applications; elsewhere, install the ca-certificates package or point SSL_CERT_FILE at a bundle"
)
UNKNOWN_CERTIFICATE = "Check this computer's clock. If a proxy signs it, point SSL_CERT_FILE at that proxy's CA"


class NoAnswer(OSError):
    """The request may have arrived."""


class Response(NamedTuple):
    status: int
    body: Json  # {} if it is no JSON object
    headers: Mapping[str, str] = {}  # in lower case


def proxy_for(url: str) -> tuple[str, dict[str, str]]:
    """The proxy's host and port, or "", and the headers that it needs."""
    named = sys.platform != "linux" or any(name.lower().endswith("_proxy") for name in os.environ)
    if not named or is_loopback(host_of(url)):
        return "", {}
    import base64
    import urllib.request

    proxy = urllib.request.getproxies().get(urlsplit(url).scheme)
    if not proxy or urllib.request.proxy_bypass(urlsplit(url).netloc):
        return "", {}
    login, _, address = proxy.rpartition("://")[2].rstrip("/").rpartition("@")
    credentials = base64.b64encode(unquote(login).encode()).decode()
    return address, {"Proxy-Authorization": f"Basic {credentials}"} if login else {}


def connect_securely(url: str, proxy: str, proxy_headers: dict[str, str], seconds: float) -> HTTPConnection:
    import http.client
    import ssl

    def attempt(context: ssl.SSLContext) -> HTTPConnection:
        connection = http.client.HTTPSConnection(proxy or urlsplit(url).netloc, timeout=seconds, context=context)
        if proxy:
            connection.set_tunnel(urlsplit(url).netloc, headers=proxy_headers)
        connection.connect()
        return connection

    folder = ssl.get_default_verify_paths().capath
    indexed = folder and any(name.endswith(".0") for name in os.listdir(folder))
    if indexed:  # only the one certificate is read from there, while the system's bundle takes 30 ms to load
        with contextlib.suppress(ssl.SSLCertVerificationError):
            return attempt(ssl.create_default_context(capath=folder))
    context = ssl.create_default_context()
    try:
        return attempt(context)
    except ssl.SSLCertVerificationError as error:
        cure = UNKNOWN_CERTIFICATE if indexed or context.cert_store_stats()["x509"] else NO_CERTIFICATES
        raise OSError(f"its certificate cannot be verified ({error.verify_message}). {cure}") from None


def send_request(method: str, url: str, body: bytes | None, headers: dict[str, str], seconds: float) -> HTTPConnection:
    """The connection on which the response will come. No redirect is ever followed. Raises OSError."""
    import http.client

    parts = urlsplit(url)
    target = parts._replace(scheme="", netloc="", fragment="").geturl() or "/"
    proxy, proxy_headers = proxy_for(url)
    try:
        if parts.scheme == "https":
            connection = connect_securely(url, proxy, proxy_headers, seconds)
        else:
            connection = http.client.HTTPConnection(proxy or parts.netloc, timeout=seconds)
            target, headers = url if proxy else target, {**headers, **proxy_headers}
        connection.request(method, target, body, {"User-Agent": f"claude-notify/{__version__}", **headers})
    except (OSError, ImportError, ValueError, http.client.HTTPException) as error:
        why = error if isinstance(error, (OSError, ImportError)) else type(error).__name__  # others quote the URL
        raise OSError(f"cannot reach {parts.hostname}{proxy and f' through the proxy {proxy}'}: {why}") from None
    return connection


def fetch(
    url: str, body: Json | bytes, seconds: float, headers: Mapping[str, str] | None = None, method: str = "POST"
) -> Response:
    """One exchange. Raises OSError, at the latest after `seconds`."""
    import http.client
    import threading

    payload = body if isinstance(body, bytes) else encode(body)
    sent_headers = {"Content-Type": "application/json", **(headers or {})}
    outcome: list[Response | OSError] = []

    def exchange() -> None:
        try:
            with contextlib.closing(send_request(method, url, payload, sent_headers, seconds)) as connection:
                outcome.append(read_response(connection))
        except OSError as error:
            outcome.append(error)

    def read_response(connection: HTTPConnection) -> Response:
        try:
            with connection.getresponse() as response:
                received = {name.lower(): value for name, value in response.getheaders()}
                return Response(response.status, parse_object(response.read(MAX_RESPONSE_BYTES)), received)
        except (OSError, http.client.HTTPException) as error:
            raise NoAnswer(f"no answer from {host_of(url)}: {type(error).__name__}") from None

    # A socket timeout covers neither the name look-up nor a server that drips bytes.
    thread = threading.Thread(target=exchange, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome:
        raise NoAnswer(f"no answer from {host_of(url)} in time")
    if isinstance(outcome[0], OSError):
        raise outcome[0]
    return outcome[0]


# --- 7. LLM ----------------------------------------------------------------------------------------------------------

LLM_SECONDS = 5
LLM_INPUT_LENGTH = 20_000
PROMPTS = {
    "zh": "将消息压缩成简短口语化的中文，去除所有Markdown格式。保留核心信息，最多100字。只输出压缩结果。",
    "en": "Compress the message into concise conversational English. Remove all Markdown formatting. "
    "Keep core info only, max 50 words. Output only the result.",
}


def llm_endpoint(llm: Llm) -> tuple[str, bool]:
    """The full URL, and whether it speaks Anthropic's protocol rather than OpenAI's."""
    parts = urlsplit(llm.url)
    path = parts.path.rstrip("/")
    guess = path.endswith("/messages") or parts.hostname == "api.anthropic.com" or "anthropic" in path.split("/")
    anthropic = llm.protocol == "anthropic" if llm.protocol else guess and not path.endswith("/chat/completions")
    if not path.endswith(("/messages", "/chat/completions")):
        path = path.removesuffix("/v1") + "/v1/messages" if anthropic else (path or "/v1") + "/chat/completions"
    return parts._replace(path=path).geturl(), anthropic


def llm_text(reply: Json) -> str:
    text = "".join(string(block.get("text")) for block in mappings(reply.get("content")) if block.get("type") == "text")
    for choice in mappings(reply.get("choices"))[:1]:
        text = string(mapping(choice.get("message")).get("content"))
    text = text.rpartition("</think>")[2]
    return "" if "<think>" in text else text.strip()


def compress(llm: Llm, text: str) -> str:
    """A short form of the text, within LLM_SECONDS in all. Raises Problem if there is none."""
    if llm.unusable:
        raise Problem(llm.unusable)
    deadline = time.monotonic() + LLM_SECONDS
    url, anthropic = llm_endpoint(llm)
    message = {"role": "user", "content": text[-LLM_INPUT_LENGTH:]}
    if anthropic:
        headers = {"anthropic-version": "2023-06-01", **({"x-api-key": llm.key} if llm.key else {})}
        body: Json = {"model": llm.model, "system": PROMPTS[llm.lang], "messages": [message]}
    else:
        headers = {"Authorization": f"Bearer {llm.key}"} if llm.key else {}
        body = {"model": llm.model, "messages": [{"role": "system", "content": PROMPTS[llm.lang]}, message]}
    length_fields = ["max_tokens", "max_completion_tokens"][:: -1 if host_of(url) == "api.openai.com" else 1]
    no_thinking = PROVIDERS.get(host_of(url), ("", {}))[1]
    while (seconds := deadline - time.monotonic()) > 0:
        try:
            status, reply, _ = fetch(url, {**body, length_fields[0]: 1024, **no_thinking}, seconds, headers)
        except OSError as error:
            raise Problem(str(error)) from None
        complaint = encode(reply.get("error") or reply.get("msg") or "no text").decode()
        if status == 200 and (short := llm_text(reply)):
            return short
        if status == 400 and length_fields[0] in complaint and length_fields[1:] and not anthropic:
            del length_fields[0]
        elif status == 400 and no_thinking:
            no_thinking = {}
        else:
            complaint = complaint.replace(llm.key, "***") if llm.key else complaint
            raise Problem(f"{host_of(url)} answered HTTP {status}: {complaint[:200]}")
    raise Problem(f"no answer from {host_of(url)} in time")


# --- 8. Safe text ----------------------------------------------------------------------------------------------------

MASK = "***"
KEY_HEADER = r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
KEY_LINES = (
    r"(?:(?:\s|\\[rn]|>(?= )|-(?!-))+"
    r"(?:(?:Proc-Type|DEK-Info): [\w,-]+|[A-Za-z0-9+/]{16,}=*|[A-Za-z0-9+/]+=+(?=\s|\\)))+"
)
KEY_UP_TO_FOOTER = r"(?:(?!-----[BE])[\s\S])+(?=-----END)"
# (Words of which the lower-cased text must hold one, pattern). The words spare most texts the cost of compiling.
SECRET_SHAPES = [
    (
        "sk- k_live_ k_test_ gsk_ ghp_ gho_ ghu_ ghs_ ghr_ _pat_ glpat- xapp- hf_ npm_ pypi- aiza ya29. whsec_ xai- "
        "ltai akid",
        r"(?:(?<![A-Za-z0-9])|(?<=\\n))(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xapp-|hf_|npm_|pypi-"
        r"|AIza|ya29\.|whsec_|gsk_|xai-|LTAI|AKID)"
        r"(?=[\w-]{0,99}?[A-Za-z0-9]{16}|(?=[\w-]{0,99}?[0-9])[\w-]{0,99}?[A-Z])(?P<secret>[\w-]{16,})",
    ),
    ("akia asia xox", r"(?:A[KS]IA(?=[0-9A-Z]{16}\b)|xox[a-z]-)(?P<secret>[\w-]{10,})"),
    ("eyj", r"(?:(?<![\w-])|(?<=\\n))eyJ(?P<secret>[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"),
    (":aa", r"(?<=[0-9]{8}:AA)(?P<secret>[\w-]{30,})"),
    ("hook/ hooks", r"(?:/bot/(?:v2/)?hook/|hooks\.slack\.com/services/|/webhooks/[0-9]+/)(?P<secret>[\w/-]{8,})"),
    ("@", r"://(?:[^\s/:@]{0,99}:(?![0-9]+[/?#]|\$\{?\w+\}?@)|(?=\w{32,99}@))(?P<secret>[^\s/]{1,200}|\S{1,60}?)@"),
    (
        "authorization",
        r"(?i)authorization\\?[\"']?\]? *[:=,] *\\?[\"'`]?"
        r"(?:(?:bearer|basic|token) +`?|(?:[a-z-]{3,16} +`?)?(?=[\w.~+/=-]{0,99}?[0-9]))(?P<secret>[\w.~+/=-]{4,})",
    ),
    ("bearer", r"(?i)\bbearer +(?=[\w.~+/=-]{0,99}?[0-9])(?P<secret>[\w.~+/=-]{16,})"),
    ("cookie:", r"(?:(?i:cookie): *|; *(?=[\w.-]+=[\w.~+/=%-]{0,99}?[0-9]))[\w.-]+=(?P<secret>[\w.~+/=%-]{8,})"),
    (
        "curl mysql sshpass login configure",
        r"\b(?:curl\b.{0,500}?\s(?:-u|--user)[ =]*[\"']?[^\s:]{1,99}:|mysql\w* [^|;&\n]{0,200}?(?<= )-p"
        r"|(?:sshpass|docker login[^|;&\n]{0,200}?) -p *|configure set \w+(?:key|token) )"
        r"[\"']?(?P<secret>[^\s\"'`$][^\s\"'`]*)",
    ),
]
SECRET_WORDS = ("key", "token", "secret", "pass", "pwd", "credential")
# The value is matched ahead, so that an assignment inside another's value is found too.
ASSIGNMENT = (
    r"(?<![\w-])(?P<name>[\w-]*?(?i:key|token|secret|pass(?:word|wd|phrase)?|pwd|credentials?)"
    r"(?i:_(?:base|[0-9]+|prod|dev|test|old|new))?)"
    r"(?P<gap>(?:\\?[\"'`]\]?|\*\*)?(?:: *\w+ = |[ \t]*(?::=|=>|[:=：])(?:\*\*(?= ))?[ \t]*)| (?!-))"
    r"(?=\\?(?P<quote>[\"'`])(?P<quoted>.{1,5000}?)\\?(?P=quote)|(?P<word>[!#-&(-_a-~]{1,5000}))"
)
TELLING_NAME = r"(?i)(?:api|access|private|auth|app|license|signing|encryption)[_-]?key|token|secret|pass\w|_pass|pwd"
NOT_A_SECRET = "|".join(
    [
        r"(?i:true|false|none|null|nil|undefined|yes|no|on|off|str|string|int|bytes|[0-9]{1,3}|\W+)[,.;)]*$",
        # A variable or a placeholder, a path, an expression.
        r"\$(?:[A-Z_][A-Z0-9_]*|[a-z_]+)(?:$|/|[;,)]$)|\$\{[\w{]|<[\w -]+(?:>|$)|\{\{|\{[\w.]+\}|%\w+%$",
        r"(?:~|\.\.?)/|/(?:[a-z]+|Users)/|[a-z_]+/[a-z_./-]+$",
        r"(?:process|os|self|this|settings|config|env)\.[A-Za-z_]|[A-Za-z_.]+(?:\(\)|[(\[]$|[(\[][a-z_.]+[)\],]+;?$)",
    ]
)
SUBSTITUTION = r"\$\(\s*[\w./=-]+(?:[\s)|;]|$)|`"
SHELL_SYNTAX = r"\$[({]|[`;|&<>()'\"]"
# Shell text up to the next point that is outside any quotes or comment. Nothing matches a here-document.
SHELL_PIECE = r"""[^'"\\#<]+|<(?!<)|\\[\s\S]|'[^']*'|"[^"\\]*(?:\\[\s\S][^"\\]*)*"|(?<!\S)#.*\n|(?<=\S)#"""
AS_COMMAND = r"(?m)(?:^|[;&|({`]|<<<|\b(?:eval|exec|source|sudo|env|time|then|do)|\s-l?[ce])(?=[ \t]*[\"']?\$\{?(\w+))"
MENTION = r"\b\w+\b(?!=)"  # of a variable, other than to set it


def secret_length(found: re.Match[str], command: bool) -> int:
    """How much of an ASSIGNMENT's value is a credential. None of it in code such as `sort_key=len`."""
    name, gap, value = found["name"], found["gap"], found["quoted"] or found["word"]
    if re.match(NOT_A_SECRET, value) or (found["quote"] == "`" and (command or " " in value)):
        return 0
    if gap == " " and not (name.startswith("--") and (command or not value.rstrip(",.").isalpha())):
        return 0
    value = re.split(SUBSTITUTION, value)[0]
    if name.isupper() and (gap == "=" or found["quote"]):
        return len(value if found["quote"] else value.rstrip(";)"))
    following = ""
    if not found["quote"]:
        value = re.split(r"[;&|<>(),]", value)[0]
        end = found.start("word") + len(value)
        following = found.string[end : end + 1]
    password = re.search(r"(?i)passw|passph|secret|pwd", name) is not None
    has_digit = re.search("[0-9]", value) is not None
    if not (name.isupper() or re.search(TELLING_NAME, name)):
        ordinary = re.search(r"(?i)cache|primary|foreign|sort|partition|public", name)
        secret = has_digit and re.fullmatch(r"[\w+/=-]{20,}", value) is not None and not ordinary
    elif found["quote"] or name.startswith("--"):
        secret = len(value) >= 6 or password
    elif following == "(" or re.match(r"[\w.]+\[|[=:]|[a-z_]+[0-9]?(?:\.\w+)+$", value):
        secret = False
    else:  # a plain word is a password only where it cannot be a variable or a type
        stands_alone = following in ("", "\n") or (gap == "=" and following not in ",)")
        plain_word = gap in ("=", ": ") and stands_alone and not re.search(r"_|[a-z][A-Z]", value)
        secret = (has_digit and len(value) >= 6) or (password and plain_word)
    return len(value) * secret


def inert_length(secret: str) -> int:
    """How much of a shell word comes before anything that the shell could run."""
    return len(re.split(rf"\s|{SHELL_SYNTAX}", secret)[0])


class ShellScript:
    """What a command does with its variables and quotes. Each is worked out once, however many secrets it holds."""

    def __init__(self, text: str) -> None:
        self._text = text

    @functools.cached_property
    def _mentioned(self) -> set[str]:
        return set(re.findall(MENTION, self._text, re.ASCII))

    @functools.cached_property
    def _executed(self) -> set[str]:
        """Variables that are used as a command, or fed to an interpreter."""
        piped = re.split(r"(?<=\|)(?= *(?:\w*sh|python|node|perl)\b)", self._text)[:-1]
        fed = " ".join(before[-400:].rpartition("\n")[2] for before in piped)
        return {*re.findall(AS_COMMAND, self._text, re.ASCII), *re.findall(MENTION, fed, re.ASCII)}

    @functools.cached_property
    def _unquoted_positions(self) -> set[int]:
        positions, end, piece = set(), 0, re.compile(SHELL_PIECE)
        while found := piece.match(self._text, end):
            positions.add(end := found.end())
        return positions

    def maskable_length(self, found: re.Match[str], secret: str) -> int:
        """How much of a secret ASSIGNMENT can be hidden without hiding code."""
        reused = found["gap"] == "=" and found["name"] in self._mentioned
        if reused and found["name"] in self._executed:
            return 0
        if not found["quote"] or inert_length(secret) == len(secret):
            return inert_length(secret)
        if ":" in found["gap"] and not re.search(SHELL_SYNTAX, secret):
            return len(secret)
        # Quoted text is mere data only where the quote really opens, no command is given it, and it is not used again.
        before = self._text[max(0, found.start() - 300) : found.start()]
        leads = re.search(r"(?:^|[;&|\n]|\s-e|\s--env) *(?:(?:export|env|\w+=\S*) +)*\Z", before)
        plain = (leads or found["name"].startswith("--")) and not reused and not re.search(r"\$[({]|\\", secret)
        if plain and found.start("quote") in self._unquoted_positions:
            return len(secret)
        return 0 if re.search(r"\s", secret) else inert_length(secret)


def secret_spans(text: str, command: bool) -> Iterator[tuple[int, int]]:
    """The start and the length of each secret."""
    lowered = text.lower()
    for words, pattern in SECRET_SHAPES:
        for found in re.finditer(pattern, text, re.ASCII) if any(word in lowered for word in words.split()) else ():
            yield found.start("secret"), inert_length(found["secret"]) if command else len(found["secret"])
    script = ShellScript(text)
    for found in re.finditer(ASSIGNMENT, text, re.ASCII) if any(word in lowered for word in SECRET_WORDS) else ():
        start, length = found.start("quoted" if found["quote"] else "word"), secret_length(found, command)
        yield start, script.maskable_length(found, text[start : start + length]) if command and length else length


def mask(text: str, *, command: bool = False) -> str:
    """Hide secrets. In a `command`, which the user is asked to approve, nothing that would run is hidden."""
    if "PRIVATE KEY" in text:
        body = KEY_LINES if command else f"{KEY_UP_TO_FOOTER}|{KEY_LINES}"  # a forged key could enclose commands
        text = re.sub(f"({KEY_HEADER})(?:{body})", rf"\1\n{MASK}\n", text)
    pieces, position = [], 0
    for start, length in sorted(secret_spans(text, command)):
        if length and start + length > position:
            pieces += [text[position:start], MASK] if start >= position else []
            position = start + length
    return "".join(pieces) + text[position:]


def visible(text: str) -> str:
    """Spell out control, direction-changing and blank-looking characters."""

    def spell(found: re.Match[str]) -> str:
        shows = found[0].isprintable() and found[0] not in "\u034f\u115f\u1160\u2800\u3164\uffa0"
        return found[0] if shows else f"⟨U+{ord(found[0]):04X}⟩"

    return re.sub(r"[^\n\t -~]", spell, text)


def without_mentions(text: str) -> str:
    """A zero-width space breaks the tag where an entity would show as such: in code and in text messages."""
    return re.sub(r"(?i)<(?=\s*/?(?:at|person)\b)", "<\u200b", text) if "<" in text else text


def without_addresses(text: str) -> str:
    """Some tenants refuse any message with an e-mail address. No disguise passes but this one."""
    return re.sub(r"(?<=[\w.+-])@(?=[\w-]+\.[A-Za-z])", "[at]", text)


def clip(text: str, length: int) -> str:
    line = " ".join(text[: length * 10].split())
    return line if len(line) <= length else line[: length - 1] + "…"


def fence_for(code: str) -> str:
    return "`" * max([3, *(len(run) + 1 for run in re.findall("```+", code))])


def fenced(code: str, language: str = "") -> str:
    fence = fence_for(code)
    return f"{fence}{language[:20]}\n{without_mentions(code)}\n{fence}"


INLINE = (
    r"(?P<code>(?<!`)(?P<ticks>`+)(?!`).{1,2000}?(?<!`)(?P=ticks)(?!`))"
    r"|(?:(?<!!)!+|(?<![A-Za-z0-9_!\])]))"  # `table[key](x)` is no link
    r"\[(?P<label>[^][\n]{0,300})\]\(<?(?P<target>(?:[^()<>\s]|\([^()\s]*\))*)>?(?: \"[^\"\n]*\")?\)"
    r"|(?:<(?=http[^\s>]*>))?(?P<url>https?://(?:(?!\][(:])[!#-;=?-_a-{}~]|(?<=\w[/=])\w+)+)>?"
    r"|\\?[<`]|&(?=#?\w+;)|(?<=!)\[|(?<=\])[(:]"
)
PLAIN_URL = r"https?://[A-Za-z0-9][\w.-]*(?::[0-9]+)?(?:[/?#][\w./?#=&%+:@~,;!$-]*)?"
INDENTED_CODE = rf"(?m)(^(?!\s|{LIST_ITEM}).+\n\n)((?:    .*\n+)*    .*)"
TABLE_RULE = r"^(?=.*\|)(?=.*-)[ \t>|:-]+$"
TABLE = rf"(?m)((?:^[^|\n]*\|.*\n)?{TABLE_RULE}(?:\n.*\|.*)*)"


def disarm_inline(found: re.Match[str]) -> str:
    if found["code"]:
        return without_mentions(found["code"])
    if found["target"] is not None:
        label = re.sub(INLINE, disarm_inline, found["label"])
        url = quote(found["target"], "/?#=&%+:@,;!$", errors="replace")
        if re.fullmatch(PLAIN_URL, url, re.ASCII):
            return f"[{label or url}]({url})"
        return f"{label} ({re.sub(INLINE, disarm_inline, found['target'])})"
    if found["url"]:
        url = found["url"].rstrip(".,;:!?*_)]'")
        encoded = re.sub(r"[^!-~]+", lambda letters: quote(letters[0]), url)
        shown = encoded if re.fullmatch(PLAIN_URL, encoded, re.ASCII) else f" `{url}`"
        touches_text = found.string[found.end() : found.end() + 1].strip(" \t\n")
        return shown + found["url"][len(url) :] + (" " if touches_text else "")
    return f"&#{ord(found[0][-1])};"


def keep_ending(markdown: str, length: int) -> list[tuple[str | None, str]]:
    """The last `length` characters, as pieces, so that a cut inside code leaves it code."""
    kept: list[tuple[str | None, str]] = []
    for language, text in reversed(split_fences(markdown)):
        if len(text) > length:
            return [(None, "..."), *([(language, text[-length:])] if length > 0 else []), *reversed(kept)]
        kept.append((language, text))
        length -= len(text) + 1
    return kept[::-1]


def safe_prose(text: str) -> str:
    if "\n\n    " in text and len(parts := re.split(INDENTED_CODE, text)) > 1:  # escapes would show in it
        return "".join(fenced(part) if n % 3 == 2 else safe_prose(part) for n, part in enumerate(parts))
    text = re.sub(INLINE, disarm_inline, text) if re.search(r"[][<`&]|://", text) else text
    return text.replace("~~~", "&#126;~~")  # a cut, or a quotation, can leave a fence among prose


def safe_markdown(pieces: list[tuple[str | None, str]], tables: int) -> str:
    """Markdown that mentions nobody and that Feishu accepts. Tables beyond the first `tables` become code."""
    out = []
    for language, text in pieces:
        if language is not None:
            out.append(fenced(text, language))
            continue
        parts = re.split(TABLE, text) if "|" in text else [text]  # prose, table, prose, ...
        for n, part in enumerate(parts):
            tables -= len(re.findall(TABLE_RULE, part, re.M)) if n % 2 else 0  # tables that touch may count apart
            parts[n] = fenced(part) if n % 2 and tables < 0 else safe_prose(part)
        out.append("".join(parts))
    return "\n".join(out) or "..."  # a lone fence leaves nothing, and Feishu wants content


# --- 9. Cards --------------------------------------------------------------------------------------------------------

MAX_BODY_BYTES = 20_000
ENVELOPE_BYTES = 100  # the timestamp and the signature
MAX_QUOTED_BYTES = 29_000  # an app's card travels as a string, in which each quote and backslash costs a byte more
MAX_TABLES = 3
MAX_ELEMENTS = 200

# Key: (zh, en).
WORDING = {
    "asks": ("Claude 等你回复", "Claude needs your reply"),
    "done": ("Claude 已完成", "Claude has finished"),
    "failed": ("Claude 出错停止", "Claude stopped on an error"),
    "waits": ("Claude 在等你", "Claude is waiting for you"),
    "permission": ("Claude 请求权限", "Claude needs permission"),
    "question": ("Claude 有问题问你", "Claude has a question"),
    "plan": ("Claude 的计划待批准", "Claude has a plan to approve"),
    "connected": ("Claude 通知已接通", "Claude notifications are connected"),
    "thinking": ("思考过程", "Thinking"),
    "answer": ("答复", "Answer"),
    "full_answer": ("完整答复", "Full answer"),
    "no_text": ("（本轮没有文字答复）", "(No text in this turn.)"),
    "error": ("错误", "Error"),
    "reply_hint": ("回复这条消息即可继续", "Reply to this message to go on"),
    "sample": ("这只是示例，背后没有会话可以回复。", "Only a sample: there is no session to reply to."),
    "pick_up": ("回到电脑前继续：{}", "To pick this up at the desk: {}"),
    "took": ("用时 {}", "Took {}"),
    "background": ("仍在后台运行：{}", "Still running in the background: {}"),
    "late": ("[迟到] ", "[Late] "),
    "late_note": ("这条通知未能及时送达，发生于 {}。", "This could not be delivered on time. It happened at {}."),
    "damaged": ("Claude 有一条通知在发件箱里损坏了", "a notice from Claude was damaged in the outbox"),
    "bare": ("Claude：会话 {} 需要你。", "Claude: session {} needs you."),
    "subagent": ("来自子代理：{}", "From subagent: {}"),
    "arguments": ("参数", "Arguments"),
    "multiple": ("（可多选）", " (choose any)"),
    "cut_terminal": (
        "内容过长，卡片未完整显示。完整内容见终端。",
        "Too long to show whole. The terminal has all of it.",
    ),
    "masked": ("疑似密钥的内容显示为 ***。", "What looks like a secret is shown as ***."),
    "use_terminal": ("请到终端处理。", "Answer in the terminal."),
    "headless": (
        "claude -p 没有等待批准，此操作未获授权。想在飞书里批准，请把 PERMISSION_HEADLESS_WAIT 设为等待的秒数。",
        "claude -p did not wait, so this was not approved. "
        "To approve from Feishu, set PERMISSION_HEADLESS_WAIT to the seconds it may wait.",
    ),
    "headless_over": (
        "claude -p 无法等待批准，此操作未获授权。",
        "claude -p could not wait, so this was not approved.",
    ),
    "when": (
        "Claude 向你提问、请求权限或出错时，你会收到卡片。",
        "You get a card when Claude asks you something, needs permission or fails.",
    ),
    "when_always": ("每一轮结束时也会通知。", "So does every finished turn."),
    "when_long": (
        "运行 {:g} 秒以上的任务结束时也会通知；更短且没有提问的回合不通知。",
        "A turn of {:g} seconds or more is reported too; a quicker one that asks nothing stays silent.",
    ),
    "when_never": ("没有提问的回合不通知。", "A turn that asks nothing stays silent."),
    "when_held": (
        "你在电脑前时，卡片会等到终端空闲 {:g} 秒再发；你先回复了就不发。",
        "While you are at the keyboard, a card waits until the terminal has been idle for {:g} seconds, "
        "and is dropped if you answer first.",
    ),
}


def say(lang: str, key: str, *values: object, wording: Mapping[str, tuple[str, str]] = WORDING) -> str:
    return wording[key][lang == "en"].format(*values)


class Block(NamedTuple):
    """A part of a notice. `kind` is "markdown", "thinking", "code", "plain" or "note"."""

    kind: str
    text: str
    label: str = ""
    language: str = ""
    folded: bool = False
    limit: int = MAX_BODY_BYTES  # characters
    hides_code: bool = False  # whether what was masked might run


class Notice(NamedTuple):
    """What to say, with secrets already masked. The outbox stores this, so new fields need defaults."""

    lang: str
    colour: str
    headline: str
    where: str
    asked: str
    blocks: list[Block]
    footer: str = ""
    cut_note: str = ""  # shown if a block does not fit
    buttons: tuple[tuple[str, str, str], ...] = ()  # action, label, URL: what a text message shows for the controls
    as_text: bool = False
    controls: tuple[Json, ...] = ()  # a card's buttons and forms
    session: str = ""  # the one that a reply continues
    awaited: bool = False  # it answers something that the user did in the chat, so no mute holds it back
    key: str = ""  # the same on every retry, so that an app posts it once

    @property
    def title(self) -> str:
        return f"{self.headline} · {self.where}"


def duration(seconds: float) -> str:
    hours, minutes, rest = int(seconds // 3600), int(seconds // 60 % 60), int(seconds % 60)
    return f"{hours}h {minutes}m" if hours else f"{minutes}m {rest}s" if minutes else f"{rest}s"


def plain_text(text: str) -> Json:
    return {"tag": "plain_text", "content": without_mentions(text)}


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "..."


def block_element(block: Block, tables: int) -> Json:
    shown = cut(block.text, block.limit)
    if block.kind == "markdown":
        return {"tag": "markdown", "content": safe_markdown(keep_ending(block.text, block.limit), tables)}
    if block.kind == "thinking":
        return {"tag": "markdown", "content": safe_markdown(split_fences(shown), 0)}
    if block.kind == "code" and "```" not in shown:  # whether Feishu honours longer fences is not known
        return {"tag": "markdown", "content": fenced(shown, block.language)}
    small = {"text_size": "notation", "text_color": "grey"} if block.kind == "note" else {}
    return {"tag": "div", "text": {**plain_text(shown), **small}}


def card_message(notice: Notice) -> Json:
    elements: list[Json] = []
    last_markdown = next((block for block in reversed(notice.blocks) if block.kind == "markdown"), None)
    for block in notice.blocks:
        element = block_element(block, MAX_TABLES if block is last_markdown else 0)
        if block.folded:
            arrow = {"tag": "standard_icon", "token": "down-small-ccm_outlined"}
            header = {"title": plain_text(block.label), "icon": arrow, "icon_expanded_angle": -180}
            elements.append({"tag": "collapsible_panel", "expanded": False, "header": header, "elements": [element]})
        else:
            elements += [{"tag": "markdown", "content": f"**{block.label}**"}, element] if block.label else [element]
    elements += notice.controls
    if notice.footer:
        elements += [{"tag": "hr"}, block_element(Block("note", notice.footer), 0)]
    subtitle = {"subtitle": plain_text(notice.asked)} if notice.asked else {}
    preview = without_mentions(f"{notice.where} · {notice.asked or notice.headline}")
    card = {
        "schema": "2.0",
        "config": {"update_multi": True, "summary": {"content": preview}},
        "header": {"template": notice.colour, "title": plain_text(notice.title), **subtitle},
        "body": {"elements": elements},
    }
    return {"msg_type": "interactive", "card": card}


def text_message(notice: Notice) -> Json:
    parts = [notice.title]
    for block in notice.blocks:
        if block.kind == "markdown" and len(block.text) > block.limit:
            parts.append("..." + block.text[len(block.text) - block.limit :])
        else:
            parts.append((f"{block.label}\n" if block.kind != "markdown" else "") + cut(block.text, block.limit))
    links = "\n".join(f"{label}: {url}" for _, label, url in notice.buttons)
    parts += [say(notice.lang, "use_terminal") if notice.controls and not links else links, notice.footer]
    text = "\n\n".join(part.strip("\n") for part in parts if part)
    return {"msg_type": "text", "content": {"text": without_mentions(text)}}


def bare_message(notice: Notice) -> Json:
    session = re.search(r"--resume (\S+)", notice.footer)
    return {"msg_type": "text", "content": {"text": say(notice.lang, "bare", session[1] if session else "")}}


def limited(notice: Notice, thinking: int, others: int) -> Notice:
    """The notice with its blocks no longer than these numbers of characters."""
    blocks = [
        block._replace(limit=min(block.limit, thinking if block.kind == "thinking" else others))
        for block in notice.blocks
        if thinking or block.kind != "thinking"
    ]
    if notice.cut_note and any(len(block.text) > block.limit for block in blocks):
        blocks.append(Block("plain", f"⚠️ {notice.cut_note}"))
    return notice._replace(blocks=blocks)


def fits(body: Json) -> bool:
    raw = encode(body)
    quoted = len(raw) + raw.count(b'"') + raw.count(b"\\")
    return len(raw) <= MAX_BODY_BYTES - ENVELOPE_BYTES and quoted <= MAX_QUOTED_BYTES


def shows_whole(notice: Notice) -> bool:
    """Whether its card holds all of it."""
    if any(len(block.text) > block.limit for block in notice.blocks):
        return False
    body = card_message(notice)
    return fits(body) and encode(body).count(b'{"tag":') <= MAX_ELEMENTS


def render(notice: Notice) -> Json:
    """The message body, within Feishu's size limit. Thinking gives way first, then the longest blocks."""
    if notice.as_text:
        notice = notice._replace(blocks=[block for block in notice.blocks if not block.folded])
    build = text_message if notice.as_text else card_message

    def fitting(thinking: int, others: int) -> Json | None:
        body = build(limited(notice, thinking, others))
        return body if fits(body) else None

    def longest(attempt: Callable[[int], Json | None]) -> Json | None:
        best, low, high = None, 0, MAX_BODY_BYTES
        while high - low > 100:
            middle = (low + high) // 2
            best, low, high = (body, middle, high) if (body := attempt(middle)) else (best, low, middle)
        return best

    if whole := fitting(MAX_BODY_BYTES, MAX_BODY_BYTES):
        return whole
    if without_thinking := fitting(0, MAX_BODY_BYTES):
        return longest(lambda length: fitting(length, MAX_BODY_BYTES)) or without_thinking
    return longest(lambda length: fitting(0, length)) or bare_message(notice)


# --- 10. Delivery ----------------------------------------------------------------------------------------------------

LOG_FILE = HOME / "claude-notify.log"
MAX_LOG_BYTES = 256_000
OUTBOX = STATE / "outbox"
OUTBOX_FORMAT = 2  # format 1 is the same, but for fields that have defaults
MAX_OUTBOX = 500
MESSAGES = STATE / "messages"  # an app's cards, each with its session, and the replies that were taken
MAX_MESSAGES = 2000
CARD_SECONDS = 14 * DAY  # for which Feishu lets a card be clicked and changed
LAST_CARD = "last-card"
REQUEST_SECONDS = 10
RETRY_SECONDS = 600
JSON_IN_UTF8 = {"Content-Type": "application/json; charset=utf-8"}

RATE_LIMITS = (11232, 11233, 11247, 99991400, 230020, 230049)
STALE_TOKEN = (99991661, 99991663, 99991665, 99991671)
MESSAGE_GONE = (230011, 230110, 230031)
WRONG_CREDENTIALS = (
    "the app's id or secret is wrong, or the app is disabled. Check both in the developer console (on Lark, set "
    "FEISHU_BASE_URL=https://open.larksuite.com), or make another with setup --app --new"
)
# Feishu's codes that no retry mends, and what does.
REMEDIES = {
    19001: "the webhook URL is wrong, or the bot was deleted: run setup --webhook URL",
    19021: "the signature was refused: check FEISHU_WEBHOOK_SECRET and this computer's clock",
    19022: "this computer's address is not on the bot's IP allow-list",
    19024: 'the bot demands a keyword: add "Claude" to its keywords',
    **dict.fromkeys((10003, 10014, 10015, 1000040344, 1000040345, 1000040351, *STALE_TOKEN), WRONG_CREDENTIALS),
    **dict.fromkeys((99991672, 230027), "give the app the scope im:message:send_as_bot, and publish a version"),
    **dict.fromkeys(
        (230034, 99992351, 99992361),
        "the owner is no user of this app: run setup --app without --owner or FEISHU_OWNER_ID",
    ),
    99991401: "this computer's address is not on the app's IP allow-list",
    99991403: "the tenant's monthly quota of API calls is spent: wait for next month, or use a webhook",
    230006: "switch the app's bot capability on in the developer console, and publish a version",
    230013: "the app is not available to you yet: publish it with you in its audience, or ask an admin to approve it",
    230053: "you have blocked the bot: unblock it in its chat",
    1000040350: "the app has too many connections: give each computer its own, with setup --app --new",
}


def log(message: str, hook: Hook | None = None) -> None:
    subject = f"{hook.session[:8]} {hook.kind}: " if hook else ""
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {visible(clip(mask((subject + message)[:2000]), 500))}\n"
    with contextlib.suppress(OSError), open_private(LOG_FILE, "ab") as file:
        file.write(line.encode())
        if file.tell() > MAX_LOG_BYTES:
            os.replace(LOG_FILE, f"{LOG_FILE}.1")


class Delivery(NamedTuple):
    """`outcome`: "sent", "refused" (this message), "busy" or "down" (for now), "broken" (for good), "withdrawn"."""

    outcome: str
    detail: str = ""
    wait: float = 0  # seconds that Feishu asks for before a retry
    message_id: str = ""
    card: Notice | None = None  # as it was accepted, unless it went as text
    may_have_arrived: bool = False


def judge(response: Response, url: str) -> Delivery:
    status, reply, headers = response
    code, message = reply.get("code", reply.get("StatusCode")), string(reply.get("msg"))
    reset = headers.get("x-ogw-ratelimit-reset", "")[:9]
    wait = int(reset) if reset.isdecimal() else 0
    if code == 0 and status == 200:
        return Delivery("sent", message_id=string(mapping(reply.get("data")).get("message_id")))
    if not isinstance(code, int):
        passing = status < 300 or status >= 500 or status == 408
        outcome = {429: "busy", 413: "refused", 400: "refused"}.get(status, "down" if passing else "broken")
        return Delivery(outcome, f"HTTP {status} from {host_of(url)}, not a Feishu bot's reply", wait)
    trace = f" (log id {headers['x-tt-logid'][:60]})" if "x-tt-logid" in headers else ""
    detail = f"Feishu code {code}{trace}: {REMEDIES.get(code) or message[:200]}"
    # Which parts of a card are searched for the keyword is not documented, so text may still pass.
    if code in REMEDIES and code != 19024:
        return Delivery("broken", detail)
    if status == 429 or code in RATE_LIMITS or re.search("(?i)too many request|card action is lock", message):
        return Delivery("busy", detail, wait)
    if status >= 500 or "internal error" in message.lower():
        return Delivery("down", detail)
    return Delivery("withdrawn" if code in MESSAGE_GONE else "refused", detail)


def signed(body: Json, destination: Destination | None) -> Json:
    if not destination or destination.app_id or not destination.secret:
        return body
    import base64
    import hmac

    timestamp = str(int(time.time()))
    signature = hmac.digest(encode_text(f"{timestamp}\n{destination.secret}"), b"", "sha256")
    return {"timestamp": timestamp, "sign": base64.b64encode(signature).decode(), **body}


def app_token(app: Destination, stale: str = "") -> str | Delivery:
    """The app's access token, which all our processes share, or why there is none. Raises OSError."""
    path = STATE / "tokens" / digest(app.url, app.app_id, app.secret)
    cached = read_state(path)
    token = string(cached.get("token"))
    if token != stale and re.fullmatch("[!-~]+", token) and age(path) < number(cached.get("seconds")) - 60:
        return token
    credentials = {"app_id": app.app_id, "app_secret": app.secret}
    url = f"{app.url}/open-apis/auth/v3/tenant_access_token/internal"
    response = fetch(url, credentials, REQUEST_SECONDS, JSON_IN_UTF8)
    if not (token := string(response.body.get("tenant_access_token"))):
        result = judge(response, app.url)
        return result if result.outcome in ("busy", "down") else Delivery("broken", result.detail or "no token came")
    write_state(path, {"token": token, "seconds": response.body.get("expire")})
    return token


def app_request(body: Json, app: Destination, uuid: str) -> tuple[str, str, Json]:
    """The method, the path and the payload that carry a message."""
    content = encode(body.get("card") or body["content"]).decode()
    if app.replaces:
        return "PATCH", f"/{quote(app.replaces, '')}", {"content": content}
    payload = {"msg_type": body["msg_type"], "content": content, "uuid": uuid}
    if app.reply_to:
        return "POST", f"/{quote(app.reply_to, '')}/reply", payload
    return "POST", "?receive_id_type=open_id", {"receive_id": app.owner, **payload}


def post_as_app(body: Json, app: Destination, uuid: str, stale: str = "") -> Delivery:
    if not isinstance(token := app_token(app, stale), str):
        return token
    method, path, payload = app_request(body, app, uuid)
    headers = {"Authorization": f"Bearer {token}", **JSON_IN_UTF8}
    response = fetch(f"{app.url}/open-apis/im/v1/messages{path}", payload, REQUEST_SECONDS, headers, method)
    if response.body.get("code") in STALE_TOKEN and not stale:
        return post_as_app(body, app, uuid, token)
    return judge(response, app.url)


def post_message(body: Json, destination: Destination, uuid: str) -> Delivery:
    try:
        if destination.app_id:
            return post_as_app(body, destination, uuid)
        return judge(fetch(destination.url, signed(body, destination), REQUEST_SECONDS), destination.url)
    except OSError as error:
        return Delivery("down", str(error), may_have_arrived=isinstance(error, NoAnswer))


def send(notice: Notice, destination: Destination) -> Delivery:
    """One attempt. What Feishu refuses is resent at once in a plainer form."""

    def post(form: str, shown: Notice | None) -> Delivery:
        body = render(shown) if shown else bare_message(notice)
        result = post_message(body, destination, f"{notice.key}-{form}")
        return result._replace(card=shown if "card" in body else None)

    result = first = post("whole", notice)
    if result.outcome == "refused" and re.search(r"11248|230028|sensitive", result.detail):
        blocks = [block._replace(text=without_addresses(block.text)) for block in notice.blocks]
        where, asked = without_addresses(notice.where), without_addresses(notice.asked)
        plainer = notice._replace(where=where, asked=asked, blocks=blocks)
        # Buttons must not outlive a cut that the longer spelling causes.
        notice = (
            plainer._replace(as_text=True)
            if shows_whole(notice) > shows_whole(plainer) and notice.controls
            else plainer
        )
        result = post("no-addresses", notice)
    if result.outcome == "refused" and destination.replaces:  # only a card can replace a card
        result = post("title", notice._replace(asked="", blocks=[]))
    elif result.outcome == "refused":
        result = result if notice.as_text else post("text", notice._replace(as_text=True))
        result = post("bare", None) if result.outcome == "refused" else result
    if result.outcome == "sent" and first.outcome == "refused":
        return result._replace(detail=f"in a plainer form, after {first.detail}")
    if result.outcome == "refused":  # a card can be sent again once the destination is mended; a follow-up cannot
        return result._replace(outcome="withdrawn" if destination.follows_up else "broken")
    return result


def note_health(destination: Destination, result: Delivery) -> None:
    """Leave word for the next Stop hook, the first time that a destination fails for good."""
    name = f"broken-{digest(destination.url, destination.secret)}"
    if result.outcome == "sent":
        remove(MARKS / name)
        if read_state(Path(ALERT_FILE)).get("source") == destination.source:  # mended before it was told
            remove(ALERT_FILE)
    elif mark(name):
        write_state(Path(ALERT_FILE), {"source": destination.source, "text": mask(result.detail)})


def deliver(
    notice: Notice,
    destination: Destination,
    seconds: float = RETRY_SECONDS,
    retry_on: tuple[str, ...] = ("busy", "down"),
    wanted: Callable[[], bool] = lambda: True,
) -> Delivery:
    """Send, backing off and retrying for up to `seconds`."""
    notice = notice._replace(key=notice.key or os.urandom(12).hex())
    deadline, pause, unsure = Deadline(time.time() + seconds), 1.0, False
    while (result := send(notice, destination)).outcome in retry_on and result.wait < deadline.left():
        if pause == 1:
            log(f"will retry: {result.detail}")
        time.sleep(result.wait + pause * (0.5 + os.urandom(1)[0] / 512))  # sessions that failed together retry apart
        pause, unsure = min(pause * 2, 30), unsure or result.may_have_arrived
        if not wanted():
            return Delivery("withdrawn", "answered in the meantime", may_have_arrived=unsure)
        if muted_until() and not notice.awaited:
            return result
    if result.message_id and notice.session:
        write_state(MESSAGES / digest(result.message_id), {"session": notice.session, "owner": destination.owner})
        mark(LAST_CARD)
    given_up = result.outcome == "down" and "down" in retry_on
    if not destination.follows_up and (result.outcome in ("sent", "broken") or given_up):
        note_health(destination, result)
    return result


def notice_fields(notice: Notice) -> Json:
    return {**notice._asdict(), "blocks": [block._asdict() for block in notice.blocks]}


def notice_from(fields: Json) -> Notice:
    return Notice(**{**fields, "blocks": [Block(**block) for block in fields["blocks"]]})


def fingerprint(destination: Destination) -> str:
    """Names a destination on disk, where a webhook's URL must not be."""
    return (
        digest(destination.url, destination.app_id, destination.owner)
        if destination.app_id
        else digest(destination.url)
    )


class Parcel:
    """A notice in the outbox. Whoever holds the file's lock is delivering it; a dead process holds no lock."""

    def __init__(self, path: Path, file: IO[bytes] | None) -> None:
        self._path, self._file = path, file

    @classmethod
    def new(cls) -> Parcel:
        path = OUTBOX / f"{time.time_ns()}-{os.urandom(4).hex()}.json"
        try:
            file = open_private(path, "xb")
            lock(file)
        except OSError:
            return cls(path, None)  # with a full disk it is still sent, from memory
        return cls(path, file)

    def write(self, notice: Notice, destination: Destination, fired: float) -> Notice:
        """Returns it as stored."""
        notice = notice._replace(key=notice.key or digest(self._path.name))
        route = {"source": destination.source, "webhook": fingerprint(destination)}
        route.update(reply_to=destination.reply_to, replaces=destination.replaces)
        record = {"format": OUTBOX_FORMAT, "fired": fired, **route, "notice": notice_fields(notice)}
        self._replace_content(encode(record))
        return notice

    def _replace_content(self, content: bytes) -> None:
        if self._file and not self._file.closed:
            with contextlib.suppress(OSError):  # unbuffered, so that a full disk cannot fail close() as well
                os.lseek(self._file.fileno(), 0, os.SEEK_SET)
                os.ftruncate(self._file.fileno(), os.write(self._file.fileno(), content))

    def deliver(self, notice: Notice, destination: Destination, fired: float, **options: Any) -> Delivery:
        """Send it, or leave it to a later process."""
        notice = self.write(notice, destination, fired)
        if (result := deliver(notice, destination, **options)).outcome in ("sent", "withdrawn"):
            self.discard()
        elif self._file:
            self._file.close()
        return result

    def discard(self) -> None:
        self._replace_content(b"")  # another process may have opened it already
        if self._file:
            self._file.close()
        remove(self._path)


def marked_late(notice: Notice, fired: float) -> Notice:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(fired))
    blocks = [Block("note", say(notice.lang, "late_note", when)), *notice.blocks]
    return notice._replace(headline=say(notice.lang, "late") + notice.headline, blocks=blocks)


def route_for(record: Json, destinations: list[Destination], successors: bool) -> Destination | None:
    """Its own destination or, for a new card, the one that has replaced that in the same place."""
    reply_to, replaces = string(record.get("reply_to")), string(record.get("replaces"))
    routes = [each for each in destinations if fingerprint(each) == record.get("webhook")]
    if successors and not (reply_to or replaces):
        routes += [each for each in destinations if each.source == record.get("source")]
    muted = muted_until() and not mapping(record.get("notice")).get("awaited")
    if not routes or muted or record.get("format") not in (1, OUTBOX_FORMAT):
        return None
    return routes[0]._replace(reply_to=reply_to, replaces=replaces)


def send_from_outbox(record: Json, route: Destination) -> Delivery:
    try:
        notice = notice_from(record["notice"])
        notice = notice if route.follows_up else marked_late(notice, record["fired"])
        render(notice)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):  # damaged: it still stood for something
        notice = Notice("zh", "grey", say("zh", "damaged"), say("en", "damaged"), "", [])
    result = deliver(notice, route, retry_on=("busy",))
    log(f"late card for {notice.where}: {result.outcome} {result.detail}")
    return result


def flush_outbox(destinations: list[Destination], *, successors: bool = True) -> None:
    """Send what others gave up on, and drop what is too old or too much."""
    paths = sorted(OUTBOX.glob("*.json"))
    for path in paths:
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            if not lock(file, wait=False):
                continue
            record = parse_object(file.read())
            waited = time.time() - (number(record.get("fired")) or modified(path) or time.time())
            crowded = len(paths) > MAX_OUTBOX and path < paths[-MAX_OUTBOX]
            if crowded or waited > (CARD_SECONDS if record.get("replaces") else DAY):
                Parcel(path, file).discard()
                why = "from a full outbox" if crowded else f"after {duration(waited)} in the outbox"
                log(f"dropped {why}: {mapping(record.get('notice')).get('where', path.name)}")
            elif route := route_for(record, destinations, successors):
                if send_from_outbox(record, route).outcome in ("sent", "withdrawn"):
                    Parcel(path, file).discard()
                else:
                    destinations = [each for each in destinations if fingerprint(each) != fingerprint(route)]


# --- 11. Events ------------------------------------------------------------------------------------------------------

CARD_EVENTS = ("Stop", "StopFailure", "PermissionRequest")
WAITING_NOTIFICATIONS = ("permission_prompt", "elicitation_dialog", "elicitation_url_dialog", "agent_needs_input")
CATCH_UP_SECONDS = 0.2  # the transcript has been seen to lag a Stop by 105 ms
DIALOG_GRACE_SECONDS = 6


class Tool(NamedTuple):
    colour: str
    subject: str  # the argument that says what the call is about
    content: tuple[str, ...] = ()  # one argument to show below it, or two to show as a diff
    language: str = ""


TOOLS = {
    "Bash": Tool("orange", "command", ("description",), "bash"),
    "PowerShell": Tool("orange", "command", ("description",), "powershell"),
    "Edit": Tool("yellow", "file_path", ("old_string", "new_string")),
    "Write": Tool("yellow", "file_path", ("content",)),
    "NotebookEdit": Tool("yellow", "notebook_path", ("new_source",)),
    "Read": Tool("blue", "file_path"),
    "Glob": Tool("blue", "pattern"),
    "Grep": Tool("blue", "pattern"),
    "WebFetch": Tool("turquoise", "url"),
    "WebSearch": Tool("turquoise", "query"),
    "Skill": Tool("purple", "skill"),
    "ExitPlanMode": Tool("indigo", "plan"),
    "AskUserQuestion": Tool("indigo", "questions"),
}
OTHER_TOOL = Tool("grey", "")


class Plan(NamedTuple):
    """What an event calls for."""

    reason: str
    notice: Notice | None = None
    identity: str = ""  # the same for the same event fired twice
    same_within: float = 2  # seconds after which an equal identity is a new event
    compress: bool = False


def parse_event(raw_event: bytes, fired: float) -> Hook:
    if len(raw_event) > MAX_EVENT_BYTES:
        raise Problem(f"the event is larger than {MAX_EVENT_BYTES:,} bytes")
    try:
        event = json.loads(raw_event.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError) as error:
        raise Problem(f"the event on stdin is not valid JSON: {error}") from None
    if not isinstance(event, dict):
        raise Problem("the event on stdin is not a JSON object")
    for name in ("transcript_path", "cwd", "agent_id"):  # these become file names
        if not string(event.get(name)).isprintable():
            event[name] = encode_text(event[name]).decode().replace("\0", "?")
    project = os.environ.get("CLAUDE_PROJECT_DIR") or string(event.get("cwd")) or os.getcwd()
    return Hook(event, Settings(Path(project)), fired)


def host_name() -> str:
    import socket

    return socket.gethostname().split(".")[0]


def can_have_buttons() -> bool:
    return sys.platform != "win32" and SERVER_SCRIPT.is_file()


def can_chat(settings: Settings) -> bool:
    return bool(settings.app) and can_have_buttons()


def resume_command(session: str, folder: str) -> str:
    import shlex

    return visible(mask(f"cd {shlex.quote(folder)} && claude --resume {session}", command=True))


def session_label(hook: Hook) -> str:
    """Host, project and title: what tells sessions apart."""
    title = session_title(hook.transcript) or hook.session[:8]
    names = [clip(mask(name), 60) for name in (host_name(), hook.settings.project.name, title) if name]
    return visible(" · ".join(names))


def new_notice(hook: Hook, headline: str, colour: str, asked: str, blocks: list[Block], took: str = "") -> Notice:
    lang, session = hook.settings["NOTIFY_LANG"], hook.session
    hint = say(lang, "reply_hint") if session and hook.kind.startswith("Stop") and can_chat(hook.settings) else ""
    resume = session and f"claude --resume {session}"
    if hook.from_chat:
        resume = say(lang, "pick_up", resume_command(session, str(hook.folder)))
    footer = " · ".join(filter(None, [took, hint, resume]))
    as_text = hook.settings["FEISHU_MESSAGE_FORMAT"] == "text" and hook.kind != "PermissionRequest"
    where, asked = session_label(hook), clip(asked, 100)
    return Notice(
        lang,
        colour,
        say(lang, headline),
        where,
        asked,
        blocks,
        footer,
        as_text=as_text,
        session=session,
        awaited=hook.from_chat,
    )


def finished_turn(hook: Hook, *, wait: bool) -> Turn:
    patience = Deadline(hook.fired + CATCH_UP_SECONDS)
    while True:
        turn = read_turn(hook.transcript, hook.field("prompt_id"), hook.field("last_assistant_message"), hook.fired)
        # The event holds only the last text block; the blocks and thinking before it are worth a moment.
        if turn.caught_up or not wait or not patience.left():
            return turn
        time.sleep(0.02)


def took(hook: Hook, turn: Turn) -> str:
    return say(hook.settings["NOTIFY_LANG"], "took", duration(max(0, turn.ended - turn.began))) if turn.began else ""


def turn_plan(hook: Hook, turn: Turn, reason: str, notice: Notice, compress: bool = False) -> Plan:
    names = ("hook_event_name", "session_id", "prompt_id", "last_assistant_message", "stop_hook_active")
    identity = digest([hook.event.get(name) for name in names], turn.identity)
    return Plan(reason, notice, identity, DAY if hook.field("prompt_id") or turn.identity else 2, compress)


def running_tasks(hook: Hook) -> list[Json]:
    tasks = mappings(hook.event.get("background_tasks"))
    return [task for task in tasks if task.get("status") not in ("completed", "failed", "killed", "stopped")]


def why_turn_is_due(hook: Hook, turn: Turn, asks: bool) -> tuple[bool, str]:
    threshold = hook.settings["STOP_NOTIFY_AFTER"]
    if asks:
        return True, "the final message needs input"
    if hook.from_chat:
        return True, "the turn was begun from Feishu"
    if any(task.get("type") in ("subagent", "workflow") for task in running_tasks(hook)):
        return False, "subagents are still running, so another Stop follows"
    if hook.settings.llm.mode == "compress_all":
        return True, "llm_mode is compress_all"
    if threshold == 0:
        return True, "STOP_NOTIFY_AFTER is 0"
    if threshold == float("inf"):
        return False, "the final message asks nothing, and STOP_NOTIFY_AFTER is off"
    prompted = last_prompt_time(hook.transcript, turn.ended - threshold, hook.fired) if turn.began else None
    if prompted is None:
        return False, "the final message asks nothing, and the transcript does not show a long turn"
    elapsed = max(0, turn.ended - prompted)
    if elapsed >= threshold:
        return True, "the turn ran STOP_NOTIFY_AFTER or longer"
    return False, f"the final message asks nothing, and {duration(elapsed)} is less than STOP_NOTIFY_AFTER"


def plan_stop(hook: Hook, turn: Turn) -> Plan:
    settings, lang = hook.settings, hook.settings["NOTIFY_LANG"]
    final = mask(turn.final)
    request = find_request(final)
    due, reason = why_turn_is_due(hook, turn, bool(request))
    reason += "" if turn.caught_up and turn.began else encoding_problem(hook.transcript)
    if not due:
        return Plan(reason)
    blocks = []
    if turn.thinking and (limit := settings["STOP_THINKING_MAX_LENGTH"]):
        thinking = mask(turn.thinking[: min(limit, MAX_BODY_BYTES) + MAX_BODY_BYTES])  # the cut must split no secret
        blocks.append(Block("thinking", thinking, say(lang, "thinking"), folded=True, limit=limit))
    answer = mask(turn.text) or say(lang, "no_text")
    blocks.append(Block("markdown", answer, say(lang, "answer"), limit=settings["STOP_MESSAGE_MAX_LENGTH"]))
    if tasks := [string(task.get("description")) or string(task.get("type")) for task in running_tasks(hook)]:
        blocks.append(Block("note", say(lang, "background", clip(mask("; ".join(tasks)), 300))))
    asked = re.sub(r"\*\*(?!\*)(.+?)\*\*|`|^#+ ", r"\1", request[-400:] or final.partition("\n")[0][:400])
    headline, colour = ("asks", "orange") if request else ("done", "green")
    notice = new_notice(hook, headline, colour, asked, blocks, took(hook, turn))
    compress = settings.llm.mode == "compress_all" or (settings.llm.mode == "smart" and bool(request))
    return turn_plan(hook, turn, reason, notice, compress and bool(turn.text))


def plan_failure(hook: Hook, turn: Turn) -> Plan:
    error = mask("\n".join(filter(None, map(hook.field, ("error", "last_assistant_message", "error_details")))))
    label, limit = say(hook.settings["NOTIFY_LANG"], "error"), hook.settings["STOP_MESSAGE_MAX_LENGTH"]
    blocks = [Block("plain", error or "unknown", label, limit=limit)]
    return turn_plan(hook, turn, "the turn failed", new_notice(hook, "failed", "red", error, blocks, took(hook, turn)))


def plan_notification(hook: Hook) -> Plan:
    kind, message = hook.field("notification_type"), mask(hook.field("message"))
    if kind not in WAITING_NOTIFICATIONS:
        return Plan(f"{kind or 'this notification'} does not wait for the user")
    if kind == "permission_prompt" and open_requests(hook):
        return Plan("the permission request has its own card")
    blocks = [Block("plain", message or kind), Block("note", say(hook.settings["NOTIFY_LANG"], "use_terminal"))]
    return Plan(f"{kind} waits for the user", new_notice(hook, "waits", "orange", message, blocks), digest(hook.event))


def as_diff(old: str, new: str) -> str:
    before, after = old.split("\n"), new.split("\n")
    if old == new or len(before) + len(after) > 1000:  # matching lines takes quadratic time
        return "\n".join([*(f"-{line}" for line in before), *(f"+{line}" for line in after)])
    import difflib

    return "\n".join(list(difflib.unified_diff(before, after, n=1000, lineterm=""))[3:])


def as_argument(name: str, value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
    if isinstance(value, str) and name.lower().endswith((*SECRET_WORDS, "password")):
        text = f'"{text}"'  # so that masking knows where it ends
    return f"{name}: " + text.replace("\n", "\n  ")


def questions_of(event: Json) -> list[Json]:
    is_question = event.get("tool_name") == "AskUserQuestion"
    return mappings(mapping(event.get("tool_input")).get("questions")) if is_question else []


def request_blocks(event: Json, lang: str) -> list[Block]:
    """Everything that a permission request would do, neither masked nor cut. No argument is left out."""
    name, arguments = string(event.get("tool_name")), dict(mapping(event.get("tool_input")))
    tool, blocks = TOOLS.get(name, OTHER_TOOL), []
    if questions := questions_of(event):
        del arguments["questions"]
        for question in questions:
            lines = [string(question.get("question")) + say(lang, "multiple") * bool(question.get("multiSelect"))]
            for option in mappings(question.get("options")):
                lines.append("• " + ": ".join(filter(None, [string(option.get(k)) for k in ("label", "description")])))
                lines += filter(None, [string(option.get("preview"))])
            blocks.append(Block("plain", "\n".join(lines)))
    elif tool.subject and string(arguments.get(tool.subject)):
        kind = "markdown" if name == "ExitPlanMode" else "code"
        blocks.append(Block(kind, arguments.pop(tool.subject), language=tool.language))
    if tool.content and all(isinstance(arguments.get(key), str) for key in tool.content):
        first, *second = (arguments.pop(key) for key in tool.content)
        kind = "plain" if tool.content == ("description",) else "code"
        blocks.append(Block("code", as_diff(first, *second), language="diff") if second else Block(kind, first))
    rest = [as_argument(key, value) for key, value in arguments.items() if value is not False or not tool.subject]
    if rest or not blocks:
        blocks.append(Block("code", "\n".join(rest) or "{}", say(lang, "arguments")))
    return [block._replace(text=block.text or '""') for block in blocks]


def request_headline(event: Json) -> str:
    return {"AskUserQuestion": "question", "ExitPlanMode": "plan"}.get(string(event.get("tool_name")), "permission")


def subagent_line(hook: Hook) -> str:
    if not (agent := hook.field("agent_id")):
        return ""
    name = hook.field("agent_type") or agent
    meta = read_state(subagent_folder(hook.transcript) / f"agent-{agent}.meta.json")
    name += f" ({meta['description']})" if meta.get("description") else ""
    return say(hook.settings["NOTIFY_LANG"], "subagent", clip(mask(name), 200))


def may_hold_commands(event: Json) -> bool:
    """False only for a file that is no shell script: there a password can be masked whole, whatever it holds."""
    arguments = mapping(event.get("tool_input"))
    is_script = (
        string(arguments.get("file_path")).endswith(("sh", "rc")) or string(arguments.get("content"))[:2] == "#!"
    )
    return is_script or event.get("tool_name") not in ("Edit", "Write")


def permission_notice(hook: Hook, closing: list[Block] | None = None) -> Notice:
    """The card for a permission request. Unless the server gives a `closing` of its own, it points to the terminal."""
    lang, name = hook.settings["NOTIFY_LANG"], hook.field("tool_name")
    if closing is None:
        headless = "headless_over" if hook.settings["PERMISSION_HEADLESS_WAIT"] else "headless"
        closing = [Block("note", say(lang, headless if is_headless() else "use_terminal"))]
    blocks, masked = [], False
    for block in request_blocks(hook.event, lang) + closing:
        # More than can fit is masked, so that the cut splits no secret. A plan keeps its ending, like an answer.
        text = block.text if block.kind == "markdown" else block.text[: 3 * MAX_BODY_BYTES]
        cautious = block.kind != "markdown" and may_hold_commands(hook.event)
        shown = mask(text, command=cautious)
        hides_code = block.kind == "code" and not cautious and shown != text and shown != mask(text, command=True)
        limit = MAX_BODY_BYTES if text == block.text else min(MAX_BODY_BYTES, len(shown) - 1)
        blocks.append(block._replace(text=visible(shown), limit=limit, hides_code=hides_code))
        masked = masked or shown != text
    headline = request_headline(hook.event)
    tool_name = visible(clip(name, 100)) if headline == "permission" else ""
    asked = f"{tool_name}: {blocks[0].text}" if tool_name else blocks[0].text.lstrip("# ")
    if intro := " · ".join(filter(None, [tool_name, visible(subagent_line(hook))])):
        blocks.insert(0, Block("plain", intro))
    if masked:
        blocks.append(Block("note", say(lang, "masked")))
    notice = new_notice(hook, headline, TOOLS.get(name, OTHER_TOOL).colour, asked, blocks)
    return notice._replace(cut_note=say(lang, "cut_terminal"))


def plan_event(hook: Hook, *, wait: bool = False) -> Plan:
    if hook.muted:
        return Plan("muted")
    if hook.kind == "Stop":
        return plan_stop(hook, finished_turn(hook, wait=wait))
    if hook.kind == "StopFailure":
        return plan_failure(hook, finished_turn(hook, wait=False))
    if hook.kind == "Notification":
        return plan_notification(hook)
    if hook.kind == "PermissionRequest" and is_headless():
        run = digest(hook.field("session_id"), claude_pid())
        return Plan("claude -p asked for permission", permission_notice(hook), run, DAY)
    if hook.kind == "PermissionRequest":
        return Plan("permission is needed", permission_notice(hook), digest(hook.event))
    return Plan(f"no card is sent for {hook.kind or 'an event without a name'}")


def compressed(notice: Notice, hook: Hook) -> Notice:
    """The notice with a short answer on show and the full one folded, or as it is if the LLM fails."""
    index, answer = next((n, block) for n, block in enumerate(notice.blocks) if block.kind == "markdown")
    try:
        short = mask(compress(hook.settings.llm, answer.text))
    except Problem as problem:
        log(f"not compressed: {problem}", hook)
        return notice
    full = answer._replace(label=say(notice.lang, "full_answer"), folded=True)
    blocks = [*notice.blocks[:index], answer._replace(text=short), full, *notice.blocks[index + 1 :]]
    return notice._replace(blocks=blocks)


def watch_for(hook: Hook) -> Watch:
    if hook.kind == "PermissionRequest":
        return RequestWatch(hook)
    return DialogWatch(hook) if hook.field("notification_type") in WAITING_NOTIFICATIONS[:3] else Watch(hook)


def hold(hook: Hook, watch: Watch) -> bool:
    """Wait while the user is at the desk. False if the card is no longer wanted."""
    desk = Desk(hook)
    # A subagent's dialog has only just appeared: whoever is there gets a moment to answer it.
    grace = Deadline(hook.fired + DIALOG_GRACE_SECONDS if is_interactive() and hook.field("agent_id") else 0)
    while desk.holds_card() or grace.left():
        time.sleep(POLL_SECONDS)
        if watch.answered() or muted_until():
            return False
    return True


def carry_out(hook: Hook, plan: Plan, notice: Notice, destination: Destination, watch: Watch) -> Delivery:
    parcel = Parcel.new()
    parcel.write(notice, destination, hook.fired)  # before the hold, so that a reboot loses nothing
    if hook.from_chat:
        mark(session_mark(hook.session, hook.kind))  # so that the server does not report the run as well
    if not hold(hook, watch):
        parcel.discard()
        return Delivery("withdrawn", "answered or muted while the card was held")
    if plan.compress:
        notice = compressed(notice, hook)
    if destination.app_id:
        mark(LAST_CARD)
        mark(session_mark(hook.session, "carded"))
    ends_with_dialog = isinstance(watch, DialogWatch) and is_interactive()
    return parcel.deliver(notice, destination, hook.fired, wanted=lambda: not (ends_with_dialog and watch.answered()))


def notify(hook: Hook) -> bool:
    """Send the event's card, if one is due. False if Feishu is known to be out of reach."""
    if not (destination := hook.settings.destination):
        log("; ".join(["no card: Feishu is not set up (run setup)", *hook.settings.problems[:1]]), hook)
        return False
    watch = watch_for(hook)
    plan = plan_event(hook, wait=is_interactive())
    if not plan.notice or not mark(f"seen-{plan.identity}", plan.same_within):
        log(f"no card: {'it already has one' if plan.notice else plan.reason}", hook)
        return True
    result = carry_out(hook, plan, plan.notice, destination, watch)
    kept = result.outcome not in ("sent", "withdrawn")
    log(f"{'kept in the outbox' if kept else result.outcome} ({plan.reason}) {result.detail}", hook)
    return not kept


def run_server_program(stdin: bytes, *arguments: str) -> int:
    """Run callback_server.py in this very process, which may be the one that Claude Code waits for and signals."""
    from importlib.machinery import SourceFileLoader

    sys.modules["claude_notify"] = sys.modules[__name__]
    program = SourceFileLoader("claude-notify", str(SERVER_SCRIPT)).get_code("claude-notify")
    assert program
    sys.argv, sys.stdin = [str(SERVER_SCRIPT), *arguments], io.TextIOWrapper(io.BytesIO(stdin))
    try:
        exec(program, {"__name__": "__main__", "__file__": str(SERVER_SCRIPT)})
    except SystemExit as stop:
        return int(bool(stop.code))
    return 0


def work(raw_event: bytes, fired: float) -> None:
    """All that an event calls for, away from Claude Code."""
    hook = parse_event(raw_event, fired)
    if hook.kind == "StopFailure":
        import signal

        # Its hook ignores SIGTERM, and we inherit that. Only the one from Claude Code's exit should be ignored.
        signal.signal(signal.SIGTERM, lambda *_: time.time() > fired + 2 and sys.exit())
    left = hook.kind == "SessionEnd" and hook.field("reason") in ("prompt_input_exit", "clear")
    if left or (hook.kind == "UserPromptSubmit" and not hook.field("prompt").startswith("<task-notification>")):
        mark(session_mark(hook.session, "moved-on"))
    reachable = notify(hook)
    session_spoke = hook.kind in CARD_EVENTS or hook.field("notification_type") in WAITING_NOTIFICATIONS
    if session_spoke and can_chat(hook.settings) and age(MARKS / LAST_CARD) < DAY:
        run_server_program(raw_event, "--listen", repr(fired))
    flush_outbox(hook.settings.destinations if reachable else [])
    prune(MARKS, DAY, MAX_MARKS)
    prune(MESSAGES, CARD_SECONDS, MAX_MESSAGES)


def seconds_to_wait(hook: Hook) -> float:
    """How long a PermissionRequest hook may wait for an answer from Feishu."""
    if not can_have_buttons() or hook.muted:
        return 0
    seconds: float = min(hook.settings["PERMISSION_REQUEST_TIMEOUT"], DAY)
    if is_headless():
        return seconds if hook.from_chat else min(seconds, float(hook.settings["PERMISSION_HEADLESS_WAIT"]))
    if hook.field("agent_id"):  # its dialog stays hidden while we wait
        desk = Desk(hook)
        return 0 if desk.holds_card() else seconds if desk.terminal else min(seconds, 120)
    return seconds


def print_json(value: Json) -> None:
    sys.stdout.buffer.write(json.dumps(value).encode() + b"\n")
    sys.stdout.buffer.flush()


def tell_alert() -> None:
    text = read_state(Path(ALERT_FILE)).get("text")
    with contextlib.suppress(OSError):
        os.unlink(ALERT_FILE)  # of several sessions, only one gets past this
        if text:
            print_json({"systemMessage": f"claude-notify cannot send cards. {text}. To check: python3 {SCRIPT} doctor"})


def run_hook(raw_event: bytes) -> None:
    """The events that hand_off_or_keep() kept."""
    hook = parse_event(raw_event, time.time())
    if hook.kind == "PermissionRequest" and hook.settings.destination and (seconds := seconds_to_wait(hook)):
        try:
            run_server_program(raw_event, "--wait", repr(hook.fired), repr(seconds))
        except Exception as error:
            log(f"no buttons: {error if isinstance(error, Problem) else repr(error)}", hook)
    elif hook.kind == "Stop" and not is_headless():  # nothing else shows a systemMessage
        tell_alert()
    start_worker(raw_event)


def print_message(notice: Notice, settings: Settings) -> None:
    sys.stdout.buffer.write(encode(signed(render(notice), settings.destination)) + b"\n")


def dry_run(raw_event: bytes) -> None:
    hook = parse_event(raw_event, time.time())
    plan = plan_event(hook)
    remarks = ["a real run would ask the LLM to compress it"] * plan.compress + hook.settings.problems
    print(f"{'card' if plan.notice else 'no card'}: {plan.reason}", *remarks, sep="\n", file=sys.stderr)
    if hook.kind == "PermissionRequest" and seconds_to_wait(hook):
        run_server_program(raw_event, "--dry-run")
    elif plan.notice:
        print_message(plan.notice, hook.settings)


# --- 12. Set-up ------------------------------------------------------------------------------------------------------

INSTALLED_BY_PIP = os.path.basename(sys.argv[0]) == "claude-notify"
CLAUDE_SETTINGS = Path(CLAUDE_DIR, "settings.json")
# Event: what to register besides the command. Claude Code ends a hook after 600 s unless told otherwise.
EVENTS: dict[str, Json] = {
    "Stop": {},
    "StopFailure": {},
    "Notification": {},
    "PermissionRequest": {"timeout": DAY},
    "SessionEnd": {},
}
DEMO_TURN = {
    "zh": (
        "修复上传重试",
        "重试循环吞掉了超时异常，所以失败的上传看起来是成功的。",
        "已修复 `upload.py` 的重试逻辑，42 个测试全部通过。\n\n要不要我顺便更新文档？",
    ),
    "en": (
        "Fix upload retries",
        "The retry loop swallows timeouts, so a failed upload looks like a success.",
        "I fixed the retry loop in `upload.py`, and all 42 tests pass.\n\nShould I update the docs too?",
    ),
}


def our_command(*arguments: str) -> str:
    import shlex

    program = ["claude-notify"] if INSTALLED_BY_PIP else ["python3", SCRIPT]
    return shlex.join([*program, *arguments])


def hook_command(event: str) -> str:
    import shlex

    # A virtualenv belongs to some project and may go with it.
    in_venv = sys.prefix != sys.base_prefix
    interpreter = os.path.realpath(getattr(sys, "_base_executable", sys.executable)) if in_venv else sys.executable
    # `claude -p` sends SIGTERM to a StopFailure hook as it exits, often before Python has even started.
    shield = "trap '' TERM; " if event == "StopFailure" else ""
    return f"{shield}{shlex.join(python_command(SCRIPT, interpreter))} || true"


def is_our_hook(entry: object) -> bool:
    """By what it runs: others' notifiers may well be called claude_notify.py too."""
    command = f"{mapping(entry).get('command')} {mapping(entry).get('args')}".replace("\\", "/")
    ours = ('SourceFileLoader("claude-notify"', "claude-notify/claude_notify.py", SCRIPT.replace("\\", "/"))
    return any(sign in command for sign in ours)


def our_hooks(settings: Json, event: str) -> list[Json]:
    groups = mappings(mapping(settings.get("hooks")).get(event))
    return [entry for group in groups for entry in mappings(group.get("hooks")) if is_our_hook(entry)]


def with_our_hooks(settings: Json, wanted: dict[str, Json]) -> Json:
    """Claude Code's settings with exactly the `wanted` hooks of ours, and all else as it was."""
    hooks = settings.get("hooks", {})
    if not isinstance(hooks, dict) or not all(isinstance(hooks.get(event, []), list) for event in wanted):
        raise Problem(f'{CLAUDE_SETTINGS}: "hooks" must map each event to a list')
    hooks = dict(hooks)
    for event in [*hooks, *(event for event in wanted if event not in hooks)]:
        if our_hooks(settings, event) == ([wanted[event]] if event in wanted else []):
            continue
        groups = []
        for group in hooks.get(event, []):
            if not any(map(is_our_hook, mappings(mapping(group).get("hooks")))):
                groups.append(group)
            elif others := [entry for entry in group["hooks"] if not is_our_hook(entry)]:
                groups.append({**group, "hooks": others})
        hooks[event] = groups + ([{"hooks": [wanted[event]]}] if event in wanted else [])
        if not hooks[event]:
            del hooks[event]
    if hooks == settings.get("hooks", {}):
        return settings
    return {key: value for key, value in {**settings, "hooks": hooks}.items() if hooks or key != "hooks"}


def write_atomically(path: Path, content: bytes, mode: int) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open_private(temporary, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.chmod(mode)
        os.replace(temporary, path)
    except OSError as error:
        remove(temporary)
        raise Problem(f"{path} cannot be written: {error.strerror}") from None


def rewrite(path: Path, content: bytes, mode: int | None = None) -> None:
    """Replace a user's file, keeping a backup, its mode, and a symbolic link to it."""
    if path.exists():
        write_atomically(path.with_name(f"{path.name}.claude-notify.bak"), path.read_bytes(), 0o600)
        mode = mode or path.stat().st_mode & 0o7777
    write_atomically(Path(os.path.realpath(path)), content, mode or 0o600)


def register(wanted: dict[str, Json]) -> bool:
    """Whether settings.json had to change."""
    try:
        before = read_json_object(CLAUDE_SETTINGS)
        after = with_our_hooks(before, wanted)
    except Problem as problem:
        raise Problem(f"{problem}. It was left untouched; mend it and try again.") from None
    if after != before:
        text = json.dumps(after, ensure_ascii=False, indent=2) + "\n"
        rewrite(CLAUDE_SETTINGS, text.encode("utf-8", "backslashreplace"))
    return after != before


def checked_webhook(url: str) -> str:
    try:
        return parse_url(url.strip())
    except ValueError as error:
        raise Problem(f"That is not a webhook: {error}.") from None


def install(**connection: Any) -> int:
    import py_compile

    if connection["webhook"] is not None:
        checked_webhook(connection["webhook"])
    hooks = {event: {"type": "command", "command": hook_command(event), **extra} for event, extra in EVENTS.items()}
    changed = register(hooks)
    for script in (SCRIPT, str(SERVER_SCRIPT)):
        with contextlib.suppress(OSError):  # only a head start for the first hook
            py_compile.compile(script, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    print(f"claude-notify {__version__}. Hooks {'' if changed else 'already '}registered in {CLAUDE_SETTINGS}.")
    if changed:
        print("Restart any open Claude Code session to use them.")
    connected = Settings(HOME).destination
    if any(connection.values()) or (not connected and os.isatty(0)):
        return setup(**connection)
    if not connected:
        print(f"Next, connect Feishu: {our_command('setup')}, with --app or --webhook URL")
    return 0


def uninstall() -> int:
    if can_have_buttons():  # it would go on taking replies
        with contextlib.redirect_stdout(None):
            run_server_program(b"", "stop")
    print(f"Hooks removed from {CLAUDE_SETTINGS}." if register({}) else f"No hooks of ours in {CLAUDE_SETTINGS}.")
    return 0


def save_variables(path: Path, variables: dict[str, str]) -> None:
    before = read_settings_file(path)
    lines = {name: f"{name}={shell_quoted(value)}" for name, value in variables.items()}
    text = re.sub(ENV_LINE, lambda line: lines.get(line["name"], line[0]), before)
    missing = [line for name, line in lines.items() if name not in parse_env(text)[0]]
    text = "\n".join(filter(None, [text.rstrip("\n"), *missing])) + "\n"
    if text != before:
        rewrite(path, text.encode("utf-8", "surrogateescape"), 0o600)


def shell_quoted(value: str) -> str:
    return value if re.fullmatch(r"[\w:/.+=-]*", value) else '"' + re.sub(r'(["\\$])', r"\\\1", value) + '"'


def welcome_notice(settings: Settings) -> Notice:
    lang = settings["NOTIFY_LANG"]
    after = 0 if settings.llm.mode == "compress_all" else settings["STOP_NOTIFY_AFTER"]
    turns = {0: "when_always", float("inf"): "when_never"}.get(after, "when_long")
    lines = [say(lang, "when"), say(lang, turns, after)]
    lines += [say(lang, "when_held", settings["NOTIFY_DELAY"])] * bool(settings["NOTIFY_DELAY"])
    return Notice(lang, "green", say(lang, "connected"), host_name(), "", [Block("plain", "\n".join(lines))])


def deliver_now(notice: Notice, destination: Destination) -> None:
    """For someone who is watching."""
    if (result := deliver(notice, destination, 5, retry_on=("busy",))).outcome != "sent":
        raise Problem(f"The card was not delivered through {destination}. {result.detail}")


def setup_webhook(webhook: str | None, secret: str | None) -> None:
    path = HOME / ".env"
    variables = {} if webhook is None else {"FEISHU_WEBHOOK_URL": checked_webhook(webhook)}
    save_variables(path, variables if secret is None else {**variables, "FEISHU_WEBHOOK_SECRET": secret.strip()})
    print(f"Saved in {path}.")
    settings = Settings(HOME)
    if not (saved := [each for each in settings.destinations if each.source == str(path) and not each.app_id]):
        raise Problem(f"It holds no webhook yet: {our_command('setup', '--webhook', 'URL')}")
    if settings.destination and settings.destination.url != saved[0].url:
        print(f"Note: {settings.destination} comes before it. Remove its lines to use this webhook.")
    deliver_now(welcome_notice(settings), saved[0])
    print("Sent a test card. It says when cards will come.")


def ask_connection() -> Json:
    import getpass

    print("For a webhook: in a Feishu group, open Settings > Bots > Add Bot > Custom Bot, and copy its URL.")
    if can_have_buttons():
        print("An app is better: you approve and reply in the chat, from anywhere.")
        answer = input("Press Enter to create an app, or paste an App ID or a webhook URL (or type skip): ").strip()
    else:
        answer = input("Webhook URL (Enter to skip): ").strip() or "skip"
    if answer.lower() in ("", "y", "yes"):
        return {"app": True}
    if answer.lower() in ("skip", "n", "no"):
        return {}
    if re.fullmatch(r"cli_\S+", answer):
        return {"app_id": answer}
    if not answer.startswith("http"):
        print("That is neither an App ID alone (cli_...) nor a URL.")
        return ask_connection()
    return {"webhook": checked_webhook(answer), "secret": getpass.getpass("Signing secret (Enter if none): ") or None}


def connect(webhook: str | None = None, secret: str | None = None, **app: Any) -> int:
    if secret and webhook is None and Settings(HOME).app:
        app["app"] = True
    if not any(app.values()) and (webhook is not None or secret is not None):
        setup_webhook(webhook, secret)
    elif any(app.values()):
        if webhook is not None:
            raise Problem("Choose one: --app or --webhook.")
        if not can_have_buttons():
            raise Problem(
                "setup --app needs callback_server.py beside this script, on Linux, macOS or WSL. For cards alone, "
                f"put FEISHU_APP_ID, FEISHU_APP_SECRET and FEISHU_OWNER_ID in {HOME / '.env'}"
            )
        if app.get("app_id") and not secret and os.isatty(0):
            import getpass

            secret = getpass.getpass("App Secret: ")
        return run_server_program(encode({**app, "secret": secret}), "--setup")
    elif not os.isatty(0):
        raise Problem(f"Say what to connect: {our_command('setup', '--app')}, or --webhook URL")
    elif connection := ask_connection():
        return connect(**connection)
    else:
        print(f"Skipped. Later: {our_command('setup')}")
    return 0


def setup(**connection: Any) -> int:
    if not our_hooks(read_state(CLAUDE_SETTINGS), "Stop"):
        print(f"Note: no card comes from Claude Code until the hooks are registered: {our_command('install')}")
    try:
        return connect(**connection)
    except KeyboardInterrupt:
        print(f"\nInterrupted. To go on: {our_command('setup')}")
        raise


def card_lines(element: Json) -> Iterator[str]:
    if element["tag"] == "collapsible_panel":
        yield f"▸ {element['header']['title']['content']}: {element['elements'][0]['content']}"
    elif element["tag"] != "hr":
        yield from element.get("text", element)["content"].replace("**", "").split("\n")
    yield ""


def demo() -> int:
    import tempfile

    settings = Settings(Path.cwd())
    title, thinking, answer = DEMO_TURN[settings["NOTIFY_LANG"]]
    asked_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 154))
    reply = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": answer}]
    entries = [
        {"type": "user", "timestamp": asked_at, "message": {"content": title}},
        {"type": "ai-title", "aiTitle": title},
        {"type": "assistant", "message": {"content": reply}},
    ]
    with tempfile.TemporaryDirectory() as folder:
        transcript = Path(folder, "demo.jsonl")
        transcript.write_bytes(b"\n".join(map(encode, entries)))
        event = {"hook_event_name": "Stop", "transcript_path": str(transcript)}
        hook = Hook(event, settings, time.time())
        plan = plan_stop(hook, finished_turn(hook, wait=False))
    assert plan.notice
    notice = compressed(plan.notice, hook) if plan.compress else plan.notice
    if not settings.destination:
        card = render(notice._replace(as_text=False))["card"]
        lines = [line for element in card["body"]["elements"] for line in card_lines(element)]
        print(f"┌ {notice.title}", *(f"│ {line}" for line in [notice.asked, "", *lines[:-1]]), "└", sep="\n")
        print(f"To get this card in Feishu: {our_command('install')}")
    else:
        deliver_now(notice._replace(footer=say(notice.lang, "sample")), settings.destination)
        print("Sent the sample card to Feishu.")
    return 0


def check_hooks() -> str:
    import shlex

    settings = read_json_object(CLAUDE_SETTINGS)
    if missing := [event for event in EVENTS if not our_hooks(settings, event)]:
        raise Problem(
            f"not registered for {', '.join(missing)}. If they once were, something has rewritten {CLAUDE_SETTINGS}, "
            f"as provider switchers do: add them to its template too. Run: {our_command('install')}"
        )
    if settings.get("disableAllHooks"):
        raise Problem(f"disableAllHooks is set in {CLAUDE_SETTINGS}: remove it")
    commands = {string(entry.get("command")) for event in EVENTS for entry in our_hooks(settings, event)}
    for word in (word for command in commands for word in shlex.split(command)):
        if os.path.isabs(word) and not os.path.exists(word):
            raise Problem(f"they run {word}, which is gone. Run: {our_command('install')}")
    return f"registered in {CLAUDE_SETTINGS}"


def check_settings(settings: Settings) -> str:
    if settings.problems:
        raise Problem("\n       ".join(settings.problems))
    return f"no bad values for {settings.project}"


def check_state() -> str:
    with open_private(STATE / "probe", "wb") as file:
        file.write(b"probe")
    remove(STATE / "probe")
    return f"{HOME} is writable, with {len(list(OUTBOX.glob('*.json')))} in the outbox"


def check_feishu(settings: Settings) -> str:
    if not settings.destination:
        raise Problem(f"neither an app nor a webhook is set up. Run: {our_command('setup')}")
    deliver_now(welcome_notice(settings), settings.destination)
    return f"sent a test card through {settings.destination}"


def check_llm(llm: Llm) -> str:
    if llm.mode == "none":
        return "llm_mode is none"
    compress(llm, DEMO_TURN[llm.lang][2])
    return f"llm_mode is {llm.mode}, and {llm.model} at {host_of(llm.url)} answers"


def check_buttons() -> str:
    import subprocess

    if not can_have_buttons():
        return "none: they need callback_server.py beside this script, on Linux, macOS or WSL"
    command = [*python_command(str(SERVER_SCRIPT)), "--check"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if done.returncode:
        raise Problem(done.stderr.strip().rpartition("\n")[2])
    return done.stdout.strip()


def doctor() -> int:
    settings = Settings(current_project())
    checks: dict[str, Callable[[], str]] = {
        "Hooks": check_hooks,
        "Settings": lambda: check_settings(settings),
        "State": check_state,
        "Feishu": lambda: check_feishu(settings),
        "LLM": lambda: check_llm(settings.llm),
        "Buttons": check_buttons,
    }
    print(f"claude-notify {__version__}, Python {sys.version.split()[0]}")
    broken = False
    for name, check in checks.items():
        try:
            print(f"ok     {name}: {check()}", flush=True)
        except (Problem, OSError, ValueError) as problem:
            print(f"BROKEN {name}: {mask(str(problem))}", flush=True)
            broken = True
    if until := muted_until():
        print(f"Muted for another {duration(until - time.time())}. To end that: {our_command('unmute')}")
    recent = [line.decode("utf-8", "replace") for line in lines_backwards(LOG_FILE, 1) if line][:10]
    print(f"\nLast decisions, from {LOG_FILE}:", *(reversed(recent) if recent else ["none yet"]), sep="\n  ")
    return int(broken)


def start_mute(length: str) -> str:
    """Returns how long it lasts. Raises ValueError for a length without its unit."""
    seconds = parse_seconds(length if length[-1:].isalpha() else "")
    write_atomically(MUTE_FILE, repr(time.time() + seconds).encode(), 0o600)
    return duration(seconds)


def mute(length: str) -> int:
    try:
        print(f"Muted for {start_mute(length)}. To end that: {our_command('unmute')}")
    except ValueError:
        raise Problem(f"Cannot mute for {length!r}: give a time with its unit, such as 30m, 2h or 1d.") from None
    return 0


def unmute() -> int:
    MUTE_FILE.unlink(missing_ok=True)
    print("Cards are on.")
    return 0


# --- 13. Main --------------------------------------------------------------------------------------------------------


def run_command(arguments: list[str]) -> int:
    import argparse

    parser = argparse.ArgumentParser(
        prog="claude-notify" if INSTALLED_BY_PIP else "claude_notify.py",
        description="Feishu/Lark cards for Claude Code. With no command, handles one hook event from stdin.",
    )
    parser.add_argument("--version", action="version", version=f"claude-notify {__version__}")
    parser.add_argument("--dry-run", action="store_true", help="print the message for the event on stdin; send nothing")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    table: list[tuple[Callable[..., int], str]] = [
        (install, "register the hooks in Claude Code's settings.json"),
        (uninstall, "remove those hooks"),
        (setup, "connect a Feishu app or webhook, and send a test card"),
        (demo, "send a sample card, or show it here if Feishu is not set up"),
        (doctor, "check each link of the chain (sends a test card) and show the last decisions"),
        (mute, "send nothing for a while"),
        (unmute, "end the mute"),
    ]
    for function, summary in table:
        command = commands.add_parser(function.__name__, help=summary, description=summary)
        command.set_defaults(run=function)
        if function in (install, setup):
            command.add_argument("--app", action="store_true", help="create an app from one link, or test yours")
            command.add_argument("--new", action="store_true", help="create another app though one is set up")
            command.add_argument("--app-id", metavar="ID", help="use an app that you made yourself")
            command.add_argument("--owner", metavar="OPEN_ID", help="your open_id in that app, if you know it")
            command.add_argument("--webhook", metavar="URL", help="the webhook of a group's custom bot")
            command.add_argument("--secret", help="that app's secret, or that bot's signing secret")
        elif function is mute:
            command.add_argument("length", nargs="?", default=DEFAULT_MUTE, help="such as 30m, 2h (the default) or 1d")
    try:
        options = vars(parser.parse_args(arguments))
        if options["dry_run"] and "run" in options:
            parser.error("--dry-run takes an event on stdin, not a command")
    except SystemExit as stop:
        return int(bool(stop.code))  # argparse exits 2, which from a hook would make Claude continue
    if options.pop("dry_run"):
        dry_run(read_stdin())
    elif run := options.pop("run", None):
        return int(run(**options))
    else:
        parser.print_help()
    return 0


def run_quietly(job: Callable[[], None]) -> int:
    """The error boundary of the hook and its worker: one line in the log, and exit 0."""
    try:
        job()
    except Exception as error:
        log(f"no card: {error if isinstance(error, Problem) else repr(error)}")
    return 0


def main() -> int:
    arguments = sys.argv[1:]
    if is_hook_call():
        run_quietly(lambda: run_hook(hand_off_or_keep() if KEPT_EVENT is None else KEPT_EVENT))
        os._exit(0)  # Claude Code is waiting, and an orderly shutdown takes milliseconds
    if arguments[:1] == ["--worker"]:
        return run_quietly(lambda: work(read_stdin(), float(arguments[1])))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that cannot show Chinese still gets the rest
    try:
        return run_command(arguments)
    except (Problem, OSError) as problem:
        print(f"claude-notify: {problem}", file=sys.stderr)
        return int("--dry-run" not in arguments)
    except (KeyboardInterrupt, EOFError):
        return 130


if __name__ == "__main__":
    sys.exit(main())
