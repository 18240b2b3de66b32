"""The two modules read from the top: each section uses only those above it."""

import ast
import re

import pytest

from sandbox import MODULES, REPOSITORY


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
