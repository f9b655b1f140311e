import sys

from mxtensor._cli import main

sys.exit(main())
