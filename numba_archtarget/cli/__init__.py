"""The `numba-archtarget` command. Each subcommand is a module with a `main`, imported only when it is asked for."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..errors import Error

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        command = importlib.import_module(f"{__name__}.{arguments.command}")
        if arguments.command == "run":  # the program's warnings and errors are its own
            return command.main(arguments)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            status = command.main(arguments)
        sys.stdout.flush()
        return status
    except Error as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    except BrokenPipeError:  # as in `... | head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="numba-archtarget", description="Arch-specific and family CUDA targets for Numba."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, table: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if table:
            added.add_argument("--json", action="store_true", help="print JSON instead of a table")
        return added

    command("demo", "compile two sm_90a kernels, and run them on a Hopper GPU or a simulated one", table=False)
    command("doctor", "show the libraries, the GPU and the current target, and any mismatch between them")

    targets = command("targets", "list what this toolkit builds, and what each target runs on and provides")
    targets.add_argument("targets", nargs="*", metavar="TARGET", help="show only these, with all their features")

    compile_ = command("compile", "compile a kernel or a CUDA C file, with no need for a GPU")
    compile_.add_argument("source", metavar="FILE.py:KERNEL|FILE.cu")
    repeated = {
        ("-t", "--target"): ("TARGET", "such as sm_90a; by default the current target"),
        ("-s", "--signature", "--sig"): ("SIGNATURE", "such as 'void(float32[::1], int32)'; by default the kernel's"),
        ("-l", "--link"): ("FILE", "one more input for the linker"),
        ("-I", "--include"): ("FOLDER", "where FILE.cu's headers are"),
        ("-D", "--define"): ("NAME[=VALUE]", "a macro for FILE.cu"),
    }
    for flags, (metavar, summary) in repeated.items():
        compile_.add_argument(*flags, action="append", default=[], metavar=metavar, help=f"{summary} (repeatable)")
    compile_.add_argument("-o", "--output", metavar="FILE", help="write a .ptx, .ltoir, .cubin, .sass or .zip (bundle)")
    compile_.add_argument("--show", choices=["ptx", "sass"], type=str.lower, help="print the code, not the table")
    compile_.add_argument("--lineinfo", action="store_true", default=None, help="keep source lines")
    compile_.add_argument("--cache", action="store_true", default=None, help="use and warm the disk cache")

    inspect = command("inspect", "show the kind and the targets of a linker input or a bundle")
    inspect.add_argument("file", metavar="FILE")

    cache = command("cache", "show where the disk cache is and how full, list its entries, or empty it")
    cache.add_argument("action", nargs="?", choices=["info", "list", "clear"], default="info")

    prebuild = command("prebuild", "build matmul's kernels for Hopper into the disk cache, with no GPU", table=False)
    prebuild.add_argument("dtypes", nargs="+", metavar="DTYPE", help="of the operands, such as bfloat16 or float32")
    prebuild.add_argument("--layout", action="append", help="nn, nt, tn or tt; by default nn and nt (repeatable)")
    prebuild.add_argument("--out-dtype", metavar="DTYPE", help="of the result")
    prebuild.add_argument("--precision", help="tf32 or float64")
    prebuild.add_argument("--workers", type=int, metavar="COUNT", help="processes; by default one for each CPU")

    run = command("run", "run an unchanged program under install()", table=False)
    run.add_argument("-t", "--target", help="force this target, as NUMBA_CUDA_FORCE_CC does")
    run.add_argument("--simulate", metavar="TARGET", help="run its kernels on a simulated GPU, such as sm_90a")
    run.add_argument("--seed", type=int, default=0, help="with --simulate, the order of asynchronous work")
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the program's own arguments")
    return parser
