from jax_kernels.cli import main

main()
