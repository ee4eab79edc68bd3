"""The command line. It exits with 0 on success, 1 when the work fails or finds a fault, and 2 on bad input."""

import io
import sys
from typing import Annotated

import typer

from jax_kernels import KernelError, __version__
from jax_kernels.cli import bench, cache, doctor, kernels

app = typer.Typer(
    help="Exact top-k and GEMM kernels for JAX and torch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower},
)
for _command in (bench.bench, kernels.precompile, kernels.tune, cache.cache, doctor.doctor):
    app.command(short_help=(_command.__doc__ or "").partition("\n")[0])(_command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"jax-kernels {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot spell must not cost a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="jax-kernels")
    except (KernelError, ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, KernelError) else 2)
