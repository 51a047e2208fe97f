"""Language models: an ONNX decoder and its tokenizer, which generate text and train."""

from pelton.text._model import LanguageModel, load
from pelton.text._sequence import TokenSequence

__all__ = ["LanguageModel", "TokenSequence", "load"]
