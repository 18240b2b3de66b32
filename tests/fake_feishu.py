"""A strict stand-in for a Feishu custom bot. It refuses what Feishu is documented or reported to refuse."""

import base64
import hashlib
import hmac
import html
import json
import re
import threading
import time

from stand_in import StandIn, until

TOKEN = "0f3c9a52-7d41-4b6e-9c18-5a2e8d7b6f10"
LAYOUT = "direction padding horizontal_spacing vertical_spacing horizontal_align vertical_align"
# Tag: (required, optional).
PROPERTIES = {
    "markdown": ("content", "text_size text_align icon"),
    "div": ("", "text icon width"),
    "plain_text": ("content", "text_size text_color text_align lines"),
    "hr": ("", ""),
    "standard_icon": ("token", "color size"),
    "collapsible_panel": ("header", f"elements expanded background_color border {LAYOUT}"),
    "column_set": ("columns", "flex_mode horizontal_spacing horizontal_align background_style action"),
    "column": ("", f"elements width weight background_style action {LAYOUT}"),
    "button": (
        "behaviors",
        "text type size width icon disabled disabled_tips hover_tips confirm name value form_action_type",
    ),
    "form": ("name elements", LAYOUT),
    "input": ("", "name required placeholder default_value label input_type rows max_length width disabled"),
    "select_static": ("options", "name required placeholder initial_option initial_index type width disabled"),
    "multi_select_static": ("options", "name required placeholder selected_values type width disabled"),
}
PANEL_HEADER = "title background_color vertical_align padding width icon icon_position icon_expanded_angle"
COLOURS = "blue wathet turquoise green yellow orange red carmine violet purple indigo grey default"
BUTTON_TYPES = "default primary danger text primary_text danger_text primary_filled danger_filled laser"


CONTACTS = r"\w@[\w-]+\.[a-z]|(?<![0-9a-f])1[3-9][0-9]{9}(?![0-9a-f])"  # what a tenant's leak audit refuses


class Refusal(Exception):
    pass


def require(condition, sub_code, message):
    if not condition:
        raise Refusal(11246, f"ErrCode: {sub_code}; ErrMsg: {message}")


def only(value, allowed):
    require(set(value) <= set(allowed.split()), 200621, f"unknown property {set(value) - set(allowed.split())}")


def walk(value):
    yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from walk(child)


def tagged(value, tag=None):
    return [node for node in walk(value) if isinstance(node, dict) and "tag" in node and tag in (None, node["tag"])]


def outside_code(markdown):
    prose, fence = [], ""
    lines = markdown.split("\n")
    for previous, line in zip(["", *lines], lines):
        if fence:
            fence = "" if re.fullmatch(rf" {{0,3}}{fence}{fence[0]}* *", line) else fence
        elif opening := re.match(r"( *)(`{3,}(?=[^`]*$)|~{3,})", line):
            require(not opening[1], 200621, "a fence must start in column 0")
            require(not previous.strip(), 200621, "a fence directly after prose shows as backticks")
            fence = opening[2]
        else:
            prose.append(re.sub(r"(?<![`\\])(`+)(?!`).+?(?<!`)\1(?!`)", " ", line))
    require(not fence, 200621, "a fence is left open")
    return "\n".join(prose)


def check_markdown(markdown):
    """Returns the number of tables."""
    prose = outside_code(markdown)
    require(not re.search(r"!\[[^\]]*\][(\[]", prose), 200570, "card contains invalid image keys")
    for target in re.findall(r"\]\(([^)]*)\)|^ *\[[^\]]+\]: *(\S+)", prose, re.M):
        require(re.fullmatch(r"https?://[\w./?#=&%+:@~,;!$-]+", "".join(target), re.A), 230001, "invalid href")
    without_links = re.sub(r"\[[^][]*\]\([^)]*\)", "", prose)
    require(not re.search(r"https?://\w", without_links), 230001, "a bare URL may be cut")
    require(not re.search(r"&(?:reg|copy)", prose), 230001, "this would show as ® or ©")
    require(not re.search(r"<(a|link|person|font|text_tag|audio)\b", prose), 200621, "stray markup")
    return len(re.findall(r"^(?=.*\|)[ >|:]*-[ |:-]*$", prose, re.M))


def controls(value):
    return [
        node for node in tagged(value) if node["tag"] in ("button", "input", "select_static", "multi_select_static")
    ]


def check_forms(card):
    forms = tagged(card, "form")
    require(all(form in card["body"]["elements"] for form in forms), 200621, "a form must sit directly in the body")
    names = [node.get("name") for node in forms + controls(forms)]
    require(all(names) and len(set(names)) == len(names), 200530, "names in a form must be given, and differ")
    for form in forms:
        kinds = [button.get("form_action_type") for button in tagged(form, "button")]
        require("submit" in kinds and None not in kinds, 200621, "a form needs a submit button")
    for control in controls(card):
        in_form = control["tag"] == "multi_select_static" or "form_action_type" in control
        require(not in_form or control in controls(forms), 200621, "only inside a form")
        require(len(control.get("placeholder", {}).get("content", "")) <= 100, 200621, "placeholder")
        values = [option["value"] for option in control.get("options", [])]
        require(len(set(values)) == len(values) and all(isinstance(v, str) for v in values), 200621, "options")


def check_card(card, callbacks=False):
    require(isinstance(card, dict) and card.get("schema") == "2.0", 200621, "not a 2.0 card")
    only(card, "schema config card_link header body")
    only(card.get("config", {}), "update_multi summary width_mode enable_forward")
    only(card["header"], "title subtitle icon padding text_tag_list template")
    only(card["body"], f"elements {LAYOUT}")
    require(card["header"].get("template", "default") in COLOURS.split(), 200621, "unknown template")
    require(len(tagged(card)) <= 200, 11310, "element exceeds the limit")
    for node in tagged(card):
        require(node["tag"] not in ("note", "action"), 200861, "unsupported tag")
        require(node["tag"] in PROPERTIES, 200621, "unknown tag")
        required, optional = PROPERTIES[node["tag"]]
        only(node, f"tag margin element_id {required} {optional}")
        require(all(node.get(name) for name in required.split()), 200621, f"{node['tag']} needs {required}")
    for panel in tagged(card, "collapsible_panel"):
        only(panel["header"], PANEL_HEADER)
    for button in tagged(card, "button"):
        require(button["type"] in BUTTON_TYPES.split() and len(button["text"]["content"]) <= 100, 200621, "button")
        for behavior in button["behaviors"]:
            if behavior["type"] == "callback":
                require(callbacks and isinstance(behavior["value"], dict), 200621, "no callbacks for a custom bot")
            else:
                require(re.match(r"https?://\S+$", behavior["default_url"]), 230001, "invalid href")
    check_forms(card)
    tables = sum(check_markdown(node["content"]) for node in tagged(card, "markdown"))
    require(tables <= 3, 11310, "card table number over limit")


class Message(dict):
    """An accepted body."""

    @property
    def title(self):
        return self["card"]["header"]["title"]["content"]

    @property
    def elements(self):
        return self["card"]["body"]["elements"]

    @property
    def text(self):
        """What a reader sees below the header."""
        if self["msg_type"] != "interactive":
            return self["content"].get("text", "")
        contents = [node for node in tagged(self.elements) if "content" in node]
        return "\n".join(html.unescape(n["content"]) if n["tag"] == "markdown" else n["content"] for n in contents)

    @property
    def on_a_phone(self):
        """The text without what has to be scrolled to: fences do not wrap."""
        lines, is_fenced = [], False
        for line in self.text.split("\n"):
            is_fenced ^= line.startswith("```")
            lines.append(line[:36] if is_fenced else line)
        return "\n".join(lines)

    @property
    def buttons(self):
        return {node["text"]["content"]: node["behaviors"][0].get("default_url") for node in tagged(self, "button")}

    def link(self, action):
        (url,) = [url for url in self.buttons.values() if f"/{action}?id=" in url]
        return url


class Feishu(StandIn):
    def __init__(self, tls=None):
        super().__init__(tls)
        self.url = f"{self.origin}/open-apis/bot/v2/hook/{TOKEN}"
        self.secret = ""
        self.keyword = "Claude"
        self.audits_addresses = False
        self.limits_rate = True
        self.script = []  # (status, body) to answer with before judging anything
        self.messages, self.refusals, self.attempts, self.arrivals = [], [], [], []
        self.latency = 0  # seconds before a request is looked at
        self.stalled = False  # messages are posted, but the answers wait
        self._lock = threading.Lock()

    def respond(self, handler, raw):
        time.sleep(self.latency)
        with self._lock:
            self.attempts.append(raw)
            if self.is_down_for(handler) or self.script:
                return handler.reply(*(self.script.pop(0) if self.script else (503, b"<html>down</html>")))
            try:
                message = self.judge(raw, handler.path)
            except Refusal as refusal:
                self.refusals.append(refusal.args)
                return handler.reply(200, {"code": refusal.args[0], "msg": refusal.args[1], "data": {}})
            self.arrivals.append(time.perf_counter())
            self.messages.append(message)
        until(lambda: not self.stalled or self.closing.is_set())
        return handler.reply(200, {"code": 0, "msg": "success", "data": {}, "StatusCode": 0})

    def judge(self, raw, path=TOKEN):
        if not path.endswith(TOKEN):
            raise Refusal(19001, "param invalid: incoming webhook access token invalid")
        if len(raw) > 30_000:
            raise Refusal(19036, "The message exceeds the size limit of 30KB")
        try:
            body = json.loads(raw.decode())
        except ValueError:
            raise Refusal(9499, "Bad Request") from None
        if len(raw) > 20_000:
            raise Refusal(9499, "Bad Request")
        if body.get("msg_type") not in ("text", "interactive"):
            raise Refusal(19002, "params error, msg_type need")
        self._check_signature(body)
        ages = [time.perf_counter() - arrival for arrival in self.arrivals] if self.limits_rate else []
        if sum(age < 1 for age in ages) >= 5 or sum(age < 60 for age in ages) >= 100:
            raise Refusal(11232, "frequency limited")
        if body["msg_type"] == "interactive":
            check_card(body.get("card"))
        elif not isinstance(body.get("content"), dict):
            raise Refusal(9499, "Bad Request")
        self._check_text("\n".join(node for node in walk(body) if isinstance(node, str)))
        return Message(body)

    def _check_signature(self, body):
        if self.secret:
            timestamp = body.get("timestamp")
            expected = hmac.new(f"{timestamp}\n{self.secret}".encode(), b"", hashlib.sha256).digest()
            timely = isinstance(timestamp, str) and abs(int(timestamp) - time.time()) <= 3600
            if not timely or body.get("sign") != base64.b64encode(expected).decode():
                raise Refusal(19021, "sign match fail or timestamp is not within one hour from current time")

    def _check_text(self, text):
        if self.keyword not in text:
            raise Refusal(19024, "Key Words Not Found")
        if re.search(r"(?i)<\s*at\b", text):
            raise Refusal(11235, "this group forbids mentions")
        if self.audits_addresses and re.search(CONTACTS, text):
            raise Refusal(11246, "ErrCode: 230028; ErrMsg: contain sensitive data: EMAIL_ADDRESS")

    def wait(self, count=1, timeout=30):
        """The `count`th message, once it has come."""
        until(lambda: len(self.messages) >= count, timeout)
        return self.messages[count - 1]
