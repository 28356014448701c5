import asyncio
import time

import pytest
from helpers import PATIENCE, gated, open_gate

import picklesubmit as ps


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_await_gives_results_and_raises_errors(submit):
    async def main():
        good, bad = submit(abs, [-1, -2]), submit(lambda x: 1 / x, [1, 0])
        assert await asyncio.gather(good, good[1], bad[0]) == [[1, 2], 2, 1]
        for awaitable in (bad, bad[1]):
            with pytest.raises(ZeroDivisionError):
                await awaitable

    run(main())


def test_async_for_yields_tasks_as_they_end(local):
    async def main():
        open_gate("b")
        order = []
        async for task in local(gated, ["a", "b"], array_parallelism=2):
            order.append(await task)
            open_gate()
        return order

    assert run(main()) == ["b", "a"]


def test_the_loop_stays_free_while_slurm_hangs_and_cancelling_the_wait_spares_the_tasks(slurm, wrap):
    ps.submit_array(gated, ["a"], name="n")
    wrap("squeue", 'touch hanging; until [[ -e released ]]; do sleep 0.1; done; exec "$REAL" "$@"')
    time.sleep(2.1)  # The last answer is no longer recent.

    async def main():
        sweep = ps.load("n")
        waiting = asyncio.ensure_future(sweep)
        await asyncio.sleep(0)
        turns = 0
        while not sweep._tracker._refreshed:  # The first look is waiting for squeue.
            turns += await asyncio.sleep(0.01, 1)
        waiting.cancel()
        open("released", "w").close()
        open_gate()
        return turns, await sweep

    turns, results = run(main())
    assert (turns > 5, results) == (True, ["a"])
