class SetupError(Exception):
    """Something cannot start as configured. The message names the cause and is shown without a traceback."""
