"""`numba-archtarget prebuild`."""

import argparse

from .._cache.store import Cache
from ..kernels import prebuild_matmul


def main(arguments: argparse.Namespace) -> int:
    layouts = {"layouts": arguments.layout} if arguments.layout else {}
    options = {name: getattr(arguments, name) for name in ("out_dtype", "precision", "workers")}
    count = prebuild_matmul(arguments.dtypes, **layouts, **options)
    print(f"{count} kernels are in {Cache.from_environment().folder}")
    return 0
