#!/bin/bash
#SBATCH --job-name=run-scoring
#SBATCH --partition=gpu
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
#SBATCH --chdir=/home/student
#SBATCH --output=/home/student/queued/run/logs/scoring.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --nice

set -e
trap 'echo "rankwise: the job script failed at: $BASH_COMMAND" >&2' ERR

export SRUN_CPUS_PER_TASK=1
export SLURM_EXPORT_ENV=ALL
export OMP_NUM_THREADS=1
cd /home/student
exec /opt/venv/bin/python -P -m rankwise.train.scoring /home/student/queued/run
