import sys

from bgops.cli import main

sys.exit(main())
