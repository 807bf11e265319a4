"""bertjax's own routes, and what each path takes."""

import dataclasses
import functools
from typing import Any

import msgspec

from bertjax.core.task import Readout
from bertjax.retrieval.faq.encoder import tokenize
from bertjax.server import cohere, openai, tei
from bertjax.server.limits import BACKEND, EMPTY, Refusal
from bertjax.server.service import Service, Work, cut_marks


class Predictions(tei.Request, kw_only=True):
    inputs: list[Any]

    def __call__(self, service: Service) -> Work:
        if not self.inputs:
            raise Refusal(EMPTY, "there are no inputs")
        return service.predict(self.inputs)


class Questions(tei.Request, kw_only=True):
    inputs: str | list[str]
    top_k: tei.Count = 3

    def __call__(self, service: Service) -> Work:
        if (index := service.index) is None:
            raise Refusal(BACKEND, "the server has no FAQ index; start it with --index, or send a support set")
        if not (texts := tei.listed(self.inputs)):
            raise Refusal(EMPTY, "there are no inputs")
        service.limits.check_inputs(len(texts))
        program = service.program("faq", "/faq")
        sequences = tokenize(index._predictor, texts)

        def answer(readout: Readout) -> list[dict[str, Any]]:
            (vectors,) = readout.values()
            answers = index._answers(vectors, self.top_k)
            shown = answers if service.shows_examples else map(_without_examples, answers)
            return [one | mark for one, mark in zip(shown, cut_marks(sequences), strict=True)]

        return Work(program, sequences, answer)


def _without_examples(answer: dict[str, Any]) -> dict[str, Any]:
    """Stored examples are often what real customers wrote."""
    return answer | {"ranking": [{"label": one["label"], "score": one["score"]} for one in answer["ranking"]]}


OPENAIS_PATHS = "/v1/embeddings", "/embeddings"
JINAS_PATHS = "/v1/embeddings", "/v1/rerank"
_REQUESTS: dict[str, type[tei.Request]] = {
    "/embed": tei.Embed,
    "/predict": tei.Predict,
    "/rerank": tei.Rerank,
    "/similarity": tei.Similarity,
    "/tokenize": tei.Tokenize,
    **dict.fromkeys(OPENAIS_PATHS, openai.Embeddings),
    "/v1/rerank": cohere.Rerank,
    "/v2/rerank": cohere.Rerank,
    "/v1/predict": Predictions,
    "/faq": Questions,
}
PATHS = "/", *_REQUESTS


def read(service: Service, path: str, body: Any) -> Any:
    """The `Work` for the devices, or else the answer itself."""
    if path == "/faq" and not (isinstance(body, dict) and "inputs" in body):
        return _modelscopes(service, body)
    kind = _REQUESTS.get(path) or tei.at_the_root(service, body)
    if isinstance(body, dict):
        kind = cohere.Rerank if kind is tei.Rerank and "documents" in body else kind
        # Many clients send null for what was not set.
        body = {name: value for name, value in body.items() if value is not None or name in _required(kind)}
    request: Any = msgspec.convert(body, kind)
    return request(service)


@functools.cache
def _required(kind: type[tei.Request]) -> set[str]:
    return {field.name for field in msgspec.structs.fields(kind) if field.required}


def _modelscopes(service: Service, body: Any) -> Any:
    program, pipeline = service.program("faq", "/faq without --index"), service.pipeline
    assert pipeline is not None
    keys = pipeline.preprocessor._keys
    lists = [body.get(key) for key in (keys.query_set, keys.support_set)] if isinstance(body, dict) else []
    service.limits.check_inputs(sum(len(one) for one in lists if isinstance(one, list)), "questions and examples")
    request = pipeline.preprocessor._read(body)
    sequences = request.sequences
    service.limits.check_inputs(len(request.support), "examples once every label has as many")
    if "tokens" in service.programs:
        service.limits.check_tokens(len(request.support) * int(sequences.lengths.max()))
        program, sequences = service.programs["tokens"], dataclasses.replace(sequences, reads_tokens=True)
    return Work(program, sequences, lambda readout: pipeline._respond(request, *readout.values()))
