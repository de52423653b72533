"""Playing one table: each library's held-out loss and times."""

import functools
import statistics
import time

import jax
import numpy as np

from benchmarks.harness import race
from benchmarks.league.players import PLAYERS, ROUNDS, by_jaxobj, fit_jaxobj, held_out_loss
from benchmarks.league.tables import TABLES, parts, turns

PEERS = tuple(PLAYERS)[1:]
_LONG_SECONDS = 10  # a peer's call that is not worth repeating


def _timed(function, *arguments):
    time.sleep(0.02)  # the last library's threads spin for a while
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def _rounds_to_reach(goal, task, train, stop, scored):
    """At a rate of 0.1, or None. The scored rows find them, so this is no way to choose rounds."""
    tried = 0
    for most in (64, 256, ROUNDS):
        model = fit_jaxobj(task, train, stop, rounds=most)
        for rounds in np.unique(np.geomspace(1, max(1, model.rounds), 80).round().astype(int)):
            predicted = functools.partial(model.predict, scored.X, rounds=rounds)
            if rounds > tried and held_out_loss(task, scored.y, predicted()) <= goal:
                return int(rounds)
        tried = model.rounds
    return None


def _chase(name, stops, peer, goal):
    """Our time to the loss that a peer had in the first turn, beside that peer's."""
    task, (train, stop, scored) = TABLES[name].task, parts(name, 0, stops)
    if (rounds := _rounds_to_reach(goal, task, train, stop, scored)) is None:
        return dict(peer=peer, rounds=None, ratio=0)
    arguments = task, train, stop, scored.X
    ours = functools.partial(by_jaxobj, *arguments, rounds=rounds)
    times = race({"ours": ours, peer: functools.partial(PLAYERS[peer], *arguments)}, repeats=3)
    return dict(peer=peer, rounds=rounds, ratio=times[peer].later / times["ours"].later)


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
