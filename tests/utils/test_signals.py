import signal

import pytest

from twinview.utils import signals
from twinview.utils.signals import defer_termination_signals


def test_defer_termination_signals_records_sigterm_as_system_exit():
    with defer_termination_signals() as pending_exceptions:
        signal.raise_signal(signal.SIGTERM)
    assert [exception.code for exception in pending_exceptions] == [143]


def test_defer_termination_signals_defers_duplicate_sigint(monkeypatch):
    monkeypatch.setattr(signals, "DUPLICATE_SIGNAL_WINDOW_SECONDS", 1000)
    with defer_termination_signals() as pending_exceptions:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    assert [type(exception) for exception in pending_exceptions] == [KeyboardInterrupt] * 2


def test_defer_termination_signals_raises_on_later_sigint(monkeypatch):
    monkeypatch.setattr(signals, "DUPLICATE_SIGNAL_WINDOW_SECONDS", -1)
    with defer_termination_signals():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
