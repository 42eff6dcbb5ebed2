"""``python -m bqr`` is the ``bqr`` command."""

import sys

from bqr._cli import main

sys.exit(main())
