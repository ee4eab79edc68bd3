"""The JAX front end: the public function and the plain version of each operation, and their binding to primitives."""
