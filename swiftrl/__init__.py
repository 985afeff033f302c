"""swiftrl is a command line. Its only public Python names are those in `swiftrl.rewards.__all__`."""

__version__ = "0.1.0"
__all__ = ["__version__"]
