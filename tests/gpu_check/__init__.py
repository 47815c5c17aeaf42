"""The check on a real GPU that `make gpu-check` runs. docs/gpu-check.md describes it."""
