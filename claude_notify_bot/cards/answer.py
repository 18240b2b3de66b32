"""The buttons on an answer's card: the files that it names, and Continue after a failure."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

import claude_notify as core
from callback_server import button_rows
from claude_notify import Notice, visible
from claude_notify_bot.cards.controls import callback_button
from claude_notify_bot.session import Session
from claude_notify_bot.wording import say

MAX_FILE_BUTTONS = 5
MAX_NAMES = 200  # that are looked for on disk
MAX_READINGS = 12  # of each
# In backticks, or as a link's target, a name may have spaces. Otherwise it needs a suffix.
SUFFIX = r"\.[A-Za-z0-9]{1,8}(?![A-Za-z0-9_/\\-]|\.[A-Za-z0-9])"
FILE_NAME = rf"""(?x) `([^`\n]{{1,300}})` | \]\(([^()\n]{{1,300}})\)
    | ([^\s`'"()\[\]<>*,;:，。；：、（）「」“”]{{1,300}}{SUFFIX})"""


def file_in(folder: str, name: str) -> Path | None:
    """The regular file that a name leads to, links resolved, if that is inside the folder."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = Path(folder, os.path.expanduser(name))
        if path.drive.lower() != Path(folder).drive.lower():  # Windows would sign in to any server that a name names
            return None
        path = Path(os.path.realpath(path))
        if path.is_relative_to(os.path.realpath(folder)) and path.is_file():
            return path
    return None


def readings_of(name: str) -> list[str]:
    """The longest first. Chinese runs into a name without a space, so it may begin after any such character."""
    name = re.sub(r"[:#]L?[0-9][0-9:L-]*$", "", name)
    return [name, *(name[letter.end() :] for letter in list(re.finditer("[^ -~]", name))[-MAX_READINGS:])]


def files_named(text: str, folder: str) -> list[str]:
    """From the folder; those that are named last, if there are too many."""
    names, paths = [], []
    for *quoted, bare in re.findall(FILE_NAME, text[-20_000:]):
        names += [*re.findall(f".+?{SUFFIX}", bare), "".join(quoted) or bare]  # 改了a.md和b.md holds two
    for name in list(dict.fromkeys(names))[-MAX_NAMES:]:
        files = (file_in(folder, reading) for reading in readings_of(name))
        paths.append(next(filter(None, files), None))
    found = [os.path.relpath(path, os.path.realpath(folder)) for path in dict.fromkeys(paths) if path]
    return [name for name in found if core.mask(name) == name][-MAX_FILE_BUTTONS:]


def with_file_buttons(notice: Notice, session: Session) -> Notice:
    index = core.answer_index(notice)
    if index < 0 or notice.as_text:
        return notice
    value, buttons = {"do": "file", "session": session.id}, []
    for name in files_named(notice.blocks[index].text, session.launch.folder):
        label = visible(name if len(name) <= 40 else "…" + name[-39:])
        buttons.append(callback_button(f"📎 {label}", {**value, "path": name}))
    return notice._replace(controls=(*notice.controls, *button_rows(buttons)))


def with_continue_button(notice: Notice) -> Notice:
    button = callback_button(say(notice.lang, "continue"), {"do": "continue", "session": notice.session}, "primary")
    return notice._replace(controls=(*notice.controls, button))
