import sys

from tfwire._cli import main

sys.exit(main())
