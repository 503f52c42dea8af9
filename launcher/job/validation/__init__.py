"""Validation in which every sample counts once."""
