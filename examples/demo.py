"""A custom loss on real data: its derivatives, the best split, and a boosted model."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer

import jaxobj


@jaxobj.objective(link=jax.nn.sigmoid)
def costly_miss(margin, y, *, miss_cost=4.0):
    """Log loss in which a missed malignant tumour costs more than a false alarm."""
    return miss_cost * y * jax.nn.softplus(-margin) + (1 - y) * jax.nn.softplus(margin)


data = load_breast_cancer()
X, y = data.data, 1 - data.target
print(f"Wisconsin breast cancer data: {len(y)} tumours, {y.sum()} of them malignant.\n")

margin = jnp.full(len(y), costly_miss.intercept(y))
g, h = costly_miss.derivatives(margin, y)
print(f"At the best constant margin, {margin[0]:.3f}, autodiff gives:")
for name, row in (("malignant", y.argmax()), ("benign", y.argmin())):
    print(f"  {name:9}  gradient {g[row]:+.3f}  Hessian {h[row]:.3f}")

candidates = np.isfinite(jaxobj.split_gains(X, g, h).gain).sum()
split = jaxobj.best_split(X, g, h)
print(f"\nThe best of {candidates:,} candidate splits:")
print(f"  {data.feature_names[split.feature]} < {split.threshold:.5g}")
print(f"  leaf weights {split.left_weight:+.3f} and {split.right_weight:+.3f}")
print(f"  gain {split.gain:.1f}")

is_held_out = np.arange(len(y)) % 4 == 0
model = jaxobj.fit(costly_miss, X[~is_held_out], y[~is_held_out], progress=False)
is_flagged, is_malignant = model.predict(X[is_held_out]) > 0.5, y[is_held_out] == 1
print(f"\n{model}")
print(
    f"  finds {is_flagged[is_malignant].sum()} of {is_malignant.sum()} held-out malignant tumours"
)
print(f"  and flags {is_flagged[~is_malignant].sum()} of {(~is_malignant).sum()} benign ones")
