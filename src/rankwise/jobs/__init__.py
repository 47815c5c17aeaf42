"""One way to run, submit, restart, stop and follow every kind of job. docs/architecture.md explains it."""
