"""Rewrites the signatures and tables of operations.md from the functions' docstrings.

Each goes between a line `<!-- NAME -->` and the next `<!-- end -->`, where `jk.NAME` is a function.
"""

import inspect
import re
import textwrap
from pathlib import Path

import jax_kernels as jk

PAGE = Path(__file__).with_name("operations.md")


def sections(function: object) -> tuple[str, dict[str, str], str]:
    """A docstring's description, the text for each argument, and the text for the result."""
    found = re.match(r"(.*)\n\nArgs:\n(.*)\n\nReturns:\n(.*?)\n\n>>>", inspect.getdoc(function) or "", re.S)
    assert found, f"the docstring of {function} needs Args, Returns and an example"
    arguments = {
        name: " ".join(text.split()) for name, text in re.findall(r"^  (\w+): (.*(?:\n    .*)*)", found[2], re.M)
    }
    return found[1], arguments, " ".join(found[3].split())


def _entry(name: str) -> str:
    signature = inspect.signature(function := getattr(jk, name))
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in signature.parameters.values()])
    description, arguments, result = sections(function)
    call = textwrap.fill(f"jk.{name}{bare}".replace("'", '"'), 110, subsequent_indent="    ")
    rows = [f"| `{argument}` | {text} |" for argument, text in arguments.items() if argument != "implementation"]
    table = "\n".join(["| Argument | Shape, dtype and meaning |", "| --- | --- |", *rows, f"| Returns | {result} |"])
    return f"```text\n{call}\n```\n\n{description}\n\n{table}\n"


def page() -> str:
    pattern = r"<!-- (\w+) -->\n.*?<!-- end -->"
    return re.sub(
        pattern, lambda found: f"<!-- {found[1]} -->\n{_entry(found[1])}<!-- end -->", PAGE.read_text(), flags=re.S
    )


if __name__ == "__main__":
    PAGE.write_text(page())
