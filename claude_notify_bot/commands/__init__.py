"""The table of commands and buttons, and those too small for a file of their own."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import claude_notify as core
from claude_notify import Json, Problem, plain, string
from claude_notify_bot.cards.books import turn_page
from claude_notify_bot.cards.controls import new_card, toast
from claude_notify_bot.commands.diff import diff
from claude_notify_bot.commands.message import MessageHandler, Services, choice_card
from claude_notify_bot.commands.new import new
from claude_notify_bot.commands.status import press_show, press_status, status
from claude_notify_bot.commands.stop import press_stop, stop
from claude_notify_bot.commands.words import COMMAND, pass_words
from claude_notify_bot.owner import Owner
from claude_notify_bot.reply import Reply, Voice
from claude_notify_bot.wording import say

FOREIGN_SLASH = r"^[、／](?=[A-Za-z][\w:-]*(?:\s|$))"  # as a Chinese input method types it


def mute(handler: MessageHandler, arguments: str) -> None:
    try:
        seconds = core.start_mute(arguments or core.DEFAULT_MUTE)
    except ValueError:
        handler.voice.conclude(say(handler.lang, "mute_usage"))
    else:
        handler.voice.conclude(say(handler.lang, "muted", core.duration(seconds)))


def unmute(handler: MessageHandler, arguments: str) -> None:
    core.MUTE_FILE.unlink(missing_ok=True)
    handler.voice.conclude(say(handler.lang, "unmuted"))
    handler.services.outbox.wake()


def list_commands(handler: MessageHandler, arguments: str) -> None:
    lines = [f"{command.usage}  {say(handler.lang, command.summary)}" for command in COMMANDS.values()]
    handler.voice.conclude(say(handler.lang, "help"), plain("\n".join(lines)), plain(say(handler.lang, "help_rest")))


class Command(NamedTuple):
    usage: str
    summary: str  # a key of WORDING
    run: Callable[[MessageHandler, str], None]


COMMANDS = {
    "status": Command("/status", "help_status", status),
    "stop": Command("/stop", "help_stop", stop),
    "new": Command("/new [PROJECT] TEXT", "help_new", new),
    "diff": Command("/diff", "help_diff", diff),
    "mute": Command("/mute [30m|2h|1d]", "help_mute", mute),
    "unmute": Command("/unmute", "help_unmute", unmute),
    "help": Command("/help", "help_help", list_commands),
}


def with_plain_slash(text: str) -> str:
    return re.sub(FOREIGN_SLASH, "/", text)


def command_in(text: str) -> tuple[str, str]:
    """The name of one of ours, or "", and its arguments."""
    found = re.fullmatch(COMMAND, with_plain_slash(text))
    if found and found["name"].lower() in COMMANDS:
        return found["name"].lower(), found["arguments"] or ""
    return "", ""


def carry_out(handler: MessageHandler) -> None:
    def carry_out() -> None:
        reply = handler.reply
        if not reply.message.is_supported:
            raise Problem(say(handler.lang, "unsupported"))
        reply.text = with_plain_slash(reply.text)
        name, arguments = command_in(reply.text)
        if name:
            COMMANDS[name].run(handler, arguments)
        else:
            pass_words(handler)

    handler.guarded(carry_out)


def press_choose(owner: Owner, services: Services, value: Json) -> Json:
    lang, session = owner.settings.lang, services.sessions.find(string(value.get("session")), owner)
    if not session or not (taken := services.choices.take(string(value.get("message")), session.id, owner)):
        return toast("warning", say(lang, "used"))
    message, label = taken
    reply = Reply(message, owner, Voice(message.id, owner, services.outbox))
    reply.expect_no_run()
    carry_out(MessageHandler(reply, services, session))
    card = choice_card(lang, "which_session", message.text)
    card = card._replace(headline=say(lang, "you_chose", label), colour="grey")
    return {**toast("success", f"✓ {label}"), **new_card(card)}


def press_turn(owner: Owner, services: Services, value: Json) -> Json:
    if page := turn_page(value, owner.app):
        return new_card(page)
    return toast("warning", say(owner.settings.lang, "card_lost", core.host_name()))


# What a button's value says to `do`. Each returns the response to the click.
PRESSES: dict[str, Callable[[Owner, Services, Json], Json]] = {
    "choose": press_choose,
    "turn": press_turn,
    "status": press_status,
    "show": press_show,
    "stop": press_stop,
}
