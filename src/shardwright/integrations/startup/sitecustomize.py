"""Carries `shardwright.run` into a process that its script started.

Any Python may run this, also one that lacks Shardwright. So it imports nothing of ours until a framework is imported.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_FRAMEWORKS = ("deepspeed", "transformers", "accelerate", "lightning", "pytorch_lightning")


def _inherit() -> None:
    try:
        run = importlib.import_module("shardwright.run")
    except (ImportError, SyntaxError) as error:
        sys.stderr.write(f"[shardwright] Nothing can be attached under {sys.executable}: {error}\n")
    else:
        run.inherit()


class _BeforeFramework:
    armed = True

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if not self.armed or name not in _FRAMEWORKS:
            return None
        self.armed = False
        _inherit()
        return importlib.util.find_spec(name)  # from the start, since there is a new finder now


def _run_the_hidden_one() -> None:
    """Python imports only the first `sitecustomize` on its path."""
    here = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.machinery.PathFinder.find_spec(__name__, [p for p in sys.path if os.path.abspath(p) != here])
    if spec and spec.loader:
        module: ModuleType = importlib.util.module_from_spec(spec)
        sys.modules[__name__] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _handover = os.environ.get("PYTHON_SHARDWRIGHT_RUN", "")
    if _handover.startswith(f"{os.getpid()}-"):  # the launcher has replaced itself with this program
        _inherit()
    elif _handover:
        sys.meta_path.insert(0, _BeforeFramework())
    _run_the_hidden_one()
