"""The jobs that ship with launcher. They use only what `launcher` exports."""

from pkgutil import extend_path

# `jobs` is a likely name for a user's own folder too, which this package must not hide.
__path__ = extend_path(__path__, __name__)
