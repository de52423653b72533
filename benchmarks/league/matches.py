"""Playing one table: each library's held-out loss and times."""

import functools
import statistics
import time

import jax
import numpy as np

from benchmarks.harness import race
from benchmarks.league.players import PLAYERS, ROUNDS, held_out_loss
from benchmarks.league.tables import TABLES, parts, turns

PEERS = tuple(PLAYERS)[1:]
_COUNTS = np.geomspace(4, ROUNDS, 19).round().astype(int)
_LONG_SECONDS = 10  # a peer's call that is not worth repeating


def _timed(function, *arguments):
    time.sleep(0.02)  # the last library's threads spin for a while
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def _cut_short(call, is_enough, most):
    """At the first count of rounds that will do. The scored rows find it, as no user could."""
    for rounds in _COUNTS[most >= _COUNTS].tolist():
        if is_enough(call(rounds)):
            return functools.partial(call, rounds)
    return None


def _chase(name, stops, peer, goal):
    """How many times sooner we reach a peer's loss: than its fit ends, and than it first does."""
    task, (train, stop, scored) = TABLES[name].task, parts(name, 0, stops)
    ours, theirs = (
        functools.partial(PLAYERS[x], task, train, stop, scored.X) for x in ("jaxobj", peer)
    )

    def is_enough(predicted):
        return held_out_loss(task, scored.y, predicted) <= goal

    if not (ours := _cut_short(ours, is_enough, ROUNDS)):
        return dict(peer=peer, whole=0, cut=0)
    cut = _cut_short(theirs, is_enough, ROUNDS if stops else 100)
    times = race({"ours": ours, "whole": theirs, "cut": cut}, repeats=2)
    whole, own = times["whole"].later, times["ours"].later
    return dict(
        peer=peer, whole=whole / own, cut=min(whole, times["cut"].later if cut else whole) / own
    )


def play(name, stops):
    jax.clear_caches()  # so that no other table has compiled for this one
    task = TABLES[name].task
    losses, seconds = ({player: [] for player in PLAYERS} for _ in range(2))
    for turn in turns(name):
        train, stop, scored = parts(name, turn, stops)
        for player, train_and_predict in PLAYERS.items():
            call = functools.partial(_timed, train_and_predict, task, train, stop, scored.X)
            predicted, took = call()
            losses[player].append(float(held_out_loss(task, scored.y, predicted)))
            seconds[player].append(took)
            if len(turns(name)) == 1 and (player not in PEERS or took < _LONG_SECONDS):
                seconds[player].append(call()[1])
    later = {player: statistics.median(own[1:] or own) for player, own in seconds.items()}
    fastest = min(PEERS, key=later.get)
    return dict(
        loss={player: statistics.mean(own) for player, own in losses.items()},
        first={player: own[0] for player, own in seconds.items()},
        later=later,
        chase=_chase(name, stops, fastest, losses[fastest][0]),
    )
