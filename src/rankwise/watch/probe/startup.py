"""The entry point of the probe. It is copied as sitecustomize.py, which Python imports before the user's code.

Every version of Python must be able to parse this file, so its types are given in comments.
"""

import os
import sys

PYTHON_3_8 = 0x03080000


def _start_probe():  # type: () -> None
    try:
        if sys.hexversion >= PYTHON_3_8:
            probe = __import__("_rankwise_probe.hooks")
            probe.hooks.install(os.path.dirname(__file__))
    except Exception:
        pass  # the job must run even if the probe cannot


def _import_hidden_sitecustomize():  # type: () -> None
    """Import the sitecustomize that this file hides, if there is one. Python reports its errors as usual."""
    this_module = sys.modules.pop("sitecustomize")
    probe_folders = [entry for entry in sys.path if os.path.isdir(os.path.join(entry, "_rankwise_probe"))]
    sys.path[:] = [entry for entry in sys.path if entry not in probe_folders]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)
        if probe_folders:
            sys.path.insert(0, probe_folders[0])  # watchers may be nested, and one probe is enough


if __name__ == "sitecustomize":
    _start_probe()
    _import_hidden_sitecustomize()
