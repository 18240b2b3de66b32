"""Cards that have pages."""

from __future__ import annotations

import functools
import secrets
import threading
from collections.abc import Callable
from typing import NamedTuple

import claude_notify as core
from callback_server import button_rows
from claude_notify import Block, BlockKind, Destination, Json, Notice, note
from claude_notify_bot.cards.controls import callback_button, new_card
from claude_notify_bot.wording import say

PAGE_SLACK_BYTES = 1900  # for a page's number, its notes and its two buttons
LEAST_BLOCK_BYTES = 300  # counting no block as less keeps a page within Feishu's number of elements
MAX_MENUS = 300
MAX_MENU_TEXT = 4_000_000  # characters that menus keep in all


def size_on_card(elements: object) -> int:
    """In bytes of MAX_BODY_BYTES, whichever of Feishu's two limits is the tighter."""
    raw = core.encode(elements)
    return max(len(raw), core.quoted_size(raw) * core.MAX_BODY_BYTES // core.MAX_QUOTED_BYTES + 1)


def block_size(block: Block) -> int:
    # As code, a table takes a few bytes more than as a table.
    return max(size_on_card(core.block_elements(block._replace(limit=len(block.text)), 0)), LEAST_BLOCK_BYTES)


def fitting_length(block: Block, start: int, room: int) -> int:
    """How many characters from `start` fit in so many bytes. It ends with a line, or else a word, where it can."""
    length = min(len(block.text) - start, room)
    while length and (size := block_size(block._replace(text=block.text[start : start + length]))) > room:
        length = min(length * room // size, length * 19 // 20)
    if start + length < len(block.text):
        for separator in "\n ":
            if (end := block.text.rfind(separator, start + length // 2, start + length)) >= 0:
                return end + 1 - start
    return length


def divisible(block: Block, room: int) -> list[Block]:
    """Markdown that needs several pages is taken apart, so that code stays code on the next page."""
    if block.kind not in (BlockKind.MARKDOWN, BlockKind.PLAN) or (len(block.text) < room and block_size(block) <= room):
        return [block]
    parts = []
    for language, text in core.split_fences(block.text):
        if language is not None:
            kind = BlockKind.LITERAL if block.kind is BlockKind.PLAN else BlockKind.CODE
            parts.append(Block(kind, text or " ", language=language))
        elif text.strip():
            parts.append(Block(block.kind, text))
    return parts


def paginate(blocks: list[Block], frame: Notice) -> list[list[Block]]:
    """Pages of which each fits in `frame` beside what that holds already. None if there is no room to speak of."""
    page_room = core.MAX_BODY_BYTES - size_on_card(core.card_message(frame)) - PAGE_SLACK_BYTES
    if page_room < 3000:
        return []
    pages: list[list[Block]] = [[]]
    room = page_room
    for block in [part for whole in blocks for part in divisible(whole, page_room)]:
        start = 0
        while start < len(block.text):
            if room < 3 * LEAST_BLOCK_BYTES:
                pages.append([])
                room = page_room
            length = fitting_length(block, start, room)
            piece = block._replace(text=block.text[start : start + length], limit=length)
            start += length
            if length:
                pages[-1].append(piece)
            room -= block_size(piece)
            if start < len(block.text):
                pages.append([])
                room = page_room
                if length and not piece.text.endswith("\n"):
                    pages[-2].append(note(say(frame.lang, "line_goes_on")))
                    pages[-1].append(note(say(frame.lang, "line_went_on")))
    return pages


def page_buttons(lang: str, index: int, count: int, value: Json) -> list[Json]:
    turns = [(label, page) for label, page in (("previous", index - 1), ("next", index + 1)) if 0 <= page < count]
    return button_rows([callback_button(say(lang, label), {**value, "page": page}) for label, page in turns])


class Menu(NamedTuple):
    app: Destination
    press: Callable[[Json], Json]  # from a button's value to the click's response
    text_length: int


class Menus:
    """The buttons of the latest cards that are not requests."""

    def __init__(self) -> None:
        self._by_key: dict[str, Menu] = {}
        self._lock = threading.Lock()

    def add(self, app: Destination, press: Callable[[Json], Json], text_length: int = 0) -> Json:
        """Returns what each of its buttons must have in its value."""
        key = secrets.token_hex(8)
        with self._lock:
            self._by_key[key] = Menu(app, press, text_length)
            while len(self._by_key) > MAX_MENUS or self._text_length() > MAX_MENU_TEXT:
                del self._by_key[next(iter(self._by_key))]
        return {"menu": key}

    def _text_length(self) -> int:
        return sum(menu.text_length for menu in self._by_key.values())

    def find(self, key: str) -> Menu | None:
        return self._by_key.get(key)


class Book:
    """A card with pages. They are made when one is first turned."""

    def __init__(
        self, menus: Menus, app: Destination, make_pages: Callable[[], list[Notice]], text_length: int
    ) -> None:
        self._pages = functools.cache(make_pages)
        self.value = menus.add(app, self._turn, text_length)
        self.restyle: Callable[[Notice], Notice] = lambda notice: notice

    def page(self, index: int) -> Notice:
        """A negative index counts from the end."""
        pages = self._pages()
        index %= len(pages)
        notice = pages[index]
        if len(pages) == 1:
            return notice
        number = core.block_element(note(say(notice.lang, "page", index + 1, len(pages))), 0)
        buttons = page_buttons(notice.lang, index, len(pages), self.value)
        return self.restyle(notice._replace(controls=(*notice.controls, number, *buttons)))

    def _turn(self, value: Json) -> Json:
        return new_card(self.page(int(core.number(value.get("page")))))


def with_earlier_pages(notice: Notice, menus: Menus, app: Destination) -> tuple[Notice, Book | None]:
    """An answer that does not fit opens at its ending, with a button that leads back through the rest."""
    index = core.answer_index(notice)
    if index < 0 or notice.as_text:
        return notice, None
    answer = notice.blocks[index]
    crowded = core.fit(notice._replace(footer=notice.footer + " " * PAGE_SLACK_BYTES))
    if not crowded or core.answer_index(crowded) < 0:
        return notice, None
    shown = crowded.blocks[core.answer_index(crowded)].limit
    if len(answer.text) <= shown:
        return notice, None
    ending = notice._replace(
        blocks=[block._replace(limit=shown) if block is answer else block for block in notice.blocks]
    )

    def make_pages() -> list[Notice]:
        cut = len(answer.text) - shown
        line_end = answer.text.find("\n", cut, cut + 200)
        frame = notice._replace(blocks=[])
        pages = paginate([Block(BlockKind.MARKDOWN, answer.text[: max(cut, line_end)])], frame)
        return [*(frame._replace(blocks=page) for page in pages), ending]

    book = Book(menus, app, make_pages, len(answer.text))
    return ending._replace(controls=(callback_button(say(notice.lang, "previous"), {**book.value, "page": -2}),)), book
