"""The package's version, where any layer can import it."""

__version__ = "0.1.0"
