"""`import pelton` loads the tensors, and leaves the rest to its first use. benchmarks/importing.py times it."""

import ast
import graphlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pelton as pt


def printed(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def typed_names():
    """Each name that __init__.py imports only for type checkers, with its module."""
    tree = ast.parse(Path(pt.__file__).read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test))
    return {alias.name: line.module for line in block.body for alias in line.names}


def test_the_import_and_tensor_arithmetic_leave_out_what_is_slow_to_load():
    loaded = printed("""if True:
        import sys, numpy
        before = set(sys.modules)
        import pelton as pt
        dir(pt), hasattr(pt, "missing")
        (pt.ones(3, requires_grad=True) * 2).sum().backward()
        print(*set(sys.modules) - before)
    """)
    later = {f"pelton.{name}" if module == "pelton" else module for name, module in typed_names().items()}
    slow = {"asyncio", "dataclasses", "hashlib", "importlib.metadata", "json", "logging", "shutil", "subprocess"}
    assert {"pelton.nn", "pelton._jit.function"} < later and "pelton._core" in loaded
    assert (later | slow).intersection(loaded) == set()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names <= {"numpy", "pelton"}


def test_programs_get_the_names_that_type_checkers_see():
    listed = set(printed("import pelton as pt; print(*set(dir(pt)) - set(vars(pt)))"))
    assert listed == set(typed_names())
    for name, module in typed_names().items():
        home = importlib.import_module(f"pelton.{name}" if module == "pelton" else module)
        assert getattr(pt, name) is (home if module == "pelton" else getattr(home, name))
    with pytest.raises(AttributeError, match="module 'pelton' has no attribute 'missing'"):
        _ = pt.missing


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_any_name_may_be_the_first_to_be_used():
    failed = printed("""if True:
        import os, pelton as pt
        for name in set(dir(pt)) - set(vars(pt)):
            if os.fork() == 0:
                getattr(pt, name)
                os._exit(0)
            if os.wait()[1]:
                print(name)
    """)
    assert failed == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_another_threads_first_use_leaves_the_child_a_whole_module():
    assert printed("""if True:
        import os, signal, sys, threading, time, pelton as pt
        halfway = threading.Event()

        class Slow:
            def find_spec(name, *_):
                if name == "pelton.optim._sgd":
                    halfway.set()
                    time.sleep(0.2)

        sys.meta_path.insert(0, Slow)
        threading.Thread(target=lambda: pt.optim).start()
        halfway.wait()
        if os.fork() == 0:
            signal.alarm(30)
            print(pt.optim.SGD.__name__, flush=True)
            os._exit(0)
        os.wait()
    """) == ["SGD"]


def test_all_parts_load_and_files_are_saved_without_what_only_unix_has(tmp_path):
    assert printed(f"""if True:
        import os, signal, sys
        for name in ("chown", "fchmod", "fork", "getuid", "O_TMPFILE", "register_at_fork", "sched_getaffinity"):
            vars(os).pop(name, None)
        for name in ("alarm", "pthread_sigmask", "setitimer", "SIGALRM", "SIGPIPE"):
            vars(signal).pop(name, None)
        sys.modules.update(dict.fromkeys(["fcntl", "pwd", "resource", "termios"]))

        import pelton as pt, pelton._cli
        for name in dir(pt):
            getattr(pt, name)
        for value in (1, 2):
            pt.save(dict(x=pt.asarray(value)), path := {str(tmp_path / "file")!r})
        print(pt.load(path)["x"].item())
    """) == ["2"]


def imported_names(path):
    """The dotted name of everything that a file imports, within functions and for type checkers too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_imports_between_subpackages_have_no_cycle():
    root = Path(pt.__file__).parent
    owners = {path: path.relative_to(root).parts[0].removesuffix(".py") for path in root.rglob("*.py")}
    graph = {part: set() for part in (*owners.values(), "_core")}
    for path, owner in owners.items():
        for name in imported_names(path):
            package, part, *_ = f"{name}.__init__".split(".")
            if package == "pelton":
                # A name that is no module, as in `from pelton import Tensor`, comes from pelton/__init__.py.
                graph[owner] |= {part if part in graph else "__init__"} - {owner}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # A CycleError names the subpackages of a cycle.
    assert order.index("_array") < order.index("nn") < order.index("_jit") < order.index("__init__")
