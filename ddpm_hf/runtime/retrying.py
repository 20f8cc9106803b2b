"""Trying again when the Hub is busy."""

from typing import Any

from huggingface_hub.utils import parse_ratelimit_headers
from tenacity import RetryCallState, retry, retry_if_exception, stop_after_attempt

from ddpm_hf.config.spelling import get_logger

logger = get_logger(__name__)
BUSY = (429, 500, 502, 503, 504)
ATTEMPTS = 5
FIRST_WAIT, LONGEST_WAIT = 1.0, 300.0


def _find_retryable_response(error: BaseException | None) -> Any:
    """Return the HTTP response behind `error`, or None. diffusers and datasets wrap the Hub's errors in their own."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None and response.status_code in BUSY:
            return response
        error = error.__cause__ or error.__context__
    return None


def _get_requested_delay(response: Any) -> float | None:
    """Return the seconds that `Retry-After` or an exhausted `RateLimit` requests."""
    if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
        return float(retry_after)
    rate_limit = parse_ratelimit_headers(response.headers)
    return rate_limit.reset_in_seconds if rate_limit and response.status_code == 429 else None


def _wait(state: RetryCallState) -> float:
    response = _find_retryable_response(state.outcome.exception() if state.outcome else None)
    delay = _get_requested_delay(response)
    seconds = min(FIRST_WAIT * 2 ** (state.attempt_number - 1) if delay is None else delay, LONGEST_WAIT)
    if state.attempt_number < ATTEMPTS:
        logger.warning("The Hub is busy (%d). Trying again in %.0f s.", response.status_code, seconds)
    return seconds


patiently = retry(
    retry=retry_if_exception(lambda error: _find_retryable_response(error) is not None),
    wait=_wait,
    stop=stop_after_attempt(ATTEMPTS),
    reraise=True,
)
