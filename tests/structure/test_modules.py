"""Data flows one way: a module imports only those that docs/design.md lists before it, and no files form a circle."""

import graphlib
import re

import pytest

from bed.cache import CHECKOUT

# The simulation and the tests drive the whole crate.
TEST_CODE = {"tests", "simulation", "examples", "harness", "audit"}
USE = re.compile(r"^(pub )?use ([^;]+);", re.MULTILINE)


def read_sources():
    """Each module's code, without its comments and its tests, by its path."""
    sources = {}
    for file in (CHECKOUT / "src").rglob("*.rs"):
        path = tuple(step for step in file.relative_to(CHECKOUT / "src").with_suffix("").parts if step != "mod")
        if path not in [("lib",), ("main",)] and TEST_CODE.isdisjoint(path):
            sources[path] = re.sub(r"(?m)(^|\s)//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])
    return sources


def leaves(tree):
    """`a::{b, c::{d, e}}` as `a::b`, `a::c::d` and `a::c::e`."""
    tree = re.sub(r"\s+as\s+\w+|\s", "", tree)
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        tree = tree.replace(group[0], ",".join(group[1] + leaf for leaf in group[2].split(",") if leaf))
    return tree.split(",")


def absolute(sources, module, text):
    """None for a path into another crate."""
    first, *rest = [step for at, step in enumerate(text.split("::")) if at == 0 or step != "self"]
    if first == "super":
        return absolute(sources, module[:-1], "::".join(rest if rest[0] == "super" else ["self", *rest]))
    starts = {"crate": (), "self": module}
    start = starts.get(first, (*module, first) if (*module, first) in sources else None)
    return None if start is None else (*start, *rest)


def imports(sources):
    """For each module, the modules that define what it uses. A name that it only re-exports is no use."""
    aliases, used = {}, {module: [] for module in sources}
    for module, code in sources.items():
        body = re.sub(r"mod \w+;", "", USE.sub("", code))
        for is_export, tree in USE.findall(code):
            for path in filter(None, (absolute(sources, module, leaf) for leaf in leaves(tree))):
                aliases[*module, path[-1]] = path
                if not is_export or re.search(rf"\b{path[-1]}\b", body):
                    used[module].append(path)
        for first, rest in re.findall(r"\b(\w+)((?:::\w+)+)", body):
            imported = aliases.get((*module, first))
            path = (*imported, *rest.split("::")[1:]) if imported else absolute(sources, module, first + rest)
            used[module] += [path] if path else []

    def home(path):
        length = max(length for length in range(len(path) + 1) if path[:length] in sources or length == 0)
        alias = aliases.get(path[: length + 1]) if length < len(path) else None
        return home(alias + path[length + 1 :]) if alias and alias != path[: length + 1] else path[:length]

    return {module: {home(path) for path in paths} - {module, ()} for module, paths in used.items()}


def documented_order():
    table = (CHECKOUT / "docs" / "design.md").read_text().split("## Modules")[1]
    return [name for cell in re.findall(r"(?m)^\| ([^|]*) \|", table) for name in re.findall(r"`(\w+)`", cell)]


def backward_imports(sources, order):
    return sorted(
        f"{'/'.join(module)} imports {'/'.join(other)}"
        for module, others in imports(sources).items()
        for other in others
        if order.index(other[0]) > order.index(module[0])
    )


def test_the_design_lists_each_module_once():
    assert sorted(documented_order()) == sorted({module[0] for module in read_sources()})


def test_a_module_imports_only_those_before_it():
    assert backward_imports(read_sources(), documented_order()) == []


def test_a_source_knows_nothing_of_tables():
    imported = {
        other[0] for module, others in imports(read_sources()).items() if module[0] == "source" for other in others
    }
    assert "change" in imported
    assert imported.isdisjoint({"catalog", "table"})


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(imports(read_sources())).prepare()


def test_the_checks_see_a_backward_import_and_a_circle():
    sources = read_sources()
    sources["config", "naming"] += "use crate::{clock, observe::{safe_line}};"
    assert backward_imports(sources, documented_order()) == ["config/naming imports observe/log"]

    sources = read_sources()
    sources["materialize", "order"] += "fn unused() { super::keyed::anything() }"
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(sources)).prepare()
