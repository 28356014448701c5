"""A long fit that survives time limits and preemption, and ends exactly where an unbroken one does.

python examples/checkpoint.py --time 1m --seconds-per-step 0.2
"""

import argparse
import random
import time

import picklesubmit as ps

STEPS = 300


def fit(rate: float, seconds_per_step: float = 0.0) -> float:
    """Find the slope of a noisy line by stochastic gradient descent."""
    context = ps.context()
    # The random generator is part of the state: without it a resumed fit would see other data.
    first_step, slope, noise = context.load_checkpoint(default=(0, 0.0, random.Random(0)))
    print(f"attempt {context.attempt} starts at step {first_step}")

    for step in range(first_step, STEPS):
        # A preemption may come unannounced, so save now and then as well as when warned.
        stopping = context.stop_requested
        if stopping or step % 10 == 0:
            context.save_checkpoint((step, slope, noise))
        if stopping:
            print(f"warned at step {step}")
            context.requeue()

        x = noise.uniform(-1, 1)
        slope -= rate * (slope * x - (3 * x + noise.gauss(0, 0.1))) * x
        time.sleep(seconds_per_step)  # Stands in for real work.
    return slope


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a line across several attempts.")
    parser.add_argument("--time", default="1m", help="the time limit of each attempt")
    parser.add_argument("--seconds-per-step", type=float, default=0.2)
    arguments = parser.parse_args()

    (task,) = ps.submit_array(fit, [(0.1, arguments.seconds_per_step)], name="fit", time=arguments.time)
    slope = task.result()
    print(task.stdout(), end="")
    print(f"slope after {task.attempts} attempt(s): {slope!r}")
    print(f"slope of an unbroken run: {fit(0.1)!r}")


if __name__ == "__main__":
    main()
