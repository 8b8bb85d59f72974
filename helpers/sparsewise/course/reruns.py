"""Tell the reader which cells to rerun when one of a chapter's assertions fails."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionResult

from sparsewise.course.names import names_in


def explain_failed_assertions() -> None:
    """From now on, add `advice` to each failed assertion whose message starts with the word Expected."""
    if shell := get_ipython():
        shell.events.register("post_run_cell", _after_cell)  # IPython ignores a second registration


def _after_cell(result: ExecutionResult | None) -> None:
    shell, error = get_ipython(), result and result.error_in_exec
    if shell and isinstance(error, AssertionError) and str(error).startswith("Expected"):
        print(advice(shell.user_ns["In"]), file=sys.stderr)


def advice(history: Sequence[str]) -> str:
    """What to do about the last cell of `history`, in which a cell's place is the number in its prompt."""
    cells = {}
    for number, source in enumerate(history):
        with suppress(SyntaxError):  # a mistyped cell set nothing
            cells[number] = names_in(source)
    last_set_by = {name: number for number, names in cells.items() for name in names.sets}
    failed = len(history) - 1
    needed, waiting = {failed}, [failed] if failed in cells else []
    while waiting:
        sources = {last_set_by[name] for name in cells[waiting.pop()].needs if name in last_set_by}
        waiting += sources - needed
        needed |= sources
    numbers = ", ".join(f"[{number}]" for number in sorted(needed - {failed}))
    rerun = f"rerun the cells numbered {numbers} from top to bottom, then this one" if numbers else "rerun it"
    return (
        "This cell checks a claim of the chapter, and the claim did not hold. If you changed something on "
        f"purpose, that may be your finding. Otherwise undo your edits and {rerun}."
    )
