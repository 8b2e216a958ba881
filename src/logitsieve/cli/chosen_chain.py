"""The chain that a command runs: from --chain, another engine's settings, or the model's own."""

import shlex
from pathlib import Path
from typing import Any, NoReturn

from logitsieve.chain import Chain
from logitsieve.cli import options
from logitsieve.cli.output import say_findings
from logitsieve.cli.settings_source import find_source, models_own
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.generation.chains import DEFAULT_CHAIN, ThinkingOptions, models_chain, with_thinking
from logitsieve.generation.model import LoadedModel
from logitsieve.plan.queries import needs_negative
from logitsieve.settings.engines import native_name, profile_of
from logitsieve.settings.findings import missing_from_chain, unread_in
from logitsieve.settings.settings import Settings, build, provenance
from logitsieve.support.terminal import visible
from logitsieve.syntax import parse


class _NoText:
    """The tokenizer of logits that have only ids."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("these logits have no text, so the chain must name tokens by their ids")

    encode = decode = __len__ = _refuse


def _all_read(settings: Settings) -> Settings:
    if unread := unread_in(settings.findings):
        parts = "".join(f"\n  {visible(str(finding))}" for finding in unread)
        raise ValueError(f"--settings were not all read, so their chain is not known:{parts}")
    return settings


def _as_written(settings: Settings) -> Chain:
    return Chain(step.stage for step in provenance(settings).steps)


def _whole(settings: Settings) -> Settings:
    if missing := missing_from_chain(_all_read(settings).findings):
        parts = "".join(f"\n  {visible(str(finding))}" for finding in missing)
        raise ValueError(
            f"--settings cannot all be put in a chain:{parts}\n"
            f"To go without that, pass --chain {shlex.quote(str(_as_written(settings)))}"
        )
    return settings


class ChosenChain:
    """Made before a model is loaded, so that mistakes are reported at once."""

    def __init__(
        self,
        text: str | None,
        settings: str | None,
        engine: str | None,
        pick: str | None,
        plugins: list[Path] | None,
        negative_prompt: str | None,
        thinking_chain: str | None = None,
        thinking_budget: int | None = None,
    ) -> None:
        if text is not None and settings is not None:
            raise ValueError("give either --chain or --settings")
        if settings is None and (engine, pick) != (None, None):
            raise ValueError(f"{'--pick' if engine is None else '--engine'} goes with --settings")
        self.stages = options.load_plugins(plugins)
        self.is_given, self.origin = (text, settings) != (None, None), ""
        """The origin is told only of a chain that the user did not give."""
        inside = None if thinking_chain is None else parse(thinking_chain, self.stages)
        self.thinking = ThinkingOptions(inside, thinking_budget)
        self._engine, self._negative_prompt = engine, negative_prompt
        self._source = None if settings is None else find_source(settings, pick)(engine)
        self.seed: int | None = None
        """The settings' own seed, if they fix one."""
        self.shown: Chain
        """The chain as people read it, with text where it names any."""
        if self._source is None:
            self.shown = parse(DEFAULT_CHAIN if text is None else text, self.stages)
        else:
            found = _all_read(build(self._source, engine, None, None))
            seed = found.values.get(native_name("seed", profile_of(found.engine)) or "")
            self.shown = found.partial_chain
            self.seed = None if seed is None or seed < 0 or seed == 2**32 - 1 else seed
        self._check_guidance(self.shown)

    def for_model(self, model: LoadedModel, is_chat: bool, default: str = DEFAULT_CHAIN) -> Chain:
        """The chain with ids for its text. If none was given, it is the model's own."""
        if self.is_given:
            return self.with_ids(
                model.texts, model.path or model.name, model.end_tokens_for(is_chat)
            )
        self.shown, self.origin = models_chain(model, is_chat, default)
        return model.texts.resolve(self.shown)

    def whole(self, model: LoadedModel) -> Chain:
        """As it is shown, with any `Between` for the reasoning."""
        return with_thinking(model, self.shown, self.thinking)

    def described(self, model: LoadedModel) -> str:
        return f"chain: {self.whole(model) or '(empty)'}" + f"\nfrom: {self.origin}" * bool(
            self.origin
        )

    def with_ids(
        self, texts: TokenTexts | None, model: str | None, end_tokens: list[int] | None = None
    ) -> Chain:
        """The chain with ids for its text. Settings are laid over the model's own.

        `end_tokens` are those that a setting such as `ignore_eos` bans.
        """
        if self._source is None:
            return (texts or TokenTexts(_NoText())).resolve(self.shown)
        if not any(layer.end_tokens for layer in self._source.layers()):
            self._source.end_tokens = end_tokens
        base = None if model is None else models_own(model)
        found = _whole(build(self._source, self._engine, base, texts))
        say_findings(found)
        self.shown = _as_written(found)
        self._check_guidance(found.chain)
        return found.chain if texts else TokenTexts(_NoText()).resolve(found.chain)

    def _check_guidance(self, chain: Chain) -> None:
        guided = needs_negative(Chain([chain, self.thinking.chain or Chain()]))
        if guided and self._negative_prompt is None:
            raise ValueError("Guidance needs --negative-prompt, and so a model")
        if self._negative_prompt is not None and not guided:
            raise ValueError('--negative-prompt needs Guidance in the chain: "Guidance(1.5) | ..."')
