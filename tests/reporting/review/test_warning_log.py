from threading import Thread

from twinview.reporting.review.warning_log import get_recorded_warnings, record_warnings
from twinview.utils.logging import logger


def test_record_warnings_keeps_the_distinct_warnings_of_its_own_thread(caplog):
    with record_warnings():
        logger.info("progress")
        logger.warning("problem")
        logger.warning("problem")
        thread = Thread(target=logger.warning, args=["another call"])
        thread.start()
        thread.join()
        assert get_recorded_warnings() == ["problem"]
    assert caplog.messages == ["progress", "problem", "problem", "another call"]
    assert get_recorded_warnings() == []
    assert logger.filters == []
