"""The server's side of `setup --app`: pairing, and the test press."""

from __future__ import annotations

import threading
from collections.abc import Callable

import claude_notify as core
from callback_server import Peer, random_code, start_thread, wait_until
from claude_notify import Block, Delivery, Destination, Json, Notice, Outbox, OutboxEntry, Problem, Settings, plain
from claude_notify_bot.cards.controls import new_card, submit_button, text_input, toast
from claude_notify_bot.chat import Chat
from claude_notify_bot.feishu.link import LET_THROUGH, Link
from claude_notify_bot.wording import say

PRESS_SECONDS = 600
CONNECT_SECONDS = 25


class Trial:
    """`setup --app` at work. Nothing is saved until the owner's press has come all the way."""

    def __init__(self, peer: Peer, chat: Chat, outbox: Outbox, settings: Settings) -> None:
        self._peer, self._chat, self._outbox, self._settings = peer, chat, outbox, settings
        self._has_left = threading.Event()

    def _watch_peer(self) -> None:
        self._peer.wait_until_gone()
        self._has_left.set()

    def _wait(self, condition: Callable[[], object], seconds: float) -> bool:
        return wait_until(lambda: condition() or self._has_left.is_set(), seconds) and bool(condition())

    def _pair(self) -> None:
        """An open_id is valid in one app only, so the one way to learn it is to hear from its user."""
        self._chat.pairing_code = random_code()
        self._peer.tell_json({"pairing_code": self._chat.pairing_code})
        if not self._wait(lambda: self._chat.trial and self._chat.trial.owner, PRESS_SECONDS):
            raise Problem("The code did not arrive.")

    def _await_press(self, app: Destination) -> None:
        lang, welcome = self._settings.lang, core.welcome_notice(self._settings)._replace(awaited=True)
        pressed = threading.Event()

        def closed(outcome: str, colour: str, *blocks: Block) -> Notice:
            headline = f"{say(lang, outcome)} · {welcome.headline}"
            return welcome._replace(headline=headline, colour=colour, blocks=[*blocks, *welcome.blocks])

        def press() -> Json:
            pressed.set()
            confirmed = closed("was_confirmed", "green", plain(say(lang, "try_a_message")))
            return {**toast("success", "✓"), **new_card(confirmed)}

        self._chat.test_press = press
        # A form, as Deny and every answer are.
        test_button = submit_button(say(lang, "press"), {"do": "test"}, "primary_filled")
        form = {"tag": "form", "name": "test", "elements": [text_input("words", say(lang, "test_field")), test_button]}
        results: list[Delivery | Problem] = []

        def send() -> None:
            try:
                results.append(core.deliver_now(welcome._replace(controls=(form,)), app))
            except Problem as problem:
                results.append(problem)

        start_thread(send)  # a quick press can overtake Feishu's answer
        self._wait(lambda: results or pressed.is_set(), 5 * core.REQUEST_SECONDS)
        if results and isinstance(results[0], Problem):
            raise results[0]
        self._peer.tell_json({"is_sent": True})
        if not self._wait(pressed.is_set, PRESS_SECONDS):
            if results and isinstance(results[0], Delivery):
                unfinished = closed("was_over", "grey", plain(say(lang, "setup_over")))
                self._outbox.add(OutboxEntry(unfinished, app._replace(replaces=results[0].message_id)))
            raise Problem("No press arrived.")

    def run(self, app: Destination) -> None:
        chat = self._chat
        start_thread(self._watch_peer)
        try:
            chat.lang = self._settings.lang
            await_link(chat.link)
            if not app.owner:
                self._pair()
            assert chat.trial
            self._await_press(chat.trial)
            self._peer.tell_json({"owner": chat.trial.owner})
            self._has_left.wait(core.START_SECONDS)  # it saves the app meanwhile
        finally:
            chat.trial, chat.pairing_code = None, ""


def await_link(link: Link) -> None:
    wait_until(lambda: link.connected or link.problem, CONNECT_SECONDS)
    if not link.connected:
        raise Problem(f"The long connection failed: {link.problem or LET_THROUGH}")
