"""/mode and /model."""

from __future__ import annotations

import functools
import re
import time
from pathlib import Path

import claude_notify as core
from callback_server import CONFIRM_SECONDS, MODE_NAMES, may_offer_auto, mode_name, wait_until
from claude_notify import HookEvent, Json, Problem, mapping, plain, string
from claude_notify_bot.cards.request_view import view_of
from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.claude.run import Run
from claude_notify_bot.commands.message import MessageHandler
from claude_notify_bot.courier import fate_of
from claude_notify_bot.reply import Errand, Fate
from claude_notify_bot.session import Session
from claude_notify_bot.wording import say

CHOOSABLE_MODES = ("default", "acceptEdits", "plan", "auto")  # those that Shift+Tab reaches
SHORT_NAMES = {"default": ["默认", "手动"], "acceptEdits": ["接受编辑"]}


def mode_named(name: str, lang: str) -> str:
    """By Claude Code's name for it, or the terminal's. Raises Problem."""

    def bare(text: str) -> str:
        return re.sub(r"[\s_-]|mode|模式", "", text.lower())

    for mode in CHOOSABLE_MODES:
        if bare(name) in map(bare, [mode, *MODE_NAMES[mode], *SHORT_NAMES.get(mode, [])]):
            return mode
    raise Problem(say(lang, "no_such_mode", ", ".join(CHOOSABLE_MODES)))


def show_mode(handler: MessageHandler, session: Session) -> None:
    mode, lang = session.launch.mode or "default", handler.lang
    others = [f"/mode {each}  {mode_name(each, lang)}" for each in CHOOSABLE_MODES if each != mode]
    handler.voice.conclude(say(lang, "mode_is", session.name, mode_name(mode, lang)), plain("\n".join(others)))


def offer_with_approval(handler: MessageHandler, session: Session, mode: str) -> None:
    """Claude Code gives no other way to change a terminal's mode."""
    lang, launch, voice = handler.lang, session.launch, handler.voice
    if mode == "auto" and not may_offer_auto(Path(launch.project), launch.options or []):
        raise Problem(say(lang, "no_auto_mode"))
    session.wish_for_mode(mode, lambda: voice.tell(say(lang, "mode_changed", session.name, mode_name(mode, lang))))
    requests = [each for each in handler.services.requests.of_session(session.id) if takes_mode(each.event)]
    voice.conclude(say(lang, "mode_on_open" if requests else "mode_on_next", mode_name(mode, lang)))
    if requests:
        view_of(requests[0]).offer_mode(mode)


def takes_mode(event: HookEvent) -> bool:
    return not (event.field("agent_id") or core.questions_of(event.fields))


def set_mode(handler: MessageHandler, session: Session, mode: str, channel: Channel, prompt: str) -> Json | None:
    if isinstance(channel, Run):
        answer = channel.ask({"subtype": "set_permission_mode", "mode": mode})
    else:
        answer = channel.run_command(session.id, "plan", "", is_own=False)
    if fate_of(answer, handler.lang)[0] is not Fate.ENTERED:
        return answer
    if isinstance(channel, Run) and (reported := string(mapping(answer.get("result")).get("mode"))):
        session.note_mode(channel, reported, time.time())
    is_confirmed = wait_until(lambda: session.launch.mode.replace("manual", "default") == mode, CONFIRM_SECONDS)
    line = "mode_changed" if is_confirmed else "mode_unconfirmed"
    handler.voice.conclude(say(handler.lang, line, session.name, mode_name(mode, handler.lang)))
    return None


def has_terminal(handler: MessageHandler, session: Session) -> bool:
    return bool(session.bridge) or handler.services.courier.sight(session).is_open


def mode(handler: MessageHandler, arguments: str) -> None:
    wanted = mode_named(arguments, handler.lang) if arguments else ""
    if not (session := handler.current_session()):
        return
    handler.is_about(session)
    is_in_terminal = has_terminal(handler, session)
    if not wanted or (is_in_terminal and session.launch.mode_is_live and wanted == session.launch.mode):
        show_mode(handler, session)
    elif is_in_terminal and not (wanted == "plan" and session.bridge):
        offer_with_approval(handler, session, wanted)
    else:
        handler.reply.errand = Errand(functools.partial(set_mode, handler, session, wanted), waits_for_idle=False)
        session.receive(handler.reply)


def set_model(handler: MessageHandler, session: Session, name: str, channel: Channel, prompt: str) -> Json | None:
    def saved_model() -> object:
        return core.read_state(core.CLAUDE_SETTINGS).get("model")

    before, answer = saved_model(), channel.set_model(session.id, name)
    if fate_of(answer, handler.lang)[0] is not Fate.ENTERED:
        return answer
    session.note_model(name)
    line = say(handler.lang, "model_changed", session.name, name)
    if not isinstance(channel, Run) and wait_until(lambda: saved_model() != before or before == name, 0.5):
        line += say(handler.lang, "model_saved")
    handler.voice.conclude(line)
    return None


def model(handler: MessageHandler, arguments: str) -> None:
    if not re.fullmatch(r"\w[!-~]{0,199}", arguments, re.ASCII):
        raise Problem(say(handler.lang, "model_usage"))
    if session := handler.current_session():
        handler.is_about(session)
        if not session.bridge and has_terminal(handler, session):
            raise Problem(say(handler.lang, "needs_mod", session.name))
        handler.reply.errand = Errand(functools.partial(set_model, handler, session, arguments), waits_for_idle=False)
        session.receive(handler.reply)
