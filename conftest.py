"""Fixtures for every test. None of them can reach the real HOME, or a variable of a real Claude Code session."""

import atexit
import os
import shutil
import tempfile

import pytest

# Before claude_notify is imported, which fixes its folders.
_kept = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
_kept.update((name, value) for name, value in os.environ.items() if name.startswith("TEST_"))
_home = os.path.realpath(tempfile.mkdtemp(prefix="claude-notify-home-"))
atexit.register(shutil.rmtree, _home, ignore_errors=True)
os.environ.clear()
os.environ.update(_kept, HOME=_home, LANG="C.UTF-8")

pytest.register_assert_rewrite("sandbox", "fake_feishu", "fake_app", "browser")

import isolation  # noqa: E402
from fake_app import FeishuApp  # noqa: E402
from fake_feishu import Feishu  # noqa: E402
from sandbox import REPOSITORY, Desk, Sandbox  # noqa: E402


@pytest.fixture
def home():
    """The HOME of code that runs inside the test process, emptied afterwards."""
    from pathlib import Path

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


@pytest.fixture
def box(bare_box, feishu):
    """Installed, and connected to the stand-in Feishu."""
    bare_box.install()
    bare_box.configure(FEISHU_WEBHOOK_URL=feishu.url)
    return bare_box


@pytest.fixture
def app():
    with FeishuApp() as server:
        yield server


@pytest.fixture
def chat_box(app, bare_box):
    """Installed, connected to the stand-in app, and with a stand-in for `claude`."""
    bare_box.install()
    bare_box.configure(**app.settings, NOTIFY_LANG="en")
    (bare_box.root / "bin" / "claude").symlink_to(REPOSITORY / "tests" / "fake_claude.py")
    return bare_box


@pytest.fixture
def desk(box):
    return Desk(box)


def pytest_configure(config):
    config.addinivalue_line("markers", "isolated: runs in a network namespace that has only loopback")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("isolated") and not isolation.is_isolated():
        isolation.rerun_isolated(pyfuncitem)
        return True
    return None
