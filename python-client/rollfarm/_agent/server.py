"""Asks an OpenAI-compatible server for a reply, and for the tokens behind it."""

import http.client
import json
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from typing import Any

from rollfarm._errors import Error, InvalidInput, ModelError

_RETRY_DELAYS = (0.5, 2, 8, 30)
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length|too long", re.I)


class ContextFull(Error):
    """The conversation no longer fits the model."""


@dataclass(frozen=True)
class Tokens:
    prompt: list[int]
    chosen: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Reply:
    text: str
    cut_short: bool
    tokens: Tokens | None


class Server:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InvalidInput(f"url must be like http://127.0.0.1:8000/v1, not {url!r}")
        self._url, self._api_key, self._timeout = url.rstrip("/"), api_key, timeout
        self._is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")

    def reply(self, request: dict[str, Any], *, tokens: bool) -> Reply:
        if tokens:
            request = {"logprobs": True, "return_token_ids": True, **request}
        response = self._post(f"{self._url}/chat/completions", request)
        try:
            choice = response["choices"][0]
            return Reply(
                choice["message"].get("content") or "",
                choice.get("finish_reason") == "length",
                self._tokens(request, response) if tokens else None,
            )
        except (LookupError, TypeError, AttributeError) as error:
            raise ModelError(
                f"{self._url} gave no chat completion ({error!r}): {json.dumps(response):.500}"
            ) from None

    def _tokens(self, request: dict[str, Any], response: Any) -> Tokens | None:
        """`None` if the server's ids do not add up to its own counts."""
        choice = response["choices"][0]
        scored = (choice.get("logprobs") or {}).get("content") or []
        prompt, chosen = response.get("prompt_token_ids"), choice.get("token_ids")
        if prompt is None or chosen is None:
            # llama.cpp names the chosen tokens, and has routes of its own for the prompt's.
            if not scored or "id" not in scored[0]:
                raise ModelError(
                    f"{self._url} does not give token ids as vLLM or llama.cpp do; drop tokens=True"
                )
            root = self._url.removesuffix("/v1")
            text = self._post(f"{root}/apply-template", request)["prompt"]
            asked = {"model": request["model"], "content": text, "add_special": True}
            prompt = self._post(f"{root}/tokenize", asked)["tokens"]
            chosen = [token["id"] for token in scored]
        usage = response["usage"]
        counts = (usage["prompt_tokens"], usage["completion_tokens"], len(scored))
        if counts != (len(prompt), len(chosen), len(chosen)):
            return None
        return Tokens(prompt, chosen, [token["logprob"] for token in scored])

    def _post(self, url: str, body: object) -> Any:
        request = urllib.request.Request(url, json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if self._is_local else None)
        )
        for delay in (*_RETRY_DELAYS, None):
            try:
                with opener.open(request, timeout=self._timeout) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                with error:
                    said = error.read(2000).decode(errors="replace")
                problem = f"answered {error.code}: {said}"
                if error.code in (400, 413) and _TOO_LONG.search(said):
                    raise ContextFull(f"{url} {problem}") from None
                if error.code < 500 and error.code not in (408, 429):
                    break
            except (OSError, http.client.HTTPException) as error:
                problem = f"did not answer: {error}"
            except ValueError as error:
                problem = f"did not answer in JSON: {error}"
                break
            if delay:
                time.sleep(delay)
        raise ModelError(f"{url} {problem}")
