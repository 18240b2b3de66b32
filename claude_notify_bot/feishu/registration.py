"""Making an app, or adding rights to one, from a link that the user confirms."""

from __future__ import annotations

import base64
import os
import re
import sys
import threading
import time
from urllib.parse import urlencode, urlsplit

import claude_notify as core
from claude_notify import Deadline, Destination, Json, Problem, Settings, mapping, string, visible
from claude_notify_bot.feishu.scopes import OPTIONAL_SCOPES

# In place of the 35 or so scopes that a new app would get, which include editing documents.
SCOPES_NEEDED = ["im:message:send_as_bot", "im:message.p2p_msg:readonly", *OPTIONAL_SCOPES]
EVENTS_NEEDED = ["im.message.receive_v1", "im.message.recalled_v1"]
APP_RIGHTS = {
    "preset": False,
    "scopes": {"tenant": SCOPES_NEEDED},
    "events": {"items": {"tenant": EVENTS_NEEDED}},
    "callbacks": {"items": ["card.action.trigger"]},
}
REGISTRATION_ERRORS = {
    "access_denied": "The request was refused. If your admin allows no apps, use setup --webhook URL",
    **dict.fromkeys(["expired_token", "invalid_grant"], "The link has expired. Run setup --app again"),
}
FEISHU_HOSTS = r"^(https://\w+\.)(?:feishu\.cn|larksuite\.com)$"
LARK_PAGE = "https://open.larksuite.com/page/cli"  # Lark's users cannot confirm on Feishu's
MAKE_BY_HAND = "Make one in the developer console, then run setup --app-id ID"


def on_brand(url: str, brand: object) -> str:
    """One of Feishu's addresses as Lark's, or the reverse. Private deployments stay as they are."""
    if domain := {"lark": "larksuite.com", "feishu": "feishu.cn"}.get(string(brand)):
        return re.sub(FEISHU_HOSTS, rf"\g<1>{domain}", url)
    return url


def registration_step(accounts: str, **fields: str) -> Json:
    form, network = {"Content-Type": "application/x-www-form-urlencoded"}, core.NetworkSettings.of(os.environ)
    url = f"{accounts}/oauth/v1/app/registration"
    return core.fetch(url, urlencode(fields).encode(), core.REQUEST_SECONDS, network, form).body


def registration_link(link: str, app_id: str, origin: str) -> str:
    """With an app's id, it adds our rights to that app."""
    import gzip

    rights = base64.urlsafe_b64encode(gzip.compress(core.encode(APP_RIGHTS), mtime=0)).rstrip(b"=").decode()
    query = {"from": origin, "tp": "sdk", "source": "claude-notify", "addons": rights}
    if app_id:
        query["clientID"] = app_id
    else:  # without createOnly, an existing app could be chosen, and would then share its events with us at random
        query.update(createOnly="true", name=f"Claude {core.host_name()}")
    return link + ("&" if "?" in link else "?") + urlencode(query)


def open_in_browser(link: str) -> None:
    import webbrowser

    # Without a desktop it would start a text browser in this terminal.
    if sys.platform != "linux" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()


def await_registration(accounts: str, begun: Json) -> Json:
    interval = core.number(begun.get("interval")) or 5
    deadline = Deadline(time.time() + (core.number(begun.get("expires_in") or begun.get("expire_in")) or 600))
    brand, failure = None, None
    while deadline.left():
        try:
            poll = {"action": "poll", "device_code": begun["device_code"]}
            reply, failure = registration_step(on_brand(accounts, brand), **poll), None
        except OSError as hiccup:  # the app may exist by now, and must not be lost
            reply, failure = {}, hiccup
        user, error = mapping(reply.get("user_info")), string(reply.get("error"))
        if string(reply.get("client_id")) and string(reply.get("client_secret")):
            return {**reply, "user_info": {"tenant_brand": brand, **user}}
        if user.get("tenant_brand") == "lark" and not brand:
            brand = "lark"
            continue
        if error not in ("", "authorization_pending", "slow_down"):
            raise Problem(REGISTRATION_ERRORS.get(error) or f"Feishu made no app ({visible(error)}). {MAKE_BY_HAND}")
        if error == "slow_down":
            interval += 5
        time.sleep(min(interval, deadline.left()))
    raise failure or Problem(REGISTRATION_ERRORS["expired_token"])


def register_app(settings: Settings, app_id: str = "") -> Destination:
    accounts = settings["FEISHU_ACCOUNTS_URL"]
    kind = {"archetype": "PersonalAgent", "auth_method": "client_secret", "request_user_info": "open_id"}
    begun = registration_step(accounts, action="begin", **kind)
    link = string(begun.get("verification_uri_complete"))
    if not (re.fullmatch(r"https?://[!-~]+", link) and string(begun.get("device_code"))):
        raise Problem(f"{core.host_of(accounts)} does not offer to create an app. {MAKE_BY_HAND}")
    purpose = "to create an app for this computer"
    if app_id:
        purpose = "to let the app take and send files, hear of recalls, and react to your messages. Ctrl-C skips this"
    lark_link = registration_link(f"{LARK_PAGE}?{urlsplit(link).query}", app_id, origin="cli")
    link = registration_link(link, app_id, origin="sdk")
    print(f"Open this link and confirm, {purpose}:\n\n{link}\n\nOn Lark, use this one:\n\n{lark_link}\n", flush=True)
    open_in_browser(lark_link if "larksuite" in settings["FEISHU_BASE_URL"] else link)
    made = await_registration(accounts, begun)
    url = on_brand(settings["FEISHU_BASE_URL"], made["user_info"]["tenant_brand"])
    owner = string(made["user_info"].get("open_id"))
    return Destination(url, made["client_secret"], "", made["client_id"], owner, network=settings.network)
