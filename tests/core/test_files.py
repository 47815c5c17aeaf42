import errno
import fcntl
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.core import files, lock
from rankwise.errors import UserError

HOLD = """
import sys, time, pathlib
from rankwise.core import lock
with lock.claim(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    time.sleep(300)
"""


@given(st.integers(0, 40))
def test_a_torn_line_costs_only_itself(tmp_path_factory, cut):
    path = tmp_path_factory.mktemp("torn") / "log.jsonl"
    files.append_jsonl(path, {"step": 1})
    with path.open("ab") as file:
        file.write('{"step": 2, "note": "naïve and long enough to tear"}'.encode()[:cut])
    files.append_jsonl(path, {"step": 3, "loss": float("nan")})
    assert list(files.read_jsonl(path)) == [{"step": 1}, {"step": 3, "loss": None}]


def test_a_live_holder_blocks_and_a_dead_one_does_not(tmp_path, start):
    holder = start(tmp_path, program=[sys.executable, "-c", HOLD])
    holder.until(lambda: "held" in holder.out)
    assert lock.is_claimed(tmp_path)
    with pytest.raises(UserError, match=f"in use by process {holder.process.pid}"), lock.claim(tmp_path):
        pass
    holder.kill()
    assert (tmp_path / lock.LOCK_FILE).exists()
    assert not lock.is_claimed(tmp_path)
    with lock.claim(tmp_path):
        assert lock.is_claimed(tmp_path)


def test_a_file_system_without_locks_gets_a_notice(tmp_path, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    with lock.claim(tmp_path):
        assert "has no locks" in caplog.text
