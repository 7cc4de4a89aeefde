#!/usr/bin/env bash
# A batch split over an array of jobs. Two minutes before its time limit, a job stops cleanly and requeues itself.
#
#   sbatch -p PARTITION -A ACCOUNT [--array 0-7] slurm/array.sbatch questions.csv --output results.jsonl
#
#SBATCH --job-name=tpinfer
#SBATCH --array=0-1
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# In the background, because a shell runs no trap while it waits for a command in the foreground.
tpinfer batch "$@" &
job=$!
warned=false
trap 'warned=true; kill -TERM "$job" 2>/dev/null' USR1
trap 'kill -TERM "$job" 2>/dev/null' TERM

# A signal ends `wait` early, so wait until the job has really gone, and then ask for its own status.
while kill -0 "$job" 2>/dev/null; do wait "$job"; done
wait "$job"
status=$?

if $warned && ((status > 128)); then
    # Not by SLURM_JOB_ID, which for the last task is the id of the whole array.
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
