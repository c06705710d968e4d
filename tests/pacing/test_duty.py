"""The duty cycle's decisions, against simulated servers."""

import math
import random
from statistics import fmean

import pytest

from bgops.pacing import duty
from bgops.pacing.duty import Duty, Samples


def poisson(chance, mean):
    count, total = 0, chance.expovariate(1)
    while total < mean:
        count, total = count + 1, total + chance.expovariate(1)
    return count


def simulate(seconds, load, *, crowding=0.0, start=None, seed=1):
    """`load` gives the mean load in pauses and during batches, from the share. Returns the shares and the state."""
    chance, state, shares = random.Random(seed), start or Duty(), []
    for _ in range(round(seconds / duty.WINDOW)):
        share = min(state.share, 1)
        pausing, working = load(share)
        samples = Samples(
            duty.WINDOW,
            working=[poisson(chance, working) for _ in range(5)],
            pausing=[poisson(chance, pausing) for _ in range(6 if share < 1 else 0)],
            crowding=[2 * crowding * (chance.random() < 0.5)] if duty.wants_crowding(state) else [],
        )
        state = duty.decide(state, samples)
        shares.append(min(state.share, 1))
    return shares, state


def later(shares):
    return fmean(shares[len(shares) // 2 :])


def test_an_idle_server_is_never_slowed_even_if_its_cpu_is_crowded():
    shares, state = simulate(30, lambda _: (0, 0), crowding=0.3)
    assert (set(shares), state) == ({1}, Duty())


def test_a_load_that_bgops_does_not_affect_is_learned_and_costs_no_speed():
    shares, _ = simulate(60, lambda _: (20, 20))
    assert min(shares[:8]) < 0.5
    assert set(shares[-80:]) == {1}


@pytest.mark.parametrize("seed", range(3))
def test_a_load_that_grows_with_every_batch_keeps_the_share_low(seed):
    """As with a slow disk or contended locks, where no CPU is short."""
    shares, _ = simulate(60, lambda _: (2, 12), seed=seed)
    assert duty.FLOOR < later(shares) < 0.35


def test_a_queue_that_never_drains_is_not_taken_for_normal():
    shares, state = simulate(120, lambda share: (30, 30) if share > 0.5 else (2, 2))
    assert later(shares) < 0.45
    assert state.normal < 8


def test_a_crowded_cpu_sets_a_ceiling():
    shares, _ = simulate(60, lambda _: (1, 1), crowding=0.25)
    assert 0.2 < later(shares) < 0.35


def test_an_application_that_never_rests_gets_a_lower_ceiling():
    shares, _ = simulate(60, lambda _: (6, 6), crowding=0.25)
    assert duty.FLOOR <= later(shares) < 0.13


def test_the_share_never_falls_below_the_floor():
    shares, _ = simulate(30, lambda _: (0, 100), crowding=0.5)
    assert min(shares) == shares[-1] == duty.FLOOR


def test_it_falls_within_a_second_and_is_back_within_fifteen():
    falling, state = simulate(10, lambda _: (6, 8), crowding=0.25)
    assert falling[3] < 0.4
    rising, state = simulate(15, lambda _: (0, 0), start=state)
    assert rising == sorted(rising)
    assert state.share == math.inf


def test_no_sample_is_no_sign_of_an_idle_server():
    busy = Duty(share=0.1, load=5, normal=1)
    assert duty.decide(busy, Samples(1.0)) == busy


def test_batches_get_shorter_as_the_share_falls():
    assert (
        duty.batch_seconds(math.inf, 0) > duty.batch_seconds(1, 0) > duty.batch_seconds(duty.FLOOR, 0) >= 0.01
    )


def test_batches_stay_longer_than_a_slow_commit():
    assert duty.batch_seconds(duty.FLOOR, 0.02) == 0.04
