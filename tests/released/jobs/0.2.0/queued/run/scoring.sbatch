#!/bin/bash
#SBATCH --job-name=run-scoring
#SBATCH --partition=gpu
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --chdir=/home/student
#SBATCH --output=/home/student/queued/run/logs/scoring.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --nice

set -e
trap 'echo "rankwise: the job script failed at: ${rankwise_entry:-$BASH_COMMAND}" >&2' EXIT
trap 'trap - EXIT TERM; kill $$' TERM  # a job that is cancelled has not failed
trap '' USR1  # the warning must not kill the job before the command can handle it

export SRUN_CPUS_PER_TASK=1
export SLURM_EXPORT_ENV=ALL
export OMP_NUM_THREADS=1
cd /home/student
exec /opt/venv/bin/python -P -m rankwise _job driver --out /home/student/queued/run --task scoring --rendezvous-host=127.0.0.1 --submission=874f55a7a737446c -- \
    srun --kill-on-bad-exit=1 /opt/venv/bin/python -P -m rankwise _job task --out /home/student/queued/run --task scoring
