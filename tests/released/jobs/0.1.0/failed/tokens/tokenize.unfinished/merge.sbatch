#!/bin/bash
#SBATCH --job-name=tokens-merge
#SBATCH --partition=gpu
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
#SBATCH --chdir=/home/student
#SBATCH --output=/home/student/failed/tokens/logs/merge.log
#SBATCH --open-mode=append
#SBATCH --no-requeue

set -e
trap 'echo "rankwise: the job script failed at: $BASH_COMMAND" >&2' ERR

export SRUN_CPUS_PER_TASK=1
export SLURM_EXPORT_ENV=ALL
export OMP_NUM_THREADS=1
cd /home/student
exec /opt/venv/bin/python -P -m rankwise.cluster.tokenizing /home/student/failed/tokens 1
