"""Measuring a model: its loss on tokens and its scores on lm-eval's tasks, on request or during training."""
