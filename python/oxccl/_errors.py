"""The exceptions, one for each kind of fault that a program may want to tell apart."""


class Error(RuntimeError):
    """Any failure of oxccl. The message names the rank, the call and the argument."""


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong. Nothing happened, and the group is still usable."""


class InvalidUsageError(Error):
    """A setting is wrong, or the call makes no sense here, as after a `close` or in a forked child."""


class UnsupportedError(Error, NotImplementedError):
    """This version cannot do what was asked. Nothing happened, and the group is still usable."""


class MismatchError(Error):
    """Ranks made calls that do not agree. The group has failed."""


class RemoteError(Error):
    """A rank that the call needs has ended, left or failed. The group has failed."""


class TimedOutError(Error):
    """A live rank was later than the timeout allows. The group has failed."""


class AbortedError(Error):
    """This rank aborted the group."""


class RevokedError(Error):
    """This rank revoked the communicator. It can still shrink and grow."""
