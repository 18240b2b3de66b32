"""Fixtures for every test. None of them can reach the real HOME, or a variable of a real Claude Code session."""

import atexit
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

# Before claude_notify is imported, which fixes its folders.
_kept = {name: os.environ[name] for name in ("PATH", "TMPDIR", "SYSTEMROOT") if name in os.environ}
_kept.update((name, value) for name, value in os.environ.items() if name.startswith("TEST_"))
_home = os.path.realpath(tempfile.mkdtemp(prefix="claude-notify-home-"))
atexit.register(shutil.rmtree, _home, ignore_errors=True)
os.environ.clear()
os.environ.update(_kept, HOME=_home, USERPROFILE=_home, LANG="C.UTF-8")
# A shell starts background jobs with Ctrl-C ignored, and the product would inherit that from us.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("sandbox", "fake_feishu", "fake_app", "fake_mod", "browser")

import isolation  # noqa: E402
from fake_app import FeishuApp  # noqa: E402
from fake_feishu import Feishu  # noqa: E402
from sandbox import REPOSITORY, SHORT_TIMES, Desk, Sandbox, copy_product  # noqa: E402


@pytest.fixture
def home():
    """The HOME of code that runs inside the test process, emptied afterwards."""
    (Path(_home) / ".claude" / "claude-notify").mkdir(parents=True, exist_ok=True)
    yield Path(_home)
    shutil.rmtree(Path(_home) / ".claude")


@pytest.fixture
def feishu():
    with Feishu() as server:
        yield server


@pytest.fixture
def bare_box(tmp_path):
    """A HOME and a project, with nothing installed."""
    with Sandbox(tmp_path.resolve()) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A sandbox with the product installed: with short waits, and compiled."""
    with Sandbox(tmp_path_factory.mktemp("template").resolve()) as sandbox:
        sandbox.folder.mkdir(0o700)
        copy_product(REPOSITORY, sandbox.folder)
        sandbox.tune(**SHORT_TIMES)
        if os.environ.get("TEST_WITHOUT_PROC"):  # as on macOS. Only from the product, since Linux's ps needs it
            for path in sandbox.folder.rglob("*.py"):
                path.write_bytes(path.read_bytes().replace(b'"/proc/', b'"/no-proc/'))
        assert sandbox.cli("install").returncode == 0
    return sandbox


@pytest.fixture
def box(request, bare_box, template):
    """Installed, and connected to a stand-in: the app, with a stand-in for `claude` too, or else the webhook.

    A test gets the first of the two that it names. If it names neither, the bot's tests get the app.
    """
    bare_box.install_from(template)
    named = [name for name in request.fixturenames if name in ("app", "feishu")]
    wants_app = named[0] == "app" if named else request.path.parent.name == "bot"
    if not getattr(request, "param", wants_app):
        bare_box.configure(FEISHU_WEBHOOK_URL=request.getfixturevalue("feishu").url)
        yield bare_box
        return
    app = request.getfixturevalue("app")
    bare_box.configure(**app.settings, NOTIFY_LANG="en")
    bare_box.use_client(REPOSITORY / "tests" / "fake_claude.py")
    for marker in request.node.iter_markers("settings"):
        bare_box.configure(**marker.kwargs)
    yield bare_box
    assert [code for code, _ in app.refusals if code not in (230028, 99992361)] == []  # some tests call for these
    assert "met an error" not in bare_box.log


@pytest.fixture
def app():
    with FeishuApp() as server:
        yield server


@pytest.fixture
def desk(box):
    return Desk(box)


def pytest_configure(config):
    config.addinivalue_line("markers", "isolated: runs in a network namespace that has only loopback")
    config.addinivalue_line("markers", "settings: what a box with an app has in its .env")
    config.addinivalue_line("markers", "smoke: the end-to-end test of an interface that TEST_QUICK keeps")


def pytest_collection_modifyitems(items):
    """TEST_QUICK keeps the unit tests and the smoke tests. TEST_SHARD=2/4 keeps the second of every four."""
    if os.environ.get("TEST_QUICK"):
        items[:] = [item for item in items if item.get_closest_marker("smoke") or not is_end_to_end(item)]
    if shard := os.environ.pop("TEST_SHARD", ""):
        number, count = map(int, shard.split("/"))
        items[:] = items[number - 1 :: count]


def is_end_to_end(item):
    return "bare_box" in item.fixturenames


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("isolated") and not isolation.is_isolated():
        isolation.rerun_isolated(pyfuncitem)
        return True
    return None
