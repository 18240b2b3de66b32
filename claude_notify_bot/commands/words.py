"""Words that are no command of ours: a prompt, an answer, or one of Claude Code's commands."""

from __future__ import annotations

import functools
import os
import re

import claude_notify as core
from callback_server import CONFIRM_SECONDS, Action, Request
from claude_notify import Json, Problem, mapping
from claude_notify_bot.cards.request import MAX_REASON_LENGTH
from claude_notify_bot.cards.request_view import view_of
from claude_notify_bot.claude.bridge import Bridge
from claude_notify_bot.claude.channel import Channel
from claude_notify_bot.claude.run import Run
from claude_notify_bot.commands.message import MessageHandler
from claude_notify_bot.courier import fate_of, output_block
from claude_notify_bot.reply import Errand, Fate, Reply
from claude_notify_bot.session import Session
from claude_notify_bot.wording import say

COMMAND = r"(?s)/(?P<name>[^\W\d][\w:-]*)(?:\s+(?P<arguments>.*))?"


def run_command(session: Session, reply: Reply, channel: Channel, prompt: str) -> Json | None:
    found = re.fullmatch(COMMAND, prompt)
    assert found
    name, arguments, commands, lang = found["name"], found["arguments"] or "", channel.commands(), reply.lang
    if name not in commands:
        raise Problem(say(lang, "no_such_command", name))
    if commands[name]:
        return channel.run_command(session.id, name, arguments, is_own=True)
    if name == "clear" and isinstance(channel, Run):
        raise Problem(say(lang, "clear_needs_terminal"))
    if name not in ("compact", "clear"):
        raise Problem(say(lang, "opens_panel", name))
    answer = channel.run_command(session.id, name, arguments, is_own=False)
    if fate_of(answer, lang)[0] is not Fate.ENTERED:
        return answer
    if isinstance(channel, Bridge):
        reply.voice.session = channel.conversation  # /clear has begun another
    output = output_block(mapping(answer.get("result")).get("text"))
    reply.voice.conclude(say(lang, "command_done", session.name, name), *output)
    return None


def send_to(handler: MessageHandler, session: Session) -> None:
    reply = handler.reply
    handler.is_about(session)
    found = re.fullmatch(COMMAND, reply.text)
    if found and not os.path.exists(f"/{found['name']}"):  # or the words only begin with a path
        reply.errand = Errand(functools.partial(run_command, session, reply), waits_for_idle=True)
    session.receive(reply)


def answer_request(handler: MessageHandler, request: Request) -> None:
    """Words never approve. They answer a single question, or can become the reason for a refusal."""
    reply, lang, questions = handler.reply, handler.lang, core.questions_of(request.event.fields)
    session = handler.services.sessions.find(request.event.session)
    assert session
    handler.is_about(session)

    def answer() -> None:
        turn_ends = session.turn_ends
        if not request.decide(Action.ALLOW, {"text0": [reply.text]}, CONFIRM_SECONDS):
            raise Problem(request.verdict.describe())
        reply.serve_as_answer()
        if not request.event.field("agent_id"):
            session.note_words_from_chat(turn_ends)
        reply.voice.react(say(lang, "answered_with", session.name))
        reply.voice.conclude_quietly()

    if reply.message.attachments or len(questions) > 1 or re.fullmatch(COMMAND, reply.text):
        raise Problem(say(lang, "card_is_open"))
    words = "\n".join(filter(None, [view_of(request).card.words, reply.text]))  # on a phone, they come in bursts
    if not questions and len(words) <= MAX_REASON_LENGTH and view_of(request).summon(words):
        reply.voice.conclude_quietly()
    elif questions and view_of(request).card.can_be_approved():
        handler.in_thread(answer)
    else:
        raise Problem(say(lang, "card_is_open"))


def pass_words(handler: MessageHandler) -> None:
    reply = handler.reply
    requests = [each for each in handler.services.requests.waiting() if handler.owner.has(each.view.destination)]
    session = handler.named_session()
    for request in requests:
        # The first card of a thread may be another session's than the message that was quoted.
        if view_of(request).message_id in reply.message.quoted and (not session or session.id == request.event.session):
            answer_request(handler, request)
            return
    if not session and any(map(handler.services.choices.is_open, reply.message.quoted)):
        raise Problem(say(handler.lang, "card_is_open"))  # the words may be meant as the choice
    if not session and handler.quotes_the_unknown():
        raise Problem(say(handler.lang, "unknown_card"))
    if not (session := session or handler.current_session()):
        return
    # Words cannot be meant for a card that was not in the chat when they were written.
    shown = [each for each in requests if each.event.session == session.id and view_of(each).shown_at < reply.written]
    if shown and not (reply.message.quoted or reply.message.attachments or re.fullmatch(COMMAND, reply.text)):
        answer_request(handler, max(shown, key=lambda request: view_of(request).shown_at))
    else:
        send_to(handler, session)
