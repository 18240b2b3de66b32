"""`setup --app`, `status`, and `doctor`'s checks of an app. These run in the command's own process."""

from __future__ import annotations

import re
from collections.abc import Callable

import claude_notify as core
from callback_server import answers_to, order_for, server_connection
from claude_notify import Destination, Json, Problem, Settings, open_clients, string
from claude_notify_bot.autostart import check_autostart, offer_autostart
from claude_notify_bot.cards.status import status_notes, status_text, stranger_row
from claude_notify_bot.chat import heard_file
from claude_notify_bot.feishu.registration import EVENTS_NEEDED, FEISHU_HOSTS, SCOPES_NEEDED, register_app
from claude_notify_bot.feishu.scopes import missing_scopes

CONSOLE_STEPS = (
    f"In the developer console, the app needs the bot capability; the scopes {', '.join(SCOPES_NEEDED)}; the events "
    f"{', '.join(EVENTS_NEEDED)} and the callback card.action.trigger, all in long-connection mode; and a published "
    "version. No other program may use it."
)


def add_scopes(app: Destination, settings: Settings) -> None:
    """All else works without them. The same link adds the recall event."""
    try:
        if missing_scopes(app):
            register_app(settings, app.app_id)
            print("The app has been updated.")
    except (Problem, OSError, KeyboardInterrupt) as problem:
        print(f"No scope was added. {problem}")


def checked_id(text: str, prefix: str, option: str) -> str:
    try:
        return core.feishu_id(prefix)(text.strip())
    except ValueError as error:
        raise Problem(f"{option}: {error}") from None


def save_app(app: Destination) -> Destination:
    """Where it was set, if that is a file of the user's."""
    # Overrides add their own name to a source.
    sources = (path for path in core.user_env_files() if f"{app.source} ".startswith(f"{path} "))
    path = next(sources, core.HOME / ".env")
    core.save_variables(path, dict(zip(core.APP_SETTINGS, (app.url, app.secret, app.app_id, app.owner))))
    print(f"Saved app {app.app_id} in {path}.", flush=True)
    return app._replace(source=str(path))


def given_app(settings: Settings, options: Json) -> Destination | None:
    """The app that the options name, or the one that is set up, with what the options change."""
    apps = [each for each in settings.destinations if each.app_id] + settings.unfinished_apps
    secret, owner = string(options.get("secret")).strip(), string(options.get("owner"))
    if options.get("app_id"):
        app_id = checked_id(options["app_id"], "cli_", "--app-id")
        named = Destination(settings["FEISHU_BASE_URL"], app_id=app_id, network=settings.network)
        app = next((app for app in apps if app.app_id == app_id), named)
    elif apps and not options.get("new"):
        app = apps[0]
        print(f"Using {app}. To create another: setup --app --new", flush=True)
    elif secret or owner:
        raise Problem("--secret and --owner are for an app that exists: name it with --app-id")
    else:
        return None
    if not (secret or app.secret):
        raise Problem(f"Give the app's secret too: setup --app-id {app.app_id} --secret SECRET")
    if owner:
        app = app._replace(owner=checked_id(owner, "ou_", "--owner"))
    return app._replace(secret=secret or app.secret)


def try_and_save(app: Destination, settings: Settings) -> Destination:
    """What is pasted replaces nothing until it has worked."""
    is_listening = False
    try:
        for answer in answers_to("try_app", settings, app=app[:5]):
            is_listening = True
            if code := answer.get("pairing_code"):
                print(f"To become the bot's owner, send it this in a direct chat: {code}\n{CONSOLE_STEPS}", flush=True)
            if answer.get("is_sent"):
                print("Sent a test card. Press its button in Feishu...", flush=True)
            if owner := answer.get("owner"):
                app = app._replace(owner=owner)
                if app not in Settings(core.HOME).destinations:
                    app = save_app(app)
                break
    except Problem as problem:
        if is_listening:
            raise Problem(f"{problem} {CONSOLE_STEPS} Then run this again") from None
        raise
    return app


def connect_app(options: Json) -> None:
    settings = Settings(core.HOME)
    app = existing = given_app(settings, options)
    if not re.search(FEISHU_HOSTS, url := app.url if app else settings["FEISHU_BASE_URL"]):
        print(f"Feishu's address is {url}, from FEISHU_BASE_URL.", flush=True)
    server_connection().close()  # fails now rather than after an app is made
    if not app:
        made = register_app(settings)
        # Saved at once, since its secret is shown nowhere else. Without an owner, it displaces no webhook yet.
        has_webhook = settings.destination and not settings.app
        app = save_app(made._replace(owner="") if has_webhook else made)._replace(owner=made.owner)
    if not isinstance(token := core.app_token(app), str):
        raise Problem(token.detail)
    app = try_and_save(app, settings)
    settings = Settings(core.HOME)
    if settings.destination == app:
        next(answers_to("connect", settings, is_new_app=True))
    else:
        print(f"Note: {settings.destination or 'a mistyped setting'} comes before it. Remove that to use this app.")
    print(
        "The press arrived. You can now approve, answer and reply in that chat; /help lists its commands.", flush=True
    )
    if existing:
        add_scopes(app, settings)
    offer_autostart()


def setup_app(options: Json) -> None:
    try:
        connect_app(options)
    except OSError as error:
        raise Problem(f"{error}. Check the network and HTTPS_PROXY") from None


def list_sessions(settings: Settings) -> str:
    if text := core.ask_server(order_for("sessions", settings)).get("text"):
        return str(text)
    rows = [stranger_row(record, settings.lang) for record in open_clients() if record.get("sessionId")]
    return status_text(rows, status_notes(core.Outbox(), settings.lang), settings.lang)


def check_sessions(settings: Settings) -> str:
    records = [record for record in open_clients() if record.get("sessionId")]
    lines, reached = [f"{len(records)} open"], core.ask_server(order_for("sessions", settings)).get("bridges", [])
    for record in records:
        verdict = "replies run in a fork; to change that, run /reload-plugins in it (Claude Code 2.1.287 or later)"
        if record["sessionId"] in reached:
            verdict = "replies reach its terminal"
        elif string(record.get("entrypoint")).startswith("sdk"):
            verdict = "it has no terminal"
        lines.append(f"{stranger_row(record, settings.lang).name}: {verdict}")
    return "\n       ".join(lines)


def check_chat(settings: Settings) -> str:
    assert settings.app
    next(answers_to("connect", settings))
    heard = "No message has been heard yet: send the bot /help, which it should answer"
    if heard_file(settings.app).exists():
        heard = "Messages have been heard"
    line = f"in the chat: the long connection is up. {heard}. To test a press, run setup --app"
    if missing := missing_scopes(settings.app):
        line += f", which also adds the scopes that the app lacks: {', '.join(missing)}"
    return line


def checks(settings: Settings) -> dict[str, Callable[[], str]]:
    return {
        "Buttons": lambda: check_chat(settings),
        "Sessions": lambda: check_sessions(settings),
        "Autostart": check_autostart,
    }
