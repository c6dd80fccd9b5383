"""The analysis itself, which knows nothing of Sandbank.

`python3 complexity.py [FOLDER]` does the team's whole job in one plain process.
"""

import ast
import json
import os
import sys
import sysconfig
import warnings
from pathlib import Path

STANDARD_LIBRARY = sysconfig.get_path("stdlib")
LEFT_OUT = {"__pycache__", "idle_test", "node_modules", "site-packages", "test", "tests"}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
BRANCHES = (ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.ExceptHandler, ast.match_case)

warnings.simplefilter("ignore", SyntaxWarning)  # They would be about the code that we read.


def find_sources(folder):
    """The folder's Python files, without tests, installed packages and hidden folders."""
    sources = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in LEFT_OUT and name[0] != "."]
        sources += (Path(parent, name) for name in files if name.endswith(".py"))
    return sorted(str(path.relative_to(folder)) for path in sources)


def complexity(node):
    """McCabe's measure: one, plus one for each decision. Nested functions count on their own."""
    total, pending = 1, list(ast.iter_child_nodes(node))
    while pending:
        match node := pending.pop():
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                continue
            case ast.BoolOp():
                total += len(node.values) - 1
            case ast.comprehension():
                total += 1 + len(node.ifs)
            case _:
                total += isinstance(node, BRANCHES)
        pending += ast.iter_child_nodes(node)
    return total


def analyse(folder, files, top):
    """A report on these files: their `top` most complex functions, and what was counted."""
    functions, unreadable = [], []
    for file in files:
        try:
            tree = ast.parse(Path(folder, file).read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            unreadable.append(file)
            continue
        functions += (
            {"complexity": complexity(node), "name": node.name, "file": file, "line": node.lineno}
            for node in ast.walk(tree)
            if isinstance(node, FUNCTIONS)
        )
    counts = {"files": len(files), "functions": len(functions)}
    return merge([{**counts, "unreadable": unreadable, "top": functions}], top)


def merge(reports, top):
    """Combines several reports into one. The order of the reports does not matter."""
    functions = [function for report in reports for function in report["top"]]
    functions.sort(key=lambda f: (-f["complexity"], f["file"], f["line"]))
    return {
        "files": sum(report["files"] for report in reports),
        "functions": sum(report["functions"] for report in reports),
        "unreadable": sorted(file for report in reports for file in report["unreadable"]),
        "top": functions[:top],
    }


def describe(folder, report):
    lines = [f"{report['functions']:,} functions in {report['files']:,} files of {folder}"]
    if report["unreadable"]:
        lines.append(f"Files that this Python cannot parse: {len(report['unreadable'])}")
    if report["top"]:
        lines.append("The most complex, by McCabe's measure:")
    lines += ("{complexity:5}  {name}  {file}:{line}".format(**f) for f in report["top"])
    return "\n".join(lines)


if __name__ == "__main__":
    folder = sys.argv[1] if sys.argv[1:] else STANDARD_LIBRARY
    print(json.dumps(analyse(folder, find_sources(folder), top=10), indent=2))
