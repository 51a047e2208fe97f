import sys

from pelton._cli import main

sys.exit(main())
