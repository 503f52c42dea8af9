"""A small causal language model of bytes, trained on a stream of text files."""

from jobs.language_model.job import LanguageModel

__all__ = ["LanguageModel"]
