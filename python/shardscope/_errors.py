from collections.abc import Iterable

from ._results import Finding


class Error(Exception):
    """Something that Shardscope refused or could not do. `findings` say what is wrong with the checkpoint."""

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class InputError(Error):
    """Wrong usage or unreadable input, for which the command line exits with 2."""


class FindingError(Error):
    """Damage or a failure, for which the command line exits with 1."""


class ShardscopeWarning(UserWarning):
    """Something that the command line would print as a warning."""
