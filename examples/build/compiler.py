"""The build step, which knows nothing of Sandbank. A target is a folder of Python modules."""

import ast
import hashlib
import json
import marshal
import os
import sysconfig
from importlib.util import MAGIC_NUMBER
from pathlib import Path

SOURCE = Path(os.environ.get("FOLDER") or sysconfig.get_path("stdlib"))
OUTPUT = Path("out")


def parse(target):
    paths = sorted((SOURCE / target).glob("*.py"))
    if not paths:
        raise FileNotFoundError(f"there are no modules in {SOURCE / target}")
    return {path.stem: ast.parse(path.read_bytes(), path) for path in paths}


def interface(modules):
    """What a target offers to others, like a header file: its public functions and classes."""
    return [
        f"{module}.{node.name}"
        for module, tree in modules.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        and not node.name.startswith("_")
    ]


def build(target, modules, needed_interfaces):
    """Writes the bytecode. The fingerprint changes with the code, and with what it is built on."""
    fingerprint = hashlib.sha256(json.dumps(needed_interfaces, sort_keys=True).encode())
    (OUTPUT / target).mkdir(parents=True, exist_ok=True)
    for module, tree in modules.items():
        code = compile(tree, f"{target}/{module}.py", "exec")
        header = MAGIC_NUMBER + bytes(12)
        (OUTPUT / target / f"{module}.pyc").write_bytes(header + marshal.dumps(code))
        fingerprint.update(f"{module} {ast.dump(tree)}".encode())
    return {"modules": len(modules), "fingerprint": fingerprint.hexdigest()[:16]}
