"""`probe`: the order of the measurements, and what is reported if they stop early."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from logitsieve.probing import capabilities, defaults, fields
from logitsieve.probing.apis import Fields, context_of, merged
from logitsieve.probing.client import Client, ServerError, StatusError
from logitsieve.probing.defaults import Defaults
from logitsieve.probing.fields import FieldTests
from logitsieve.probing.penalties import NEUTRAL
from logitsieve.probing.report import Probe, ProbeError, Result
from logitsieve.probing.session import OutOfBudgetError, Session
from logitsieve.probing.verdict import Judgement, judge

if TYPE_CHECKING:
    import httpx

BUDGET, TIMEOUT = 1500, 120.0
_STRICTEST = {"top_p": 1e-6, "min_p": 1.0}
# llama-server's other ways to stray from the top token.
_LAST_RESORT = {"mirostat": 0, "dynatemp_range": 0.0, "top_k": 1, "samplers": ["top_k"]}


def probe(
    url: str,
    *,
    model: str | None = None,
    request: Mapping[str, Any] | None = None,
    budget: int = BUDGET,
    api_key_env: str | None = None,
    timeout: float = TIMEOUT,
    progress: Callable[[str], None] | None = None,
) -> Probe:
    """Measure how a running server samples, by sending it short requests one at a time.

    Args:
        url: The root of an OpenAI-compatible API, such as "http://127.0.0.1:8080/v1", or of
            Ollama's own, which ends in "/api".
        model: The model to ask for. The default is the request's, or else the server's only one.
        request: The fields that the verdict is for, or a whole request's body. The probe uses its
            own prompts, seeds and lengths.
        budget: The most tokens that the server may be asked to generate.
        api_key_env: The name of the environment variable that holds the server's key. Without it,
            no key is sent.
        timeout: The most seconds to wait for one reply.
        progress: A function that is called with a line of text as each measurement starts or ends.

    Returns:
        A `Probe`. A finding is "unknown" where the evidence or the budget was too small.

    Raises:
        ProbeError: If the server cannot be reached or stops giving usable replies. Its `findings`
            are those so far.
        ValueError: If an argument is invalid, in which case nothing is sent.
    """
    return Prober(url, model, request, budget, api_key_env, timeout, progress).run()


class Prober:
    """One run. `findings` can be called at any time, such as after Ctrl-C."""

    def __init__(
        self,
        url: str,
        model: str | None = None,
        request: Mapping[str, Any] | None = None,
        budget: int = BUDGET,
        api_key_env: str | None = None,
        timeout: float = TIMEOUT,
        progress: Callable[[str], None] | None = None,
        transport: "httpx.BaseTransport | None" = None,
    ) -> None:
        if isinstance(budget, bool) or not isinstance(budget, int) or budget < 1:
            raise ValueError(f"the budget must be a positive number of tokens, not {budget!r}")
        request = _checked_request(request)
        self._progress = progress or (lambda _: None)
        client = Client(url, api_key_env, timeout, self._progress, transport)
        self._session = session = Session(client, budget)
        session.model = model or request.get("model")
        self._body = session.api.users_body(request)
        session.context = context_of(self._body)
        self._verdict: Judgement | None = None
        self._tests = FieldTests(session, self._show_field)
        self._argmax: tuple[Fields | None, str] | None = None
        self._samples = defaults.Samples()
        self._is_spent = False

    def run(self) -> Probe:
        try:
            with contextlib.closing(self._session.client), self._within_budget():
                self._measure()
        except ServerError as error:
            message = self._session.client.redact(str(error))
            raise ProbeError(message, self.findings(message)) from None
        return self.findings()

    @contextlib.contextmanager
    def _within_budget(self) -> Iterator[None]:
        try:
            yield
        except OutOfBudgetError:
            self._is_spent = True

    def _measure(self) -> None:
        session = self._session
        self._start("Checking the server and its log-probabilities")
        if session.model is None:
            capabilities.choose_model(session)
        capabilities.negotiate(session)
        capabilities.check_logprobs(session)
        self._start("Testing whether the request is greedy")
        self._judge_request()
        self._start("Testing the fields")
        had_logprobs = session.has_logprobs
        with self._within_budget():
            self._tests.run()
        if had_logprobs and not session.has_logprobs:
            self._start("Testing the request again, without the log-probabilities")
            self._judge_request()
        self._start("Trying fields for plain argmax")
        self._argmax = self._find_argmax()
        if session.has_logprobs:
            self._start("Sampling with no fields")
            defaults.collect(session, self._tests, self._samples)

    def _start(self, what: str) -> None:
        self._progress(f"{what} ({self._session.tokens:,} of {self._session.budget:,} tokens used)")

    def _show_field(self, name: str, result: Result) -> None:
        self._progress(f"  {name}: {result.status}")

    def _judge_request(self) -> None:
        self._verdict = None
        self._verdict = self._judge(self._body)
        self._progress(f"  verdict: {self._verdict.verdict}")

    def _judge(self, body: Fields, stop_at_miss: bool = False) -> Judgement:
        try:
            return judge(self._session, body, stop_at_miss)
        except StatusError as error:
            if not error.is_refusal:
                raise
            return Judgement("unknown", f"The server refused these fields, with {error}")

    def _find_argmax(self) -> tuple[Fields | None, str]:
        session, tests = self._session, self._tests
        chosen = dict(list(tests.greedy.items())[:2])
        if strictest := {name: _STRICTEST[name] for name in chosen if name in _STRICTEST}:
            chosen |= session.accepted(strictest)
        chosen = chosen or session.accepted({"temperature": 0})
        # A penalty that is too weak to be seen is turned off too.
        chosen |= {name: value for name, value in NEUTRAL.items() if tests.may_work(name)}
        chosen = session.accepted(chosen)
        body = session.api.as_body(chosen)
        found = self._judge(merged(session.context, body), stop_at_miss=True)
        if found.miss:
            more = session.api.as_body(chosen | session.accepted(_LAST_RESORT))
            again = self._judge(merged(session.context, more), stop_at_miss=True)
            if again.verdict == "argmax":
                body, found = more, again
        if found.verdict == "argmax":
            return body, found.evidence
        return None, f"The nearest are {json.dumps(body)}. {found.evidence}"

    def findings(self, error: str | None = None) -> Probe:
        session = self._session
        unmeasured = "the probe stopped first" if error else "the budget ran out"
        sentence = f"{unmeasured.capitalize()}."
        verdict = self._verdict or Judgement("unknown", sentence)
        if verdict.verdict == "argmax" and not session.has_logprobs:
            verdict = Judgement(
                "unknown", f"Argmax was not tested, since {session.logprobs_fault}."
            )
        missing = Result("unknown", unmeasured)
        results = {name: self._tests.results.get(name, missing) for name in fields.NAMES}
        argmax_fields, argmax_evidence = self._argmax or (None, sentence)
        found = Defaults.unknown(unmeasured)
        if self._argmax or self._tests.penalties.baselines:
            found = defaults.estimate(self._samples, self._tests, session, unmeasured)
        evidence = {
            "verdict": verdict.evidence.strip(),
            "fields": {name: result.evidence for name, result in results.items()},
            "defaults": {name: found.evidence[name] for name in defaults.NAMES},
            "penalty": found.evidence["penalty"],
            "argmax_fields": argmax_evidence,
        }
        return Probe(
            url=session.client.redact(session.client.url),
            model=session.model and session.client.quote(session.model),
            request=json.loads(json.dumps(self._body), object_hook=self._redacted),
            verdict=verdict.verdict,
            counterexample=verdict.miss,
            fields={name: result.status for name, result in results.items()},
            defaults=found.intervals,
            penalty=found.penalty,
            argmax_fields=argmax_fields,
            evidence=evidence,
            notes=tuple(self._notes()),
            tokens=session.tokens,
            prompt_tokens=session.prompt_tokens,
            requests=session.requests,
            error=error,
        )

    def _redacted(self, values: Fields) -> Fields:
        redact = self._session.client.redact
        return {name: redact(v) if isinstance(v, str) else v for name, v in values.items()}

    def _notes(self) -> Iterator[str]:
        session = self._session
        if self._verdict and session.logprobs_fault:
            yield f"{session.logprobs_fault[0].upper()}{session.logprobs_fault[1:]}."
        if session.has_logprobs and session.noise > 0.01:
            yield f"The log-probabilities vary by about {session.noise:.2f} between requests."
        if session.cache_ignores != "nothing":
            yield f"A cache of replies seems to ignore {session.cache_ignores}, and was bypassed."
        if session.thinking_switch:
            switch = json.dumps(session.thinking_switch)
            yield f"The model thinks first. Fields and defaults were measured with {switch}."
        elif session.thinks:
            part = "answers" if session.skips_reasoning else "reasoning"
            yield f"The model thinks first. Fields and defaults were measured on its {part}."
        if self._is_spent:
            yield f"The budget of {session.budget:,} tokens ran out. A larger one would show more."


def _checked_request(request: Mapping[str, Any] | None) -> Fields:
    if request is not None and not isinstance(request, Mapping):
        raise ValueError('the request must be a JSON object, such as {"temperature": 0}')
    try:
        text = json.dumps(dict(request or {}), allow_nan=False, ensure_ascii=False)
        fields: Fields = json.loads(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the request cannot be sent as JSON: {error}") from None
    if not isinstance(fields.get("model") or "", str):
        raise ValueError("the request's model must be a name")
    return fields
