"""A run's own copy of the user's code: making it, comparing it, and deciding whether it may run."""
