"""How plugins become known, and which build is taken."""

import os
from pathlib import Path

import pytest

import pelton as pt


def works(device):
    x = pt.asarray([1.0, 2.0], device=device)
    return (x + x).tolist() == [2.0, 4.0]


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def test_a_registered_plugin_is_loaded_on_first_use(build):
    pt.providers.register("toy", path := build())
    assert works("cpu")
    assert not is_mapped(path)
    assert works("toy:1")
    assert is_mapped(path)
    assert pt.providers.get("toy").path == str(path)


def test_using_one_plugin_loads_no_other(build, monkeypatch, tmp_path):
    used, other = build(file="libpelton_used.so"), build(file="libpelton_other.so")
    monkeypatch.setenv("PELTON_PLUGIN_PATH", str(tmp_path))
    assert works("used")
    assert (is_mapped(used), is_mapped(other)) == (True, False)


def test_a_relative_path_outlasts_a_change_of_folder(build, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    pt.providers.register("toy", build().name)
    monkeypatch.chdir(tmp_path.parent)
    assert works("toy")


def test_the_entry_symbol_can_be_chosen(build):
    pt.providers.register("toy", build("", "-DENTRY=own_entry"), entry_symbol="own_entry")
    assert works("toy")


def test_the_path_takes_folders_and_files(build, monkeypatch, tmp_path):
    for file in ["libpelton_a.so", "pelton_b-12.so", "libpelton_c.so.1.2", "libdriver.so", "libpelton_d.txt"]:
        build(file=f"folder/{file}")
    monkeypatch.setenv("PELTON_PLUGIN_PATH", os.pathsep.join([f"{tmp_path}/folder", "", str(build(file="libe.so"))]))
    assert sorted(pt.providers.available()) == ["a", "b", "c", "cpu", "e"]
    assert pt.providers.load_errors() == {}
    assert works("e")


def test_what_is_wrong_on_the_path_is_reported(build, monkeypatch, tmp_path):
    entries = [tmp_path / "absent", tmp_path / "libpelton_gone.so", build(file="libpelton_cpu.so")]
    monkeypatch.setenv("PELTON_PLUGIN_PATH", os.pathsep.join(map(str, entries)))
    errors = pt.providers.load_errors()
    assert "No such file" in errors[str(entries[0])]
    assert "No such file" in errors["gone"]
    assert "built-in" in errors["cpu"]
    assert pt.providers.available() == ["cpu"]


def test_a_registered_plugin_replaces_a_found_one(build, monkeypatch):
    monkeypatch.setenv("PELTON_PLUGIN_PATH", str(build(file="libpelton_toy.so")))
    found = pt.providers.get("toy")
    pt.providers.register("toy", path := build())
    assert pt.providers.get("toy").path == str(path) != found.path


def test_an_installed_package_names_its_library(build, python, tmp_path):
    build(file="maker/libtoy.so")
    (tmp_path / "maker/__init__.py").write_text(
        "PATH = __path__[0] + '/libtoy.so'\ndef paths():\n    return [__path__[0] + '/absent.so', PATH]\n"
    )
    (info := tmp_path / "maker-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: maker\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[pelton.providers]\nby_value = maker:PATH\nby_call = maker:paths\nbroken = no_such_maker:PATH\n"
    )
    code = """
    print((pt.ones(2) + 1).tolist(), "maker" in sys.modules)
    print([(pt.ones(2, device=name) * 3).tolist() for name in ("by_value", "by_call:1")])
    print(pt.providers.load_errors()["broken"])
    print(complaint(lambda: pt.Device("broken")))
    """
    lines = python(code, PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    assert lines[:2] == ["[2.0, 2.0] False", "[[3.0, 3.0], [3.0, 3.0]]"]
    assert all("No module named 'no_such_maker'" in line for line in lines[2:4])


@pytest.mark.parametrize("on_path", [False, True], ids=["registered", "on the path"])
def test_the_newest_build_that_accepts_the_driver_is_taken(build, monkeypatch, tmp_path, on_path):
    alterations = ["", "table.version[0] = 11, table.start = refuse_driver", "table.version[0] = 10"]
    alterations += ["table.version[0] = 9", "table.abi_version = 2"]
    paths = [build(alter, file=f"libpelton_toy-{at}.so") for at, alter in enumerate(alterations)]
    if on_path:
        monkeypatch.setenv("PELTON_PLUGIN_PATH", str(tmp_path))
    else:
        pt.providers.register("toy", paths)
    assert pt.providers.get("toy").version == "10.0.0"
    assert works("toy")
    assert [is_mapped(path) for path in paths] == [False, False, True, False, False]
    assert "version 11 needs a newer driver" in pt.providers.load_errors()["toy"]


def test_providers_are_listed_by_priority(plugin):
    plugin(name="slow")
    plugin("table.priority = 5", name="fast")
    assert pt.providers.available() == ["fast", "cpu", "slow"]
    assert pt.onnx.get_available_providers() == ["fast", "CPUExecutionProvider", "slow"]
    assert pt.ones(1).device == pt.devices()[0] == pt.Device("cpu")


def test_an_unknown_device_lists_the_known_ones(example):
    with pytest.raises(RuntimeError, match=r"no provider 'npu'.*example, cpu"):
        pt.Device("npu:0")
    with pytest.raises(RuntimeError, match=r"'example:2'.*example:0, example:1"):
        pt.Device("example:2")


@pytest.mark.parametrize("name", ["cpu", "", "a:b", "1st", 3])
def test_a_name_that_no_device_could_have_is_refused(name):
    with pytest.raises(ValueError, match="a name is letters"):
        pt.providers.register(name, "plugin.so")
