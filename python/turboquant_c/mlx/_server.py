"""What changes in mlx-lm's server: a request that fails does so alone, and a model that cannot be
served ends the command."""

import functools
import json
import logging
from collections.abc import Callable
from itertools import count
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.generate import BatchGenerator, GenerationBatch, PromptProcessingBatch

from ._cache import LayerCache
from ._calls import watched
from ._history import isolating
from ._layers import parts_of
from ._switch import enable


class RequestError(RuntimeError):
    """Why one request has failed."""


def _failure_of(cache: list[Any]) -> str | None:
    layers = (part for _, part in parts_of(cache) if isinstance(part, LayerCache))
    return next((layer.histories[0].failure for layer in layers), None)


class IsolatingBatchGenerator(BatchGenerator):  # type: ignore[misc]
    """The server has no way to hear of a sequence that fails. But it hands a prompt's progress to
    the request's thread, which raises an exception that it finds there. A last response then makes
    the server forget the request."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._start = functools.partial(super().__init__, *arguments, **keywords)
        self._start()
        self._running: set[int] = set()
        self._failed: dict[int, str] = {}
        self._refused_uids = count(-1, -1)

    def insert_segments(self, segments: list[Any], *arguments: Any, **keywords: Any) -> list[int]:
        try:
            uids: list[int] = super().insert_segments(segments, *arguments, **keywords)
        except ValueError as error:
            uids = [next(self._refused_uids) for _ in segments]
            self._failed |= dict.fromkeys(uids, str(error))
            return uids
        self._running.update(uids)
        return uids

    def remove(self, uids: Any, *arguments: Any, **keywords: Any) -> Any:
        self._running.difference_update(uids)
        return super().remove(uids, *arguments, **keywords)

    def next(self) -> tuple[list[Any], list[Any]]:
        prompts, tokens = self._advance()
        failed, self._failed = self._failed, {}
        prompts, tokens = ([x for x in each if x.uid not in failed] for each in (prompts, tokens))
        for uid, cause in failed.items():
            prompts.append(PromptProcessingBatch.Response(uid, RequestError(cause), False, False))
            tokens.append(GenerationBatch.Response(uid, 0, _no_logprobs(), "stop", [], []))
        return prompts, tokens

    def _advance(self) -> tuple[list[Any], list[Any]]:
        try:
            with isolating() as failures:
                prompts, tokens = super().next()
        except Exception as error:  # of no one sequence, and it has left the batch half stepped
            logging.exception("A batch has failed")
            self._failed |= dict.fromkeys(self._running, f"{type(error).__name__}: {error}")
            self._running.clear()
            self.close()
            self._start()
            return [], []
        self._running.difference_update(x.uid for x in tokens if x.finish_reason)
        if failures.any_so_far:
            caches = self.extract_cache(self._running).items()
            failed = {uid: cause for uid, (cache, _) in caches if (cause := _failure_of(cache))}
            self.remove(failed)
            self._failed |= failed
        return prompts, tokens


def _no_logprobs() -> mx.array:
    """Longer than any list of the likeliest tokens that a request may ask for."""
    return mx.zeros(32)


class _Handler(server.APIHandler):  # type: ignore[misc]
    def handle_completion(self, *arguments: Any) -> None:
        """mlx-lm's would close the connection with no answer."""
        try:
            super().handle_completion(*arguments)
        except ConnectionError:
            raise
        except Exception as error:
            logging.error("A request has failed: %s", error)
            body = json.dumps({"error": str(error)})
            if self.stream:
                body = f"data: {body}\n\n"
            else:
                self._headers_buffer: list[bytes] = []  # those of a success, not yet sent
                self._set_completion_headers(500)
                self.end_headers()
            self.wfile.write(body.encode())


def hooks(options: dict[str, Any], check_flags: Callable[[Any], None]) -> dict[str, Any]:
    fingerprints: dict[object, str] = {}  # by the server's key, under which files may change

    class ModelProvider(server.ModelProvider):  # type: ignore[misc]
        def __init__(self, cli_args: Any) -> None:
            check_flags(cli_args)
            super().__init__(cli_args)
            self.load_default()  # before anything listens, and where an error ends the command
            mx.eval(self.model, self.draft_model)  # another thread could not finish our lazy arrays

        def _load(self, *arguments: Any) -> None:
            super()._load(*arguments)
            try:
                profile = enable(self.model, self.tokenizer, **options).profile
            except Exception:
                self.reset()  # or the next request would get the stock cache
                raise
            fingerprints[self.model_key] = watched(self.model).weights.fingerprint(self.model)
            logging.info("The KV cache is compressed, by %s", profile)

    class PromptCache(server.LRUPromptCache):  # type: ignore[misc]
        def fetch_nearest_cache(self, model: Any, tokens: Any) -> Any:
            return super().fetch_nearest_cache((model, fingerprints[model]), tokens)

        def insert_cache(self, model: Any, tokens: Any, cache: list[Any], **keywords: Any) -> None:
            if cache and not _failure_of(cache):
                super().insert_cache((model, fingerprints[model]), tokens, cache, **keywords)

    return {
        "ModelProvider": ModelProvider,
        "BatchGenerator": IsolatingBatchGenerator,
        "LRUPromptCache": PromptCache,
        "_run_http_server": functools.partial(server._run_http_server, handler_class=_Handler),
    }
