"""Between text and tokens: a model's tokenizer, and its template for chats."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from pelton._utils.caching import cached_property
from pelton.errors import DTypeError, InvalidValueError, UnsupportedError
from pelton.onnx._folders import Folder

if TYPE_CHECKING:
    import jinja2
    import tokenizers

Messages: TypeAlias = Sequence[Mapping[str, Any]]

# No text can have this by chance, or by design.
_MARK = secrets.token_hex(12)
_HIDDEN = re.compile(rf"{_MARK}h(\d+)h")


def open_tokenizer(folder: Folder) -> "tokenizers.Tokenizer":
    """It neither pads nor truncates, whatever its file says."""
    try:
        import tokenizers
    except ImportError:
        raise UnsupportedError("text needs a tokenizer; pip install 'pelton[text]'") from None
    if (description := folder.text("tokenizer.json")) is None:
        raise InvalidValueError(
            f"{str(folder.root)!r} has no tokenizer.json; save_pretrained of a tokenizer writes one"
        )
    try:
        tokenizer = tokenizers.Tokenizer.from_str(description)
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidValueError(f"cannot read tokenizer.json in {str(folder.root)!r}: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class Tokenizer:
    """It takes a special token for one only where a template or a raw prompt has it, and never within a message.

    To that end the library reads all special tokens as text, and each that is meant is written as a secret alias.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._tokenizer = folder, open_tokenizer(folder)
        from tokenizers import AddedToken

        settings = folder.settings("special_tokens_map.json") | folder.settings("tokenizer_config.json")
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
        self._named = {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}
        self.end: int | None = self._tokenizer.token_to_id(self._named.get("eos_token", ""))
        template = folder.text("chat_template.jinja") or settings.get("chat_template")
        template = template or folder.settings("chat_template.json").get("chat_template")
        if isinstance(template, list):
            template = next((one.get("template") for one in template if one.get("name") == "default"), None)
        self._source = template if isinstance(template, str) else None

        special = {number: it for number, it in self._tokenizer.get_added_tokens_decoder().items() if it.special}
        self._contents = {number: token.content for number, token in special.items()}
        self._numbers = {content: number for number, content in self._contents.items()}
        longest_first = sorted(self._numbers, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        aliases = {
            number: AddedToken(_alias(number), lstrip=it.lstrip, rstrip=it.rstrip, normalized=it.normalized)
            for number, it in special.items()
        }
        self._tokenizer.add_tokens(list(aliases.values()))
        self._tokenizer.encode_special_tokens = True
        self._meant = {self._tokenizer.token_to_id(_alias(number)): number for number in special}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._folder,)

    @property
    def has_template(self) -> bool:
        return self._source is not None

    def encode(self, text: str, begins: bool = True) -> list[int]:
        """Special tokens in the text count as such. If it `begins` a sequence, the tokenizer may add its own."""
        marked = self._special.sub(lambda found: _alias(self._numbers[found[0]]), text)
        marked = _HIDDEN.sub(lambda found: self._contents[int(found[1])], marked)
        try:
            marked.encode()
        except UnicodeError as error:
            raise InvalidValueError(f"the text is not Unicode: {error}") from None
        return [
            self._meant.get(token, token) for token in self._tokenizer.encode(marked, add_special_tokens=begins).ids
        ]

    def encode_chat(self, messages: Messages, asks_for_answer: bool = True) -> list[int]:
        if not all(map(_is_message, messages)):
            raise DTypeError("each message must be a dict of strings, such as {'role': 'user', 'content': 'Hello'}")
        template = self._template
        try:
            text = template.render(
                messages=self.as_text(messages), add_generation_prompt=asks_for_answer, **self._named
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidValueError(f"the model's chat template refuses the messages: {error}") from None
        return self.encode(text, begins=False)

    def as_text(self, value: Any) -> Any:
        """The same strings, in a form in which `encode` finds no special token."""
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_text(item) for item in value]
        if isinstance(value, str):
            return self._special.sub(lambda found: f"{_MARK}h{self._numbers[found[0]]}h", value)
        return value

    def decode(self, tokens: Sequence[int]) -> str:
        """A model may have more logits than words, and those numbers must not be taken for aliases."""
        text: str = self._tokenizer.decode([token for token in tokens if token not in self._meant])
        return text

    @cached_property
    def _template(self) -> "jinja2.Template":
        """It comes with a downloaded model, so it runs in Jinja's sandbox."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        if self._source is None:
            raise InvalidValueError("the model has no chat template, so its prompt must be a str")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        try:
            # This tag only marks the answers for transformers' trainer.
            return sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", self._source))
        except TemplateError as error:
            raise InvalidValueError(f"the model's chat template cannot be read: {error}") from None


def _is_message(value: object) -> bool:
    """A template would write any other content as Python's `repr`."""
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def _alias(number: int) -> str:
    return f"{_MARK}a{number}a"
