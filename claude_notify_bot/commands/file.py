"""/file, and the buttons that fetch a file. Nothing else uploads one."""

from __future__ import annotations

import functools
import os
import re
import time
from pathlib import Path

import claude_notify as core
from callback_server import start_thread
from claude_notify import Json, Notice, Problem, plain, string
from claude_notify_bot.cards.answer import file_in
from claude_notify_bot.cards.controls import callback_button, toast
from claude_notify_bot.commands.message import MessageHandler, Services
from claude_notify_bot.feishu.files import MAX_UPLOAD_BYTES, send_file
from claude_notify_bot.owner import Owner
from claude_notify_bot.reply import Voice
from claude_notify_bot.session import Session
from claude_notify_bot.topics import Mention
from claude_notify_bot.wording import say

CREDENTIAL_FILE = r"""(?ix) (?:^|/)(?:
      \.(?:env|envrc|netrc|pgpass|npmrc|pypirc|htpasswd|dev\.vars)(?:[._-].*)? | id_(?:rsa|dsa|ecdsa|ed25519)[\w-]*
    | kubeconfig | pgpass\.conf | auth\.json | \.?(?:git-)?credentials(?:\.json)?
    | [^/]*\.(?:env|pem|key|p8|p12|pfx|jks|keystore|kdbx|ppk|ovpn|tfstate|tfvars)
    | \.(?:ssh|aws|gnupg|kube|docker|git)/.* )$"""
CREDENTIAL_WORD = r"(?i)(?:credential|secret|password|passwd|token|密码|密钥)[^/]*$"  # source files have these too
SEARCHED_AT_ONCE = 1_000_000  # characters


def has_secret(content: bytes) -> bool:
    """NULs make no file binary: a rotated log has them, as do a tar file and UTF-16."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        content = core.encode_text(content.decode("utf-16", "replace"))
    opening = content.lstrip(b"\0")[:8000].replace(b"\0", b"")
    if len(re.findall(rb"[\x01-\x07\x0e-\x1a]", opening)) > len(opening) // 25:  # random bytes have twice as many
        return False
    text = content.replace(b"\0", b"").decode("utf-8", "replace")
    pieces = (
        text[start : start + SEARCHED_AT_ONCE + core.SCAN_BYTES] for start in range(0, len(text), SEARCHED_AT_ONCE)
    )
    return any(map(core.find_secrets, pieces))


def has_secret_name(name: str) -> bool:
    return any(re.search(pattern, name.replace(os.sep, "/")) for pattern in (CREDENTIAL_FILE, CREDENTIAL_WORD))


def read_file(path: Path, lang: str) -> bytes:
    """Raises Problem or OSError."""
    size = path.stat().st_size
    if size > MAX_UPLOAD_BYTES:
        raise Problem(say(lang, "file_too_large", MAX_UPLOAD_BYTES >> 20))
    with path.open("rb") as file:
        if not (content := file.read(MAX_UPLOAD_BYTES)):
            raise Problem(say(lang, "file_is_empty"))
    return content


def deliver(session: Session, name: str, voice: Voice, owner: Owner, *, is_sure: bool) -> None:
    lang, folder = owner.settings.lang, os.path.realpath(session.launch.folder)
    voice.session = session.id
    try:
        if not (path := file_in(folder, name)):
            raise Problem(say(lang, "no_such_file", core.short_line(name, 100)))
        asked_for, name = name, os.path.relpath(path, folder)  # a link may have the more telling name
        content = read_file(path, lang)
        if not is_sure and (has_secret_name(asked_for) or has_secret_name(name) or has_secret(content)):
            value = {"do": "file", "session": session.id, "path": name, "is_sure": True}
            button = callback_button(say(lang, "send_unmasked"), value, "danger")
            blocks = [plain(say(lang, "may_be_secret", core.short_line(name, 200)))]
            voice.conclude_with(
                Notice(lang, "orange", say(lang, "really_send"), session.name, "", blocks, controls=(button,))
            )
            return
        message_id = send_file(owner.app, core.short_line(path.name, 200), content, lang)
    except (Problem, OSError) as problem:
        voice.conclude(say(lang, "not_sent", core.short_line(str(problem), 300)))
        return
    core.record_message(message_id, session.id, owner.app)
    voice.conclude_quietly()


def file(handler: MessageHandler, arguments: str) -> None:
    if not arguments:
        raise Problem(say(handler.lang, "file_usage"))
    if session := handler.current_session():
        handler.is_about(session)
        name = arguments.strip("`'\"“”")
        handler.in_thread(functools.partial(deliver, session, name, handler.voice, handler.owner, is_sure=False))


def press_file(owner: Owner, services: Services, session: Session, value: Json) -> Json:
    services.topics.note(owner.app, Mention(time.time(), session.id, is_unprompted=False))
    voice, name = Voice(value["card"], owner, services.outbox), string(value.get("path"))
    start_thread(functools.partial(deliver, session, name, voice, owner, is_sure=bool(value.get("is_sure"))))
    return toast("info", core.short_line(name, 60))
