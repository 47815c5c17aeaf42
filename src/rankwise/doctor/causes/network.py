"""The causes in which a connection fails, between the ranks or to the internet."""

from rankwise.doctor.causes.row import PEER_ERRORS, Case, Cause, IfLogHas, Recovery, Trait
from rankwise.verdict import CauseId

LOG_IN = "Log in on the login node with `hf auth login`, and use the same HF_HOME in the job."

ROWS = {
    CauseId.PORT_IN_USE: Cause(
        summary="The rendezvous port was already in use, by another job on the node or by a second launcher of this "
        "job.",
        fix="Give each job its own port, as in MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)), and start only one "
        "torchrun per node. On a single node, use torchrun --standalone.",
        remarks=(IfLogHas(r"Rendezvous\w*Error", "The rendezvous failed only because of the port."),),
        patterns=(r"EADDRINUSE|[Aa]ddress already in use",),
        recovery=Recovery.RESTART_ON_NEW_PORT,
        traits=Trait.STARTUP_ONLY | Trait.BLOCKS_STARTUP,
    ),
    CauseId.RENDEZVOUS_FAILED: Cause(
        summary="The ranks could not reach the rendezvous address, where they first connect to each other.",
        fix="Set MASTER_ADDR or --rdzv-endpoint to the job's first node (scontrol show hostnames | head -n 1). Use a "
        "name that all nodes can resolve and that is not loopback. Use the same port on all nodes, and check the "
        "firewall.",
        remarks=(IfLogHas(r"NCCL", "NCCL had not started yet, so changing its settings will not help."),),
        check="Print MASTER_ADDR and MASTER_PORT on each node.",
        patterns=(
            r"Rendezvous(Connection|Timeout)Error\b",
            r"client socket has (timed out|failed to connect to any network address)",
            r"The IPv4 network addresses of .* cannot be retrieved|connection to the C10d store has failed",
            r"connect\(\) timed out\.|(client socket|TCP client) (has )?failed to (connect|validate).*(timed out|host)",
        ),
        recovery=Recovery.RESTART,
        secondary=True,
        traits=Trait.CONNECTION | Trait.BLOCKS_STARTUP,
    ),
    CauseId.NETWORK_INTERFACE: Cause(
        summary="NCCL or gloo chose a network interface on which the nodes cannot reach each other.",
        fix="Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all nodes share. `ip -brief address` "
        "on a compute node lists the interfaces.",
        remarks=(IfLogHas(r"ncclSystemError", "ncclSystemError only says that a connection failed."),),
        check="NCCL_DEBUG=INFO shows the network interface that each node chooses.",
        patterns=(
            r"[Nn]o (usable listening|socket) interface found",
            r"Connect to \S+<\d+> failed|WARN Connect to .*failed|[Cc]all to connect (failed|returned)",
            r"socket(Start|Poll)?Connect\w*:? .*(failed|exceeded|retry count|No route|returned)",
            r"socketPollConnect.*(No route to host|Network is unreachable|timed out|Connection refused)",
            r"connectFullMesh failed(?!.*(closed|reset) by peer)|Unable to find (address for|interface for)",
            r"gloo/transport/tcp/.*\bconnect(:| \[\S+:) (Connection (refused|timed out)|No route|Network is unreach)",
        ),
        recovery=Recovery.STOP,
        secondary=True,
        traits=Trait.CONNECTION | Trait.BLOCKS_STARTUP,
    ),
    CauseId.INFINIBAND_ERROR: Cause(
        summary="The InfiniBand network failed.",
        fix="Send the names of the host and the adapter to the admins, add the node to --exclude, and resume. If "
        "ibv_reg_mr or ibv_create_* cannot allocate memory, run `ulimit -l unlimited` inside the job.",
        remarks=(
            IfLogHas(
                PEER_ERRORS, "The other ranks report errors because they lost this link. No rank had died before."
            ),
        ),
        check="Run the job again with NCCL_DEBUG=INFO and the flight recorder (TORCH_FR_BUFFER_SIZE=2000, "
        "TORCH_NCCL_DUMP_ON_TIMEOUT=1).",
        patterns=(
            r"NET/IB.*(port error|(device|local \w+( \w+)?) (fatal|catastrophic) error|async fatal event)",
            r"Got (completion|CQE) .*(status|error)[= ](?!0\b)\w+|IBV_WC_RETRY_EXC_ERR",
            r"ibv_(reg_(dmabuf_)?mr|create_qp|create_cq|modify_qp)\w*(\(\))? failed",
            r"IBV_EVENT_(PORT_ERR|DEVICE_FATAL)|mlx5_core .*Link down|mlx5: \S+ got completion with error",
        ),
        recovery=Recovery.EXCLUDE_NODE,
        secondary=True,
        traits=Trait.FATAL_WITHIN_A_STEP,
    ),
    CauseId.HUB_ACCESS: Cause(
        summary="The Hugging Face Hub refused access to a model or a data set.",
        fix=f"Accept the licence on its page on the Hub, and wait until its owners agree. {LOG_IN}",
        hints=(
            IfLogHas(
                r"(Access to (model|dataset) |(for url:?|access to it at) https?://[^/\s]+/(api/)?(models/|datasets/)?"
                r"|Dataset '|OSError: (?=\S+ is not a local))(?P<name>[\w.-]+/[\w.-]*\w)",
                "The job asked for {name}.",
            ),
        ),
        patterns=(
            r"GatedRepoError|Cannot access gated repo|trying to access a gated repo|is a gated (repository|dataset)",
            r"Access to (model|dataset) \S+ is restricted|enable access to public gated repositories",
        ),
        cases=(
            Case(
                patterns=(
                    r"(RepositoryNotFound|RevisionNotFound)Error|Repository Not Found for url",
                    r"is not a local folder and is not a valid model identifier",
                    r"Dataset '\S+' doesn't exist on the Hub",
                ),
                summary="The Hugging Face Hub does not show this model or data set. Its name is wrong, or it is "
                "private.",
                fix=f"Check the name. If you meant a folder, give its absolute path. If it is private: {LOG_IN}",
            ),
            Case(
                patterns=(
                    r"LocalTokenNotFoundError|Invalid user token|Token is required \(`token=True`\)",
                    r"40[13] (Client Error|Forbidden|Unauthorized).{0,200}(huggingface\.co|hf\.co)/",
                ),
                summary="The Hugging Face Hub got no valid token from the job.",
                fix=LOG_IN,
            ),
        ),
        recovery=Recovery.STOP,
        traits=Trait.SURVIVABLE | Trait.STARTUP_ONLY,
    ),
    CauseId.NO_INTERNET: Cause(
        summary="The job tried to use the internet on a node that has no internet access.",
        fix="Download the files on the login node first. Then export HF_HUB_OFFLINE=1 and WANDB_MODE=offline in the "
        "job.",
        hints=(IfLogHas(r"/simple/|repodata\.json|CondaHTTPError", "Install packages on the login node too."),),
        patterns=(
            r"Max retries exceeded with url|NameResolutionError|urlopen error (\[Errno (-\d|101|11[013])\]|timed out)",
            r"(couldn't|Couldn't|could not) (connect to|reach) '(https?://|\S+' on the Hub)",
            r"Could not resolve host|Failed to connect to \S+ port 443|httpx\.Connect(Error|Timeout)",
            r"CommError: .*(timed out|[Nn]etwork|communicating)|\(ConnectionError\)$|EndpointConnectionError",
            r"thrown while requesting (HEAD|GET) http|Failed to establish a new connection|LocalEntryNotFoundError",
            r"OfflineModeIsEnabled|outgoing traffic has been disabled|CondaHTTPError: HTTP 000",
            r"unable to resolve host address|Connection error, and we cannot find the requested files",
        ),
        recovery=Recovery.STOP,
        traits=Trait.STARTUP_ONLY | Trait.BLOCKS_STARTUP,
    ),
}
