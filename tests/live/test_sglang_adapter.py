"""Drafts, and the modes that a server on the CPU cannot have, under SGLang's sampling pipeline.

SGLang needs its compiled kernels to run a model on a draft tree and to accept drafts, so `Runner`
plays those parts.
"""

import gc
import importlib
import weakref
from array import array
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from serving_engines import (
    BETWEEN,
    CHAIN,
    ENGINE_CHAINS,
    NEEDS_MASKS,
    SIDES,
    START,
    V,
    assert_a_trainer_agrees,
    by_hand,
    keys,
    model,
    spoiled,
    use_backend,
)

importlib.import_module("sglang_on_cpu")

from sglang.srt import runtime_context
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.req import Req
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.sampling.sampling_params_pool import SamplingRows
from sglang.srt.sampling.sampling_pipeline import SamplingPipeline
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from logitsieve.adapters.sglang import plugin
from logitsieve.adapters.sglang.running import running_request


@pytest.fixture(scope="module", autouse=True)
def _server(model_folder):
    load_plugins()
    runtime_context.publish(ServerArgs(model_path=model_folder, device="cpu"), role="test")


@pytest.fixture(autouse=True)
def _drafts_are_sampled(monkeypatch):
    """`Runner` samples as SGLang does on CUDA, and not greedily as it does on the CPU."""
    devices = SimpleNamespace(is_cuda=lambda: True)
    monkeypatch.setattr("logitsieve.adapters.sglang.admission.devices", devices)


def asking(chain, seed=None, draw=None, **options):
    return SamplingParams(custom_params=keys(chain=chain, seed=seed, draw=draw), **options)


def path(tokens):
    """A tree has each draft's token and its parent's row. Row 0 is the last committed token's."""
    return [(token, row) for row, token in enumerate(tokens)]


class Runner:
    """It also stands for the scheduler."""

    def __init__(self, algorithm="EAGLE", dllm_config=None):
        self.model_config, self.tokenizer = SimpleNamespace(token_id_vocab_size=V), None
        self.spec_algorithm = SpeculativeAlgorithm.from_string(algorithm)
        self.dllm_config, self.random = dllm_config, torch.Generator().manual_seed(0)
        self.reqs, self.pending = {}, {}
        self.logprobs, self.masks = defaultdict(list), defaultdict(list)

    def add(self, name, params, prompt, **fields):
        params.normalize(None)
        unset = "input_text input_embeds custom_logit_processor return_logprob http_worker_ipc"
        fields = dict.fromkeys([*unset.split(), "return_sampling_mask"]) | fields
        ids = array("q", prompt)
        received = SimpleNamespace(
            rid=name, input_ids=ids, sampling_params=params, filler_seed=len(self.reqs), **fields
        )
        plugin._admit(Runner._handle, self, received)

    def _handle(self, given):
        self.reqs[given.rid] = Req(
            given.rid,
            "",
            given.input_ids,
            given.sampling_params,
            custom_logit_processor=given.custom_logit_processor,
        )

    def _create_generation_req(self, received, *arguments, **options):
        return Req(*arguments, **options)

    def _reject_bad_request(self, req, message):
        raise ValueError(message)

    def step(self, trees=None, overlap=False):
        """With `overlap`, the step's tokens are committed only after the next step has drawn."""
        reqs = list(self.reqs.values())
        trees = trees or [[]] * len(reqs)
        width = 1 + max(map(len, trees))
        tokens, first_child, sibling = torch.full((3, len(reqs), width), -1)
        logits = torch.full((len(reqs), width, V), -torch.inf)  # For the rows that only pad a tree.
        for index, (req, tree) in enumerate(zip(reqs, trees, strict=True)):
            contexts = [[*req.origin_input_ids, *self.text(req.rid)]]
            for row, (token, parent) in enumerate(tree, 1):
                tokens[index, row], sibling[index, row] = token, first_child[index, parent]
                first_child[index, parent] = row
                contexts.append([*contexts[parent], token])
            logits[index, : len(contexts)] = torch.stack([model(ids) for ids in contexts])

        info = SamplingBatchInfo(vocab_size=V, device="cpu")
        info.set_launch_state(reqs, SamplingRows.empty("cpu"), num_prefill_rows=0)
        batch = SimpleNamespace(reqs=reqs, sampling_info=info, forward_mode=ForwardMode.DECODE)
        verify = SamplingPipeline(None, None).bind_verify(batch, VerifyRows.block(tokens))
        output = LogitsProcessorOutput(next_token_logits=logits.flatten(0, 1))
        host_tree = HostVerifyTree.from_host(first_child, sibling, tokens)
        processed, _ = verify.adjust(output, host_tree=host_tree, barrier=lambda: self.pending)
        self._commit()
        for req, tree, rows in zip(reqs, trees, processed.view(-1, width, V), strict=True):
            self.pending[req] = list(self._accept(req.rid, tree, rows))
        if not overlap:
            self._commit()

    def _accept(self, name, tree, rows):
        row = 0
        while True:
            token = torch.multinomial(rows[row].softmax(0), 1, generator=self.random).item()
            self.logprobs[name].append(rows[row].log_softmax(0)[token].item())
            self.masks[name].append(rows[row].isfinite().nonzero()[:, 0].tolist())
            yield token
            if (token, row) not in tree:
                return
            row = 1 + tree.index((token, row))

    def _commit(self):
        for req, tokens in self.pending.items():
            req.output_ids.extend(tokens)
            req.update_finish_state(len(tokens))
        self.pending = {}

    def text(self, name):
        req = self.reqs[name]
        return [*req.output_ids, *self.pending.get(req, ())]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("wrong", range(4))
def test_drafts_do_not_change_the_text_even_across_markers(wrong, overlap):
    cases = [*((BETWEEN, prompt) for prompt in SIDES), (CHAIN, [1, 2]), ("DRY(2) | TopK(3)", [1])]
    runner, expected = Runner(), []
    for seed, (chain, prompt) in enumerate(cases):
        runner.add(seed, asking(chain, seed), prompt)
        expected.append(by_hand(chain, seed, prompt, 24))
    for _ in range(5):
        rests = [text[len(runner.text(seed)) :] for seed, text in enumerate(expected)]
        runner.step([path(spoiled(rest[:3], wrong)) for rest in rests], overlap)
    for seed, text in enumerate(expected):
        assert runner.text(seed) == text[: 5 * (wrong + 1)]


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_each_branch_of_a_tree_has_its_own_state_and_side(backend, monkeypatch):
    cases = [(CHAIN, [1]), (BETWEEN, [1, 5]), ("TopK(3)", [1])]
    count = 9 if backend == "cpu" else 3  # Interpreted, the GPU backend is slow.
    runner, expected = Runner(), [by_hand(chain, 7, prompt, count) for chain, prompt in cases]
    use_backend(backend, monkeypatch)
    for name, (chain, prompt) in enumerate(cases):
        runner.add(name, asking(chain, 7), prompt)
    for done in range(0, count, 3):
        trees = []
        for first, second in (text[done : done + 2] for text in expected):
            trees.append([(first + 1, 0), (first, 0), (first - 1, 0)])
            trees[-1] += [(second, 1), (second, 2), (second, 3)]
        trees[2] += [(9, 1)]  # So the others are padded.
        runner.step(trees, overlap=True)
    assert [runner.text(name) for name in runner.reqs] == expected


@pytest.mark.parametrize(("masks", "backend"), [(False, "cpu"), (True, "cpu"), (True, "gpu")])
def test_sglang_draws_from_a_tree_what_a_trainer_scores(masks, backend, monkeypatch):
    chains, runner, prompt = ENGINE_CHAINS + [NEEDS_MASKS] * masks, Runner(), [1, *START]
    if backend == "gpu":  # Interpreted, it is slow.
        chains = [chains[1], NEEDS_MASKS]
    for chain in chains:
        runner.add(chain, asking(chain, draw="engine", top_k=V), prompt, return_sampling_mask=masks)
    steps = 6 if backend == "cpu" else 2
    with monkeypatch.context() as patch:
        use_backend(backend, patch)
        for _ in range(steps):
            best = [model(prompt + runner.text(chain)).topk(2).indices.tolist() for chain in chains]
            runner.step([[(one, 0), (two, 0), (3, 1)] for one, two in best], overlap=True)
    for chain in chains:
        kept = runner.masks[chain] if masks else None
        assert_a_trainer_agrees(chain, prompt, runner.text(chain), runner.logprobs[chain], kept)
    assert len(runner.text("Temperature(0.7) | TopP(0.8)")) > steps


@pytest.mark.parametrize("draw", [None, "engine"])
def test_only_a_row_that_is_committed_fails_a_request(draw):
    chain, runner = "Mirostat(99) | Allow([1, 2]) | NoRepeatNGram(1) | TopK(1)", Runner()
    for name, options in [("fails", {}), ("stops", {"max_new_tokens": 2}), ("rejected", {})]:
        runner.add(name, asking(chain, draw=draw, **options), [3])
    text = by_hand(chain, 0, [3], 2)
    runner.step([path(text), path(text), path(text[::-1])])
    fails, stops, rejected = runner.reqs.values()
    assert "no token for step 2" in fails.finished_reason.message
    assert list(fails.output_ids_through_stop) == list(stops.output_ids_through_stop) == text
    assert stops.finished_reason.to_json()["type"] == "length"
    assert not rejected.finished()


def test_a_retraction_may_throw_away_a_step_that_was_in_flight():
    runner = Runner()
    runner.add("a", asking(CHAIN, 7), [1])
    for step in range(12):
        runner.step(overlap=True)
        if step % 3 == 2:
            runner.pending = {}
    assert runner.text("a") == by_hand(CHAIN, 7, [1], 8)


def test_embeddings_and_images_are_not_history():
    runner, chain = Runner(), "RepetitionPenalty(99) | Allow([1, 2])"
    runner.add("embeddings", asking(chain), [1], input_embeds=[[0.0]])
    runner.add("image", asking(chain), [2, 10**6, 10**6])
    runner.step()
    prompts = [running_request(req).prompt(req, V).tolist() for req in runner.reqs.values()]
    assert prompts == [[], [2]]
    assert not any(req.finished() for req in runner.reqs.values())


def test_a_request_keeps_few_steps_and_takes_them_with_it():
    runner = Runner()
    runner.add("a", asking(CHAIN, draw="engine"), [1])
    for _ in range(20):
        runner.step([path([1, 2])])
    request = weakref.ref(running_request(runner.reqs["a"]))
    assert len(request()._steps) < 10
    runner.reqs.clear()
    gc.collect()
    assert request() is None


@pytest.mark.parametrize("allowed", [False, True])
def test_a_clients_processor_runs_only_if_the_server_allows_it(allowed):
    runner, banned = Runner(), {"token_ids": list(range(1, V))}
    code = DisallowedTokensLogitsProcessor.to_str()
    runner.add("ours", asking(CHAIN, 7), [1])
    runner.add("theirs", SamplingParams(custom_params=banned), [1], custom_logit_processor=code)
    with runtime_context.get_exec().features.override(enable_custom_logit_processor=allowed):
        runner.step()
    assert runner.text("ours") == by_hand(CHAIN, 7, [1], 1)
    assert len(runner.masks["theirs"][0]) == (1 if allowed else V)
    with pytest.raises(ValueError, match="both a chain and a custom_logit_processor"):
        runner.add("both", asking(""), [1], custom_logit_processor=code)


def test_deterministic_inference_has_a_default_seed():
    runner = Runner()
    with runtime_context.get_exec().deterministic.override(enable_deterministic_inference=True):
        runner.add("a", asking(""), [1])
    for _ in range(5):
        runner.step()
    assert runner.text("a") == by_hand("", 42, [1], 5)


@pytest.mark.parametrize(
    ("part", "options", "words"),
    [
        (runtime_context.get_parallel, {"pp_size": 2}, "pipeline"),
        (runtime_context.get_disagg, {"disaggregation_mode": "decode"}, "disaggregation"),
        (runtime_context.get_spec, {"speculative_accept_threshold_acc": 0.5}, "accepts drafts"),
        (runtime_context.get_spec, {"speculative_accept_threshold_single": 0.0}, "accepts drafts"),
        (
            lambda: runtime_context.get_exec().deterministic,
            {"rl_on_policy_target": "fsdp"},
            "round",
        ),
    ],
)
def test_a_mode_that_would_be_wrong_is_rejected(part, options, words):
    runner = Runner()
    with part().override(**options):
        with pytest.raises(ValueError, match=words):
            runner.add("a", asking("", draw="engine"), [1])
        runner.add("no chain", SamplingParams(), [1])


@pytest.mark.parametrize(
    ("variable", "words"),
    [("SGLANG_SIMULATE_ACC_LEN", "accepts drafts"), ("SGLANG_RETURN_ORIGINAL_LOGPROB", "model's")],
)
def test_a_variable_that_would_make_it_wrong_is_rejected(variable, words, monkeypatch):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(ValueError, match=words):
        Runner().add("a", asking("", draw="engine"), [1], return_logprob=True)


def test_a_server_that_cannot_run_the_chain_says_so(monkeypatch):
    monkeypatch.undo()
    for runner, params, words in [
        (Runner("UNO"), asking(""), "UNO"),
        (Runner(dllm_config=object()), asking(""), "diffusion"),
        (Runner(), asking("Ban(['a'])"), "no tokenizer"),
        (Runner(), asking("", draw="engine"), "greedily"),
    ]:
        with pytest.raises(ValueError, match=words):
            runner.add("a", params, [1])


def test_every_field_of_a_request_is_accounted_for():
    refused = "presence_penalty frequency_penalty repetition_penalty beam_width watermark"
    used = "n sampling_seed custom_params"
    ahead = "logit_bias min_new_tokens json_schema regex ebnf structural_tag ebnf_full_assistant"
    after = "temperature top_p top_k min_p"  # They are refused if SGLang draws.
    not_sampling = """max_new_tokens stop stop_token_ids stop_regex ignore_eos skip_special_tokens
        spaces_between_special_tokens no_stop_trim stream_interval stop_strs stop_regex_strs
        stop_str_max_len stop_regex_max_len is_normalized"""
    known = " ".join([refused, used, ahead, after, not_sampling]).split()
    assert set(SamplingParams.__struct_fields__) == set(known)
