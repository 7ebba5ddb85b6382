"""Every public name has its arguments described, and an example. pytest runs the examples as doctests."""

import builtins
import doctest
import importlib
import inspect
import re
import symtable
from pathlib import Path

import api
import pytest

ITEMS = {f"{module}.{name}": x for module in api.MODULES for name, x in api.exported(module).items()}
DEFINED = {name: x for name, x in ITEMS.items() if inspect.isroutine(x) or inspect.isclass(x)}
IMPORTS = re.search(
    r"```python\n(.*?)```", (Path(api.__file__).parent / "reference.md").read_text("utf-8"), re.S
)[1]


def described(docstring):
    """The names that head an entry of a section such as `Args`."""
    sections = re.findall(r"^(?:Args|Keyword Args|Attributes):\n((?: .*\n?)+)", docstring, re.M)
    heads = re.findall(r"^    (\w+(?:, \w+)*): \S", "\n".join(sections), re.M)
    return {name for head in heads for name in head.split(", ")}


def example(docstring):
    """Its code, which must have an output to check and need no more than the reference's imports."""
    steps = doctest.DocTestParser().get_examples(docstring)
    assert any(step.want for step in steps), "there is no example with an output"
    assert not any(step.options.get(doctest.SKIP) for step in steps)
    code = "".join(step.source for step in steps)
    names = symtable.symtable(IMPORTS + code, "example", "exec").get_symbols()
    assert {x.get_name() for x in names if not x.is_assigned() and not x.is_imported()} <= set(dir(builtins))
    return code


@pytest.mark.parametrize("name", DEFINED)
def test_a_public_name_has_its_arguments_and_an_example(name):
    item = DEFINED[name]
    docstring = inspect.cleandoc(item.__doc__ or "")
    example(docstring)
    if not api.is_result(item):
        assert set(inspect.signature(item).parameters) <= described(docstring)
    # pytest looks for examples only in what a module itself defines.
    found = doctest.DocTestFinder().find(importlib.import_module(item.__module__))
    assert f"{item.__module__}.{item.__name__}" in {test.name for test in found if test.examples}


@pytest.mark.parametrize("name", sorted(ITEMS.keys() - DEFINED.keys()))
def test_a_constant_is_described_and_used_by_its_module(name):
    module, _, constant = name.rpartition(".")
    docstring = inspect.getdoc(importlib.import_module(module))
    assert constant in described(docstring)
    assert re.search(rf"\.{constant}\b", example(docstring))


@pytest.mark.parametrize("name", [name for name, x in DEFINED.items() if inspect.isclass(x)])
def test_public_methods_and_properties_are_described(name):
    kind = DEFINED[name]
    for member in set(api.members(kind)) - described(inspect.getdoc(kind)):
        if inspect.isroutine(found := getattr(kind, member, None)) or isinstance(found, property):
            assert inspect.getdoc(found), member


def test_the_class_that_a_function_returns_is_in_the_reference():
    known = {name.rpartition(".")[2] for name in DEFINED} | {x.partition(":")[2] for x in api.RETURNED}
    for name, item in DEFINED.items():
        if inspect.isroutine(item):
            returned = inspect.signature(item).return_annotation
            if inspect.isclass(returned) and returned.__module__.startswith("jaxbayes."):
                assert returned.__name__ in known, name


@pytest.mark.parametrize("name", api.MODULES)
def test_a_module_shows_only_its_public_names(name):
    module = importlib.import_module(name)
    assert dir(module) == sorted(module.__all__)
    assert {x.__name__ for x in map(module.__getattribute__, dir(module)) if inspect.ismodule(x)} <= set(
        api.MODULES
    )
