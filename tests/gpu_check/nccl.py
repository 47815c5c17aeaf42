"""Checks that two ranks, which exchange their numbers through NCCL, compute what one rank does."""

import socket
import sys

import torch.distributed as dist

from tests.gpu_check.runner import Finding
from tests.gpu_check.train import largest_difference, make_tokens
from tests.tiny import metrics, train_words

# Seven sequences make unequal shares, and micro-batches of two make each rank accumulate gradients.
SETTINGS = ["model.width=128", "model.hidden=256", "train.batch=7", "train.micro_batch=2", "train.steps=20"]
SETTINGS += ["optim.lr=3e-3"]
TOLERANCES = {"fp32": 0.002, "bf16": 0.03}
# The optimizers ignore a gradient's scale, so only the norm shows a sum that was taken for a mean. It is too noisy in
# bf16 to be compared in every step.
METRICS = {"fp32": ["loss", "grad_norm"], "bf16": ["loss"]}


def words_for(workspace, run, *extra):
    tokens = make_tokens(workspace, 200)
    return train_words(tokens, run, *SETTINGS, f"train.device={workspace.machine.device}", *extra)


def train_on_one_card(workspace, words):
    """Start two ranks as torchrun would on two nodes.

    NCCL refuses two ranks on one GPU of one host. With a host id each, they talk through sockets on loopback instead.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # rank 0 would listen on every interface
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_MNNVL_ENABLE": "0",  # or NCCL could find that the two hosts share an NVLink
        "NCCL_DEBUG": "INFO",
    }
    environments = [shared | {"RANK": str(rank), "NCCL_HOSTID": f"gpu-check-{rank}"} for rank in range(2)]
    workspace.run([sys.executable, "-m", "rankwise", *words], environments)


def follows_one_rank(parallel, precision, workspace):
    reference = workspace.folder / "one-rank"
    if not reference.exists():
        workspace.rankwise(*words_for(workspace, reference, "train.precision=fp32", "--ranks", 1))

    run = workspace.folder / f"{parallel}-{precision}"
    settings = [f"train.parallel={parallel}", f"train.precision={precision}"]
    if precision == "bf16" and workspace.machine.gpus:
        settings.append("train.compile=true")
    words = words_for(workspace, run, *settings, "--ranks", 2)
    if workspace.machine.gpus >= 2:
        workspace.rankwise(*words)
    else:
        train_on_one_card(workspace, words)

    differences = {key: largest_difference(metrics(run), metrics(reference), key) for key in METRICS[precision]}
    figure = ", ".join(f"{key} {difference:.3%}" for key, difference in differences.items())
    passed = all(difference <= TOLERANCES[precision] for difference in differences.values())
    return Finding(f"off one rank by: {figure}", f"{TOLERANCES[precision]:.1%}", passed)
