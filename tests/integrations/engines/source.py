"""An engine's source and a plugin's, read as syntax, since neither imports without a GPU."""

import ast
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path

import pytest


class Source:
    def __init__(self, root):
        self.root, self.module = root, cache(self._parse)

    def _parse(self, name):
        for file in (f"{name.replace('.', '/')}{end}" for end in (".py", "/__init__.py")):
            if (self.root / file).is_file():
                return ast.parse((self.root / file).read_text(encoding="utf-8"))
        return None

    def find(self, path):
        """The module, class or function with this dotted name."""
        if module := self.module(path):
            return module
        owner, _, name = path.rpartition(".")
        found = [node for node in self.find(owner).body if getattr(node, "name", "") == name]
        assert found, f"the engine has no {path}"
        return found[-1]

    def text(self, folder):
        files = (self.root / folder).iterdir()
        return "".join(file.read_text(encoding="utf-8") for file in files if file.is_file())


def pinned_source(package, release, platform, folder):
    """The installed release if it is the pinned one, or else its wheel."""
    spec = importlib.util.find_spec(package)
    if spec and importlib.metadata.version(package) == release:
        return Source(Path(spec.origin).parents[1])
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    pip += ["--python-version=3.12", f"--platform={platform}", "--retries=1"]
    done = subprocess.run([*pip, "-d", folder, f"{package}=={release}"], capture_output=True)
    if done.returncode and not os.environ.get("CI"):
        pytest.skip(f"the wheel of {package} could not be downloaded")
    assert not done.returncode, done.stderr.decode()
    return Source(zipfile.Path(next(folder.glob("*.whl"))))


class Plugin(dict):
    """The text of each of a plugin's modules, by name."""

    def __init__(self, package):
        files = Path(package.__file__).parent.glob("*.py")
        super().__init__({path.stem: path.read_text() for path in files})

    def nodes(self, kind, *modules):
        trees = [ast.parse(self[name]) for name in modules or self]
        return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def defined_in(owner):
    """The names that a module or a class defines, with those that it sets on `self`."""
    names = set()
    for node in ast.walk(owner):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(ast.unparse(node).removeprefix("self."))
    return names


def signature(function):
    """Its positional names, how many of them have defaults, and its keyword-only names."""
    found = function.args
    return [a.arg for a in found.args], len(found.defaults), {a.arg for a in found.kwonlyargs}
