"""A CUDA C source with its own options, and the headers that it reaches."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from .binaries.binary import clean_text, decode, read_file
from .errors import CompileError

HEADER_SUFFIXES = (".h", ".cuh", ".hpp", ".hh", ".hxx", ".inc", ".inl")
SOURCE_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx", *HEADER_SUFFIXES)

_DIRECTIVE = re.compile(r"(?:#[ \t]*+include(?:_next)?|__has_include[ \t]*+\()[ \t]*+([^\n]{1,4096})")
_FILE_NAME = re.compile(r'"([^"\n]{1,4096})"|<([^<>\n]{1,4096})>')
_PATH_OPTION = re.compile(r"(?:(-I|--include-path)|-include|--pre-include)[= ]?(.*)", re.DOTALL)


@dataclass(frozen=True)
class Source:
    """CUDA C++ text. `#include "..."` looks in `folder`, then in `include_paths`.

    `options` are NVRTC's. `defines` is a mapping, or holds "NAME" and "NAME=VALUE".
    """

    text: str = field(repr=False)
    name: str = "source.cu"
    options: tuple[str, ...] = ()
    include_paths: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()
    folder: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | bytes):
            raise CompileError(f"{self.name} must be given as str or bytes, not {type(self.text).__name__}.")
        for attribute, value in {
            "text": clean_text(self.text, self.name),
            "name": os.fspath(self.name),
            "options": as_options(self.options),
            "include_paths": as_folders(self.include_paths),
            "defines": _as_defines(self.defines),
            "folder": None if self.folder is None else as_folders(self.folder)[0],
        }.items():
            object.__setattr__(self, attribute, value)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """A file's text, with its folder searched for headers."""
        name = os.fspath(path)
        return cls(clean_text(read_file(path, CompileError), name), name, folder=str(Path(path).parent), **settings)

    @property
    def path(self) -> Path:
        """Where the compiler takes the source to be."""
        return Path(self.name) if self.folder is None else Path(self.folder, Path(self.name).name)


def as_options(options: str | Iterable[str]) -> tuple[str, ...]:
    """Compiler options, from a list or from one string as typed in a shell."""
    try:
        return tuple(map(str.strip, shlex.split(options) if isinstance(options, str) else options))
    except (TypeError, ValueError) as cause:
        raise CompileError(f"Options must be strings such as '-lineinfo', not {options!r}.") from cause


def as_folders(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    """Absolute paths, so that a later change of the working folder changes nothing."""
    every = [paths] if isinstance(paths, str | os.PathLike) else paths
    return tuple(str(Path(path).expanduser().absolute()) for path in every)


def _as_defines(defines: str | Mapping[str, object] | Iterable[str | tuple[str, object]]) -> tuple[str, ...]:
    items = defines.items() if isinstance(defines, Mapping) else [defines] if isinstance(defines, str) else defines
    return tuple(item if isinstance(item, str) else _define(*item) for item in items)


def _define(name: str, value: object) -> str:
    return name if value is None else f"{name}={int(value) if isinstance(value, bool) else value}"


def user_headers(source: Source, include_paths: Iterable[str | os.PathLike[str]] = ()) -> dict[Path, bytes]:
    """The content of each header outside the toolkit that the source may include, in a stable order.

    Conditions are not evaluated, so the answer errs on the side of too many.
    """
    folders = [*map(Path, source.include_paths), *map(Path, as_folders(include_paths))]
    forced = ""
    for index, option in enumerate(source.options):
        if match := _PATH_OPTION.fullmatch(option):
            value = match[2] or "".join(source.options[index + 1 : index + 2])
            if match[1]:
                folders.append(Path(value).absolute())
            else:
                forced += f'#include "{value}"\n#include "{Path(value).absolute()}"\n'

    headers: dict[Path, bytes] = {}
    texts = [(source.path.absolute().parent, forced + source.text)]
    settings = "\n".join(source.defines + source.options)
    for folder, text in texts:
        for candidate in _candidates(text, [folder, *folders], [settings, *(text for _, text in texts)]):
            # os.path.isfile also answers False for a name that is too long.
            if os.path.isfile(candidate) and (path := candidate.resolve()) not in headers:  # noqa: PTH113
                headers[path] = read_file(path, CompileError)
                texts.append((candidate.parent, decode(headers[path])))
    return headers


def _candidates(text: str, folders: list[Path], context: list[str]) -> Iterator[Path]:
    for operand in dict.fromkeys(_DIRECTIVE.findall(text.replace("\\\n", ""))):
        if literal := _FILE_NAME.match(operand):
            yield from (folder / (literal[1] or literal[2]) for folder in folders)
            continue
        # A macro names the file: it may be any name written anywhere, or any header of the folders.
        names = dict.fromkeys(re.findall(r"[\w./-]++(?<=\w)", "\n".join(context)))
        for folder in folders:
            yield from (folder / name for name in names if "." in name)
            yield from sorted(path for path in folder.glob("*") if path.suffix.lower() in HEADER_SUFFIXES)
