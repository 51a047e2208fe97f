"""Fine-tunes a model on your data, and writes it to a folder.

A language model learns the answers in a JSONL file, by LoRA. An encoder learns to classify the texts in a CSV file.
After Ctrl-C or a kill, the same command goes on from its latest checkpoint.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pelton as pt
from pelton import _core
from pelton._cli import arguments
from pelton._terminal.tables import printable
from pelton.errors import InvalidValueError
from pelton.onnx._folders import Folder, open_folder
from pelton.onnx._storage import open_model

if TYPE_CHECKING:
    from pelton._finetune.training import Job


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.declare_source(parser)
    arguments.declare_device(parser)
    forms = "JSONL with messages, with prompt and completion, or with text; or CSV with text and label"
    parser.add_argument("data", type=Path, metavar="DATA", help=forms)
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER", required=True, help="where the model goes")
    parser.add_argument("--test", type=Path, metavar="DATA", help="rows to report on (default: a held-out part)")
    parser.add_argument("--epochs", type=arguments.count, metavar="N", help="default: 2, or up to 10 for a small file")
    parser.add_argument("--learning-rate", type=arguments.positive, metavar="RATE", help="default: to suit the model")
    parser.add_argument("--text-column", metavar="NAME", help="in a CSV file (default: text)")
    parser.add_argument("--label-column", metavar="NAME", help="in a CSV file (default: label)")
    parser.add_argument(
        "--seed", type=arguments.seed, default=0, metavar="N", help="for new weights and the rows' order"
    )


def run(options: argparse.Namespace) -> None:
    with pt.default_device(options.device):
        _finetune(options)


def _finetune(options: argparse.Namespace) -> None:
    from pelton._finetune.training import train
    from pelton.text._decoder import is_decoder

    folder = open_folder(options.model, options.file)
    if options.output.resolve() in (folder.root.resolve(), folder.model.parent.resolve()):
        raise InvalidValueError("--output is the model's own folder, whose files would be lost; choose another")
    model = open_model(folder.model)
    pt.manual_seed(options.seed)
    job, training, tests = (_language_job if is_decoder(model) else _classifier_job)(model, folder, options)
    job.check_output(options.output)
    options.output.mkdir(parents=True, exist_ok=True)
    kind = "test" if options.test else "held-out" if tests is not training else "training"
    print(f"Training on {len(training):,} rows for {len(job.batches):,} steps; reporting on {len(tests):,} {kind} rows")
    about = folder.model.stat()
    source = (str(folder.model.resolve()), about.st_size, about.st_mtime_ns)
    train(
        job,
        options.output,
        (pt.__version__, source, training, tests, options.epochs, options.learning_rate, options.seed),
    )
    print(f"Wrote {printable(str(options.output))}")


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    from pelton._finetune.decoding import read_text

    try:
        yield read_text(path)
    except InvalidValueError as error:
        raise InvalidValueError(f"{path}: {error}") from None


def _language_job(
    model: _core.OnnxModel, folder: Folder, options: argparse.Namespace
) -> tuple["Job", list[Any], list[Any]]:
    from pelton._finetune import conversations, language

    decoder = pt.text.LanguageModel(model, folder).to(options.device)

    def read(path: Path) -> list[conversations.Example]:
        with _reading(path) as content:
            return conversations.read_examples(content, decoder._tokenizer, decoder._context)

    training, tests = (read(options.data), read(options.test)) if options.test else language.split(read(options.data))
    tests = tests or training
    return (
        language.LanguageJob(decoder, training, tests, options.epochs, options.learning_rate, options.seed),
        training,
        tests,
    )


def _classifier_job(
    model: _core.OnnxModel, folder: Folder, options: argparse.Namespace
) -> tuple["Job", list[Any], list[Any]]:
    from pelton._finetune import classifier, tables

    columns = options.text_column, options.label_column
    with _reading(options.data) as content:
        training, tests = tables.split(tables.read_examples(content, *columns), holds_out=not options.test)
    if options.test:
        with _reading(options.test) as content:
            tests, known = tables.read_examples(content, *columns), {example.label.casefold() for example in training}
            if stranger := next((example for example in tests if example.label.casefold() not in known), None):
                raise InvalidValueError(
                    f"line {stranger.line} has the label {stranger.label!r}, which no training row has"
                )
    job = classifier.ClassifierJob(model, folder, training, tests, options.epochs, options.learning_rate, options.seed)
    return job, training, tests
