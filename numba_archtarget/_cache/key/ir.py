"""The IR key: a digest of what NVVM and the linker are given. It is right whatever made that."""

import re
from collections.abc import Callable, Iterator

from ...codegen import Generated
from . import links
from .request import digest_of, request_digest

# llvmlite puts every name but a label's in quotes, and escapes the quotes inside strings.
_TOKEN = re.compile(r'[%@]?"[^"]*"|^[^\s"]+:$', re.MULTILINE)
_COMMENT = re.compile(r"^ *;.*\n", re.MULTILINE)
_TYPE = re.compile(r'^(%"[^"]*") = type (.*)\n', re.MULTILINE)
_DEFINITION = re.compile(r'^(?:define ([^@\n]*))?@"([^"]*)"(?: = (\w+))?', re.MULTILINE)
# Numba numbers each shared array, and each function that it compiles, whose symbols get that as an ABI tag.
_NUMBERED = re.compile(r"_cudapy_smem_\d+$|_Z.*B\d+v\d+")
_OWN_SYMBOL = "archtarget_"
_ADDRESS_IN_DEBUG_INFO = re.compile(r'(?<=identifier: )"\d+"|(?<=name: )"discriminator-\d+"')


def ir_digest(function: Callable, generated: Generated) -> str:
    """The same for two kernels only if they link to the same code."""
    options = generated.options
    inputs = list(map(links.identify, generated.links))
    files = [link.files for link in inputs if link.has_lines or options.debug or options.lineinfo]
    return digest_of(
        request_digest(generated.target, options),
        function.__qualname__,
        generated.form_to_link,
        generated.profile,
        [link.digest for link in inputs],
        files,
        # The link passes some numbers to C by their types, which the IR does not tell apart.
        sorted({(call.symbol, str(call.signature)) for call in generated.lowered.external_calls()}),
        *normalised(generated.texts, generated.entry),
    )


def normalised(texts: list[str], entry: str | None) -> Iterator[str]:
    """The modules with numbers for the names that nothing outside them uses, in the order in which they are called.

    Those names hold counters and addresses, so they depend on what the process has compiled before.
    """
    homes: dict[str, list[int]] = {}
    for index, text in enumerate(texts):
        for name in _private_symbols(text, entry):
            homes.setdefault(name, []).append(index)
    numbers: dict[str, int] = {}
    order = [0]

    def rename(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] not in '@"':
            local = token[2:-1] if token[0] == "%" else token[:-1]
            return f"%{locals_.setdefault(local, len(locals_))}"
        name = token.lstrip("@")[1:-1]
        if name not in homes or (token[0] == '"' and not match.string.endswith("linkageName: ", 0, match.start())):
            return token
        if name not in numbers:
            numbers[name] = len(numbers)
            order.extend(home for home in homes[name] if home not in order)
        return f"@{numbers[name]}"

    for position in range(len(texts)):
        if position == len(order):  # nothing calls the rest by a private name
            order.append(min(set(range(len(texts))) - set(order)))
        locals_: dict[str, int] = {}
        text = _without_unused_types(_COMMENT.sub("", texts[order[position]]))
        yield _TOKEN.sub(rename, _ADDRESS_IN_DEBUG_INFO.sub('""', text))
    # Where several modules define a symbol, the first one's counts.
    yield str(sorted([order.index(home) for home in each] for each in homes.values() if len(each) > 1))


def _private_symbols(text: str, entry: str | None) -> Iterator[str]:
    for before, name, linkage in _DEFINITION.findall(text):
        is_local = {"internal", "private"} & {linkage, *before.split()}
        if is_local or name == entry or name.startswith(_OWN_SYMBOL) or _NUMBERED.match(name):
            yield name


def _without_unused_types(text: str) -> str:
    """llvmlite prints every named type of the process in every module."""
    bodies = dict(_TYPE.findall(text))
    text = _TYPE.sub("", text)
    while used := sorted(name for name in bodies if name in text):
        text += "".join(f"{name} = type {bodies.pop(name)}\n" for name in used)
    return text
