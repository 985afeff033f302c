"""swiftrl is a command line. Its only public Python names are these, and those in `swiftrl.rewards.__all__`."""

from swiftrl.api import Failed, Result, run

__version__ = "0.1.0"
__all__ = ["Failed", "Result", "__version__", "run"]
