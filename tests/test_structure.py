"""Each section of the two modules uses only those above it, and imports run downwards."""

import ast
import re

import pytest

import callback_server as server
import claude_notify as cn
from claude_notify_bot.wording import WORDING
from sandbox import BOT, MODULES, REPOSITORY


def defined_names(statement):
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return [statement.name]
    if isinstance(statement, (ast.Assign, ast.AnnAssign)):
        return [
            node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        ]
    return []


def free_names(statement):
    """Those that it reads, annotations included, and does not bind itself."""
    nodes = list(ast.walk(statement))
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {node.id for node in nodes if isinstance(node, ast.Name)} - bound


def forward_references(source):
    starts = [number for number, line in enumerate(source.splitlines(), 1) if re.match(r"# --- \d+\. ", line)]
    statements = [(sum(start < each.lineno for start in starts), each) for each in ast.parse(source).body]
    sections = {name: section for section, statement in statements for name in defined_names(statement)}
    return [
        name for section, statement in statements for name in free_names(statement) if sections.get(name, 0) > section
    ]


@pytest.mark.parametrize("module", MODULES)
def test_each_section_uses_only_those_above_it(module):
    assert forward_references((REPOSITORY / module).read_text(encoding="utf-8")) == []


def test_a_forward_reference_would_be_found():
    assert forward_references("# --- 1. A\ndef a(): return b()\n# --- 2. B\ndef b(): return a()\n") == ["b"]


@pytest.mark.parametrize("module", MODULES)
def test_the_docstring_lists_the_sections(module):
    source = (REPOSITORY / module).read_text(encoding="utf-8")
    listed = re.findall(r"(?m)^ +(\d+\. .+?)  +", ast.get_docstring(ast.parse(source), clean=False))
    assert listed == re.findall(r"(?m)^# --- (\d+\. .+?) -+$", source)


# From the bottom. A part may import from those before it, and from itself.
LAYERS = [
    {"claude_notify"},
    {"callback_server"},
    {"wording"},
    {"claude", "feishu", "git"},
    {
        "listener",
        "owner",
        "reply",
        "session",
        "sessions",
        "stopping",
        "questions",
        "topics",
        "world",
        "courier",
        "cards",
    },
    {"__init__", "chat", "inbox", "commands", "setup", "trial", "autostart"},
]
SOURCES = [*(REPOSITORY / name for name in MODULES), *sorted((REPOSITORY / BOT).rglob("*.py"))]


def part_of(module):
    first, second, *_ = [*module.split("."), "__init__"]
    return second if first == BOT else first


def wrong_imports(importer, source):
    layer_of = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    imported = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported.append(node.module)
    parts = [part_of(name) for name in imported if name.startswith(("claude_notify", "callback_server"))]
    upwards = [part for part in parts if layer_of[part] > layer_of[importer]]
    return upwards + [part for part in parts if {part, importer} == {"claude", "feishu"}]


def test_imports_run_downwards_but_for_one_lazy_import_in_each_module():
    names = {path: ".".join(path.relative_to(REPOSITORY).with_suffix("").parts) for path in SOURCES}
    found = {name: wrong_imports(part_of(name), path.read_text(encoding="utf-8")) for path, name in names.items()}
    assert {name: wrong for name, wrong in found.items() if wrong} == {
        "claude_notify": ["callback_server"],
        "callback_server": ["__init__", "__init__"],  # once for its type
    }


def test_a_wrong_import_would_be_found():
    assert wrong_imports("claude", f"from {BOT}.feishu.link import Link\nimport {BOT}.chat") == ["chat", "feishu"]


def test_no_file_of_the_bot_has_more_than_500_lines():
    assert [path.name for path in SOURCES[2:] if path.read_bytes().count(b"\n") > 500] == []


def test_every_key_that_is_said_has_its_wording():
    known = [server.WORDING, cn.WORDING, {**server.WORDING, **WORDING}]
    missing = []
    for index, path in enumerate(SOURCES):
        calls = re.findall(r"""(core\.)?\bsay\(\s*[\w.]+,\s+["'](\w+)["']""", path.read_text(encoding="utf-8"))
        missing += [key for is_core, key in calls if key not in known[1 if is_core else min(index, 2)]]
    assert missing == []


def test_nothing_but_a_session_writes_to_that_session():
    writers = []
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_write = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_write and re.search(r"(session|fork|parent)$", ast.unparse(node.value)):
                writers.append(f"{path.name}:{node.lineno}")
    assert writers == []
