"""Build api.md, beside this file, from the docstrings. A test fails if that is out of date."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import big_trcm
import big_trcm.plot
import big_trcm.sklearn
from big_trcm.data.results import Result

PAGE = Path(__file__).with_name("api.md")
OPENING = """# API reference

Built from the docstrings by `python docs/api.py`. The examples run as tests. They take `np`, `pd`
and the name that they show as imported.

| name | what |
| --- | --- |
"""
LISTS = ("Parameters", "Attributes", "Returns", "Raises")


def public() -> dict[str, Any]:
    """Every public function and class, by its name below `big_trcm`."""
    return {
        f"{module.__name__}.{name}".removeprefix("big_trcm."): getattr(module, name)
        for module in (big_trcm, big_trcm.plot, big_trcm.sklearn)
        for name in sorted(module.__all__, key=str.lower)
        if callable(getattr(module, name))
    }


def members(cls: type) -> Iterator[tuple[str, Any, bool]]:
    """The documented methods and properties of a class's own, and whether each is called."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "fget", getattr(member, "func", member))
        ours = inspect.isfunction(function) and function.__module__.startswith("big_trcm")
        shared = function is getattr(Result, name, None)
        if ours and function.__doc__ and name[0] != "_" and not shared:
            yield name, function, inspect.isfunction(member)


def is_called(name: str, thing: Any) -> bool:
    """Users make operators and estimators, but results and errors are made for them."""
    is_operator = dataclasses.is_dataclass(thing) and ".linalg." in thing.__module__
    return inspect.isfunction(thing) or is_operator or name.startswith("sklearn.")


def heading(level: int, name: str, thing: Any, called: bool) -> str:
    text = f"{'#' * level} {name}\n\n"
    if called:
        given = inspect.signature(thing).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
        call = f"{name.rpartition('.')[2]}{inspect.Signature(bare)}"
        text += f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```\n\n"
    return text


def markdown(docstring: str) -> str:
    summary, *rest = re.split(r"^(\w[\w ]+)\n-{3,}\n", inspect.cleandoc(docstring), flags=re.M)
    parts = [prose(summary)]
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{body.strip()}\n```")
        elif title in LISTS:
            entries = re.findall(r"^(\S.*)((?:\n+ .*)*)", body, flags=re.M)
            parts += [f"**{title}**", "\n".join(entry(*each) for each in entries)]
        else:
            parts += [f"**{title}**", prose(body)]
    return "\n\n".join(parts) + "\n\n"


def entry(head: str, body: str) -> str:
    names, _, kind = prose(head).partition(" : ")
    kind = kind.replace("*", r"\*")
    text = f"- `{names}` ({kind})" if kind else f"- {names}" if "`" in names else f"- `{names}`"
    return f"{text}: {prose(' '.join(body.split()))}" if body else text


def prose(text: str) -> str:
    return text.strip().replace("``", "`").replace("`~", "`")


def page() -> str:
    things = public()
    text = OPENING
    order = sorted(things, key=lambda name: ("." in name, inspect.isclass(things[name])))
    anchors: list[str] = []
    for name in order:
        # As GitHub makes them: `svd` and `SVD` differ by a number.
        anchors.append(anchor := name.lower().replace(".", ""))
        anchor += "-1" * (anchors.count(anchor) - 1)
        summary = " ".join(inspect.cleandoc(things[name].__doc__).split("\n\n")[0].split())
        text += f"| [`{name}`](#{anchor}) | {prose(summary).replace('|', '&#124;')} |\n"
    text += "\n## Every result\n\n"
    for method in (Result.plot, Result.save):
        text += heading(3, f"result.{method.__name__}", method, True) + markdown(method.__doc__)
    for name in order:
        thing = things[name]
        text += heading(2, name, thing, is_called(name, thing)) + markdown(thing.__doc__)
        for attribute, member, called in members(thing) if inspect.isclass(thing) else ():
            text += heading(3, f"{name}.{attribute}", member, called)
            text += markdown(member.__doc__)
    return text.rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf8")
