"""/new: a session in a project where one has run."""

from __future__ import annotations

import os
import re
from pathlib import Path

import claude_notify as core
from claude_notify import Problem
from claude_notify_bot.commands.message import MessageHandler
from claude_notify_bot.commands.words import send_to
from claude_notify_bot.wording import say


def new(handler: MessageHandler, arguments: str) -> None:
    reply, sessions = handler.reply, handler.services.sessions
    latest = {session.launch.project: session for session in sessions.of_owner(handler.owner)}
    projects = sorted(latest.values(), key=lambda session: session.launch.as_of, reverse=True)
    first_word, *rest = re.split(r"[\s，：,:]+", arguments, maxsplit=1)
    named = [each for each in projects if Path(each.launch.project).name.lower() == first_word.lower()]
    reply.text = "".join(rest) if named else arguments
    if not (reply.text or reply.message.attachments):
        raise Problem(say(handler.lang, "new_usage"))
    if not projects:
        raise Problem(say(handler.lang, "no_projects"))
    model = handler.named_session()
    if named and not (model and model.launch.project in [each.launch.project for each in named]):
        model = named[0] if len(named) == 1 else None
    if model:  # as a plain `claude` there would be
        launch = model.launch._replace(options=[], folder=model.launch.project, mode="")
        send_to(handler, sessions.add_new(launch, core.short_line(reply.text, 40)))
    else:
        labels = {each.id: core.mask(os.path.join(*Path(each.launch.project).parts[-2:])) for each in named or projects}
        remark = "" if named or not rest else say(handler.lang, "no_such_project", core.short_line(first_word, 30))
        handler.offer("which_project", labels, remark)
