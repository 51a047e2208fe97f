"""PyTorch's `module_db`: float32 values, gradients and state, in training and in evaluation. Run with -s for counts."""

import functools
import warnings

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map

import pelton.torch
from interop.nn_oracle import check_samples, sample_verdict
from interop.op_samples import AGREE, DIFFER, RAISE, Tally, converted, difference
from pelton import nn

RANDOM = (torch.nn.modules.dropout._DropoutNd, torch.nn.RReLU)


def counterpart(value):
    """As `converted`, for the arguments that only layers take."""
    if isinstance(value, torch.nn.TransformerEncoderLayer):
        attention = value.self_attn
        sizes = attention.embed_dim, attention.num_heads, value.linear1.out_features, value.dropout.p
        options = value.norm1.eps, attention.batch_first, value.norm_first, value.linear1.bias is not None
        return nn.TransformerEncoderLayer(*sizes, counterpart(value.activation), *options)
    if isinstance(value, torch.nn.GELU):
        return nn.GELU(value.approximate)
    return getattr(nn.functional, value.__name__) if callable(value) else converted(value)


def is_packed(value):
    return isinstance(value, torch.nn.utils.rnn.PackedSequence)


def without_dropout(module):
    """So that the values of attention and recurrent layers can be compared in training too."""
    for member in module.modules() if "Dropout" not in type(module).__name__ else ():
        for name in {"dropout", "p"} & set(vars(member)):
            if isinstance(getattr(member, name), float) and (name == "dropout" or "Dropout" in type(member).__name__):
                setattr(member, name, 0.0)
    return module


def called_on_packed(library, module, fields, *args, **kwargs):
    return module(library.nn.utils.rnn.PackedSequence(*fields), *args, **kwargs)


def judge(info, sample, training):
    settings, args, kwargs = sample.constructor_input, sample.forward_input.args, sample.forward_input.kwargs
    theirs = without_dropout(info.module_cls(*settings.args, **settings.kwargs)).train(training)
    if info.is_lazy:
        theirs(*args, **kwargs)
    try:
        own_args, own_kwargs = tree_map(counterpart, (settings.args, settings.kwargs))
        ours = without_dropout(getattr(nn, info.module_cls.__name__)(*own_args, **own_kwargs)).train(training)
        ours.load_state_dict(converted(dict(theirs.state_dict())))
    except Exception as error:
        return RAISE, f"{type(error).__name__}: {error}"
    if list(ours.state_dict()) != list(theirs.state_dict()):
        return DIFFER, f"the keys are {list(ours.state_dict())}"
    calls = ours, theirs
    if args and is_packed(args[0]):
        calls = [functools.partial(called_on_packed, *pair) for pair in [(pelton.torch, ours), (torch, theirs)]]
        args = (tuple(args[0]), *args[1:])
    weights = [[weight for weight in module.parameters() if weight.requires_grad] for module in (ours, theirs)]
    outcome = sample_verdict(*calls, args, kwargs, not (training and isinstance(theirs, RANDOM)), weights)
    states = ([*module.state_dict().values()] for module in (ours, theirs))
    return (DIFFER, f"the state's {why}") if outcome == (AGREE, "") and (why := difference(*states)) else outcome


def test_pytorchs_samples():
    tally = Tally()
    for info in module_db:
        name = info.module_cls.__name__
        if not hasattr(nn, name):
            tally.lacking.add(name)
            continue
        for training in (True, False) if info.train_and_eval_differ else (True,):
            torch.manual_seed(0)
            with warnings.catch_warnings(action="ignore"):
                for sample in info.module_inputs_func(info, "cpu", torch.float32, True, training):
                    tally.add(name, judge(info, sample, training))
    # Over 50 steps, PyTorch's own gradient strays from the float64 one by more than the tolerance.
    check_samples(tally, "CTCLoss")
