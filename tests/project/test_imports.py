"""Imports point down the layout, and the core needs neither Triton nor an extra."""

import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter

import pytest

from tests.harness.repository import PACKAGE, ROOT, SOURCES, run

#: From the bottom up. A module may import its own level and those before it.
LEVELS = [
    {"kernels"},
    {"pools"},
    {"managers"},
    {"__init__"},
    {"distributed", "spec", "wire"},
    {"testing"},
    {"integrations"},
    {"cli", "__main__"},
]
#: Whatever is not listed there is a plain value, such as a config or a state, and lies lowest.
LEVEL = {path.relative_to(PACKAGE).with_suffix("").parts[0]: 0 for path in SOURCES}
LEVEL |= {name: number for number, names in enumerate(LEVELS, 1) for name in names}
#: Packages that may be missing, and the only places that import them.
CONFINED = {
    "triton": (
        "kernels/gpu/",
        "kernels/paged/attention.py",
        "spec/choice/gpu.py",
        "integrations/transformers/projection_kernel.py",
    ),
    "sglang": ("integrations/sglang/",),
    "vllm": ("integrations/vllm/",),
    **dict.fromkeys(["transformers", "tqdm"], ("integrations/transformers/",)),
}
#: The one import that points up. It happens only when `hybridstate.generate` is used.
LAZY = ("__init__.py", "hybridstate.integrations.transformers.generate")
WITHOUT = "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv.pop(1).split())); "


def imports():
    """Each file of the package, with the parts of each name that it imports, anywhere in it."""
    for path in SOURCES:
        file = path.relative_to(PACKAGE).as_posix()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file, [*node.module.split("."), alias.name]) for alias in node.names)


def test_imports_point_down():
    def level(file):
        return LEVEL[re.split("[/.]", file)[0]]

    upward = [
        (file, ".".join(name))
        for file, name in imports()
        if name[0] == "hybridstate" and LEVEL.get([*name, ""][1], LEVEL["__init__"]) > level(file)
    ]
    assert set(upward) <= {LAZY}


def test_no_imports_go_round_in_a_circle():
    """Those inside a function or under TYPE_CHECKING count too."""

    def module_of(parts):
        while not (path := ROOT.joinpath(*parts)).is_dir() and not path.with_suffix(".py").exists():
            parts = parts[:-1]
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        return path.relative_to(PACKAGE).as_posix()

    graph = TopologicalSorter()
    for file, name in imports():
        if name[0] == "hybridstate" and (file, ".".join(name)) != LAZY:
            graph.add(file, module_of(name))
    graph.prepare()  # A CycleError names the files of a circle.
    assert "errors.py" in graph.get_ready()


def test_optional_packages_stay_in_their_places():
    assert not [
        (file, name[0])
        for file, name in imports()
        if name[0] in CONFINED and not file.startswith(CONFINED[name[0]])
    ]


def test_the_packages_imported_are_those_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["transformers"]
    imported = {name[0] for _, name in imports()} - sys.stdlib_module_names - {"hybridstate"}
    imported -= {"sglang", "vllm"}  # each loads its plugin, and is no dependency of ours
    names = {re.match(r"\w+", requirement)[0] for requirement in declared}
    # torch brings the Triton that suits its GPU. Declaring it would put PyPI's over ROCm's.
    assert names == imported - {"triton"}


def test_the_package_loads_its_names_when_they_are_used():
    program = (
        "import sys, hybridstate; assert 'torch' not in sys.modules; "
        "hybridstate.parallel.head_range, hybridstate.kernels.begin; "
        "assert set(hybridstate.__all__) <= set(dir(hybridstate)); "
        "from hybridstate import *; assert not hasattr(hybridstate, 'Missing')"
    )
    run(sys.executable, "-c", program)


def test_generate_is_exported_lazily():
    pytest.importorskip("transformers")
    from hybridstate import generate
    from hybridstate.integrations import transformers

    assert generate is transformers.generate


def test_the_core_runs_without_triton_and_the_extras():
    program = (
        "import hybridstate.cli, hybridstate.distributed, hybridstate.integrations.layouts; "
        "from hybridstate import *; "
        "runpy.run_path('examples/trtllm_worker.py')"
    )
    done = run(sys.executable, "-c", WITHOUT + program, " ".join(CONFINED), CUDA_VISIBLE_DEVICES="")
    assert "The same tokens" in done.stdout


@pytest.mark.parametrize(
    ("missing", "command", "extra"),
    [
        ("transformers", "hybridstate demo", "transformers"),
        ("tqdm", "hybridstate generate model --prompt hello", "transformers"),
        ("tqdm", "benchmarks --list", "benchmarks"),
    ],
)
def test_a_missing_extra_names_its_install_command(missing, command, extra):
    program = WITHOUT + "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    error = run(sys.executable, "-c", program, missing, *command.split(), status=1).stderr
    assert f'pip install ".[{extra}]"' in error
    assert "Traceback" not in error
