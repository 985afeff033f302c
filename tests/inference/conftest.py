from tests.trained import rows, seeing, trained  # noqa: F401
