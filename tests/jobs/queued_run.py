"""Following a run on the test cluster."""

from contextlib import suppress

import psutil

from rankwise import api
from tests.stored_events import events
from tests.tiny import saved_steps


def write_site(folder, *lines):
    keys = ['partition = "gpu"', "gpus_per_node = 2", 'gres = "gpu:a6000"', "cpus_per_gpu = 1", 'max_time = "1:00:00"']
    (folder / "site.toml").write_text("\n".join([*keys, 'rendezvous_host = "127.0.0.1"', *lines]))
    return folder / "site.toml"


class Job:
    """A run on the test cluster, whichever job id it has by now."""

    def __init__(self, cluster, run):
        self.cluster, self.run = cluster, run

    @property
    def status(self):
        return api.status(self.run)[0]

    @property
    def log(self):
        return "".join(path.read_text() for path in sorted(self.run.glob("logs/slurm-*.log")))

    def events(self, kind):
        return [event for event in events(self.run) if event["event"] == kind]

    def until(self, condition):
        def reached():
            status = self.status
            if condition():
                return True
            assert status.state in ("queued", "running"), f"{status}\n{self.cluster.describe()}\n{self.log}"
            return self.cluster.hurry(status.job_id)

        self.cluster.until(reached, 240)

    def trains(self, attempt):
        """Until that attempt is past a checkpoint of its own."""

        def has_saved():
            starts = self.events("start")
            return len(starts) >= attempt and max(saved_steps(self.run), default=0) > starts[-1]["step"]

        self.until(has_saved)

    def ends(self):
        self.until(lambda: self.status.state not in ("queued", "running"))
        self.cluster.wait(self.status.job_id)
        return self.status

    def process(self, word, **variables):
        wanted = variables | self.cluster.env | {"SLURM_JOB_ID": self.status.job_id}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if word in process.cmdline()[:6] and wanted.items() <= process.environ().items():
                    return process
        raise AssertionError(f"no {word} with {variables}")
