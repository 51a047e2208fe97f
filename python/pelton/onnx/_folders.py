"""Finding a model's file, and the files that describe it, from a folder or a name on the Hugging Face hub."""

import glob
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pelton._io import files
from pelton.errors import InvalidValueError, UnsupportedError

# What tokenizers and runtimes read beside a model.
COMPANIONS = (
    "added_tokens.json", "chat_template.jinja", "chat_template.json", "config.json", "genai_config.json",
    "generation_config.json", "merges.txt", "special_tokens_map.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "vocab.json", "vocab.txt",
)  # fmt: skip
# Among several files, the first of these is the model as it was exported.
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Folder:
    root: Path
    # The model, and each companion, by its path within the root.
    file: PurePosixPath
    companions: dict[PurePosixPath, bytes]

    @property
    def model(self) -> Path:
        return self.root / self.file

    def text(self, name: str) -> str | None:
        """The companion of this name that lies nearest to the model."""
        data = next((self.companions[up / name] for up in self.file.parents if up / name in self.companions), None)
        try:
            return None if data is None else data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InvalidValueError(f"{name} in {str(self.root)!r} is not UTF-8: {error}") from None

    def settings(self, name: str) -> dict[str, Any]:
        """A companion in JSON. It is empty if there is none."""
        text = self.text(name)
        try:
            settings = json.loads(text or "{}")
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(f"{name} in {str(self.root)!r} is not JSON: {error}") from None
        if not isinstance(settings, dict):
            raise InvalidValueError(f"{name} in {str(self.root)!r} must hold an object")
        return settings

    @contextmanager
    def saving(self, root: Path) -> Iterator[Path]:
        """Makes a folder like this one. The block writes the model, to the path that it is given."""
        check_replaceable(root, self.file, self.companions)
        os.makedirs(root / self.file.parent, exist_ok=True)
        yield root / self.file
        for path, contents in self.companions.items():
            with files.replacing(str(root / path)) as file:
                file.write(contents)


def model_file(source: str, file: str | None = None) -> str:
    """The path of an .onnx file as it is, or else that of the model in a folder or on the hub."""
    is_file = file is None and not os.path.isdir(source) and not _is_on_hub(source)
    return source if is_file else str(open_folder(source, file).model)


def open_folder(source: files.Path, file: str | None = None) -> Folder:
    """`source` may also be the model's own file. Of a repository, only the chosen model is downloaded."""
    name = files.as_path(source, "load")
    if _is_on_hub(name):
        root, chosen = _download(name, file)
    elif os.path.isdir(name):
        root = Path(name)
        found = [path for depth in range(3) for path in root.glob("*/" * depth + "*.[oO][nN][nN][xX]")]
        chosen = _choose(name, [path.relative_to(root).as_posix() for path in found], file)
    else:
        os.stat(name)  # For Python's own FileNotFoundError.
        if file is not None:
            raise InvalidValueError(f"`file` chooses within a folder, but {name!r} is a file")
        path = Path(name).absolute()
        root = path.parents[path.parent.name == "onnx"]
        chosen = PurePosixPath(path.relative_to(root).as_posix())
    present = [path for path in _companions_of(chosen) if (root / path).is_file()]
    return Folder(root, chosen, {path: (root / path).read_bytes() for path in present})


def check_replaceable(root: Path, model: PurePosixPath, written: Collection[PurePosixPath]) -> None:
    """Refuses a folder in which another model's companion would stay, and be taken for this one's."""
    if stale := [str(path) for path in _companions_of(model) if path not in written and (root / path).exists()]:
        raise InvalidValueError(f"{str(root)!r} has {stale[0]} of another model; choose another folder")


def _is_on_hub(name: str) -> bool:
    """A missing path in a folder that exists is taken for a mistake, and is not sent to the hub."""
    is_local = os.path.exists(name.partition("/")[0]) or name.lower().endswith(".onnx")
    return not is_local and _HUB_NAME.fullmatch(name) is not None


def _companions_of(model: PurePosixPath) -> list[PurePosixPath]:
    return [folder / name for folder in model.parents for name in COMPANIONS]


def _choose(source: str, names: list[str], file: str | None) -> PurePosixPath:
    paths = [PurePosixPath(name) for name in sorted(names) if name.lower().endswith(".onnx")]
    if not paths:
        raise InvalidValueError(
            f"{source!r} has no ONNX file. For a language model, make one with `pip install onnxruntime-genai` and "
            f"`python -m onnxruntime_genai.models.builder -m {source} -o FOLDER -p int4 -e cpu`; "
            f"for any model, with `optimum-cli export onnx --model {source} FOLDER`"
        )
    if file is not None:
        exact = [path for path in paths if path == PurePosixPath(file)]
        choices = [exact, [path for path in paths if path.name == file]]
    else:
        at_top = [path for path in paths if str(path) == _USUAL_NAMES[0]]
        choices = [paths, at_top, *([path for path in paths if path.name == name] for name in _USUAL_NAMES)]
    if chosen := next((choice for choice in choices if len(choice) == 1), None):
        return chosen[0]
    problem = "has several ONNX files" if file is None else f"has no single file {file!r}"
    raise InvalidValueError(f"{source!r} {problem}; choose with `file` among {[*map(str, paths)]}")


def _download(name: str, file: str | None) -> tuple[Path, PurePosixPath]:
    try:
        import huggingface_hub as hub
    except ImportError:
        raise UnsupportedError(f"{name!r} is no folder, and the hub needs `pip install 'pelton[text]'`") from None
    try:
        names = hub.list_repo_files(name)
    except Exception as error:
        # The hub's errors come from its HTTP library, and have no common base. Without it, its cache may still serve.
        try:
            cached = hub.snapshot_download(name, local_files_only=True)
        except (OSError, ValueError):
            cause = str(error).strip().partition("\n")[0]
            raise InvalidValueError(f"{name!r} is no folder, and the hub does not give it: {cause}") from None
        folder = open_folder(cached, file)
        return folder.root, folder.file
    chosen = _choose(name, names, file)
    # External data is named after its model, as in model.onnx_data or model.data.
    wanted = [glob.escape(str(path)) for path in _companions_of(chosen)]
    wanted += [f"{glob.escape(str(chosen))}*", glob.escape(str(chosen.with_suffix(".data")))]
    return Path(hub.snapshot_download(name, allow_patterns=wanted)), chosen
