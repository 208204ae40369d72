"""The reference is current, and everything public has an example that pytest runs."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest

API = runpy.run_path(str(Path(__file__).parents[1] / "docs/api.py"))
PUBLIC = API["public"]()


def test_the_reference_is_current():
    is_current = API["PAGE"].read_text("utf8") == API["page"]()
    assert is_current, "Run `python docs/api.py`."


@pytest.mark.parametrize("name", PUBLIC)
def test_it_has_an_example_that_runs_as_a_test(name, pytestconfig):
    thing = PUBLIC[name]
    assert "Examples\n--------\n" in inspect.cleandoc(thing.__doc__)
    assert pytestconfig.getoption("doctestmodules")
    assert "big_trcm" in pytestconfig.getini("testpaths")
    collected = doctest.DocTestFinder().find(inspect.getmodule(thing))
    (test,) = (each for each in collected if each.name == f"{thing.__module__}.{thing.__name__}")
    assert any(example.want and not example.options.get(doctest.SKIP) for example in test.examples)


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_its_parameters_are_those_that_it_documents(name):
    """A function without the section refers to another's."""
    text = inspect.cleandoc(PUBLIC[name].__doc__)
    if section := re.search(r"Parameters\n-+\n(.*?)(\n\n\w+\n-|\Z)", text, re.S):
        heads = re.findall(r"^(\S.*?)(?: : .*)?$", section[1], re.M)
        documented = {each.strip("* ") for head in heads for each in head.split(",")}
        assert documented == set(inspect.signature(PUBLIC[name]).parameters)
    else:
        assert re.search(r"(parameters|arguments)\s+are\s+those\s+of\s+`\w+`", text)
