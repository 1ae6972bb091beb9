"""Read from our own source which of ComfyUI's names a function uses, itself or through what it calls.

So there is no list to keep in step with the code. A name counts if it is written out, as in
`comfy.ops.manual_cast.Linear` or `patcher.model_options`, or is given to `patch_attr`. One that is looked up
with `getattr` does not: that is how to use a name that ComfyUI may lack. Nothing is imported here.
"""

import ast
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

_PACKAGE = "wan_sp.nodes."
_COMFYUI = ("comfy", "comfy_api", "comfy_execution", "folder_paths")
OBJECTS = ("patcher", "vae")
"""The first parts of the names that are attributes of one of ComfyUI's objects, and not of a module."""
_VARIABLES = {"patcher": "patcher", "clone": "patcher", "ours": "patcher", "vae": "vae"}
"""What our code calls those objects."""
_PATCHER_CLASS = "comfy.model_patcher.ModelPatcher"
_ON_IMPORT = "<module>"


@functools.cache
def used_by(*definitions: str, without: tuple[str, ...] = ()) -> frozenset[str]:
    """Return the dotted names that these definitions use, but not by way of those that it is `without`.

    A definition is a top-level function or class of this package, as in "host.vae.load_vae". A module
    alone, as in "host.vae", stands for the code that runs when it is imported.
    """
    for name in (_PACKAGE + each for each in (*definitions, *without)):
        assert _file_of(name) or name == ".".join(_definition_of(name)), f"There is no {name}."
    waiting = [_PACKAGE + name for name in definitions]
    seen, found, added = {_definition_of(_PACKAGE + name) for name in without}, set[str](), set[str]()
    while waiting:
        if (definition := _definition_of(waiting.pop())) not in seen:
            seen.add(definition)
            names, attributes = _written_in(*definition)
            waiting += [definition[0], *(each for each in names if each.startswith(_PACKAGE))]
            found |= {each for each in names if each.partition(".")[0] in (*_COMFYUI, *OBJECTS)}
            added |= attributes
    return frozenset(name for name in found if ".".join(name.split(".")[:2]) not in added)


@functools.cache
def _written_in(module: str, definition: str) -> tuple[set[str], set[str]]:
    """Return the dotted names in one definition, and the attributes that it adds to ComfyUI's patcher."""
    (imports, statements), names, added = _read(module), set[str](), set[str]()
    for statement in statements[definition]:
        names.update(_names_in(statement, imports))
        if _is_patcher_class(statement):
            overridden, own = _members_of(statement)
            names.update(f"{_PATCHER_CLASS}.{each}" for each in overridden)
            added.update(f"patcher.{each}" for each in own)
    return names, added


@functools.cache
def _definition_of(name: str) -> tuple[str, str]:
    """Split a dotted name of this package into its module and its top-level definition there."""
    module, rest = name, _ON_IMPORT
    while not _file_of(module):
        module, _, rest = module.rpartition(".")
    imports, statements = _read(module)
    if rest in statements:
        return module, rest
    if imports.get(rest, "").startswith(_PACKAGE):
        return _definition_of(imports[rest])
    return module, _ON_IMPORT


@functools.cache
def _file_of(module: str) -> Path | None:
    path = Path(__file__).parents[1].joinpath(*module.split(".")[2:])
    return next((x for x in (path / "__init__.py", path.with_suffix(".py")) if x.is_file()), None)


@functools.cache
def _read(module: str) -> tuple[dict[str, str], dict[str, list[ast.AST]]]:
    """Return the dotted name of each of a module's globals, and the statements that define each."""
    file = _file_of(module)
    assert file is not None
    tree = ast.parse(file.read_bytes())
    statements: dict[str, list[ast.AST]] = {_ON_IMPORT: []}
    for statement in tree.body:
        if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            statements[statement.name] = [statement]
            statements[_ON_IMPORT] += getattr(statement, "bases", [])
        else:
            statements[_ON_IMPORT].append(statement)
    imports = {name: f"{module}.{name}" for name in statements}
    for node in (x for statement in statements[_ON_IMPORT] for x in ast.walk(statement)):
        imports |= {name: meaning for name, meaning, _ in _imported_by(node)}
    return imports, statements


def _imported_by(node: ast.AST) -> Iterator[tuple[str, str, str]]:
    """Yield each variable that an import binds, the dotted name of its value, and what must exist for it."""
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            name = f"{node.module}.{alias.name}"
            # Importing one of our functions does not run it.
            yield alias.asname or alias.name, name, _module_of(name) if name.startswith(_PACKAGE) else name
    elif isinstance(node, ast.Import):
        for alias in node.names:
            first = alias.name.partition(".")[0]
            yield alias.asname or first, alias.name if alias.asname else first, alias.name


def _module_of(name: str) -> str:
    return name if _file_of(name) else name.rpartition(".")[0]


def _names_in(statement: ast.AST, imports: Mapping[str, str]) -> Iterator[str]:
    nodes = list(ast.walk(statement))
    meanings = {**imports, **_VARIABLES, **({"self": "patcher"} if _is_patcher_class(statement) else {})}
    assigned = Counter(x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
    for node in nodes:
        for variable, meaning, needed in _imported_by(node):
            meanings[variable] = meaning
            yield needed
        match node:  # As in `base = comfy.model_base.BaseModel`.
            case ast.Assign([ast.Name(variable)], value) if assigned[variable] == 1:
                if variable not in _VARIABLES and (name := _dotted(value, meanings)):
                    meanings[variable] = name
    yield from filter(None, (_dotted(node, meanings) for node in nodes))


def _dotted(node: ast.AST, meanings: Mapping[str, str]) -> str | None:
    """Return the dotted name that an expression stands for, if it is a chain of attributes of a known one."""
    match node:
        case ast.Name(variable):
            return meanings.get(variable)
        case ast.Attribute(owner, name) | ast.Call(
            ast.Name("patch_attr"), [owner, ast.Constant(str(name)), *_]
        ):
            is_pythons = name.startswith("__") or name == "setter"
            return f"{start}.{name}" if not is_pythons and (start := _dotted(owner, meanings)) else None
        case ast.Call(ast.Name("super")) if "self" in meanings:
            return _PATCHER_CLASS
    return None


def _is_patcher_class(statement: ast.AST) -> bool:
    bases = statement.bases if isinstance(statement, ast.ClassDef) else ()
    return any(ast.unparse(base).endswith("ModelPatcher") for base in bases)


def _members_of(patcher_class: ast.AST) -> tuple[set[str], set[str]]:
    """Return the methods that a subclass of ComfyUI's patcher overrides, and the attributes that it adds.

    Each public method is an override. If ComfyUI renames one, it no longer calls ours, and nothing fails.
    """
    methods, others = set[str](), set[str]()
    for member in ast.iter_child_nodes(patcher_class):
        match member:
            case ast.FunctionDef(name, decorator_list=[]) | ast.Assign([ast.Name(name)], ast.Name()):
                (others if name.startswith("_") else methods).add(name)
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                others.add(name)
    return methods, others
