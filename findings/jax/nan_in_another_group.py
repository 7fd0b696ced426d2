import jax.numpy as jnp
from jax import lax

rows = jnp.ones((2, 1))
weights = jnp.array([[[3.0]], [[jnp.inf]]])
# The first row belongs to the first group, whose matrix is finite.
got = lax.ragged_dot(rows, weights, jnp.array([1, 1]))[0, 0]
print(f"expected 3.0, got {got}")
assert got == 3
