"""The specification's own reader of schemas, imported from the checkout."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moespec.spec import expressions, registry
else:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from spec import expressions, registry

__all__ = ["expressions", "registry"]
