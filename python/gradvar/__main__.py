import sys

from gradvar.cli import main

sys.exit(main())
