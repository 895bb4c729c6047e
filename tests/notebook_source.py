"""Access to the functions that a notebook defines, without executing its experiments."""

import ast

from sercore.cli.execution import read_notebook
from sercore.cli.notebooks import find_notebook


def parse_code_cells(path):
    return [
        ast.parse(cell.source) for cell in read_notebook(path).cells if cell.cell_type == "code"
    ]


def load_definitions(number):
    """Return a notebook's imports, and its functions that need no global to be defined."""
    namespace = {}
    for cell in parse_code_cells(find_notebook(number)):
        for node in cell.body:
            is_function = isinstance(node, ast.FunctionDef)
            has_defaults = is_function and any([*node.args.defaults, *node.args.kw_defaults])
            if isinstance(node, ast.Import | ast.ImportFrom) or (is_function and not has_defaults):
                exec(compile(ast.Module([node], []), number, "exec"), namespace)
    return namespace
