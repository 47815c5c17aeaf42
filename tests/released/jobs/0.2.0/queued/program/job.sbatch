#!/bin/bash
#SBATCH --job-name=program
#SBATCH --partition=gpu
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:a6000:2
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --chdir=/home/student
#SBATCH --output=/home/student/queued/program/logs/slurm-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue

set -e
trap 'echo "rankwise: the job script failed at: ${rankwise_entry:-$BASH_COMMAND}" >&2' EXIT
trap 'trap - EXIT TERM; kill $$' TERM  # a job that is cancelled has not failed
trap '' USR1  # the warning must not kill the job before the command can handle it

export SRUN_CPUS_PER_TASK=1
export SLURM_EXPORT_ENV=ALL
export OMP_NUM_THREADS=1
cd /home/student
exec /opt/venv/bin/python -P -m rankwise _job driver --out /home/student/queued/program --attempts=3 --rendezvous-host=127.0.0.1 --submission=c994d10a6ffc42bd -- \
    srun --kill-on-bad-exit=1 /opt/venv/bin/python -P -m rankwise _job rank 2 watch --out /home/student/queued/program --stall-after=400 --memory-limit=65536M --gpu-metrics-nodes=0 -- \
    sh -c 'echo "$RANK of $WORLD_SIZE" >> places.txt'
