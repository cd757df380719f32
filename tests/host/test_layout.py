"""The package's imports run one way, and it looks into no one else's code."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import torch_gemm

ROOT = Path(torch_gemm.__file__).parent
FILES = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
FILES = {name.removesuffix(".__init__"): path for name, path in FILES.items()}


def imports_of(name):
    """Those inside functions too. `from package import module` names the module."""
    found = set()
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {path if (path := f"{node.module}.{x.name}") in FILES else node.module for x in node.names}
    return found


def test_no_module_and_no_folder_is_in_a_circle():
    modules = {name: imports_of(name) & FILES.keys() for name in FILES}
    assert len(list(TopologicalSorter(modules).static_order())) == len(FILES)
    folders = {}
    for name, others in modules.items():
        own, *theirs = (".".join(each.split(".")[:2]) for each in (name, *others))
        folders.setdefault(own, set()).update(set(theirs) - {own})
    assert len(list(TopologicalSorter(folders).static_order())) == len(folders)


def test_only_an_integration_imports_a_model_library():
    for name in FILES:
        libraries = {each.partition(".")[0] for each in imports_of(name)} & {
            "transformers",
            "diffusers",
            "peft",
            "vllm",
        }
        assert all(name.startswith(f"torch_gemm.integrations.{library}") for library in libraries), name


def test_nothing_reads_bytecode_source_or_the_heap():
    for name, path in FILES.items():
        assert not imports_of(name) & {"dis", "ast", "gc", "linecache", "opcode"}, name
        assert not any(word in path.read_text() for word in ("getsource", "co_code", "co_names", "_getframe")), name
