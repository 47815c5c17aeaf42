"""The transformer, and its import from and export to Hugging Face. `shape` and `hf` do not import torch."""
