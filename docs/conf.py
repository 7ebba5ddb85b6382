"""The site: the README, every page in this folder, and a reference from the docstrings."""

import re
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE), str(HERE.parent)]

import api  # noqa: E402

import jaxbayes  # noqa: E402

project, release = "jaxbayes", jaxbayes.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 4
smartquotes = False  # which would turn the -- of a flag into a dash
default_role = "py:obj"
add_module_names = False
toc_object_entries_show_parents = "hide"
python_use_unqualified_type_names = True
maximum_signature_line_length = 100
napoleon_use_param = napoleon_use_keyword = False


def setup(app):
    shutil.rmtree(HERE / "api", ignore_errors=True)
    (HERE / "api").mkdir()
    pages = {module: api.module_page(module) for module in api.MODULES} | {"results": api.results_page()}
    for name, text in pages.items():
        (HERE / "api" / f"{name}.rst").write_text(text + "\n", encoding="utf-8")
    app.connect("source-read", _adapt_page)
    app.connect("autodoc-process-docstring", _escape_formulas, priority=0)
    app.connect("autodoc-process-signature", _hide_constructors_of_results)


def _adapt_page(app, name, source):
    """The README opens the site, and a page from outside this folder is linked as a file."""
    if name == "index":
        readme = (HERE.parent / "README.md").read_text(encoding="utf-8")
        readme = re.sub(r"\]\((?!#|\w+:)", "](../", readme).replace("](../docs/", "](")
        source[0] = f"{readme}\n{source[0]}"
    source[0] = re.sub(r"\]\((\.\./[^)#]*\.md)", r"](path:\1", source[0])


def _escape_formulas(app, what, name, item, options, lines):
    """Outside code, the | and * of a formula would be markup."""
    prose = next((i for i, line in enumerate(lines) if line == "Example:"), len(lines))
    if what in ("attribute", "property") and lines:  # Napoleon would take what precedes a colon for a type
        lines[:0] = "..", ""
    lines[:prose] = [
        re.sub(r"(`[^`]*`)|([|*])", lambda x: x[1] or f"\\{x[2]}", line) for line in lines[:prose]
    ]


def _hide_constructors_of_results(app, what, name, item, options, signature, returns):
    return ("", "") if signature and api.is_result(item) else None
