"""Copy some of twinview's definitions, with all that they refer to, into the source of one standalone module."""

import ast
import copy
import importlib
import inspect
import symtable
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

PACKAGE_NAME = __name__.partition(".")[0]
IMPLICITLY_USED_METHOD_NAMES = ("__init__", "__post_init__", "__call__", "forward")


def bundle_definitions(definitions: Iterable[Callable[..., Any]], docstring: str) -> str:
    """Generate a module that defines these functions and classes without importing twinview.

    Args:
        definitions: Top-level functions and classes, which keep their names. The code that they reach must import
            from twinview only at the top of its module, with `from ... import`. It must not depend on a top-level
            statement that binds no name, such as a bare call, because those are not copied.
        docstring: The docstring of the new module.

    Returns:
        The source code.
    """
    return _Bundle(definitions).format_module(docstring)


def bundle_used_definitions(
    definitions: Sequence[type], docstring: str, omitted_methods: Sequence[Callable[..., Any]] = ()
) -> str:
    """Like `bundle_definitions`, but omit the methods that nothing refers to, and the types that only annotate.

    Args:
        definitions: Top-level classes, all of whose methods are kept. Another class keeps a method if its name occurs
            as an attribute in the result, or if Python or torch calls it implicitly.
        docstring: The docstring of the new module.
        omitted_methods: Methods to omit nevertheless, such as a constructor that a subclass replaces.

    Returns:
        The source code.
    """
    complete_class_names = {definition.__name__ for definition in definitions}
    omitted_names = {method.__qualname__ for method in omitted_methods}
    used_names = set(IMPLICITLY_USED_METHOD_NAMES)

    def is_method_used(class_name: str, name: str) -> bool:
        is_used = class_name in complete_class_names or name in used_names
        return is_used and f"{class_name}.{name}" not in omitted_names

    while True:  # Each pass adds the methods that those of the previous one refer to.
        source = _Bundle(definitions, is_method_used).format_module(docstring)
        attribute_names = {node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
        if attribute_names <= used_names:
            return source
        used_names |= attribute_names


class _Bundle:
    """Top-level statements in dependency order. A name that two modules define is prefixed with the second's name.

    Args:
        definitions: The functions and classes to start from.
        is_method_used: Selects the methods to keep, by class name and method name. If it is set, annotations add no
            definitions either.
    """

    def __init__(
        self, definitions: Iterable[Callable[..., Any]], is_method_used: Callable[[str, str], bool] | None = None
    ) -> None:
        self.is_method_used = is_method_used
        self.imports: set[str] = set()
        self.statements: list[str] = []
        self.names: dict[tuple[str, str], str] = {}  # Maps (module name, original name) to the bundled name.
        self._visited: set[ast.stmt] = set()
        for definition in definitions:
            self.names[definition.__module__, definition.__name__] = definition.__name__
        for module_name, name in list(self.names):
            self.add_definition(module_name, name)

    def format_module(self, docstring: str) -> str:
        """Return the source code."""
        imports = "\n".join(sorted(self.imports))
        statements = "\n\n\n".join(self.statements)
        return f'"""{docstring}"""\n\nfrom __future__ import annotations\n\n{imports}\n\n\n{statements}\n'

    def add_definition(self, module_name: str, name: str) -> str:
        """Add the statements that bind `name` in a module, and return its name in the bundle."""
        statements = _parse_bindings(module_name).get(name)
        if not statements:  # The name is a builtin.
            return name
        binding = statements[0]
        if isinstance(binding, ast.Import | ast.ImportFrom):
            [alias] = binding.names
            if isinstance(binding, ast.ImportFrom) and binding.module and _is_in_package(binding.module):
                return self.add_definition(binding.module, alias.name)
            self.imports.update(map(ast.unparse, statements))
            return name
        if (module_name, name) not in self.names:
            prefix = module_name.rpartition(".")[2]
            self.names[module_name, name] = f"{prefix}_{name}" if name in self.names.values() else name
        for statement in statements:
            if statement not in self._visited:
                self._visited.add(statement)
                self.statements.append(
                    ast.unparse(_Renamer(self, module_name, self._prune(statement)).rename_statement())
                )
        return self.names[module_name, name]

    def _prune(self, statement: ast.stmt) -> ast.stmt:
        """Return a copy without unused methods and types, and with one-line docstrings, if `is_method_used` is set."""
        if self.is_method_used is None:
            return statement
        statement = copy.deepcopy(statement)
        for node in ast.walk(statement):
            if isinstance(node, ast.ClassDef):
                node.body = [
                    member
                    for member in node.body
                    if not isinstance(member, ast.FunctionDef) or self.is_method_used(node.name, member.name)
                ] or [ast.Pass()]
            elif isinstance(node, ast.FunctionDef):
                node.returns = None
            elif isinstance(node, ast.arg):
                node.annotation = None
            elif isinstance(node, ast.AnnAssign) and not ast.unparse(node.annotation).startswith("ClassVar"):
                node.annotation = ast.Constant(ast.unparse(node.annotation))  # A dataclass field needs some annotation.
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                node.body[0] = ast.Expr(ast.Constant(docstring.partition("\n")[0]))
        return statement


class _Renamer(ast.NodeTransformer):
    """Replaces the global names in one statement by their bundled names, and adds their definitions to the bundle."""

    def __init__(self, bundle: _Bundle, module_name: str, statement: ast.stmt) -> None:
        self.bundle = bundle
        self.module = importlib.import_module(module_name)
        self.statement = statement
        self.global_names = _find_global_names(symtable.symtable(ast.unparse(statement), module_name, "exec"))

    def rename_statement(self) -> ast.AST:
        """Return a copy of the statement that uses the bundle's names."""
        renamed: ast.AST = self.visit(copy.deepcopy(self.statement))
        if isinstance(renamed, ast.FunctionDef | ast.ClassDef):
            renamed.name = self.bundle.add_definition(self.module.__name__, renamed.name)
        return renamed

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self.global_names:
            node.id = self.bundle.add_definition(self.module.__name__, node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """Replace `module.name` by a plain name, if the module is one of twinview's."""
        if isinstance(node.value, ast.Name) and node.value.id in self.global_names:
            owner = getattr(self.module, node.value.id, None)
            if isinstance(owner, ModuleType) and _is_in_package(owner.__name__):
                return ast.Name(self.bundle.add_definition(owner.__name__, node.attr))
        return self.generic_visit(node)


def _is_in_package(module_name: str) -> bool:
    return module_name.partition(".")[0] == PACKAGE_NAME


def _find_global_names(scope: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return names.union(*map(_find_global_names, scope.get_children()))


@cache
def _parse_bindings(module_name: str) -> dict[str, list[ast.stmt]]:
    """Map each top-level name of a module to the statements that bind it. Imports are split into one per name."""
    bindings: dict[str, list[ast.stmt]] = {}
    for statement in ast.parse(inspect.getsource(importlib.import_module(module_name))).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                single_import = copy.replace(statement, names=[alias])
                bindings.setdefault(alias.asname or alias.name.partition(".")[0], []).append(single_import)
        else:
            for symbol in symtable.symtable(ast.unparse(statement), module_name, "exec").get_symbols():
                if symbol.is_assigned():
                    bindings.setdefault(symbol.get_name(), []).append(statement)
    return bindings
