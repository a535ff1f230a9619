"""The fields that only some pretraining methods read."""

from twinview.config.method_fields import FIELDS_BY_METHOD, find_unused_fields, warn_of_pretraining_fields
from twinview.methods.pretraining.factory import METHODS


def test_fields_by_method_covers_every_built_in_method():
    assert FIELDS_BY_METHOD.keys() == {"simclr", *METHODS}


def test_find_unused_fields_depends_on_method():
    overrides = {"temperature": 0.2, "queue_size": 8, "lr": 0.1}
    assert find_unused_fields(overrides) == ["queue_size"]
    assert find_unused_fields(overrides | {"method": "byol"}) == ["queue_size", "temperature"]
    assert find_unused_fields(overrides | {"method": "custom"}) == []


def test_warn_of_pretraining_fields_names_only_those_fields(caplog):
    warn_of_pretraining_fields({"method": "byol", "temperature": 0.2, "lr": 0.1})
    assert [message.split()[0] for message in caplog.messages] == ["`method`", "`temperature`"]
