import sys

from covey._command import main

sys.exit(main())
