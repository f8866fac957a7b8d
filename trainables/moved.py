"""Keeps the import paths of earlier releases working, for the plugins that were written against them."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# By the package that a module was in and the package that it is in now, the modules that moved.
_MOVES = {
    ("trainables", "training"): "context engine gradients loop measures reference step trial",
    ("trainables", "distributed"): "ranks strategy",
    ("trainables.methods", "ablations"): "cu rf_entangle",
    ("trainables.methods", "ascent"): "ga ga_diff ga_kl kl_min scrub",
    ("trainables.methods", "preference"): "dpo npo simnpo",
    ("trainables.methods", "representation"): "r2mu rmu",
    ("trainables.methods", "selective"): "manu mmun",
}
_NEW_PATHS = {
    f"{package}.{module}": f"{package}.{folder}.{module}"
    for (package, folder), modules in _MOVES.items()
    for module in modules.split()
}


class MovedModules:
    """An import hook. The old path gives the very same module, so that no class is defined twice."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NEW_PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty module, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_NEW_PATHS[module.__name__])


sys.meta_path.append(MovedModules())
