"""Watching a running job: finding hangs, memory leaks, slow ranks and GPU faults, and explaining why a job died.

Start reading at watcher.py. Each node has its own watcher. The package probe/ runs inside the ranks and reports to it.
"""
