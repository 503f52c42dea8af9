"""What the batch script `exec`s. submitit appends its own command: `-u -m submitit.core._submit FOLDER`."""

import signal
import sys


def main() -> int:
    # Held back until the supervisor listens, so that a preemption during its imports does not lose the job.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR2})
    from launcher.runs.logs import log_plainly
    from launcher.slurm.batch import supervise

    log_plainly()
    return supervise(sys.argv[-1])


sys.exit(main())
