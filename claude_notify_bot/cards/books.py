"""Long answers and diffs. Their text stays on disk, so that any server can turn their pages."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable
from pathlib import Path

import claude_notify as core
from claude_notify import Block, BlockKind, Destination, Json, Notice, string
from claude_notify_bot.cards.controls import callback_button
from claude_notify_bot.cards.pages import PAGE_SLACK_BYTES, page_asked_for, page_of, paginate
from claude_notify_bot.wording import say

BOOKS = core.STATE / "books"
MAX_BOOKS = 100


def book_path(key: str) -> Path:
    return BOOKS / core.digest(key)


def shelve(notice: Notice, app: Destination, earlier: int = 0) -> Json:
    """Returns what its buttons send. With `earlier`, the notice is the last page, after so much of its answer."""
    record = {"app": core.fingerprint(app), "notice": core.notice_fields(notice), "earlier": earlier}
    core.write_state(book_path(notice.key), record)
    return {"do": "turn", "book": notice.key}


def restyle_book(key: str, restyle: Callable[[Notice], Notice]) -> None:
    if record := core.read_state(book_path(key)):
        notice = restyle(core.notice_from(record.get("notice")))
        core.write_state(book_path(key), {**record, "notice": core.notice_fields(notice)})


@functools.lru_cache(maxsize=4)
def opened_book(path: Path, modified: float) -> tuple[str, Notice, list[list[Block]]]:
    """Its app, its frame and its pages."""
    record = core.read_state(path)
    notice, earlier = core.notice_from(record.get("notice")), int(core.number(record.get("earlier")))
    frame = notice._replace(blocks=[])
    if not earlier:
        return string(record.get("app")), frame, paginate(notice.blocks, frame)
    answer = notice.blocks[core.answer_index(notice)]
    pages = paginate([Block(BlockKind.MARKDOWN, answer.text[:earlier])], frame)
    return string(record.get("app")), frame, [*pages, notice.blocks]


def turn_page(value: Json, app: Destination) -> Notice | None:
    """None if the book is gone."""
    path = book_path(string(value.get("book")))
    own_app, frame, pages = opened_book(path, core.modified(path))
    if own_app != core.fingerprint(app) or not pages:
        return None
    return page_of(frame, pages, page_asked_for(value, len(pages)), {"do": "turn", "book": value["book"]})


def first_page(notice: Notice, app: Destination) -> Notice:
    notice = notice._replace(key=secrets.token_hex(12))
    frame = notice._replace(blocks=[])
    pages = paginate(notice.blocks, frame)
    return page_of(frame, pages, 0, shelve(notice, app) if len(pages) > 1 else {})


def with_earlier_pages(notice: Notice, app: Destination) -> Notice:
    """An answer that does not fit opens at its ending, with a button that leads back through the rest."""
    index = core.answer_index(notice)
    if index < 0 or notice.as_text:
        return notice
    answer = notice.blocks[index]
    crowded = core.fit(notice._replace(footer=notice.footer + " " * PAGE_SLACK_BYTES))
    if not crowded or core.answer_index(crowded) < 0:
        return notice
    shown = crowded.blocks[core.answer_index(crowded)].limit
    if len(answer.text) <= shown:
        return notice
    ending = notice._replace(blocks=[each._replace(limit=shown) if each is answer else each for each in notice.blocks])
    cut = len(answer.text) - shown
    value = shelve(ending, app, max(cut, answer.text.find("\n", cut, cut + 200)))
    previous = callback_button(say(notice.lang, "previous"), {**value, "page": -2})
    return ending._replace(controls=(previous, *ending.controls))
