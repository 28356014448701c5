"""A callable written for submitit outlasts its time limit: python examples/submitit_checkpointable.py

It runs on this machine, where a limit holds to the second. Leave out backend= for Slurm, and give it minutes.
"""

import time

import submitit

import picklesubmit as ps


class Counter(submitit.helpers.Checkpointable):
    def __init__(self) -> None:
        self.count = 0

    def __call__(self, target: int) -> int:
        print(f"job {submitit.JobEnvironment().job_id} starts at {self.count}")
        while self.count < target:
            time.sleep(0.1)
            self.count += 1
        return self.count


if __name__ == "__main__":
    with ps.Executor(backend="local", time="20s", signal_delay=10) as executor:
        future = executor.submit(Counter(), 120)
        print(f"counted to {future.result()} in {future.task.attempts} attempts")
        print(future.task.stdout(), end="")
