"""The steps of `linker.link`."""
