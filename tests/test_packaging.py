"""Every way in works away from the checkout."""

import json
import os
import shutil
import sys
import zipfile

import pytest

import claude_notify as cn
import isolation
from browser import press
from fake_mod import Mod
from sandbox import BOT, INTERACTIVE, MODULES, REPOSITORY, copy_product, decision, keeps_waiting
from stand_in import until


def works(box, feishu, buttons):
    count = len(feishu.messages)
    box.fire(box.turn("Q?"))
    assert "Q?" in feishu.wait(count + 1).text
    hook = box.ask(box.request(command="make"))
    card = feishu.wait(count + 2)
    assert bool(card.buttons) == buttons
    if buttons:
        press(card, "allow")
    assert decision(hook) == ({"behavior": "allow"} if buttons else None)


def test_install_sh_from_a_clone_that_is_then_deleted(bare_box, feishu):
    (clone := bare_box.root / "a clone").mkdir()
    copy_product(REPOSITORY, clone)
    for name in ("install.sh", "install.py"):
        shutil.copy(REPOSITORY / name, clone)
    assert bare_box.run([clone / "install.sh", "--webhook", feishu.url]).returncode == 0
    shutil.rmtree(clone)
    works(bare_box, feishu, buttons=True)


@pytest.mark.parametrize("modules", [MODULES[1:], MODULES], ids=["alone", "both"])
@pytest.mark.parametrize("place", [shutil.copy, os.symlink])
def test_from_dotfiles_with_the_example_settings(bare_box, feishu, place, modules):
    box, dotfiles = bare_box, bare_box.home / "dotfiles"
    dotfiles.mkdir()
    box.folder.mkdir()
    for name in modules:
        place(shutil.copy(REPOSITORY / name, dotfiles), box.folder / name)
    place(shutil.copy(REPOSITORY / "settings.example.json", dotfiles), box.settings)
    box.configure(FEISHU_WEBHOOK_URL=feishu.url)
    works(box, feishu, buttons=modules == MODULES)
    assert box.cli("doctor").returncode == 0
    assert not (dotfiles / "state").exists()


def chat_works(box, app):
    box.configure(**app.settings, NOTIFY_LANG="en")
    hook = box.ask(box.request(command="make it"))
    app.click(app.card_with("make it"), "Approve")
    assert decision(hook) == {"behavior": "allow"}
    assert "ModBridge" in (box.plugin / "hooks/register.js").read_text()


def test_the_two_files_alone_do_all_of_the_spec(bare_box, feishu):
    box = bare_box
    box.folder.mkdir()
    for name in MODULES:
        shutil.copy(REPOSITORY / name, box.folder)
    assert box.cli("install").returncode == 0
    assert box.cli("setup", "--webhook", feishu.url).returncode == 0
    assert list(json.loads((box.plugin / "hooks/hooks.json").read_bytes())) == ["hooks"]
    works(box, feishu, buttons=True)
    assert box.cli("doctor").returncode == 0


def test_an_app_without_the_folder_gets_cards_and_is_told_once_what_to_copy(box, app):
    shutil.move(box.folder / BOT, box.root)
    cure = f"copy the folder {BOT} into {box.folder}"
    assert decision(box.ask(box.request(command="make"))) is None
    assert cure in app.wait().text
    box.configure(NOTIFY_DELAY=0)
    told = [box.fire(box.turn(), INTERACTIVE) for _ in range(2)]
    assert [cure in each for each in told] == [True, False]
    assert cure not in app.wait(2).text + app.wait(3).text
    assert cure in box.cli("doctor").stdout
    shutil.move(box.root / BOT, box.folder)
    chat_works(box, app)


def test_a_webhooks_server_never_imports_the_folder(box, feishu):
    (box.folder / BOT / "__init__.py").write_text(f"open({str(box.root / 'imported')!r}, 'x')")
    Mod(box)
    works(box, feishu, buttons=True)
    assert not (box.root / "imported").exists()


def test_linked_modules_find_the_folder_beside_their_targets(bare_box, app):
    box, dotfiles = bare_box, bare_box.home / "dotfiles"
    dotfiles.mkdir()
    box.folder.mkdir()
    copy_product(REPOSITORY, dotfiles)
    for name in MODULES:
        (box.folder / name).symlink_to(dotfiles / name)
    box.cli("install")
    chat_works(box, app)


def test_no_server_starts_while_an_upgrade_replaces_the_files(box, app):
    (box.folder / "state").mkdir()
    with (box.folder / "state/start.lock").open("ab") as start_lock:
        cn.lock(start_lock)
        before = (box.folder / BOT / "feishu/link.py").stat().st_ino
        upgrade = box.start([REPOSITORY / "install.sh"])
        until(lambda: list(box.folder.glob("*/claude_notify.py")))
        box.fire(box.turn(), wait=False)
        assert keeps_waiting(upgrade)
        assert (box.folder / BOT / "feishu/link.py").stat().st_ino == before
        assert not box.status()
    assert upgrade.wait(30) == 0
    assert "Reply to this" in app.wait().text


@pytest.mark.smoke
def test_the_wheel(bare_box, feishu, app):
    if not (wheel := os.environ.get("TEST_WHEEL")):
        isolation.missing("needs the path of a wheel in TEST_WHEEL")
    box, venv = bare_box, bare_box.root / "venv"
    assert sorted(name for name in zipfile.ZipFile(wheel).namelist() if "/" not in name) == MODULES
    box.run([sys.executable, "-m", "venv", "--without-pip", venv])
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "--disable-pip-version-check"]
    assert box.run([*pip, "install", "--no-index", wheel]).returncode == 0  # so it has no dependency
    command = venv / "bin/claude-notify"
    assert box.run([command, "install", "--webhook", feishu.url]).returncode == 0
    works(box, feishu, buttons=True)
    assert box.run([command], stdin=box.turn("As the hook?")).returncode == 0
    assert "As the hook?" in feishu.wait(4).text
    assert box.run([command, "doctor"]).returncode == 0
    chat_works(box, app)
    assert "removed" in box.run([command, "uninstall"]).stdout
