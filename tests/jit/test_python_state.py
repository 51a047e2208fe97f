"""A compiled function follows all the Python state that it reads, and no other."""

import argparse
import collections
import contextlib
import contextvars
import cProfile
import dataclasses
import enum
import functools
import gc
import logging
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import pelton as pt
from pelton import nn
from pelton._utils import pytree

ONE = pt.ones(())

# Each program defines `f(x)`, and `put(v)`, after which `f(x)` is `x * v`. Each runs as a module of its own.
PROGRAMS = {
    "global": """
        def f(x): return x * k
        def put(v): global k; k = v
    """,
    "closure": """
        def make():
            k = None
            def put(v): nonlocal k; k = v
            return lambda x: x * k, put
        f, put = make()
    """,
    "closure of a nested function": """
        def make():
            k = None
            def put(v): nonlocal k; k = v
            def f(x):
                def inner(): yield from (x * k for _ in range(1))
                return next(inner())
            return f, put
        f, put = make()
    """,
    "two closures of one factory": """
        def make(k):
            def put(v): nonlocal k; k = v
            return lambda x: x * k, put
        (first, _), (second, put) = make(1), make(1)
        def f(x): return second(first(x))
    """,
    "closure of a tensor's hook": """
        def make(k):
            def put(v): nonlocal k; k = v
            w.register_hook(lambda grad: grad * k)
            return put
        w = pt.ones((), requires_grad=True)
        put = make(1)
        def f(x): return pt.autograd.grad(w * x, w)[0]
    """,
    "helper in another module": """
        other = types.ModuleType("other")
        exec("def scale(x): return x * k", vars(other))
        def f(x): return other.scale(x)
        def put(v): other.k = v
    """,
    "attribute of a module": """
        config = types.ModuleType("config")
        def f(x): return x * config.k
        def put(v): config.k = v
    """,
    "module that is passed on": """
        config = types.ModuleType("config")
        def scale(x, settings): return x * getattr(settings, "k")
        def f(x): return scale(x, config)
        def put(v): config.k = v
    """,
    "module that is imported inside": """
        def f(x):
            from program import k
            return x * k
        def put(v): global k; k = v
    """,
    "name that is worked out": """
        config, which = types.ModuleType("config"), "a"
        class Defaults: pass
        def f(x): return x * (getattr(config, "k_" + which) + getattr(Defaults, f"k_{which}")) / 2
        def put(v): config.k_a = Defaults.k_a = v
    """,
    "copy of an object": """
        import copy
        class Settings: pass
        settings = Settings()
        def f(x): return x * copy.copy(settings).k
        def put(v): settings.k = v
    """,
    "view of a dict": """
        settings = {}
        values = settings.values()
        def f(x): return x * sum(values)
        def put(v): settings["k"] = v
    """,
    "globals()": """
        def f(x): return x * globals()["k"]
        def put(v): global k; k = v
    """,
    "under a transform": """
        f = pt.grad(lambda x: x * x * k / 2)
        def put(v): global k; k = v
    """,
    "forward": """
        class Scale(nn.Module):
            def forward(self, x): return x * k
        f = nn.Sequential(Scale())
        def put(v): global k; k = v
    """,
    "hook of a module": """
        f, settings = nn.Identity(), {}
        f.register_forward_hook(functools.partial(lambda s, module, args, y: y * s["k"], settings))
        def put(v): settings["k"] = v
    """,
    "default argument": """
        def f(x, settings={}): return x * settings["k"]
        def put(v): f.__defaults__[0]["k"] = v
    """,
    "keyword of a partial": """
        f = functools.partial(lambda x, k: x * k, k=1)
        def put(v): f.keywords["k"] = v
    """,
    "argument of a partial": """
        held = [1]
        f = functools.partial(lambda held, x: x * held[0], held)
        def put(v): held[0] = v
    """,
    "bound method": """
        class Trainer:
            def step(self, x): return x * self.k
        f = Trainer().step
        def put(v): f.__self__.k = v
    """,
    "method of a dataclass": """
        @dataclasses.dataclass
        class Trainer:
            k: float = 1
            def step(self, x): return x * self.k
        f = Trainer().step
        def put(v): f.__self__.k = v
    """,
    "callable object with a property": """
        class Scale:
            k = property(lambda self: self._k)
            def __call__(self, x): return x * self.k
        f = Scale()
        def put(v): f._k = v
    """,
    "inherited class attribute": """
        class Base(nn.Module): k = 1
        class Scale(Base):
            def forward(self, x): return x * self.k
        f = Scale()
        def put(v): Base.k = v
    """,
    "class attribute that is overridden later": """
        class Base: k = 2.0
        class Settings(Base): pass
        def f(x): return x * Settings.k
        def put(v):
            if v != 2: Settings.k = v
    """,
    "class method": """
        class Scale:
            @classmethod
            def apply(cls, x): return x * cls.k
        f = Scale.apply
        def put(v): Scale.k = v
    """,
    "slots": """
        class Settings: __slots__ = ("k",)
        settings = Settings()
        def f(x): return x * settings.k
        def put(v): settings.k = v
    """,
    "argparse": """
        args = argparse.Namespace()
        def f(x): return x * args.k
        def put(v): args.k = v
    """,
    "vars": """
        args = argparse.Namespace()
        def f(x): return (lambda k: x * k)(**vars(args))
        def put(v): args.k = v
    """,
    "namespaces within a dict": """
        settings = {"model": types.SimpleNamespace()}
        def f(x): return x * settings["model"].k
        def put(v): settings["model"] = types.SimpleNamespace(k=v)
    """,
    "get": """
        settings = {}
        def f(x): return x * settings.get("k", 2.0)
        def put(v):
            if v != 2: settings["k"] = v
    """,
    "bound get": """
        settings = {}
        get = settings.get
        def f(x): return x * get("k")
        def put(v): settings["k"] = v
    """,
    "one dict by two names": """
        a = b = {}
        def f(x): return x * (a["k"] + sum(b.values())) / 2
        def put(v): a["k"] = v
    """,
    "dict with attributes": """
        class Settings(dict): __getattr__ = dict.__getitem__
        settings = Settings()
        def f(x): return x * settings.k
        def put(v): settings["k"] = v
    """,
    "dict that holds itself": """
        settings = {"inner": {}}
        settings["all"] = settings
        def f(x): return x * (lambda s: s["all"]["inner"]["k"])(settings)
        def put(v): settings["inner"]["k"] = v
    """,
    "__getattr__": """
        class Settings:
            values = {}
            def __getattr__(self, name): return self.values[name]
        settings = Settings()
        def f(x): return x * settings.k
        def put(v): Settings.values["k"] = v
    """,
    "object that equals any other": """
        class Settings:
            def __init__(self, k): self.k = k
            def __eq__(self, other): return True
            def __hash__(self): return 0
        def f(x): return x * settings.k
        def put(v): global settings; settings = Settings(v)
    """,
    "object in a list": """
        class Settings: pass
        everything = [Settings()]
        def f(x): return sum(x * each.k for each in everything)
        def put(v): everything[0].k = v
    """,
    "cached getter": """
        class Settings: pass
        get = functools.cache(Settings)
        def f(x): return x * get().k
        def put(v): get().k = v
    """,
    "attribute of a function": """
        def f(x): return x * f.k
        def put(v): f.k = v
    """,
    "attribute of a parameter": """
        w = nn.Parameter(pt.ones(()))
        def f(x): return x * w.k
        def put(v): w.k = v
    """,
    "thread-local": """
        local = threading.local()
        def f(x): return x * local.k
        def put(v): local.k = v
    """,
    "tensor that is replaced": """
        def f(x): return x * k
        def put(v): global k; k = pt.asarray(v)
    """,
    "NumPy scalar": """
        def f(x): return x * k
        def put(v): global k; k = np.float32(v)
    """,
}
# These change in ways that take a trace for each value.
RETRACED = {
    "array in place": """
        k = np.ones(1, "f")
        def f(x): return (x * k)[0]
        def put(v): k[0] = v
    """,
    "array through a view": """
        base = np.ones(4, "f")
        k = base[::2]
        def f(x): return (x * k)[1]
        def put(v): base[2] = v
    """,
    "array that is replaced": """
        def f(x): return (x * k)[0]
        def put(v): global k; k = np.full(1, v, "f")
    """,
    "part of a large array": """
        table, row = np.ones((100_000, 2), "f"), 7
        def f(x): return x * table[row + 1][0]
        def put(v): table[8] = v
    """,
    "large array that is indexed, and then summed": """
        table = np.zeros(100_000, "f")
        def f(x): return x * table[0] + (lambda: x * table.sum())()
        def put(v): table[-1] = v
    """,
    "set": """
        chosen = set()
        def f(x): return x * max(chosen)
        def put(v): chosen.clear(); chosen.add(v)
    """,
    "enum": """
        Mode = enum.Enum("Mode", {str(v): v for v in (2.0, 3.0, 0.5, -1.0)})
        def f(x): return x * mode.value
        def put(v): global mode; mode = Mode(v)
    """,
    "environment": """
        def f(x): return x * float(os.getenv("SCALE_OF_A_TEST"))
        def put(v): os.environ["SCALE_OF_A_TEST"] = str(v)
    """,
    "context variable": """
        k = contextvars.ContextVar("k")
        def f(x): return x * k.get()
        put = k.set
    """,
    "function that is defined again": """
        def f(x): return helper(x)
        def put(v): global helper; helper = lambda x: x * v
    """,
    "code that is reloaded": """
        def f(x): pass
        def put(v): f.__code__ = eval(f"lambda x: x * {v}").__code__
    """,
    "method that is patched": """
        class Scale(nn.Module): pass
        f = Scale()
        def put(v): Scale.forward = lambda self, x: x * v
    """,
    "method of a base that is patched": """
        class Base: pass
        class Scale(Base):
            def __call__(self, x): return super().apply(x)
        f = Scale()
        def put(v): Base.apply = lambda self, x: x * v
    """,
    "special method that is patched": """
        class Scale: pass
        f = Scale()
        def put(v): Scale.__call__ = lambda self, x: x * v
    """,
    "class that is swapped": """
        class Scale(nn.Module): pass
        f = Scale()
        def put(v): f.__class__ = type("Patched", (Scale,), {"forward": lambda self, x: x * v})
    """,
    "builtin that is shadowed later": """
        def f(x): return x * abs(-2.0)
        def put(v):
            global abs
            if v != 2: abs = lambda _: v
    """,
}
MODULES = (argparse, collections, contextvars, dataclasses, enum, functools, logging, os, threading, types)


@pytest.fixture
def load(monkeypatch):
    def load(source):
        program = types.ModuleType("program")
        monkeypatch.setitem(sys.modules, "program", program)
        monkeypatch.setenv("SCALE_OF_A_TEST", "1")
        vars(program).update({module.__name__: module for module in MODULES}, pt=pt, nn=nn, np=np)
        exec("if True:" + source, vars(program))
        return program

    return load


@pytest.mark.parametrize("name", PROGRAMS | RETRACED)
def test_it_follows(name, load):
    program = load((PROGRAMS | RETRACED)[name])
    program.put(2.0)
    compiled = pt.jit(program.f)
    for value in (2.0, 2.0, 3.0, 0.5, -1.0, -1.0):
        if value != 2:
            program.put(value)
        assert compiled(ONE).item() == value == program.f(ONE).item(), compiled.explain()
    takes_a_trace_each = name in (*RETRACED, "object that equals any other", "dict with attributes")
    most = 5 if takes_a_trace_each else 3 if name in ("get", "class attribute that is overridden later") else 2
    assert compiled.traces <= most, compiled.explain()


@pytest.mark.parametrize(
    "make", [lambda: types.ModuleType("config"), lambda: type("Config", (), {}), lambda: lambda: 0, nn.Parameter]
)
def test_an_attribute_that_is_missing_at_first(make):
    owner = make()
    compiled = pt.jit(lambda x: x * getattr(owner, "k", 1))
    compiled(ONE)
    owner.k = 2
    assert compiled(ONE).item() == 2


def test_a_tensor_that_is_only_compared_with_another():
    mask = no_mask = pt.ones(())
    compiled = pt.jit(lambda x: x if mask is no_mask else x * mask)
    compiled(ONE)
    mask = pt.zeros(())
    assert compiled(ONE).item() == 0


def test_a_backward_pass_that_runs_later_follows_what_it_reads():
    class Reversed(pt.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: grad * -strength)

    compiled = pt.jit(Reversed.apply)
    for strength in (1.0, 2.0, 3.0):
        x = pt.ones((), requires_grad=True)
        compiled(x).backward()
        assert x.grad.item() == -strength
    assert compiled.traces == 2


def test_a_backward_pass_that_runs_later_cannot_assign():
    kept = {}

    def function(x):
        features = x * 2
        features.register_hook(lambda grad: kept.update(grad=grad))
        return features * 3

    with pytest.raises(RuntimeError, match="changes kept in the backward pass"):
        pt.jit(function)(pt.ones((), requires_grad=True))
    pt.jit(lambda x: function(x).backward())(pt.ones((), requires_grad=True))
    assert kept["grad"].item() == 3


def test_what_it_does_not_read_may_change(load):
    program = load("""
        @dataclasses.dataclass
        class Settings:
            k: float
            history: list
        class Trainer:
            def step(self, x):
                notes.append("traced")
                self.notes.append("traced")
                logging.getLogger("program").warning("a logger changes itself")
                return x * state["k"] * settings.k * self.options["k"] * table[3] * len(table) * table.shape[0]
        trainer, settings, state, notes = Trainer(), Settings(1.0, []), {"k": 1.0, "losses": []}, []
        trainer.options, trainer.notes, table = {"k": 1.0}, [], np.ones(100_000, "f")
    """)
    compiled = pt.jit(program.trainer.step)
    for step in range(4):
        assert compiled(ONE).item() == 1e10
        program.step = program.trainer.steps = program.trainer.options[step] = program.table[4 + step] = step
        for each in (program.state["losses"], program.settings.history, program.notes, program.trainer.notes):
            each.append(step)
    assert compiled.traces == 1, compiled.explain()
    assert program.notes == program.trainer.notes == ["traced", 0, 1, 2, 3]


# Each defines `f(x)`, and `state()` for all that it changes.
CHANGES = {
    "a global tensor": """
        total = start = pt.zeros(())
        def f(x): global total; total = total + x; return total + start
        def state(): return total, start
    """,
    "a nonlocal counter": """
        def make(n=0):
            def f(x): nonlocal n; n += 1; return x / n
            return f, lambda: n
        f, state = make()
    """,
    "a counter that decides": """
        class Trainer:
            steps, total = 0, pt.zeros(())
            def step(self, x):
                self.steps += 1
                if self.steps % 3 == 0: self.total = self.total + x
                return self.total
        f = Trainer().step
        def state(): return f.__self__.steps, f.__self__.total
    """,
    "a counter of a class": """
        class Counter: n = 0
        def f(x): Counter.n += 1; return x / Counter.n
        def state(): return Counter.n
    """,
    "a float that decays": """
        settings = {"k": 1.0}
        def f(x): settings["k"] *= 0.5; return x * settings["k"]
        def state(): return settings
    """,
    "a number that is copied": """
        a = b = 0.5
        def f(x): global a, b; b = a; a = a + 1; return x * b
        def state(): return a, b
    """,
    "a dict that is replaced": """
        weights = {"w": pt.ones(())}
        def read(): return weights["w"]
        def write(w): global weights; weights = {"w": w}
        def f(x): write(read() + x); return read()
        def state(): return weights
    """,
    "an entry that is set, and then read with the others": """
        entries = {"a": pt.ones(()), "b": pt.ones(())}
        def total(): return sum(entries.values())
        def f(x): entries["a"] = entries["a"] + x; return total()
        def state(): return entries
    """,
    "what a hook keeps": """
        layer, kept = nn.Tanh(), {}
        def hook(module, args, y): kept["y"] = y
        layer.register_forward_hook(hook)
        def f(x): return layer(x) * 2
        def state(): return kept
    """,
    "a memo": """
        memo, warned = {}, set()
        def f(x):
            if 1 not in memo: memo[1] = "a", pt.arange(3)
            if "once" not in warned: warned.add("once"); x = x * 5
            return x * memo[1][1]
        def state(): return memo, sorted(warned)
    """,
    "tensors that are appended to an attribute": """
        class Meter:
            def add(self, x): self.all.append(x * 2); return x
        f = Meter().add
        f.__self__.all = []
        def state(): return f.__self__.all
    """,
    "a slot": """
        class Meter: __slots__ = ("total",)
        meter = Meter()
        meter.total = pt.zeros(())
        def f(x): meter.total = meter.total + x; return x
        def state(): return meter.total
    """,
    "objects that it makes": """
        class Box: pass
        class Counter:
            def __init__(self): self.n = 0
        def f(x):
            box, counter = Box(), Counter()
            box.x, box.n = x * 2, 0
            box.n += 1
            counter.n += 2
            return box.x * box.n * counter.n
        def state(): return ()
    """,
}


def plain(tree):
    return pytree.map_leaves(lambda leaf: leaf.tolist() if isinstance(leaf, pt.Tensor) else leaf, tree)


@pytest.mark.parametrize("name", CHANGES)
def test_each_call_changes_what_the_function_would(name, load):
    eager, twin = load(CHANGES[name]), load(CHANGES[name])
    compiled = pt.jit(twin.f)
    for x in pt.arange(8.0):
        assert plain((compiled(x), twin.state())) == plain((eager.f(x), eager.state()))
    assert compiled.traces <= 5, compiled.explain()


def test_a_change_that_cannot_be_repeated_raises():
    class Cache:
        pass

    counts, holder, steps = np.zeros(1), Cache(), 0

    def writes_an_array(x):
        counts[0] += 1

    def leaves_an_object(x):
        holder.cache = Cache()
        holder.cache.x = x

    def counts_in_a_loop(x):
        def body(x):
            nonlocal steps
            steps += 1
            return x + 1

        return pt.while_loop(lambda x: x < 5, body, x)

    for function, message in (
        (writes_an_array, "array in counts was written"),
        (leaves_an_object, "new Cache with tensors"),
        (counts_in_a_loop, "steps cannot be assigned inside cond or while_loop"),
    ):
        with pytest.raises(RuntimeError, match=message):
            pt.jit(function)(ONE)
    assert steps == 0 and not vars(holder)


def test_each_fold_trains_its_own_model_and_the_old_ones_are_freed():
    @pt.jit
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    models = []
    for _ in range(6):
        model = nn.Linear(1, 1)
        optimizer = pt.optim.SGD(model.parameters(), lr=1.0)
        nn.init.zeros_(model.weight)
        step(pt.ones(1)), step(pt.ones(1))
        assert model.weight.item() == -2
        models.append(weakref.ref(model))
    gc.collect()
    assert [each() is not None for each in models] == [False] * 4 + [True] * 2
    assert step.traces == 6


@pytest.mark.parametrize(("count", "most"), [(2, 2), (4, 6)])
def test_models_that_take_turns_keep_their_traces(count, most):
    models, predict = [nn.Linear(1, 1) for _ in range(count)], pt.jit(lambda x: model(x))
    for model in models * 4:
        assert predict(pt.ones(1)).item() == pytest.approx(model(pt.ones(1)).item())
    assert predict.traces <= most


def test_arguments_that_are_objects():
    @dataclasses.dataclass(slots=True)
    class Batch:
        x: pt.Tensor

    @dataclasses.dataclass(frozen=True, slots=True)
    class Settings:
        k: int

    batch, compiled = Batch(ONE), pt.jit(lambda batch, settings: batch.x * settings.k)
    for value in (1.0, 5.0):
        batch.x = pt.asarray(value)
        assert compiled(batch, Settings(2)).item() == 2 * value
    assert compiled.traces == 1


@pytest.mark.parametrize("tools", ["trace", "profile", "trace and profile"])
def test_debuggers_and_profilers_go_on_working(tools):
    k, lines, profiler = 2.0, [], cProfile.Profile()

    def function(x):
        return x * k

    def debugger(frame, event, argument):
        if frame.f_code is function.__code__:
            lines.append(event)
            return debugger

    compiled, former = pt.jit(function), sys.gettrace()
    sys.settrace(debugger if "trace" in tools else None)
    if "profile" in tools:
        profiler.enable()
    try:
        compiled(ONE)
        afterwards = sys.gettrace()
    finally:
        profiler.disable()
        sys.settrace(former)
    k = 3.0
    assert compiled(ONE).item() == 3
    assert (afterwards, lines) == ((debugger, ["call", "line", "return"]) if "trace" in tools else (None, []))
    assert any(entry.code is function.__code__ for entry in profiler.getstats()) == ("profile" in tools)


def test_a_trace_that_a_debugger_took_over_is_not_kept():
    k, former = 2.0, sys.gettrace()

    def helper(x):
        return x * k

    compiled = pt.jit(lambda x: (sys.settrace(None), helper(x))[1])
    try:
        for k in (2.0, 3.0):
            assert compiled(ONE).item() == k
    finally:
        sys.settrace(former)


def test_what_another_thread_assigns_during_the_trace_stays():
    k, has_run = 2.0, threading.Event()

    def assign():
        nonlocal k
        k = 3.0
        has_run.set()

    @pt.jit
    def function(x):
        y = x * k
        if not has_run.is_set():
            threading.Thread(target=assign).start()
            has_run.wait()
        return y

    assert (function(ONE).item(), k) == (3, 3)


def test_whether_a_tensor_is_a_parameter():
    def scaled(w):
        return w * (2 if isinstance(w, nn.Parameter) else 3)

    by_argument, by_closure, parameter = pt.jit(scaled), pt.jit(lambda: scaled(w)), nn.Parameter(pt.ones(()), False)
    for w, expected in ((parameter, 2), (ONE, 3), (parameter, 2), (ONE * 2, 6)):
        assert by_argument(w).item() == by_closure().item() == expected
    assert by_argument.traces == by_closure.traces == 2


def test_exec_in_a_scope_that_the_function_makes():
    compiled, x = pt.jit(lambda x: exec("for row in x: row += 1", {"x": x})), pt.ones((2, 1))
    compiled(x), compiled(x)
    assert x.tolist() == [[3], [3]] and compiled.traces == 1


def test_eval_in_an_older_scope():
    scope = {"k": 1}
    compiled = pt.jit(lambda x: x * eval("k", scope))
    for scope["k"] in (1, 2):
        assert compiled(ONE).item() == scope["k"]


def test_each_call_returns_an_array_of_its_own():
    compiled = pt.jit(lambda x: (x, np.zeros(1)))
    compiled(ONE)[1][0] = 5
    assert compiled(ONE)[1][0] == 0


@pytest.mark.parametrize("moment", range(0, 60, 2))
def test_an_interrupted_call_changes_both_tensors_and_attributes_or_neither(moment):
    state, weight, calls = types.SimpleNamespace(cache=pt.zeros(())), pt.zeros(()), iter(range(moment, -1, -1))

    @pt.jit
    def step():
        weight.add_(1)
        state.cache = state.cache + 1

    def interrupt(frame, event, argument):
        if event == "call" and next(calls, None) == 0:
            raise KeyboardInterrupt

    step(), step()
    former = sys.getprofile()
    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        step()
    sys.setprofile(former)
    assert state.cache.item() == weight.item()
