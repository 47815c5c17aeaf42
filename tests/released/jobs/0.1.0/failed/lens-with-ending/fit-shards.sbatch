#!/bin/bash
#SBATCH --job-name=lens-with-ending
#SBATCH --partition=gpu
#SBATCH --array=0-1
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:a6000:1
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --chdir=/home/student
#SBATCH --output=/home/student/failed/lens-with-ending/logs/shard-%a.log
#SBATCH --open-mode=append
#SBATCH --no-requeue

set -e
trap 'echo "rankwise: the job script failed at: $BASH_COMMAND" >&2' ERR
trap '' USR1  # the warning must not kill the job before the command can handle it

export SRUN_CPUS_PER_TASK=1
export SLURM_EXPORT_ENV=ALL
export OMP_NUM_THREADS=1
cd /home/student
exec /opt/venv/bin/python -P -m rankwise.lens.worker array /home/student/failed/lens-with-ending
