"""What can be seen of a user's device function without compiling it. Where nothing can, the answer is the safe one."""

import ast
import dis
import functools
import inspect
import textwrap
from typing import Any


@functools.lru_cache(maxsize=256)
def may_read_argument(function: Any, position: int) -> bool:
    code = function.py_func.__code__
    if position >= code.co_argcount:
        return True
    name = code.co_varnames[position]
    # From Python 3.13 on, one instruction may name two variables.
    named = (each.argval if isinstance(each.argval, tuple) else (each.argval,) for each in dis.get_instructions(code))
    return any(name in names for names in named)


@functools.lru_cache(maxsize=256)
def only_adds_to_its_first_argument(function: Any) -> bool:
    """Whether each result is that argument plus terms that do not depend on it."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function.py_func))).body[0]
    except (OSError, SyntaxError):  # it was typed at a prompt, or is a lambda amid other code
        return False
    if not isinstance(definition, ast.FunctionDef) or definition.name != function.py_func.__code__.co_name:
        return False
    name, nodes = function.py_func.__code__.co_varnames[0], list(ast.walk(definition))

    def is_it(node: Any) -> bool:
        return isinstance(node, ast.Name) and node.id == name

    def terms(node: Any) -> int:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            return terms(node.left) + terms(node.right) * isinstance(node.op, ast.Add)
        return is_it(node)

    returned = [terms(node.value) for node in nodes if isinstance(node, ast.Return)]
    added = sum(isinstance(n, ast.AugAssign) and isinstance(n.op, ast.Add | ast.Sub) and is_it(n.target) for n in nodes)
    return set(returned) == {1} and sum(map(is_it, nodes)) == len(returned) + added
