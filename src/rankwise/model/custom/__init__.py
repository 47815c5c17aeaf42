"""Models other than the built-in decoder: a user's own class, or one of transformers' causal language models."""
