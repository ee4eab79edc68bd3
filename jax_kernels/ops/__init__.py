"""The JAX front end: a file for each operation, and what they share."""
