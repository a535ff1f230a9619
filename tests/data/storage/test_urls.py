"""Tests of URL parsing. They make no request."""

import pytest

from twinview.data.storage.urls import PUBLIC_PARAMETERS_VARIABLE, register_url, remove_credentials, restore_credentials
from twinview.errors import TwinviewError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:secret@a.invalid/1.jpg", "https://a.invalid/1.jpg"),
        ("https://secret@a.invalid/1.jpg", "https://a.invalid/1.jpg"),
        ("s3://key:sec/r@et@bucket/1.jpg", "s3://bucket/1.jpg"),
        ("https://a.invalid/1.jpg?X-Amz-Signature=secret&X-Amz-Date=1&w=9", "https://a.invalid/1.jpg?w=9"),
        ("https://a.invalid/a.zip?token=secret", "https://a.invalid/a.zip"),
        ("https://a.invalid:8000/logo@2x.png", "https://a.invalid:8000/logo@2x.png"),
        ("https://a.invalid/image?id=12", "https://a.invalid/image?id=12"),
        ("https://a.invalid/a.zip?batch=3/cat/1.jpg", "https://a.invalid/a.zip?batch=3/cat/1.jpg"),
        ("https://a.invalid/a.parquet?sig=secret#row=1&column=a", "https://a.invalid/a.parquet#row=1&column=a"),
        ("s3://bucket/part-?.tar", "s3://bucket/part-?.tar"),
        ("abfs://container@account/1.jpg", "abfs://container@account/1.jpg"),
        ("simplecache::s3://bucket/images", "s3://bucket/images"),
        ("zip://train::s3://bucket/a.zip", "s3://bucket/a.zip/train"),
        ("file:///data/my%20photos", "/data/my photos"),
        ("C:/photos/a::b.jpg", "C:/photos/a::b.jpg"),
    ],
)
def test_register_url_returns_identifier_without_credentials(text, expected):
    assert register_url(text) == expected
    assert register_url(expected) == expected


@pytest.mark.parametrize("prefix", ["/download?token=", "/1.jpg?w=9&ticket=", "/1.jpg?"])
def test_register_url_distinguishes_files_that_only_secret_identifies(prefix):
    urls = [register_url(f"https://a.invalid{prefix}{token}") for token in ("first", "second")]
    assert [restore_credentials(url)[1] for url in urls] == [f"{prefix}first", f"{prefix}second"]
    assert "first" not in urls[0]
    assert register_url(urls[0]) == urls[0]


@pytest.mark.parametrize("names", ["view, camera", "*"])
def test_register_url_keeps_parameters_declared_public(monkeypatch, names):
    monkeypatch.setenv(PUBLIC_PARAMETERS_VARIABLE, names)
    assert register_url("https://a.invalid/1.jpg?camera=left&sig=secret") == "https://a.invalid/1.jpg?camera=left"


def test_restore_credentials_applies_to_given_host_and_url_only():
    register_url("https://user:secret@b.invalid/1.jpg?sig=signature")
    assert restore_credentials("https://b.invalid/2.jpg") == ("https://user:secret@b.invalid", "/2.jpg")
    assert restore_credentials("http://b.invalid/1.jpg") == ("http://b.invalid", "/1.jpg")


@pytest.mark.parametrize(
    "text", ["reference://a.json", "dask::s3://user:secret@bucket/a", "s3://bucket/a::ssh://user:secret@a.invalid/b"]
)
def test_register_url_refuses_indirect_file_system(text):
    with pytest.raises(TwinviewError, match="leads to another file system") as error:
        register_url(text)
    assert "secret" not in str(error.value)


def test_remove_credentials_removes_password_and_query():
    message = "bad name 'key:se/cret@bucket' in url='https://a.invalid/1.jpg?sig=abc'"
    expected = "bad name '***@bucket' in url='https://a.invalid/1.jpg'"
    assert remove_credentials(message, "s3://key:se/cret@bucket") == expected
