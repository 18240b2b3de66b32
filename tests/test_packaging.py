"""Every way in works away from the checkout."""

import os
import shutil
import sys
import zipfile

import pytest

import isolation
from browser import press
from sandbox import MODULES, REPOSITORY, copy_product, decision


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
    shutil.copy(REPOSITORY / "install.sh", clone)
    assert bare_box.run([clone / "install.sh", "--webhook", feishu.url]).returncode == 0
    shutil.rmtree(clone)
    works(bare_box, feishu, buttons=True)


@pytest.mark.parametrize("modules", [MODULES[1:], MODULES], ids=["alone", "both"])
@pytest.mark.parametrize("place", [shutil.copy, os.symlink])
def test_from_dotfiles_with_the_example_settings(bare_box, feishu, place, modules):
    box, dotfiles = bare_box, bare_box.home / "dotfiles"
    dotfiles.mkdir(), box.folder.mkdir()
    for name in modules:
        place(shutil.copy(REPOSITORY / name, dotfiles), box.folder / name)
    place(shutil.copy(REPOSITORY / "settings.example.json", dotfiles), box.settings)
    box.configure(FEISHU_WEBHOOK_URL=feishu.url)
    works(box, feishu, buttons=modules == MODULES)
    assert box.cli("doctor").returncode == 0
    assert not (dotfiles / "state").exists()


@pytest.mark.smoke
def test_the_wheel(bare_box, feishu):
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
    assert "removed" in box.run([command, "uninstall"]).stdout
