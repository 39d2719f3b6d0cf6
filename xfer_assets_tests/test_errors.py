import pickle

import pytest

from xfer_assets.errors import TransientError, XferError, format_count, import_extra


def test_pickling_preserves_error_type_and_message():
    error = pickle.loads(pickle.dumps(TransientError("Request failed", "Retry.")))
    assert (type(error), str(error)) == (TransientError, "Request failed. Retry.")


def test_secrets_are_redacted_inside_and_outside_urls(monkeypatch):
    monkeypatch.setenv("MONGO_URI", "mongodb://ada:p%40ss-word@db/")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "abcdef123")
    error = XferError("smtp://bob:hunter2@mail and p@ss-word and abcdef123")
    assert str(error) == "smtp://bob:***@mail and *** and ***."


def test_password_is_redacted_if_the_user_name_is_an_email_address(monkeypatch):
    monkeypatch.setenv("SMTP_URL", "smtp://ada@example.com:swordfish@mail")
    error = XferError("smtp://bob@example.com:hunter2@mail and swordfish")
    assert str(error) == "smtp://bob@example.com:***@mail and ***."


def test_missing_extra_error_names_the_extra():
    with pytest.raises(XferError, match=r"\[search\]"):
        import_extra("not_a_module", "search")


def test_format_count_pluralizes_noun_and_verb():
    assert [format_count(count, "row") for count in (0, 1, 1200)] == ["0 rows", "1 row", "1,200 rows"]
    assert [format_count(count, "entity is", "entities are") for count in (1, 2)] == ["1 entity is", "2 entities are"]
