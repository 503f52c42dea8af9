"""A stand-in for CUDA, which gives the CPU build of torch two GPUs. See docs/development.md."""
