"""Typed config: files, overrides and cluster profiles."""
