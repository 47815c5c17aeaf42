"""Finding on the login node what would end a job in its first minute.

A script is read, and never run. Whatever the reading cannot follow becomes unknown, and nothing is said about what is
unknown. Only two programs are started: Lmod, which prints what a module would change, and the job's Python, which
looks for packages without importing them.
"""
