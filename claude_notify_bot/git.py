"""Running git without running anything else."""

from __future__ import annotations

import os
import re
import subprocess
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from callback_server import find_program
from claude_notify import NO_WINDOW, Json, Problem

MAX_LISTING_BYTES = 100_000_000
GIT_SECONDS = 20
# A repository's own configuration can name programs for each of these.
GIT_WITHOUT_PROGRAMS = ["core.fsmonitor=false", "core.hooksPath=/dev/null", "diff.autoRefreshIndex=false"]
SUBMODULE_MODE = "160000"
# How ansible-vault, sops, OpenSSL, age and GnuPG mark a text that they have encrypted. Other ciphertext is binary.
CIPHERTEXT = (
    r"^\$ANSIBLE_VAULT;|ENC\[AES256_GCM,data:.*,iv:|^U2FsdGVk|^-----BEGIN (AGE ENCRYPTED FILE|PGP MESSAGE)-----"
)


class Repository:
    """Runs the user's git so that it writes nothing, and starts no program that the repository configures."""

    def __init__(self, folder: str, environment: Mapping[str, str]) -> None:
        self.folder = folder
        self._program = find_program("git", environment) or "git"
        self._environment = {**environment, "GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "none"}
        self._environment.update(GIT_NO_LAZY_FETCH="1", GIT_LITERAL_PATHSPECS="1")
        self._settings = [*GIT_WITHOUT_PROGRAMS, "core.quotePath=false"]
        self.folder = self.text("rev-parse", "--show-toplevel").removesuffix("\n")
        self.submodules = [
            entry.partition("\t")[2] for entry in self.names("ls-files", "--stage") if entry.startswith(SUBMODULE_MODE)
        ]
        for key in self.names("config", "--list", "--name-only"):
            if key.startswith("filter."):
                if "=" in key or not key.isprintable():  # -c could not switch it off
                    raise Problem("the repository configures a filter that cannot be switched off")
                self._settings.append(f"{key}=")
        for path in (Path(self.folder, name) for name in self.submodules):  # `git status` looks into each
            if (path / ".git").exists() and not path.is_symlink() and "GIT_DIR" not in environment:
                self._settings += Repository(str(path), environment)._settings
        self._settings = list(dict.fromkeys(self._settings))

    def output(self, *arguments: str, limit: int = MAX_LISTING_BYTES) -> bytes:
        """A little more than `limit` at most. Raises Problem."""
        command = [self._program, *(word for each in self._settings for word in ("-c", each)), *arguments]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        options: Json = {"cwd": self.folder, "env": self._environment, "creationflags": NO_WINDOW, **streams}
        git: subprocess.Popen[Any] = subprocess.Popen(command, **options)
        with git:
            assert git.stdout
            watchdog = threading.Timer(GIT_SECONDS, git.kill)
            watchdog.start()
            output: bytes = git.stdout.read(limit + 1)
            if len(output) > limit:
                git.kill()
            git.wait()
            watchdog.cancel()
        has_found_nothing = arguments[0] == "grep" and git.returncode == 1
        if git.returncode and not has_found_nothing and len(output) <= limit:
            raise Problem(f"`git {arguments[0]}` exited with {git.returncode}; is {self.folder} a repository?")
        return output

    def text(self, *arguments: str) -> str:
        return os.fsdecode(self.output(*arguments))

    def names(self, command: str, *arguments: str) -> list[str]:
        return self.text(command, "-z", *arguments).split("\0")[:-1]

    def about(self, paths: list[str], *arguments: str) -> list[str]:
        """`names` for some paths, of which a command line holds only so many. No paths is nothing, not all."""
        batches = [paths[start : start + 200] for start in range(0, len(paths), 200)]
        return [name for batch in batches for name in self.names(*arguments, "--", *batch)]

    def commit(self, *conditions: str) -> str:
        """The latest that meets them, or the empty tree."""
        found = self.text("rev-list", "-1", "--first-parent", "--ignore-missing", *conditions, "HEAD", "--").strip()
        return found or self.text("hash-object", "-t", "tree", "--stdin").strip()

    def filtered(self, paths: list[str]) -> set[str]:
        """Those that git does not store as they are, as with git-crypt. By the index's attributes too."""
        answers = [*self.about(paths, "check-attr", "filter"), *self.about(paths, "check-attr", "--cached", "filter")]
        return {path for path, value in zip(answers[::3], answers[2::3]) if value not in ("unspecified", "unset")}

    def encrypted(self, paths: list[str], where: str) -> set[str]:
        """Those that a commit, or "--cached", holds as ciphertext. No attribute tells of one decrypted in place."""
        found = self.about(paths, "grep", "-l", "--no-color", "--no-recurse-submodules", "-Ee", CIPHERTEXT, where)
        return {name.removeprefix(f"{where}:") for name in found}

    def has_same_size(self, path: str) -> bool:
        """As when it was last added. Without its filter, that is all that can be compared."""
        size = re.search(r"\n  size: ([0-9]+)", self.text("ls-files", "--debug", "--", path))
        return size is not None and Path(self.folder, path).lstat().st_size == int(size[1])
