"""Source that runs on the ranks."""

import ast
import inspect
import linecache
from types import CodeType
from typing import Any, NamedTuple

from covey import _outcome


class Cell(NamedTuple):
    name: str  # as tracebacks give it
    source: str

    def _after(self, node: ast.stmt) -> bytes:
        return self.source.encode().splitlines()[(node.end_lineno or 1) - 1][node.end_col_offset :]

    def compile(self) -> tuple[CodeType, CodeType | None]:
        """Its statements, and its last expression if it ends in one with no semicolon."""
        tree = ast.parse(self.source, self.name)
        last = tree.body[-1] if tree.body else None
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        if not isinstance(last, ast.Expr) or self._after(last).lstrip().startswith(b";"):
            return compile(tree, self.name, "exec", flags, dont_inherit=True), None
        tree.body.pop()
        expression = compile(ast.Expression(last.value), self.name, "eval", flags, dont_inherit=True)
        return compile(tree, self.name, "exec", flags, dont_inherit=True), expression

    def run(self, variables: dict[str, Any]) -> Any:
        lines = [f"{line}\n" for line in self.source.split("\n")]
        linecache.cache[self.name] = len(self.source), None, lines, self.name
        codes = list(filter(None, self.compile()))
        if any(code.co_flags & inspect.CO_COROUTINE for code in codes):
            return _outcome.result_of(_run_in_loop, codes, variables)
        value = None
        for code in codes:
            value = eval(code, variables)
        return value


async def _run_in_loop(codes: list[CodeType], variables: dict[str, Any]) -> Any:
    value = None
    for code in codes:
        value = await eval(code, variables) if code.co_flags & inspect.CO_COROUTINE else eval(code, variables)
    return value
