"""Write docs/api.md from sercore's docstrings. griffe parses the source without importing it.

The reference lists the exports of `sercore` and `sercore.widgets`, the names that the manual and
notebook 09 use, and `ADDITIONAL_NAMES`.
"""

import ast
import json
import re
import textwrap
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
REFERENCE_PATH = ROOT / "docs" / "api.md"
MAX_SIGNATURE_WIDTH = 88

SECTIONS = {
    "Train a model and label audio": ("inference",),
    "Load and split a corpus": ("corpora",),
    "Read audio and extract features": ("audio", "encoders"),
    "Cross-validate a system": ("evaluation", "config", "methods.experiment", "methods.registry"),
    "Score predictions": ("metrics", "subgroups", "bootstrap", "tables", "results"),
    "Add a system or a network": ("methods", "models", "training", "losses"),
    "Measure agreement and ambiguity": ("agreement", "methods.psychometrics"),
    "Plot and explore results": ("plots", "widgets"),
    "Errors and utilities": ("errors", "utils"),
}
"""The modules of each section, in order. An object belongs to its longest matching module path."""

ADDITIONAL_NAMES = {
    "bootstrap": ("Estimate",),
    "config": ("Settings", "resolve_settings"),
    "corpora.splits": ("Fold", "make_speaker_folds"),
    "evaluation": ("CrossValidationResult", "cross_validate", "evaluate"),
    "methods.experiment": ("Experiment",),
    "methods.network_system": ("NetworkSystem", "Task"),
    "methods.probe_system": ("ProbeSystem",),
    "methods.registry": ("SYSTEMS", "SystemSpec"),
    "methods.system": ("System",),
    "metrics": (
        "compute_calibration_error", "compute_confusion_matrix", "compute_paired_difference",
        "compute_recalls", "compute_score_table", "compute_scores", "compute_unweighted_accuracy",
        "estimate_metric",
    ),
    "models.base": ("Classifier",),
    "results.writer": ("ResultWriter",),
    "tables": ("read_stored",),
    "training": (
        "Dataset", "FitResult", "Outputs", "TrainingConfig", "compute_outputs", "fit_network",
    ),
}  # fmt: skip
"""Public names by module, which are listed even if no example uses them."""

INTRODUCTION = """\
<!-- Generated from the docstrings by scripts/write_api_reference.py. Do not edit. -->

# Python API reference

[Commands and API](commands.md#python) has a first example. `clips` is a \
[clip table](corpora.md#the-clip-table), and `predictions` is a \
[predictions table](commands.md#the-run-directory-format-1)."""


def load_package() -> griffe.Module:
    package = griffe.load(
        "sercore", search_paths=[ROOT], docstring_parser="numpy", allow_inspection=False,
        docstring_options={"warnings": False}, try_relative_path=False,
    )  # fmt: skip
    assert isinstance(package, griffe.Module)
    return package


def read_examples() -> Iterator[str]:
    """Yield each page's Python blocks and inline `sercore.` paths, and notebook 09's code."""
    for page in [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {REFERENCE_PATH})]:
        text = page.read_text(encoding="utf-8")
        blocks = re.findall(r"(?ms)^ *```python\n(.*?)^ *```", text)
        inline_paths = re.findall(r"`(sercore(?:\.\w+)+)", text)
        yield "\n".join([*map(textwrap.dedent, blocks), *inline_paths])
    for notebook in ROOT.glob("notebooks/09_*.ipynb"):
        cells = json.loads(notebook.read_bytes())["cells"]
        yield "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def find_used_paths(source: str) -> Iterator[str]:
    """Yield the dotted path of each sercore import in `source`, and of each attribute of one."""
    nodes, imports = list(ast.walk(ast.parse(source))), {"sercore": "sercore"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and str(node.module).split(".")[0] == "sercore":
            imports |= {
                alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names
            }
    yield from imports.values()
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", path := ast.unparse(node)):
            name, _, attributes = path.partition(".")
            if name in imports:
                yield f"{imports[name]}.{attributes}"


def collect_public_objects(package: griffe.Module) -> dict[str, griffe.Object]:
    """Return the module-level objects of the reference, each by its shortest import path."""
    paths = {
        *(f"sercore.{name}" for name in package.exports or ()),
        *(f"sercore.widgets.{name}" for name in package["widgets"].exports),
        *(f"sercore.{key}.{name}" for key, names in ADDITIONAL_NAMES.items() for name in names),
        *chain.from_iterable(map(find_used_paths, read_examples())),
    }
    objects: dict[str, tuple[str, griffe.Object]] = {}
    for path in sorted(paths, key=lambda path: (path.count("."), path)):
        member, names = package, path.split(".")[1:]
        while names and member.is_module and not names[0].startswith("_"):
            member = member[names.pop(0)]
        if not member.is_module:
            target = member.final_target if isinstance(member, griffe.Alias) else member
            objects.setdefault(target.path, (member.path, target))
    return dict(objects.values())


def list_functions(member: griffe.Object) -> list[griffe.Function]:
    """Return a function itself, or a class's constructor and its documented public methods."""
    if isinstance(member, griffe.Function):
        return [member]
    methods = [
        method
        for name, method in member.members.items()
        if isinstance(method, griffe.Function) and method.docstring and not name.startswith("_")
    ]
    constructor = member.all_members.get("__init__")
    if isinstance(constructor, griffe.Alias):
        constructor = constructor.final_target
    return [constructor, *methods] if isinstance(constructor, griffe.Function) else methods


def resolve_name(name: griffe.ExprName, package: griffe.Module) -> griffe.Object | None:
    """Return the definition of `name`, or None if it is not in `package`."""
    try:
        member = package.modules_collection[name.canonical_path]
        return member.final_target if member.is_alias else member
    except (KeyError, griffe.AliasResolutionError):
        return None


def format_default(default: str | griffe.Expr, package: griffe.Module) -> str:
    """Return the source of `default`, with a named constant replaced by its literal value."""
    definition = resolve_name(default, package) if isinstance(default, griffe.ExprName) else None
    if isinstance(definition, griffe.Attribute) and isinstance(definition.value, str):
        return definition.value
    return str(default)


def format_signature(name: str, function: griffe.Function) -> str:
    kinds, parameters, has_asterisk = griffe.ParameterKind, [], False
    prefixes = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is kinds.keyword_only and not has_asterisk:
            parameters.append("*")
        has_asterisk |= parameter.kind in (kinds.keyword_only, kinds.var_positional)
        text = f"{prefixes.get(parameter.kind or kinds.keyword_only, '')}{parameter.name}"
        text += f": {parameter.annotation}" if parameter.annotation else ""
        if parameter.default is not None and parameter.kind not in prefixes:
            text += f" = {format_default(parameter.default, function.package)}"
        parameters.append(text)
    returns = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    if len(line := f"{name}({', '.join(parameters)}){returns}") <= MAX_SIGNATURE_WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {text}," for text in parameters), f"){returns}"])


def format_code(source: str, language: str = "python") -> str:
    return f"```{language}\n{source}\n```"


def format_list(title: str, descriptions: list[tuple[str, str]]) -> str:
    """Return a titled list of `(name, description)`, in which equal descriptions share an item."""
    names: dict[str, list[str]] = {}
    for name, description in descriptions:
        group = names.setdefault(" ".join(description.split()), [])
        group += [f"`{part}`" for part in name.split(", ")]
    items = [f"- {', '.join(group)}: {description}" for description, group in names.items()]
    return "\n".join([f"{title}:\n", *items])


def format_docstring(member: griffe.Object) -> Iterator[str]:
    """Yield the Markdown blocks of `member`'s docstring and of its attributes' docstrings."""
    attributes, examples = [], []
    for section in member.docstring.parsed if member.docstring else ():
        match section:
            case griffe.DocstringSectionText():
                yield section.value
            case griffe.DocstringSectionAdmonition():
                yield f"{section.title}: {section.value.description}"
            case griffe.DocstringSectionExamples():
                examples += [
                    format_code(text, "pycon") if kind.name == "examples" else text
                    for kind, text in section.value
                ]
            case griffe.DocstringSectionAttributes():
                attributes += [(item.name, item.description) for item in section.value]
            case griffe.DocstringSectionReturns() if not section.value[0].description:
                # A paragraph without a name, of which griffe reads each line as a type.
                yield " ".join(["Returns:", *(str(item.annotation) for item in section.value)])
            case _:
                items = [
                    (getattr(item, "name", "") or str(item.annotation), item.description)
                    for item in section.value
                ]
                yield format_list(section.kind.value.capitalize(), items)
    attributes += [
        (name, attribute.docstring.value)
        for name, attribute in member.attributes.items()
        if attribute.docstring and not attribute.is_alias and not name.startswith("_")
    ]
    if attributes:
        yield format_list("Attributes", attributes)
    yield from examples


def format_entry(import_path: str, member: griffe.Object) -> Iterator[str]:
    """Yield the Markdown blocks of a function, a constant, or a class with its methods."""
    module, _, name = import_path.rpartition(".")
    source_path = Path(str(member.filepath)).relative_to(ROOT).as_posix()
    bases = [f"`{base}`" for base in getattr(member, "bases", ()) if str(base) != "ABC"]
    yield f"### {name}"
    yield f"`from {module} import {name}` ([source](../{source_path}))" + (
        f". Subclass of {', '.join(bases)}." if bases else ""
    )
    functions = list_functions(member)
    if functions and functions[0].name in (member.name, "__init__"):
        yield format_code(format_signature(name, functions.pop(0)))
    if isinstance(member, griffe.Attribute) and not member.docstring:
        yield format_code(f"{name} = {member.value}")
    yield from format_docstring(member)
    for method in functions:
        yield f"#### {name}.{method.name}"
        decorators = sorted(method.labels & {"abstractmethod", "classmethod", "staticmethod"})
        lines = [*(f"@{label}" for label in decorators), format_signature(method.name, method)]
        yield format_code("\n".join(lines))
        yield from format_docstring(method)


def find_type_aliases(
    expression: str | griffe.Expr | None, package: griffe.Module
) -> Iterator[griffe.TypeAlias]:
    """Yield the type aliases in `expression`, and recursively those in their values."""
    for name in expression.iterate(flat=True) if isinstance(expression, griffe.Expr) else ():
        definition = resolve_name(name, package) if isinstance(name, griffe.ExprName) else None
        if isinstance(definition, griffe.TypeAlias):
            yield definition
            yield from find_type_aliases(definition.value, package)


def format_type_aliases(functions: list[griffe.Function]) -> str:
    """Return a list of the type aliases in the signatures of `functions`."""
    items = {
        f"- `{alias.name} = {alias.value}`"
        + (f": {' '.join(alias.docstring.value.split())}" if alias.docstring else "")
        for function in functions
        for annotation in [function.returns, *(item.annotation for item in function.parameters)]
        for alias in find_type_aliases(annotation, function.package)
    }
    return "\n".join(sorted(items))


def find_section(member: griffe.Object) -> tuple[str, int]:
    """Return the title of `member`'s section, and the index of its module in that section."""
    matches = [
        (len(module), title, index)
        for title, modules in SECTIONS.items()
        for index, module in enumerate(modules)
        if member.path.startswith(f"sercore.{module}.")
    ]
    if not matches:
        raise LookupError(f"SECTIONS has no module that contains {member.path}.")
    return max(matches)[1:]


def render_reference(objects: dict[str, griffe.Object]) -> str:
    """Return the Markdown of `objects`, the result of `collect_public_objects`."""
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    positions = {path: find_section(member) for path, member in objects.items()}
    # The exports of `sercore` come first in their section.
    for path in sorted(objects, key=lambda path: (path.count(".") > 1, positions[path], path)):
        sections[positions[path][0]].append(path)
    rows, blocks = ["| Task | Names |", "|---|---|"], []
    for title, paths in sections.items():
        names = [objects[path].name for path in paths]
        rows.append(f"| {title} | {', '.join(f'[{name}](#{name.lower()})' for name in names)} |")
        blocks.append(f"## {title}")
        blocks += chain.from_iterable(format_entry(path, objects[path]) for path in paths)
    functions = [function for member in objects.values() for function in list_functions(member)]
    blocks += ["## Type aliases", format_type_aliases(functions)]
    return "\n\n".join([INTRODUCTION, "\n".join(rows), *blocks]) + "\n"


if __name__ == "__main__":
    reference = render_reference(collect_public_objects(load_package()))
    REFERENCE_PATH.write_text(reference, encoding="utf-8", newline="\n")
