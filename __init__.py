"""ComfyUI imports this file when the repository is cloned into its `custom_nodes` folder. See docs/comfyui.md."""

import importlib.util
import sys
from pathlib import Path

if "folder_paths" in sys.modules:  # one of ComfyUI's modules; pytest imports this file too
    if "sdgraph" not in sys.modules:
        # With the checkout on sys.path, its `tests` and `scripts` folders could hide those of other custom nodes.
        _spec = importlib.util.spec_from_file_location("sdgraph", Path(__file__).parent / "sdgraph" / "__init__.py")
        sys.modules["sdgraph"] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules["sdgraph"])

    from sdgraph.comfyui.nodes import NODE_CLASS_MAPPINGS as NODE_CLASS_MAPPINGS
    from sdgraph.comfyui.nodes import NODE_DISPLAY_NAME_MAPPINGS as NODE_DISPLAY_NAME_MAPPINGS
