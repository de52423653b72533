"""Run twice by `test_devices.py`, with a loopback address and a rank. Rank 1 dies in a fit."""

import os
import sys
import threading

import jax
import numpy as np
import reference

import jaxobj

rank = int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(sys.argv[1], 2, rank, coordinator_bind_address=sys.argv[1])
by_rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
whole = reference.table(3000)
X, y = (jax.make_array_from_process_local_data(by_rows, np.split(a, 2)[rank]) for a in whole)

model = jaxobj.fit("absolute", X, y, rounds=5, max_depth=3)
own = model.predict(X).addressable_data(0)
expected = jaxobj.fit("absolute", *whole, rounds=5, max_depth=3).predict(whole[0])
np.testing.assert_allclose(own, np.split(expected, 2)[rank], atol=1e-4)
print("same model", flush=True)

if rank == 1:
    threading.Timer(1, os._exit, [1]).start()
try:
    jaxobj.fit("absolute", X, y, rounds=10**6, max_depth=3)
except (RuntimeError, ValueError):
    print("error", flush=True)
    os._exit(1)
