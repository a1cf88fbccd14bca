"""Python imports this as it starts, in a program under `turboquant-c run` and in its children.

They may have no use for torch, so nothing heavy is imported before a model is loaded.
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


def _load(stock: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    from turboquant_c.cli.run import enable_loaded

    loaded = stock(*args, **kwargs)
    enable_loaded(loaded[0] if isinstance(loaded, tuple) else loaded)  # with its loading info
    return loaded


def _watch_loading(modeling: ModuleType) -> None:
    wrapt.wrap_function_wrapper(modeling, "PreTrainedModel.from_pretrained", _load)


try:
    import wrapt
except ImportError:
    if importlib.util.find_spec("transformers"):
        print(
            f"turboquant-c: {sys.executable} lacks turboquant-c[hf], so its caches stay stock",
            file=sys.stderr,
        )
else:
    wrapt.register_post_import_hook(_watch_loading, "transformers.modeling_utils")

# This module stands in front of any other of its name.
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _this
