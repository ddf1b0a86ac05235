"""usage: python -m batchrules_tools MODULE:FUNCTION ARGS..."""

import pkgutil
import sys

from .common import Refusal

try:
    pkgutil.resolve_name(f"{__package__}.{sys.argv.pop(1)}")()
except (Refusal, OSError) as error:
    sys.exit(f"error: {error}")
except KeyboardInterrupt:
    print("\nInterrupted. The same command resumes.", file=sys.stderr)
    sys.exit(130)
