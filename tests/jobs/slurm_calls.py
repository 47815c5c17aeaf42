"""Counting the real calls to Slurm's programs, with wrappers on PATH. Jobs inherit them."""

import os
import shutil

PROGRAMS = ("squeue", "scontrol", "sacct", "sinfo", "sbatch", "scancel")
SILENCE = "slurm_load_jobs error: Unable to contact slurm controller (connect failure)"


class SlurmCalls:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        folder.mkdir()
        (folder / "calls").touch()
        for program in PROGRAMS:
            (folder / program).write_text(
                f'#!/bin/sh\necho "${{SLURM_JOB_ID:-login}} {program} $1" >>{folder}/calls\n'
                f'if [ -e "{folder}/silent-${{SLURM_JOB_ID:-login}}" ]; then echo "{SILENCE}" >&2; exit 1; fi\n'
                f'if [ -e "{folder}/refuse-{program}-$1" ]; then echo "Access/permission denied" >&2; exit 1; fi\n'
                f'exec {shutil.which(program)} "$@"\n'
            )
            (folder / program).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def take(self):
        """Return the calls since the last time, each as the job's number or "login", the program and its first word."""
        lines = (self._folder / "calls").read_text().splitlines()
        (self._folder / "calls").write_text("")
        return [tuple(line.split()) for line in lines]

    def silence_login_node(self):
        (self._folder / "silent-login").touch()

    def refuse(self, program, word):
        (self._folder / f"refuse-{program}-{word}").touch()
