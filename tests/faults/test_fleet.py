"""Three workers under load are killed, frozen and left without their broker."""

import random
import threading
import time

import pytest

from bed.frazil import FORMATS
from bed.jobs.site import PROTOCOLS, commits_rows
from bed.servers.rest import adds_snapshot
from bed.servers.web import HANG_UP

MOMENTS = ("before a commit lands", "before a commit is confirmed", "at any time")


def kill(site, worker, moment, dice):
    """Each kill waits for a commit of the victim's, so that it never hits a worker that has nothing to lose."""
    turn, dead = threading.Lock(), threading.Event()
    process, delay = worker.process, dice.uniform(0, 0.5)

    def trap(request, onward):
        if not (adds_snapshot(request) and turn.acquire(blocking=False)):
            return onward(request)
        response = HANG_UP if moment == MOMENTS[0] else onward(request)
        if moment == MOMENTS[2]:
            threading.Timer(delay, strike).start()
        else:
            strike()
        return response

    def strike():
        process.kill()
        dead.set()

    worker.gate.layers.append(trap)
    site.wait_until(dead.is_set, f"a commit by {worker.name}")
    worker.gate.layers.remove(trap)
    worker.start()


def freeze(site):
    """Stops a worker with a commit on its way, which arrives after the others have taken over."""
    turn, thawed, frozen, answers = threading.Lock(), threading.Event(), [], []

    def trap_for(worker):
        def trap(request, onward):
            if not (commits_rows(request) and turn.acquire(blocking=False)):
                return onward(request)
            worker.freeze()
            frozen.append(worker)
            thawed.wait(600)
            answers.append(onward(request))
            return answers[0]

        return trap

    for worker in site.workers:
        worker.gate.layers.append(trap_for(worker))
    [zombie] = site.wait_until(lambda: frozen, "a commit")
    others = {worker.name for worker in site.workers} - {zombie.name}
    site.wait_until(lambda: {member.client_id for member in site.members()} == others, "its eviction")
    site.advance(load=True)
    thawed.set()
    zombie.thaw()
    assert site.wait_until(lambda: answers, "the catalog's answer")[0].status == 409
    site.wait_until(site.is_shared_evenly, "the thawed worker to get partitions again")
    for worker in site.workers:
        worker.gate.layers.clear()


def restart_broker(site):
    site.kafka.process.kill()
    site.keep_changing(2)
    site.kafka.start()
    site.advance(load=True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("rounds", "kills"),
    [(1, 3), pytest.param(4, 25, marks=[pytest.mark.full, pytest.mark.timeout(3600)])],
    ids=["3 kills", "100 kills"],
)
def test_kills_a_freeze_and_a_broker_restart_leave_every_table_exact(site, protocol, rounds, kills):
    seed = time.time_ns()
    print(f"seed {seed}")
    dice = random.Random(seed)
    site.use_protocol(protocol)
    site.add_a_source_of_each_kind()
    for _ in range(3):
        site.add_worker()
    site.wait_until(site.is_shared_evenly, "three workers")
    site.advance(load=True)

    for _ in range(rounds):
        for number in range(kills):
            kill(site, dice.choice(site.workers), MOMENTS[number % len(MOMENTS)], dice)
        site.wait_until(site.is_shared_evenly, "three workers")
        freeze(site)
        restart_broker(site)

    site.finish()
    assert [source.load().properties["frazil.deletes"] for source in site.sources[:4]] == list(FORMATS)
