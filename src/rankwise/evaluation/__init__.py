"""How good a model is: its loss on tokens, and its scores on lm-eval's tasks, on request and during training."""
