"""Whatever goes wrong in a plugin is reported with its reason, and the CPU goes on working."""

import json
import re
from pathlib import Path

import pytest

import pelton as pt
from pelton._cli import main


def assert_unusable(path, reason, capsys):
    pt.providers.register("toy", path)
    with pytest.raises(pt.errors.ExecutionError, match=f"'toy:0'.*{reason}"):
        pt.ones(2, device="toy:0")
    assert re.search(reason, pt.providers.load_errors()["toy"])
    assert main(["devices"]) == 0
    assert re.search(rf"(?s)cpu:0.*\n  toy .*{reason}", capsys.readouterr().out)
    assert pt.providers.available() == ["cpu"]
    assert (pt.ones(2) + 1).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        (["", "-DNEEDS_SYMBOL"], "undefined symbol: absent_driver_call"),
        (["", "-DENTRY=own_entry"], 'no symbol "pelton_plugin"'),
        (["return NULL"], "gave no table"),
        (["table.size = offsetof(PeltonPlugin, release_program)"], "lacks release_program, run"),
        (["table.upload = NULL"], "lacks upload"),
        (["table.abi_version = 2"], "version 2 of the plugin ABI, but this Pelton has version 1"),
        (["table.start = find_no_device"], "no device on this machine"),
        (["table.version[0] = 11, table.start = refuse_driver"], "needs a newer driver"),
        (['fail_in("create_instance")'], "create_instance went wrong"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_a_library_that_cannot_be_used(build, capsys, variant, reason):
    assert_unusable(build(*variant), reason, capsys)


def test_a_missing_file(tmp_path, capsys):
    assert_unusable(tmp_path / "absent.so", r"absent\.so.*No such file", capsys)


def test_a_file_that_is_no_library(tmp_path, capsys):
    (tmp_path / "notes.so").write_text("notes " * 100)
    assert_unusable(tmp_path / "notes.so", "cannot be loaded.*invalid ELF header", capsys)


def test_a_missing_dependency(build, capsys):
    driver = build(file="libdriver.so")
    path = build("", "-Wl,--no-as-needed", driver)
    driver.unlink()
    assert_unusable(path, r"libdriver\.so: cannot open", capsys)


def test_a_failure_is_kept_until_the_plugin_is_unloaded(build, tmp_path):
    pt.providers.register("toy", tmp_path / "late.so")
    errors = pt.providers.load_errors()
    build(file="late.so")
    assert pt.providers.load_errors() == errors != {}
    pt.providers.unload("toy")
    assert pt.providers.load_errors() == {}


def test_the_command_lists_devices_beside_errors(example, capsys):
    pt.providers.register("toy", "absent.so")
    assert main(["devices", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["device"] for row in report["devices"]] == [
        *map(str, pt.providers.get("cpu").devices),
        "example:0",
        "example:1",
    ]
    assert (report["devices"][-2]["library"], [*report["load_errors"]]) == (example.path, ["toy"])


def test_a_table_from_a_later_header_is_read_as_far_as_it_is_known(plugin):
    plugin("table.size = sizeof whole, memset(whole.later, 0xff, sizeof whole.later)")
    assert (-pt.ones(2, device="example")).tolist() == [-1, -1]


def test_a_table_may_end_before_its_optional_fields(plugin):
    assert plugin("table.size = offsetof(PeltonPlugin, wait)").functions == {}
    assert (-pt.ones(2, device="example")).tolist() == [-1, -1]


def negated():
    return (-pt.asarray([1.0, 2.0], device="example")).tolist()


@pytest.mark.parametrize("function", ["open_device", "upload", "compile", "run", "download"])
def test_a_call_that_fails_raises_and_can_be_tried_again(plugin, function):
    provider = plugin("")
    provider.functions["fail_in"](function)
    with pytest.raises(pt.errors.ExecutionError, match=f"example:0.*{function} went wrong"):
        negated()
    assert (pt.ones(2) + 1).tolist() == [2, 2]
    provider.functions["fail_in"]("")
    assert negated() == [-1, -2]


@pytest.mark.parametrize("function", ["open_device", "upload", "download"])
def test_a_device_that_does_not_answer_is_a_load_error(plugin, capsys, function):
    plugin("").functions["fail_in"](function)
    assert re.search(f"example:0.*example:1.*{function} went wrong", pt.providers.load_errors()["example"])
    assert main(["devices"]) == 0
    assert f"{function} went wrong" in capsys.readouterr().out
    pt.sync()


def test_a_build_that_is_passed_over_hides_no_other_failure(build):
    pt.providers.register("toy", ["absent.so", build()], speed=11)
    assert re.search(r'no option "speed".*absent\.so', pt.providers.load_errors()["toy"])


@pytest.mark.parametrize(
    ("status", "kind"),
    [(2, ValueError), (3, IndexError), (4, ZeroDivisionError), (5, MemoryError), (6, NotImplementedError)],
)
def test_a_status_becomes_the_exception_of_its_kind(plugin, status, kind):
    plugin("").functions["fail_in"]("run", status)
    with pytest.raises(kind, match="run went wrong") as caught:
        negated()
    assert isinstance(caught.value, pt.Error)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ("give_no_output", "gave no buffer"),
        ("fail_after_giving_outputs", "broke at the end"),
        ("fail_with_a_bad_text", "\N{REPLACEMENT CHARACTER}{1024}"),
    ],
)
def test_a_run_that_ends_badly_leaks_nothing(plugin, run, reason):
    provider = plugin(f"table.run = {run}")
    with pytest.raises(pt.errors.ExecutionError, match=reason):
        negated()
    pt.sync()
    assert provider.functions["stats"]()["buffers"] == 0


def test_a_failed_step_leaves_the_state_as_it_was(plugin):
    provider, total = plugin(""), pt.zeros(2, device="example")
    add = pt.jit(lambda x: total.add_(x).sum())
    assert add(pt.ones(2, device="example")).item() == 2
    provider.functions["fail_in"]("run")
    with pytest.raises(RuntimeError, match="run went wrong"):
        add(pt.ones(2, device="example")).item()
    assert total.tolist() == [1, 1]


def test_no_exception_leaves_a_plugin_in_cpp(compiled):
    example = compiled(Path(__file__).parents[2] / "plugins/example/example.c", "-pedantic")
    library = compiled(Path(__file__).with_name("throwing.cpp"), example)
    pt.providers.register("toy", library, entry_symbol="throwing_plugin")
    x = pt.asarray([1.0, 2.0], device="toy")
    with pytest.raises(pt.errors.ExecutionError, match="the kernel is too long"):
        (x - x).numpy()
    with pytest.raises(pt.errors.ExecutionError, match="an unknown exception"):
        (x / x).numpy()
    assert (x + x).tolist() == [2, 4]


def test_a_library_that_is_cut_short_is_not_loaded(build):
    path = build()
    path.write_bytes(path.read_bytes()[:6000])
    pt.providers.register("short", path)
    assert "cut short" in pt.providers.load_errors()["short"]
