"""The waits between retries."""

import email.utils
import itertools
import time

import pytest

from worker import backoff


def test_pauses_double_up_to_the_longest():
    for pause, most in zip(backoff.pauses(1, 6), [1, 2, 4, 6, 6], strict=False):
        assert most / 2 <= pause <= most


def test_pauses_end_at_the_deadline():
    assert list(backoff.pauses(1, 6, time.monotonic())) == []
    assert max(itertools.islice(backoff.pauses(900, 900, time.monotonic() + 60), 3)) <= 60


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, 0),
        ({"retry-after": " 7 "}, 7),
        ({"retry-after": "soon"}, 0),
        ({"retry-after": "Thu, 01 Jan 2015 00:00:00 GMT"}, 0),
        ({"ratelimit": '"resolvers";r=0;t=42'}, 42),
        ({"ratelimit": '"resolvers";r=5;t=42'}, 0),
    ],
)
def test_the_wait_that_a_response_asks_for(headers, seconds):
    assert backoff.retry_after(headers) == seconds


def test_a_date_counts_from_now():
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert backoff.retry_after({"retry-after": date}) == pytest.approx(1000, abs=60)
