import gc
import os
import shutil
import tempfile
from itertools import groupby

import pytest
import torch
from hypothesis import settings

from rankwise import api
from tests.seeded import make_seeded_run
from tests.tiny import SETTINGS, Command, write_corpus

pytest_plugins = ["tests.slurm", "tests.slurm_accounting", "tests.watch.fake_gpu"]
OPTIONAL_MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct"}  # some mirrors of the hub lack it

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "GLOO_SOCKET_IFNAME": "lo"}
os.environ["HF_DATASETS_OFFLINE"] = "1"  # lm-eval's tasks here are local
# The workers share the cores, so a thread that spins for its turn only holds up another test.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Or torch.compile tries out each of the CPU's instruction sets, in a new process that imports torch.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # also for the ranks that a test starts through the API
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Among workers the long tests go first, so that the short ones level the end. Each file's are spread evenly among
    the others, so that those that wait for Slurm or for a stall run beside those that compute."""
    if hasattr(config, "workerinput"):
        long = [item for item in items if item.get_closest_marker("slow") or item.get_closest_marker("slurm")]
        files = [list(group) for _, group in groupby(long, lambda item: item.path)]
        place = {item: number / len(file) for file in files for number, item in enumerate(file)}
        items.sort(key=lambda item: place.get(item, 1))


def pytest_configure(config):
    """Keep the key that signs a run's code out of the real home."""
    state = tempfile.TemporaryDirectory(prefix="rankwise-state-")
    os.environ["XDG_STATE_HOME"] = state.name
    config.add_cleanup(state.cleanup)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and "NULL_GPU_NAME" in os.environ:
        pytest.fail("This test checks values, and the null GPU computes none. Run it on a real GPU.", pytrace=False)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    api.tokenize(write_corpus(folder / "text.jsonl"), tokenizer="bytes", out=folder / "tokens", val_fraction=0.1)
    return folder / "tokens"


@pytest.fixture(scope="session")
def finished_run(tokens, tmp_path_factory):
    """Forty steps, with checkpoints of steps 30 and 40. Copy it before changing it."""
    run = tmp_path_factory.mktemp("finished") / "run"
    api.train("tiny", SETTINGS | {"data.path": tokens}, out=run)
    return run


@pytest.fixture(scope="session")
def seeded_run(finished_run, tokens, tmp_path_factory):
    """A run with seeded random weights, for tests of the text that a model writes. It is the same on every machine."""
    return make_seeded_run(finished_run, tokens, tmp_path_factory.mktemp("seeded"))


@pytest.fixture
def start():
    """Starts commands in the background, and kills those that a failed test leaves behind."""
    started = []

    def start(*words, **options):
        started.append(Command(*words, **options))
        return started[-1]

    yield start
    for command in started:
        command.kill()


@pytest.fixture(scope="module")
def browser():
    """Chromium, cut off from the network."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium (apt-get install chromium)")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_context(offline=True)


@pytest.fixture(scope="session")
def published():
    """Fetches a public model. Without it the test is skipped, except in CI if the model is not optional."""
    from rankwise.core import hub
    from rankwise.data.tokenizer import HUB_FILES

    def fetch(name, *, weights=False):
        try:
            folder = hub.fetch(name, [*HUB_FILES, "model.safetensors"] if weights else HUB_FILES)
            if weights and not (folder / "model.safetensors").exists():  # the client fell back on its cache
                raise api.UserError(f"The hub did not supply the weights of {name}.")
        except api.UserError as error:
            if os.environ.get("CI") and name not in OPTIONAL_MODELS:
                raise
            pytest.skip(str(error))
        return name

    return fetch
