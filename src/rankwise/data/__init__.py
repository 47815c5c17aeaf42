"""Reading documents from users' files, and reading batches from token files. Nothing here imports torch."""
