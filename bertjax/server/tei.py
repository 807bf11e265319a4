"""The routes of Text Embeddings Inference, with its fields and defaults."""

from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Annotated, Any, Literal

import jax
import msgspec
import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.core.schema import widths
from bertjax.core.similarity import paired_scores
from bertjax.core.task import Readout
from bertjax.core.tokenizer import Side, Text, Tokenizer
from bertjax.data.sequences import Sequences
from bertjax.inference.predictor import compute_dtype
from bertjax.retrieval.vectors import unit
from bertjax.server import scores
from bertjax.server.counting import Input
from bertjax.server.limits import EMPTY, TOO_LARGE, Refusal
from bertjax.server.service import Service, Work, cut_marks

_FEW = 4
_SEND_TEXTS = "send texts instead, which LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"
Natural = Annotated[int, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(ge=1)]
Texts = str | list[str | int | list[int]]
"""A text, a text's token ids, or a list of either"""
Document = str | dict[str, Any]
"""A text, or an object with a `text`"""


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """What the Hub's clients tell its own service. Neither changes an answer."""

    use_cache: bool = True
    wait_for_model: bool = False


class Request(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A field that is not known might have been meant to change the answer, so it is refused."""

    model: str | None = None
    options: _Options | None = None


class Cut(Request, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["left", "Left", "right", "Right"] | None = None

    def encode(self, service: Service, texts: Sequence[Text], prompt: str = "") -> Sequences:
        _check(service, texts)
        side: Side | None = self.truncation_direction and self.truncation_direction.lower()  # type: ignore[assignment]
        return self._allowed(service, service.encode(texts, side, prompt))

    def encode_for_classifier(self, service: Service, texts: Sequence[Text]) -> Sequences:
        """All of a long text is read, as in `predict`, unless the request asks for a cut."""
        if self.truncate or (self.truncate is None and self.truncation_direction):
            return self.encode(service, texts)
        _check(service, texts)
        return self._allowed(service, service.encode_as_predict_does(texts))

    def _allowed(self, service: Service, sequences: Sequences) -> Sequences:
        if sequences.truncated and self.truncate is False:
            limit = f"the model's {service.featurizer.max_length} tokens"
            raise Refusal(TOO_LARGE, f"{sequences.truncated} of the inputs are longer than {limit}; set truncate")
        return sequences


class Embed(Cut, kw_only=True):
    inputs: Texts
    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: Count | None = None
    encoding_format: Literal["float"] = "float"

    def __call__(self, service: Service) -> Work:
        return self.work(service, lambda vectors, sequences: vectors.tolist())

    def work(self, service: Service, answer: Callable[[np.ndarray, Sequences], Any]) -> Work:
        program, width = service.program("embed", "embedding"), service.model.embedding_size
        if (self.dimensions or 0) > width:
            raise BertjaxError(f"dimensions is {self.dimensions}, but the model's vectors have only {width}")
        sequences = self._sequences(service)
        # Where a model is not scored by cosines, its vectors' lengths count.
        pooling = service.model.pooling
        is_unit = (pooling.normalize or pooling.similarity == "cosine") if self.normalize is None else self.normalize

        def finish(readout: Readout) -> Any:
            vectors = readout["sentence_embedding"][:, : self.dimensions]
            return answer(unit(vectors) if is_unit else vectors, sequences)

        return Work(program, sequences, finish, is_quick=len(sequences.lengths) <= _FEW)

    def _sequences(self, service: Service) -> Sequences:
        inputs = listed(self.inputs)
        if len(kinds := set(map(type, inputs))) > 1:
            raise BertjaxError("the inputs must all be texts, or all be token ids")
        if kinds <= {str}:
            return self.encode(service, inputs, service.prompt(self.prompt_name))
        if self.prompt_name is not None:
            raise BertjaxError("token ids are taken as they are, so they get no prompt; leave prompt_name out")
        return _as_they_are(service, [inputs] if kinds == {int} else inputs)


class _Compared(msgspec.Struct, forbid_unknown_fields=True):
    source_sentence: str
    sentences: list[str]


class _SimilarityParameters(Cut, kw_only=True):
    prompt_name: str | None = None


class Similarity(Request, kw_only=True):
    inputs: _Compared
    parameters: _SimilarityParameters | None = None

    def __call__(self, service: Service) -> Work:
        _check(service, self.inputs.sentences)
        given = msgspec.structs.asdict(self.parameters) if self.parameters else {}
        embed = Embed(inputs=[self.inputs.source_sentence, *self.inputs.sentences], **given)
        similarity = service.model.pooling.similarity
        return embed.work(service, lambda vectors, _: paired_scores(similarity, vectors[1:], vectors[:1]).tolist())


class Predict(Cut, kw_only=True):
    inputs: str | list[str | list[str]]
    """A text; one or two texts, which make one input; or a list of such lists"""
    raw_scores: bool | None = None

    def __call__(self, service: Service) -> Work:
        given = listed(self.inputs)
        is_batch = all(isinstance(one, list) for one in given)
        inputs = given if is_batch else [given]
        if not all(len(one) in (1, 2) and all(isinstance(text, str) for text in one) for one in inputs):
            raise BertjaxError('an input is a text or a pair; a batch of texts is written [["one"], ["another"]]')
        work = _classified(service, self, inputs, raw_scores=self.raw_scores)
        return work if is_batch else work._replace(answer=lambda readout: work.answer(readout)[0])


class _ClassifyParameters(Request, kw_only=True):
    top_k: Count | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class Classify(Cut, kw_only=True):
    """As the Hub's client sends it: a list is a batch, and the answer always has a list for each text."""

    inputs: str | list[str]
    parameters: _ClassifyParameters = msgspec.field(default_factory=_ClassifyParameters)

    def __call__(self, service: Service) -> Work:
        inputs = [[text] for text in listed(self.inputs)]
        return _classified(service, self, inputs, self.parameters.function_to_apply, self.parameters.top_k)


class Rerank(Cut, kw_only=True):
    query: str
    texts: list[Document]
    raw_scores: bool | None = None
    return_text: bool = False
    top_n: Natural | None = None

    def __call__(self, service: Service) -> Work:
        program = scores.cross_encoder(service)
        texts = texts_of(self.texts)
        sequences = self.encode(service, [(self.query, text) for text in texts])

        def finish(readout: Readout) -> list[dict[str, Any]]:
            marks = cut_marks(sequences)
            return [
                {"index": at, "score": score} | ({"text": texts[at]} if self.return_text else {}) | marks[at]
                for at, score in scores.ranking(service.model.task, readout["logits"], self.top_n, self.raw_scores)
            ]

        return Work(program, sequences, finish)


class Tokenize(Request, kw_only=True):
    inputs: str | list[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None

    def __call__(self, service: Service) -> list[list[dict[str, Any]]]:
        inputs, prompt = listed(self.inputs), service.prompt(self.prompt_name)
        _check(service, inputs)
        service.check_size([Input((prompt + text,), None) for text in inputs])
        texts, backend = [prompt + text for text in inputs], service.featurizer.tokenizer.backend
        encodings = backend.encode_batch(texts, add_special_tokens=self.add_special_tokens)
        service.limits.check_tokens(sum(map(len, encodings)))
        return [_tokens(text, encoding) for text, encoding in zip(texts, encodings, strict=True)]


def listed(inputs: str | list[Any]) -> list[Any]:
    return [inputs] if isinstance(inputs, str) else inputs


def texts_of(documents: Sequence[Document]) -> list[str]:
    texts: list[Any] = [one if isinstance(one, str) else one.get("text") for one in documents]
    if odd := [at for at, text in enumerate(texts) if not isinstance(text, str)]:
        raise BertjaxError(f"document {odd[0]} must be a text, or an object with a `text`")
    return texts


def at_the_root(service: Service, body: Any) -> type[Request]:
    """What a request to `/` is, going by the model and the body."""
    if "logits" in service.programs:
        return Rerank if isinstance(body, dict) and "query" in body else Classify
    return Similarity if isinstance(body, dict) and isinstance(body.get("inputs"), dict) else Embed


def info(service: Service, batch_tokens: int, workers: int) -> dict[str, Any]:
    model, limits = service.model, service.limits
    classes = {"id2label": dict(enumerate(model.labels)), "label2id": {x: at for at, x in enumerate(model.labels)}}
    kind = "reranker" if len(model.labels) == 1 else "classifier"
    is_embedder = "embed" in service.programs
    return {
        "model_id": service.name,
        "model_sha": None,
        "model_dtype": compute_dtype(model.compute, model.config, jax.local_devices()[0]),
        "model_type": {"embedding": {"pooling": model.pooling.mode}} if is_embedder else {kind: classes},
        "task": model.task and model.task.name,
        "max_concurrent_requests": limits.max_concurrent_requests,
        "max_input_length": service.featurizer.max_length,
        "max_batch_tokens": batch_tokens,
        "max_batch_requests": None,
        "max_client_batch_size": limits.max_client_batch_size,
        "auto_truncate": True,
        "tokenization_workers": workers,
        "version": metadata.version("bertjax"),
    }


def _check(service: Service, inputs: Sequence[Any]) -> None:
    service.limits.check_inputs(len(inputs))
    if not inputs:
        raise Refusal(EMPTY, "there are no inputs")
    if empty := [at for at, one in enumerate(inputs) if not (any(one) if isinstance(one, tuple) else one)]:
        raise Refusal(EMPTY, f"input {empty[0]} is empty")


def _as_they_are(service: Service, inputs: list[list[int]]) -> Sequences:
    _check(service, inputs)
    size, limit = service.featurizer.tokenizer.vocab_size, service.featurizer.max_length
    service.limits.check_tokens(sum(map(len, inputs)))
    before, after = _special_ids(service.featurizer.tokenizer)
    if not (before or after):
        raise BertjaxError(f"the model has no special tokens by which to know its own ids; {_SEND_TEXTS}")
    for at, own in enumerate(inputs):
        if own[: len(before)] != before or own[max(len(own) - len(after), len(before)) :] != after:
            problem = (
                f"the token ids of input {at} are not this model's, which begin with {before} and end with {after}"
            )
            raise BertjaxError(f"{problem}; {_SEND_TEXTS}")
    if not all(0 <= token < size for own in inputs for token in own):
        raise BertjaxError(f"token ids must be this model's, from 0 to {size - 1}; {_SEND_TEXTS}")
    if (longest := max(map(len, inputs))) > limit:
        raise Refusal(TOO_LARGE, f"an input has {longest} token ids, and the model takes {limit}; ids are never cut")
    ids = np.concatenate(inputs).astype(np.int32)
    return Sequences(ids, np.zeros(len(ids), np.int8), np.array([len(own) for own in inputs]))


def _special_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those that stand before a text, and those after it."""
    encoding = tokenizer.encode("a")
    own = [at for at, side in enumerate(encoding.sequence_ids) if side is not None]
    return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]


def _classified(
    service: Service,
    cut: Cut,
    inputs: list[list[str]],
    function: str | None = None,
    top_k: int | None = None,
    raw_scores: bool | None = None,
) -> Work:
    program, model = service.program("logits", "/predict"), service.model
    labels = model.labels or [f"LABEL_{at}" for at in range(widths(program.task.heads)["classifier"])]
    chosen = function or scores.function_for(model.task, len(labels), raw_scores)
    sequences = cut.encode_for_classifier(service, [one[0] if len(one) == 1 else (one[0], one[1]) for one in inputs])

    def finish(readout: Readout) -> list[list[dict[str, Any]]]:
        found = scores.label_scores(model.task, readout["logits"], sequences, chosen)
        orders = np.argsort(-found, kind="stable")[:, :top_k]
        rows = zip(orders.tolist(), found.tolist(), cut_marks(sequences), strict=True)
        return [[{"score": own[at], "label": labels[at]} | mark for at in order] for order, own, mark in rows]

    return Work(program, sequences, finish)


def _tokens(text: str, encoding: Any) -> list[dict[str, Any]]:
    """TEI's offsets count bytes."""
    at = [0, *np.cumsum([len(character.encode()) for character in text]).tolist()]
    parts = zip(encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets, strict=True)
    return [
        {"id": number, "text": token, "special": True, "start": None, "stop": None}
        if is_special
        else {"id": number, "text": text[start:stop], "special": False, "start": at[start], "stop": at[stop]}
        for number, token, is_special, (start, stop) in parts
    ]
