"""Samples from wherever users keep them: raw records, a prepared cache or STrajNet-torch's .npz files."""
