import sys

from ortsweep.cli import main

sys.exit(main())
