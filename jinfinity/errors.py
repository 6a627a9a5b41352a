"""The errors that a user can cause."""


class Error(Exception):
    """The base of every error a user can cause. The message gives the cause and the way out."""


class BudgetError(Error):
    """Something does not fit. The message gives the numbers and a setting that would fit."""
