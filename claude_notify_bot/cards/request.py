"""A permission request in the chat: its pages, what it hides, its outcome."""

from __future__ import annotations

import re
from collections.abc import Callable

import claude_notify as core
from callback_server import Action, action_style, button_rows, grant_blocks, offered_actions, reason_label
from claude_notify import Block, HookEvent, Json, Notice, mapping, mappings, note, plain, string
from claude_notify_bot.cards.controls import callback_button, submit_button, text_input
from claude_notify_bot.cards.pages import page_of, paginate, shows_whole
from claude_notify_bot.wording import say

MAX_REASON_LENGTH = 1000  # of words that a button can carry
MAX_OPTION_BUTTONS = 8
MAX_MENU_OPTIONS = 40  # in all of a card's drop-down menus


class RequestCard:
    """A request in the chat. It offers an approval only once it has shown all that could matter."""

    def __init__(self, event: HookEvent, token: str) -> None:
        self._fields, self._token, self._lang = core.with_short_paths(event), token, event.settings.lang
        self._actions = offered_actions(event)
        self._grants = grant_blocks(event)
        length = core.search_length(self._fields, core.MAX_REQUEST_LENGTH)
        if sum(len(string(value)) for value in mapping(self._fields.get("tool_input")).values()) > length:
            length = 3 * core.MAX_BODY_BYTES  # only its opening will be shown
        self._request = core.MaskedRequest(self._fields, self._lang, list(self._grants.values()), length)
        self._masked_blocks = self._request.masked
        size = sum(len(core.encode_text(block.text)) for block in self._masked_blocks)
        self._is_too_large = self._request.is_cut or size > core.MAX_REQUEST_LENGTH
        self._heading = core.request_heading(event, self._masked_blocks[0])
        self.words = ""  # that the owner wrote to it
        self._is_audited = False  # whether the tenant refuses addresses and phone numbers
        self.start_over(reveal=False)

    def start_over(self, *, reveal: bool) -> None:
        blocks = self._request.revealed if reveal else self._masked_blocks
        self._is_revealed, self._hides_something = reveal, self._request.is_doubtful and not reveal
        if self._is_audited and not reveal:
            self._hides_something |= any(re.search(core.PHONE_NUMBER, block.text) for block in blocks)
        if self._is_audited:
            middle = r"[ ]\2[ ]" if reveal else "****"
            blocks = [block._replace(text=core.without_contacts(block.text, middle)) for block in blocks]
        blocks = [*self._heading.blocks, *(part for block in blocks for part in core.folded_plan(block, self._lang))]
        self._pages = self._divide(blocks)
        self._index, self._seen = 0, {0}

    def _divide(self, blocks: list[Block]) -> list[list[Block]]:
        controls = (*self._approvals(), *self._refusals())
        frame = self._heading._replace(blocks=self._notes(), controls=controls)
        if self._is_too_large or shows_whole(frame._replace(blocks=[*blocks, *frame.blocks])):
            return [blocks]
        return paginate(blocks, frame) or [blocks]

    def for_audit(self) -> Notice:
        self._is_audited = True
        self._heading = core.for_audit(self._heading)
        self.start_over(reveal=False)
        return self.notice()

    def turn_to(self, index: int) -> None:
        if 0 <= index < len(self._pages):
            self._index = index
            self._seen.add(index)

    def _button(self, action: Action, make: Callable[[str, Json, str], Json] = callback_button) -> Json:
        return make(self._actions[action], {"id": self._token, "action": action.value}, action_style(action))

    def _label(self, text: object, prefix: str = "") -> Json:
        """For one of the request's own strings."""
        shown = self._request.conceal(string(text), "", reveal=self._is_revealed)
        line = core.visible(core.clip(prefix + shown, 80), prose=True) or "-"
        if self._is_audited:
            line = core.without_contacts(line)
        return core.plain_text(line)

    def _question_controls(self, number: int, question: Json, *, has_menu: bool) -> list[Json]:
        count = len(core.questions_of(self._fields))
        prefix = f"{say(self._lang, 'question_number', number + 1, count)} · " if count > 1 else ""
        controls = [{"tag": "div", "text": self._label(question.get("question"), prefix)}]
        options = mappings(question.get("options"))
        if options and has_menu:
            menu: Json = {
                "tag": "multi_select_static" if question.get("multiSelect") else "select_static",
                "name": f"q{number}",
                "required": False,
                "placeholder": core.plain_text(say(self._lang, "choose")),
                "options": [
                    {"text": self._label(each.get("label")), "value": str(n)} for n, each in enumerate(options)
                ],
                "width": "fill",
            }
            if not question.get("multiSelect"):  # a choice cannot be taken back otherwise
                menu["options"].append({"text": core.plain_text(say(self._lang, "none_of_these")), "value": "none"})
            controls.append(menu)
        return [
            *controls,
            text_input(f"text{number}", say(self._lang, "own_words"), self._sent_only_with(Action.ALLOW)),
        ]

    def _sent_only_with(self, action: Action) -> str:
        return say(self._lang, "sent_only_with", self._actions[action])

    def _option_buttons(self, options: list[Json]) -> list[Json]:
        """One tap answers. Other words have a field below."""
        value = {"id": self._token, "action": Action.ALLOW.value}
        buttons = [
            callback_button(self._label(option.get("label"))["content"], {**value, "option": str(index)}, "primary")
            for index, option in enumerate(options)
        ]
        field = text_input("text0", say(self._lang, "own_words"), self._sent_only_with(Action.ALLOW))
        submit = submit_button(self._actions[Action.ALLOW], value)
        return [*buttons, {"tag": "form", "name": "answers", "elements": [field, submit]}]

    def _approvals(self) -> list[Json]:
        """The fields have the names of the page's, and are read by the same code."""
        if not (questions := core.questions_of(self._fields)):
            return button_rows([self._button(action) for action in self._actions if action.approves])
        options = mappings(questions[0].get("options"))
        if len(questions) == 1 and not questions[0].get("multiSelect") and 0 < len(options) <= MAX_OPTION_BUTTONS:
            return self._option_buttons(options)
        has_menu = sum(len(mappings(question.get("options"))) for question in questions) <= MAX_MENU_OPTIONS
        elements = []
        for number, question in enumerate(questions):
            elements += self._question_controls(number, question, has_menu=has_menu)
        elements.append(self._button(Action.ALLOW, submit_button))
        if len(questions) > 1:
            value = {"id": self._token, "action": Action.ALLOW.value, "anyway": "1"}
            elements.append(submit_button(say(self._lang, "send_anyway"), value))
        return [{"tag": "form", "name": "answers", "elements": elements}]

    def _refusals(self) -> list[Json]:
        if self.words:
            value = {"id": self._token, "action": Action.DENY.value, "words": self.words}
            said = core.block_element(
                plain(say(self._lang, "words_decide_nothing", core.short_line(self.words, 100))), 0
            )
            if core.request_headline(self._fields) == "plan":  # whose plain refusal would seem to send them too
                send_back = callback_button(say(self._lang, "revise_with_words"), value, "danger")
                return [said, send_back, self._button(Action.INTERRUPT)]
            deny = callback_button(say(self._lang, "deny_with_words"), value, "danger")
            return [said, deny, self._button(Action.DENY), self._button(Action.INTERRUPT)]
        reason = text_input("reason", reason_label(self._fields, self._lang), self._sent_only_with(Action.DENY))
        form = {"tag": "form", "name": "refusal", "elements": [reason, self._button(Action.DENY, submit_button)]}
        return [form, self._button(Action.INTERRUPT)]  # outside the form: Claude Code drops its reason

    def _notes(self) -> list[Block]:
        if self._hides_something:
            return [note(say(self._lang, "reveal_first"))]
        if self._request.has_secrets:
            return [note(core.say(self._lang, "masked"))]
        return []

    def _page(self, controls: list[Json], notes: list[Block]) -> Notice:
        frame = self._heading._replace(blocks=[*self._notes(), *notes], controls=(*controls, *self._refusals()))
        return page_of(frame, self._pages, self._index, {"id": self._token})

    def can_be_approved(self) -> bool:
        if self._is_too_large or self._hides_something or len(self._seen) < len(self._pages):
            return False
        return shows_whole(self._page(self._approvals(), []))

    def notice(self) -> Notice:
        """The card as it should be now."""
        if self.can_be_approved():
            return self._page(self._approvals(), [])
        if self._hides_something and not self._is_too_large:
            reveal = callback_button(say(self._lang, "reveal"), {"id": self._token, "reveal": True}, "primary")
            page = self._page([reveal], [])
        elif len(self._seen) < len(self._pages):
            page = self._page([], [note(say(self._lang, "read_on"))])
        else:
            return self._page([], [plain(say(self._lang, "too_large"))])
        if not shows_whole(page):
            self._seen.discard(self._index)
        return page

    def closed(self, outcome: str, colour: str, lines: list[str], *, granted: Action | None = None) -> Notice:
        """Without buttons, and masked again."""
        count = len(self._masked_blocks) - len(self._grants)
        grants = dict(zip(self._grants, self._masked_blocks[count:]))
        blocks = self._masked_blocks[:count] + [block for action, block in grants.items() if action is granted]
        blocks = [block._replace(text=block.text[: core.MAX_BODY_BYTES + 1]) for block in blocks]
        blocks = [part for block in blocks for part in core.folded_plan(block, self._lang)]
        notice = self._heading._replace(
            headline=say(self._lang, outcome),
            colour=colour,
            blocks=[plain("\n".join(lines)), *self._heading.blocks, *blocks],
            cut_note="",
            awaited=True,
        )
        if self._is_audited:
            return core.for_audit(notice)
        return notice
