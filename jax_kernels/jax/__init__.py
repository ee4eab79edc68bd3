"""The JAX front end: one binding for every operation, and for each its signature and its plain version."""
