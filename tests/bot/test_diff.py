"""/diff shows no more than `git status` lists, and only content that git tracks in clear or Claude wrote."""

import os
import subprocess

import pytest

from sandbox import HEADLESS
from transcripts import append, assistant, tool

LONG_AGO = {"GIT_COMMITTER_DATE": "2020-01-01T00:00:00Z"}


def git(box, *arguments, folder=None, env=LONG_AGO):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
    subprocess.run(command, cwd=folder or box.project, env={**box.env, **env}, check=True, capture_output=True)


def commit(box, files, folder=None, **options):
    for name, content in files.items():
        ((folder or box.project) / name).write_text(content)
    git(box, "add", *files, folder=folder)
    git(box, "commit", "-m", f"Add {len(files)}", folder=folder, **options)


def claude_writes(box, name, content):
    (box.project / name).parent.mkdir(exist_ok=True)
    (box.project / name).write_text(content)
    append(box.transcript, assistant(tool("Write", file_path=str(box.project / name), content=content)))


def touch(path):
    os.utime(path, (1e9, 1e9))


def times_of_change(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def repository(box):
    git(box, "init")
    commit(box, {"a.py": "one\ntwo\n"})
    box.fire(box.turn(), {**HEADLESS, "XDG_CONFIG_HOME": str(box.root / "config")})


def test_it_is_masked_and_runs_nothing_that_the_repository_configures(box, app, repository):
    commit(box, {"b.txt": "one\n"})
    (box.project / ".git/info/attributes").write_text("* diff=evil\nb.txt filter=evil\n")
    trap = f"touch {box.root}/ran; cat"
    for key in ("core.fsmonitor", "diff.external", "diff.evil.textconv", "filter.evil.clean", "filter.evil.process"):
        git(box, "config", key, trap)
    git(box, "config", "filter.evil.required", "true")
    (box.project / "a.py").write_text("one\nDB_PASSWORD=Xk9mQ2vL7pRw\n")
    (box.project / "b.txt").write_text("two\n")
    claude_writes(box, "新.txt", "new\n")
    before = times_of_change(box.project)
    text = app.ask("/diff").text
    assert text.startswith("Files: 2, +2 -1\na.py  +1 -1\n")
    assert "-two\n+DB_PASSWORD=***" in text
    assert "+++ b/新.txt\n+new" in text
    assert not (box.root / "ran").exists()
    assert times_of_change(box.project) == before


def test_names_new_files_and_the_subjects_of_commits_are_masked(box, app, repository):
    secret = "ghp_" + "Zq8x" * 9
    git(box, "commit", "--allow-empty", "-m", f"Use {secret}", env={})
    assert " Use ghp_***" in app.ask("/diff").text
    (box.project / f"{secret}.txt").touch()
    claude_writes(box, "new.py", f"print('{secret}')")
    text = app.ask("/diff").text
    assert "ghp_***.txt  untracked" in text
    assert "+print('ghp_***')" in text
    assert "Zq8x" not in str(app.messages)


def test_a_hunk_in_the_middle_of_a_key_is_masked(box, app, repository):
    lines = [f"{'Xk9m' * 15}{number:04}" for number in range(20)]
    commit(box, {"key.pem": "\n".join(["-----BEGIN PRIVATE KEY-----", *lines])})
    (box.project / "key.pem").write_text((box.project / "key.pem").read_text().replace("0010", "0099"))
    text = app.ask("/diff").text
    assert "+***" in text
    assert "Xk9m" not in text


def test_what_the_users_own_configuration_ignores_is_not_even_named(box, app, repository):
    (box.root / "config/git").mkdir(parents=True)
    (box.root / "config/git/ignore").write_text("*.local\n")
    claude_writes(box, "notes.local", "private")
    assert app.ask("/diff").text == "There are none."
    claude_writes(box, "new/notes.local", "private")
    claude_writes(box, "new/b.py", "public")
    text = app.ask("/diff").text
    assert "+public" in text
    assert "notes" not in text
    git(box, "config", "status.showUntrackedFiles", "no")
    assert app.ask("/diff").text == "There are none."


def test_untracked_files_are_only_named_unless_every_word_is_claudes(box, app, repository):
    for name in (".pgpass", ".netrc", "master.key", ".env", "link"):
        claude_writes(box, name, "HOST=\n")
        (box.project / name).write_text("HOST=private\n")
    (box.project / ".env").write_text("HOST=!@#%^&*\n")
    (box.project / "theirs.txt").write_text("private")
    (box.project / "link").unlink()
    (box.project / "link").symlink_to(box.folder / ".env")
    claude_writes(box, "b.py", "x='formatted'")
    (box.project / "b.py").write_text('x = "formatted"\n')
    text = app.ask("/diff").text
    assert text.count("  untracked") == 6
    assert '+x = "formatted"' in text
    assert "private" not in text
    assert "FEISHU" not in text


def test_what_claude_wrote_is_only_named_once_it_is_no_small_plain_file(box, app, repository):
    for name in ("link", "large", "new/gone", "new/folder"):
        claude_writes(box, name, "one two")
    (box.project / "large").write_text("one " * 300_000)
    for name in ("link", "new/gone", "new/folder"):
        (box.project / name).unlink()
    (box.project / "link").symlink_to("a.py")
    (box.project / "new/folder").mkdir()
    (box.project / "new/folder/theirs").write_text("one")
    assert app.ask("/diff").text.split("\n")[1:] == ["large  untracked", "link  untracked", "new/  untracked"]


def test_a_repository_in_the_place_of_claudes_file_is_only_named(box, app, repository):
    claude_writes(box, "inner", "one")
    (box.project / "inner").unlink()
    git(box, "init", "inner")
    assert app.ask("/diff").text.split("\n")[1:] == ["inner/  untracked"]


def test_a_file_of_claudes_that_git_status_leaves_out_is_left_out(box, app, repository):
    claude_writes(box, "new.py", "one")
    (box.project / "a.py").write_text("changed")
    git(box, "config", "status.showUntrackedFiles", "no")
    assert "new.py" not in app.ask("/diff").text


@pytest.mark.parametrize("where", ["index", "working tree"])
def test_a_filter_counts_wherever_it_is_named(box, app, repository, where):
    commit(box, {".gitattributes": "a.py filter=crypt" if where == "index" else ""})
    (box.project / ".gitattributes").write_text("" if where == "index" else "a.py filter=crypt")
    (box.project / "a.py").write_text("private")
    text = app.ask("/diff").text
    assert "a.py" in text
    assert "private" not in text


@pytest.mark.parametrize("name", ["a=b", "a\tb"])
def test_a_filter_that_cannot_be_switched_off_stops_it(box, app, repository, name):
    git(box, "config", f"filter.{name}.clean", "cat")
    assert "cannot be switched off" in app.ask("/diff").text


def test_a_repository_above_the_project_gives_only_names(box, app):
    git(box, "init", folder=box.root)
    commit(box, {".zshrc": "", "shop/a.py": ""}, box.root)
    (box.root / ".zshrc").write_text("private")
    (box.project / "a.py").write_text("public")
    box.fire(box.turn(), HEADLESS)
    text = app.ask("/diff").text
    assert ".zshrc  outside" in text
    assert "home/  untracked" in text
    assert "+public" in text
    assert "private" not in text


def test_a_tracked_file_outside_the_folder_is_shown_if_claude_edited_it(box, app):
    git(box, "init", folder=box.root)
    commit(box, {"shared.py": ""}, box.root)
    claude_writes(box, "../shared.py", "public")
    box.fire(box.turn(), HEADLESS)
    assert "+public" in app.ask("/diff").text


def test_a_file_behind_a_filter_is_named_only_once_it_has_changed(box, app, repository):
    git(box, "config", "filter.crypt.clean", "base64")
    commit(box, {".gitattributes": "vault* filter=crypt\n", "vault": "private\n"})
    touch(box.project / "vault")
    text = app.ask("/diff").text
    assert "vault" not in text
    assert text.endswith("were not compared: 1.")
    (box.project / "vault").write_text("private, changed\n")
    (box.project / ".gitattributes").unlink()
    text = app.ask("/diff").text
    assert "vault  filtered" in text
    assert "private" not in text


def test_a_file_behind_a_filter_that_claude_edited_is_named_though_its_size_is_the_same(box, app, repository):
    git(box, "config", "filter.crypt.clean", "base64")
    commit(box, {".gitattributes": "vault* filter=crypt\n", "vault": "private 1\n"})
    claude_writes(box, "vault", "private 2\n")
    claude_writes(box, "vault.new", "private 3\n")
    assert app.ask("/diff").text == "Files: 2, +0 -0\nvault  filtered\nvault.new  filtered"


@pytest.mark.parametrize("then", [["status"], ["add", "--all"], ["commit", "--all", "-m", "Move it"]])
def test_a_file_that_is_moved_from_behind_its_filter_is_only_named(box, app, repository, then):
    git(box, "config", "filter.crypt.clean", "base64")
    commit(box, {".gitattributes": "vault filter=crypt\n", "vault": "private\n"})
    git(box, "mv", "vault", "moved")
    touch(box.project / "moved")
    git(box, *then, env={})
    assert app.ask("/diff").text.endswith("Files: 2, +0 -0\nmoved  filtered\nvault  filtered")


def test_so_is_one_that_is_decrypted_after_it_was_staged_or_moved(box, app, repository):
    commit(box, {"old.yml": "$ANSIBLE_VAULT;1.1;AES256\n6162\n"})
    (box.project / "new.yml").write_text("$ANSIBLE_VAULT;1.1;AES256\n6364\n")
    git(box, "add", "new.yml")
    (box.project / "new.yml").write_text("private\n")
    assert app.ask("/diff").text.endswith("new.yml  encrypted")
    git(box, "mv", "old.yml", "moved.yml")
    (box.project / "moved.yml").write_text("private\n")
    git(box, "add", "moved.yml")
    assert "moved.yml  encrypted" in app.ask("/diff").text


def test_a_change_whose_surroundings_are_too_large_to_search_gets_the_summary(box, app, repository):
    commit(box, {"a.py": "one\n" + "\n" * 10 + "x" * 5_000_000})
    (box.project / "a.py").write_text("two\n" + "\n" * 10 + "x" * 5_000_000)
    assert app.ask("/diff").text.endswith("only its summary is shown.")


@pytest.mark.parametrize(
    "stored", ["$ANSIBLE_VAULT;1.1;AES256\n6162\n", "a: ENC[AES256_GCM,data:abcd,iv:ef,type:str]\n"]
)
def test_a_file_that_is_decrypted_in_place_is_only_named(box, app, repository, stored):
    commit(box, {"prod.yml": stored})
    (box.project / "prod.yml").write_text("a: private\n")
    assert app.ask("/diff").text == "Files: 1, +0 -0\nprod.yml  encrypted"


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_file_that_the_user_takes_out_of_git_is_only_named(box, app, repository, is_committed):
    commit(box, {"local.conf": "private\n"})
    (box.project / ".git/info/exclude").write_text("local.conf\n")
    git(box, "rm", "--cached", "local.conf")
    git(box, "rm", "a.py")
    if is_committed:
        git(box, "commit", "-m", "Tidy", env={})
    text = app.ask("/diff").text
    assert "local.conf  no longer tracked" in text
    assert "-one\n-two" in text
    assert "private" not in text


@pytest.mark.parametrize("option", ["--all", "--intent-to-add"])
def test_a_credentials_file_that_was_added_with_the_rest_is_only_named(box, app, repository, option):
    (box.project / ".pgpass").write_text("db:5432:shop:app:private\n")
    (box.project / "tokenizer.py").write_text("public\n")
    (box.project / ".env.example").write_text("HOST=\n")
    git(box, "add", option, ".")
    text = app.ask("/diff").text
    assert ".pgpass  credentials" in text
    assert "+HOST=" in text
    assert "+public" in text
    assert "private" not in text


def test_a_folder_in_a_files_place_brings_no_filtered_file_along(box, app, repository):
    git(box, "config", "filter.crypt.clean", "base64")
    commit(box, {".gitattributes": "*.sec filter=crypt\n"})
    git(box, "rm", "a.py")
    (box.project / "a.py").mkdir()
    (box.project / "a.py/prod.sec").write_text("private\n")
    git(box, "add", "a.py")
    assert "private" not in app.ask("/diff").text


def test_a_secret_is_masked_by_what_stands_outside_its_hunk(box, app, repository):
    table = "| host | password |\n|---|---|\n" + "".join(f"| db{n} | Xk9mQ2vL7pRw{n} |\n" for n in range(30))
    key = ["-----BEGIN EC PRIVATE KEY-----", *["Xk9m" * 16] * 3, "Xk9mQ2==", "-----END EC PRIVATE KEY-----"]
    values = "tls: |\n" + "".join(f"  {line}\n" for line in key)
    commit(box, {"hosts.md": table, "values.yaml": values + "port: 443\n"})
    (box.project / "hosts.md").write_text(table.replace("pRw20", "pRw99"))
    (box.project / "values.yaml").write_text(values + "port: 8443\n")
    text = app.ask("/diff").text
    assert "-| db20 | *** |\n+| db20 | *** |" in text
    assert "+port: 8443" in text
    assert "db10" not in text
    assert "Xk9m" not in text


def test_binary_files_and_submodules(box, app, repository):
    (inner := box.project / "lib").mkdir()
    git(box, "init", folder=inner)
    commit(box, {"b.py": "one\n", ".gitattributes": "* filter=evil"}, inner)
    git(box, "add", "lib")
    commit(box, {"x.png": "\0a"})
    touch(box.project / "x.png")
    assert app.ask("/diff").text == "There are none."
    git(box, "config", "filter.evil.clean", f"touch {box.root}/ran; cat", folder=inner)
    (box.project / "x.png").write_text("\0b")
    (inner / "b.py").write_text("two\n")
    assert app.ask("/diff").text == "Files: 2, +0 -0\nlib  submodule\nx.png  binary"
    assert not (box.root / "ran").exists()


def test_once_all_is_committed_it_shows_the_sessions_commits(box, app, repository):
    commit(box, {"b.py": "new\n", "c.py": "API_KEY=Xk9mQ2vL7pRw"}, env={})
    text = app.ask("/diff").text
    assert " Add 2\nFiles: 2, +2 -0" in text
    assert "+new" in text
    assert "Xk9m" not in text
    assert "a.py" not in text


def test_a_long_diff_has_pages_and_one_past_the_limit_only_its_summary(box, app, repository):
    (box.project / "a.py").write_text("".join(f"line {n}\n" for n in range(5000)))
    card = app.ask("/diff")
    while "Next page" in card.buttons:
        app.click(card, "Next page")
    assert "+line 4999" in card.text
    (box.project / "a.py").write_text("a long line\n" * 100_000)
    assert app.ask("/diff").text.endswith("+100000 -2\nThe diff is larger than 1 MB, so only its summary is shown.")


def test_outside_a_repository_and_before_its_first_commit(box, app):
    box.fire(box.turn(), HEADLESS)
    assert "a repository?" in app.ask("/diff").text
    git(box, "init")
    assert "There are none" in app.ask("/diff").text
    (box.project / "a").write_text("new\n")
    git(box, "add", "a")
    assert "+new" in app.ask("/diff").text
