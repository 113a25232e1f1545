"""The exception by which any part of megawatt declines a module or a call."""


class Refusal(BaseException):
    """Declines a module or a call, for a reason that `explain` shows. Whoever catches it runs the stock code.

    It also ends a trace from within the traced code, where an `except Exception` must not stop it.
    """

    line = ""  # of the user's code that caused it, as "file.py:12"
