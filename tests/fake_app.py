"""A strict stand-in for a Feishu app: registration, the message API, and a user who clicks and types."""

import base64
import json
import os
import re
import threading
import time
from urllib.parse import parse_qsl, urlsplit

from fake_feishu import CONTACTS, Message, Refusal, check_card, tagged
from fake_link import SERVICE, Link
from stand_in import StandIn, until

APP_ID, APP_SECRET, OWNER = "cli_a1b2c3", "s3cr3tOfTheApp0123456789", "ou_owner"
TICKET = "t1cket-0f-the-l1nk"
READ_SCOPE, REACTION_SCOPE, UPLOAD_SCOPE = "im:message:readonly", "im:message.reactions:write_only", "im:resource"


class ChatMessage(Message):
    """What the chat shows now. `reply_to` is the message that it quotes."""

    def __init__(self, body, reply_to):
        super().__init__(body)
        self.id, self.reply_to = f"om_{os.urandom(8).hex()}", reply_to
        self.clicking, self.patches, self.sent = False, 0, time.time()


class FeishuApp(StandIn):
    def __init__(self, tls=None):
        super().__init__(tls)
        self.token, self.token_seconds = "t-first", 7200
        self.config = {"PingInterval": 90, "ReconnectCount": -1, "ReconnectInterval": 90, "ReconnectNonce": 25}
        self.polls = []  # what the registration answers before it succeeds
        self.user_info = {"open_id": OWNER, "tenant_brand": "feishu"}
        self.script = []  # (status, body, headers) for the next message calls
        self.unanswered = 0  # so many messages are posted, and their answers lost
        self.stalled = self.audits_addresses = False
        self.limits_rate, self.latency = False, 0
        self.handshake_refusal = None
        self.demands_values = True
        self.scopes = ["im:message:send_as_bot", "im:message.p2p_msg:readonly", READ_SCOPE]
        self.scopes += [REACTION_SCOPE, UPLOAD_SCOPE]
        self.reactions, self.uploads = [], {}  # the ids of messages; by key, the name and the bytes
        self.files = {}  # key: (its type in the API, its bytes)
        self.history = []  # what the owner has sent
        self.history_script = []  # functions that answer the next calls for it
        self.messages, self.refusals, self.calls, self.arrivals, self.links = [], [], [], [], []
        self._by_uuid, self._lock = {}, threading.Lock()

    @property
    def settings(self):
        ids = {"FEISHU_APP_ID": APP_ID, "FEISHU_APP_SECRET": APP_SECRET, "FEISHU_OWNER_ID": OWNER}
        return {**ids, "FEISHU_BASE_URL": self.origin}

    def count(self, word):
        """Of the calls that are no GET."""
        return sum(word in path and not path.startswith("GET") for path, _ in self.calls)

    def respond(self, handler, raw):
        time.sleep(self.latency)
        path = handler.path
        self.calls.append((f"{handler.command} {path}", time.monotonic()))
        if self.is_down_for(handler):
            return handler.reply(503, b"<html>down</html>")
        if path.startswith("/ws/"):
            return self._serve_link(handler)
        if path == "/oauth/v1/app/registration":
            assert handler.headers["Content-Type"] == "application/x-www-form-urlencoded"
            return handler.reply(*self._register(dict(parse_qsl(raw.decode()))))
        if path == "/callback/ws/endpoint":
            return handler.reply(200, self._discover(json.loads(raw)))
        if path == "/open-apis/auth/v3/tenant_access_token/internal":
            if json.loads(raw) != {"app_id": APP_ID, "app_secret": APP_SECRET}:
                return handler.reply(200, {"code": 10014, "msg": "app secret invalid"})
            return handler.reply(200, {"code": 0, "tenant_access_token": self.token, "expire": self.token_seconds})
        if handler.command == "GET":
            return self._read_call(handler)
        if not path.startswith("/open-apis/im/v1/messages") or path.endswith("/reactions"):
            return handler.reply(*self._other_call(handler, raw))
        with self._lock:
            answer = self.script.pop(0) if self.script else self._message_call(handler, raw)
            lost, self.unanswered = self.unanswered, max(0, self.unanswered - 1)
        until(lambda: not self.stalled or self.closing.is_set())
        return None if lost else handler.reply(*answer)

    def _register(self, form):
        if form["action"] == "init":
            return 200, {"supported_auth_methods": ["client_secret"]}
        if form["action"] == "begin":
            assert form["archetype"] == "PersonalAgent"
            assert form["auth_method"] == "client_secret"
            link = f"{self.origin}/page/launcher?user_code=AB-CD"
            return 200, {"device_code": "d1", "verification_uri_complete": link, "interval": 0.05, "expires_in": 600}
        assert form == {"action": "poll", "device_code": "d1"}
        made = {"client_id": APP_ID, "client_secret": APP_SECRET, "user_info": self.user_info}
        return self.polls.pop(0) if self.polls else (200, made)

    def _discover(self, body):
        if (body["AppID"], body["AppSecret"]) != (APP_ID, APP_SECRET):
            return {"code": 1000040345, "msg": "app_id or app_secret is invalid"}
        url = f"ws{self.origin[4:]}/ws/v2?device_id=1&access_key=k&service_id={SERVICE}&ticket={TICKET}"
        return {"code": 0, "msg": "", "data": {"URL": url, "ClientConfig": self.config}}

    def _serve_link(self, handler):
        assert handler.path.endswith(TICKET)
        if self.handshake_refusal:
            return handler.reply(*self.handshake_refusal)
        self.links.append(link := Link(handler, self.config))
        return link.serve()

    def _read_call(self, handler):
        url = urlsplit(handler.path)
        query = dict(parse_qsl(url.query))
        if handler.headers["Authorization"] != f"Bearer {self.token}":
            return handler.reply(400, {"code": 99991663, "msg": "Invalid access token"})
        if url.path == "/open-apis/application/v6/scopes":
            scopes = [{"scope_name": name, "grant_status": 1} for name in self.scopes]
            return handler.reply(200, {"code": 0, "data": {"scopes": scopes}})
        if READ_SCOPE not in self.scopes:
            return handler.reply(400, {"code": 99991672, "msg": "Access denied"})
        if resource := re.fullmatch(r"/open-apis/im/v1/messages/om_\w+/resources/(\w+)", url.path):
            kind, content = self.files.get(resource[1], ("", b""))
            if (kind, query["type"]) == ("media", "file"):
                return handler.reply(502, b"<html>Bad Gateway</html>")
            if kind != query["type"]:
                return handler.reply(400, {"code": 234003, "msg": "File not in msg"})
            return handler.reply(
                200, content, {"Content-Type": "image/jpeg" if kind == "image" else "application/json"}
            )
        if self.history_script:
            return handler.reply(*self.history_script.pop(0)())
        assert query["container_id"] == "oc_1"
        assert query["sort_type"] == "ByCreateTimeAsc"
        items = [item for item in self.history if int(item["create_time"]) >= int(query["start_time"]) * 1000]
        start = int(query.get("page_token", 0))
        page = {"items": items[start : start + 2], "has_more": len(items) > start + 2, "page_token": str(start + 2)}
        return handler.reply(200, {"code": 0, "data": page})

    def _other_call(self, handler, raw):
        reaction = re.fullmatch(r"/open-apis/im/v1/messages/(om_\w+)/reactions", handler.path)
        if (REACTION_SCOPE if reaction else UPLOAD_SCOPE) not in self.scopes:
            return 400, {"code": 99991672, "msg": "Access denied"}
        if reaction:
            assert json.loads(raw) == {"reaction_type": {"emoji_type": "OnIt"}}
            self.reactions.append(reaction[1])
            return 200, {"code": 0, "data": {"reaction_id": "r"}}
        head, _, boundary = handler.headers["Content-Type"].partition("; boundary=")
        first, *parts, last = (b"\r\n" + raw).split(f"\r\n--{boundary}".encode())
        assert head == "multipart/form-data"
        assert first == b""
        assert last == b"--\r\n"
        parts = [part.split(b"\r\n\r\n", 1) for part in parts]
        fields = {re.search(rb'; name="(\w+)"', headers)[1].decode(): content for headers, content in parts}
        kind = {"/open-apis/im/v1/images": "image", "/open-apis/im/v1/files": "file"}[handler.path]
        assert fields.get("image_type") == b"message" if kind == "image" else fields["file_type"] == b"stream"
        assert 0 < len(fields[kind]) <= (10 if kind == "image" else 30) << 20
        if kind == "image" and not fields[kind].startswith((b"\x89PNG", b"\xff\xd8")):
            return 400, {"code": 234011, "msg": "Can't recognize image format"}
        key = f"{kind}_{len(self.uploads)}"
        self.uploads[key] = fields.get("file_name", b"").decode(), fields[kind]
        return 200, {"code": 0, "data": {f"{kind}_key": key}}

    def _message_call(self, handler, raw):
        if handler.headers["Authorization"] != f"Bearer {self.token}":
            return 400, {"code": 99991663, "msg": "Invalid access token"}
        if self.limits_rate and sum(time.perf_counter() - arrival < 1 for arrival in self.arrivals[-5:]) >= 5:
            return 429, {"code": 99991400, "msg": "request trigger frequency limit"}, {"x-ogw-ratelimit-reset": "1"}
        try:
            message = self.accept(handler.command, handler.path.removeprefix("/open-apis/im/v1/messages"), raw)
        except Refusal as refusal:
            self.refusals.append(refusal.args)
            return 400, {"code": {11246: 230099}.get(refusal.args[0], refusal.args[0]), "msg": refusal.args[1]}
        return 200, {"code": 0, "msg": "success", "data": {"message_id": message.id, "chat_id": "oc_1"}}

    def _check(self, kind, content):
        if kind == "interactive":
            check_card(content, callbacks=True)
            if self.demands_values and any("value" not in each for each in tagged(tagged(content, "form"), "button")):
                raise Refusal(11246, "ErrCode: 200340; ErrMsg: a submit button needs a value")
        elif kind in ("image", "file"):
            if not content.get(f"{kind}_key", "").startswith(kind):
                raise Refusal(230055, "the type does not match")
        elif kind != "text" or set(content) != {"text"}:
            raise Refusal(230001, "invalid content")
        elif re.search(r"<[bius]>|\]\(", content["text"]):
            raise Refusal(230001, "this would be rendered as markup")
        text = json.dumps(content, ensure_ascii=False)
        if re.search(r"(?i)<\s*at\b", text):
            raise Refusal(11246, "ErrCode: 100290; ErrMsg: invalid user resource (at/person)")
        if self.audits_addresses and re.search(CONTACTS, text):
            raise Refusal(230028, "contain sensitive data: EMAIL_ADDRESS")

    def accept(self, method, path, raw):
        body = json.loads(raw.decode())
        kind, content = body.get("msg_type", "interactive"), json.loads(body["content"])
        if len(raw) > 30_000:
            raise Refusal(230025, "The length of the message content reaches its limit")
        self._check(kind, content)
        if method == "PATCH":
            (card,) = [message for message in self.messages if path == f"/{message.id}" and "card" in message]
            if card.clicking:
                raise Refusal(11246, "ErrCode: 11310; ErrMsg: card action is lock")
            card["card"], card.patches = content, card.patches + 1
            return card
        quoted = re.fullmatch(r"/(om_\w+)/reply", path)
        if not quoted and (path, body["receive_id"]) != ("?receive_id_type=open_id", OWNER):
            raise Refusal(99992361, "open_id cross app")
        if not 0 < len(body["uuid"]) <= 50:
            raise Refusal(230001, "invalid uuid")
        if body["uuid"] not in self._by_uuid or self._by_uuid[body["uuid"]].sent < time.time() - 3600:
            shown = {"msg_type": kind, "card" if kind == "interactive" else "content": content}
            self._by_uuid[body["uuid"]] = ChatMessage(shown, quoted and quoted[1])
            self.arrivals.append(time.perf_counter())
            self.messages.append(self._by_uuid[body["uuid"]])
        return self._by_uuid[body["uuid"]]

    # --- The user's side

    @property
    def cards(self):
        return [message for message in self.messages if not message.reply_to]

    def wait(self, count=1, timeout=30):
        """The `count`th message that quotes nothing, once it has come."""
        return until(lambda: self.cards[count - 1 :], timeout)[0]

    def card_with(self, words):
        """The latest message that quotes nothing and holds these words, once there is one."""
        return until(lambda: [card for card in self.cards if words in card.text])[-1]

    def message_to(self, message_id, count=1):
        return until(lambda: [message for message in self.messages if message.reply_to == message_id][count - 1 :])[0]

    def answers_to(self, message_id, count=1):
        def texts():
            return [message.text for message in self.messages if message.reply_to == message_id]

        until(lambda: len(texts()) >= count)
        return texts()

    def link(self):
        return until(lambda: [link for link in self.links if link.open])[-1]

    def post_event(self, kind, event, **splitting):
        """Returns a function that waits for the acknowledgement."""
        link, name = self.link(), os.urandom(8).hex()
        header = {"event_id": name, "event_type": kind, "app_id": APP_ID}
        link.send_event(name, {"schema": "2.0", "header": header, "event": event}, **splitting)
        return lambda: until(lambda: link.acks.get(name))

    def push(self, kind, event, **splitting):
        return self.post_event(kind, event, **splitting)()

    def action(self, card, label, **fields):
        """What pressing a button sends: with the fields of its own form, and no others."""
        (button,) = [node for node in tagged(card, "button") if node["text"]["content"] == label]
        action = {"tag": "button", "value": button["behaviors"][0]["value"]}
        names = [node.get("name") for form in tagged(card, "form") if button in tagged(form) for node in tagged(form)]
        assert set(fields) <= set(names)
        for menu in tagged(card, "multi_select_static"):  # the client does not let such a form go
            assert menu["name"] not in names or fields.get(menu["name"]) or menu.get("required") is False
        return {**action, "name": button["name"], "form_value": fields} if names else action

    def press(self, card, label_or_action, user=OWNER, **fields):
        action = label_or_action if isinstance(label_or_action, dict) else self.action(card, label_or_action, **fields)
        context = {"open_message_id": card.id, "open_chat_id": "oc_1"}
        event = {"operator": {"open_id": user}, "action": action, "context": context}
        return self.post_event("card.action.trigger", event)

    def click(self, card, *arguments, **options):
        """Press, and return the toast. A card in the answer replaces the old one."""
        self.link()
        card.clicking = True
        ack = self.press(card, *arguments, **options)()
        assert ack["code"] == 200
        raw = base64.b64decode(ack["data"])
        assert len(raw) <= 30_000
        response = json.loads(raw)
        if "card" in response:
            assert response["card"]["type"] == "raw"
            self._check("interactive", response["card"]["data"])
            card["card"] = response["card"]["data"]
        card.clicking = False
        return response.get("toast")

    def _top_of_chain(self, message_id):
        parents = {each["message_id"]: each.get("parent_id") for each in self.history}
        parents.update((each.id, each.reply_to) for each in self.messages)
        while parents.get(message_id):
            message_id = parents[message_id]
        return message_id

    def write(self, content, to=None, user=OWNER, ago=0, **fields):
        """Type a message, quoting the message `to`, that no connection hears of. Returns it."""
        message = {
            "message_id": f"om_{os.urandom(8).hex()}",
            "chat_id": "oc_1",
            "chat_type": "p2p",
            "create_time": str(int((time.time() + self.clock_offset - ago) * 1000)),
            "message_type": "text",
            "content": json.dumps({"text": content} if isinstance(content, str) else content, ensure_ascii=False),
            **({"parent_id": to.id, "root_id": self._top_of_chain(to.id)} if to else {}),
            **fields,
        }
        item = {name: value for name, value in message.items() if name not in ("message_type", "content")}
        item.update(msg_type=message["message_type"], body={"content": message["content"]}, deleted=False)
        self.history.append({**item, "sender": {"id": user, "sender_type": "user"}})
        return message

    def say(self, content, to=None, user=OWNER, splitting=(), **fields):
        """Type a message that the connection hears of. Returns its id."""
        self.link()
        message = self.write(content, to, user, **fields)
        sender = {"sender_id": {"open_id": user}, "sender_type": "user"}
        ack = self.push("im.message.receive_v1", {"sender": sender, "message": message}, **dict(splitting))
        assert ack["code"] == 200
        return message["message_id"]

    def ask(self, content, to=None, **fields):
        """Type a message, and return our first answer to it."""
        return self.message_to(self.say(content, to, **fields))

    def tell(self, content, to=None, **fields):
        """Type a message, and wait for the reaction that says that its session has it."""
        message_id = self.say(content, to, **fields)
        until(lambda: message_id in self.reactions)
        return message_id

    def recall(self, message_id):
        assert self.push("im.message.recalled_v1", {"message_id": message_id, "chat_id": "oc_1"})["code"] == 200

    def __exit__(self, *error):
        for link in self.links:
            link.drop()
        super().__exit__(*error)
