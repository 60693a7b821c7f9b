import sys

from tropbench.cli import main

sys.exit(main())
