"""The processor under vLLM's real sampler, request state and plug-in loader, on the CPU.

A whole engine needs a GPU, so `Runner` plays the model runner's part. vLLM wants other versions of
some packages, and `make test-engines` gives it an environment of its own.
"""

import functools
import importlib
import json
import os
import re
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from files import page_with
from serving_engines import (
    BAD_KEYS,
    BETWEEN,
    CHAIN,
    END,
    ENGINE_CHAINS,
    NEEDS_MASKS,
    SIDES,
    START,
    TEXT_BETWEEN,
    V,
    assert_a_trainer_agrees,
    assert_text_markers_work,
    by_hand,
    keys,
    model,
    spoiled,
    use_backend,
)

import logitsieve as ls

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
importlib.import_module("vllm.v1.worker.cpu.shm")  # First, to replace what needs a GPU.

from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.request import Request
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample import logits_processor as loader
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From vLLM's own kernels.

PAGE = page_with("--logits-processors logitsieve")
NAME = re.search(r"--logits-processors (\S+)", PAGE)[1]
FLY = {"rejection_sample_method": "fly", "draft_temperature_scale": None}
MOST_DRAFTS = 3
SPECULATION = SimpleNamespace(
    num_speculative_tokens=MOST_DRAFTS,
    enable_adaptive_verification=False,
    rejection_sample_method="standard",
    fly_entropy_threshold=0.0,
    fly_entropy_top_k=1,
)
validate = loader.build_custom_logits_processors_params_validator([NAME])


def asking(chain, seed=None, lane=None, draw=None, **options):
    params = SamplingParams(
        extra_args=keys(chain=chain, seed=seed, lane=lane, draw=draw), **options
    )
    params.update_from_generation_config({}, END)
    return params


def vllm_draws(chain, seed, **options):
    params = asking(chain, draw="engine", logprobs=0, **options)
    params.seed = seed
    return params


@pytest.fixture(autouse=True)
def _top_k_in_torch(monkeypatch):
    """vLLM's top-k kernels need a GPU or its build for CPUs, so its torch version stands in."""
    monkeypatch.setattr(
        "vllm.v1.worker.gpu.sample.sampler.apply_top_k_top_p", apply_top_k_top_p_pytorch
    )


class Runner:
    def __init__(self, names=(NAME,), slots=3, vocabulary=V, **parts):
        parts = {"reasoning_config": None, "speculative_config": None} | parts
        cpu, config = torch.device("cpu"), SimpleNamespace(**parts)
        self.state = RequestState(slots, 64, 64, MOST_DRAFTS, vocabulary, cpu)
        self.model = functools.partial(model, vocabulary=vocabulary)
        processors = loader.build_custom_logits_processors(config, self.state, False, names)
        modes = {
            name: getattr(parts["model_config"], name)
            for name in ("logprobs_mode", "return_sampling_mask")
            if hasattr(parts.get("model_config"), name)
        }
        self.sampler = Sampler(
            config, slots, vocabulary, cpu, self.state, custom_logits_processors=processors, **modes
        )
        self.verifier = RejectionSampler(self.sampler, SPECULATION, cpu)
        self.requests, self.logprobs, self.masks = {}, defaultdict(list), defaultdict(list)

    @classmethod
    def for_training(cls, masks, **options):
        modes = SimpleNamespace(logprobs_mode="processed_logprobs", return_sampling_mask=masks)
        return cls(model_config=modes, **options)

    def add(self, name, params=None, prompt=None):
        """With only a name, resume a request that was preempted."""
        if params:
            validate(params)
            self.requests[name] = (params, prompt, [])
        params, prompt, generated = self.requests[name]
        self.state.add_request(name, len(prompt), prompt + generated, 0, 32)
        self.sampler.add_request(self.state.req_id_to_index[name], params)
        self.state.apply_staged_writes()
        self.sampler.apply_staged_writes()

    def step(self, *names, in_prefill=(), drafts=None):
        """`drafts` has a list for each request. vLLM takes none in a request's first step."""
        slots = np.array([self.state.req_id_to_index[name] for name in names], np.int32)
        texts = [[*self.requests[name][1], *self.requests[name][2]] for name in names]
        texts = [
            text[:-1] if n in in_prefill else text for n, text in zip(names, texts, strict=True)
        ]
        guesses = drafts or [[]] * len(names)
        rows = [
            (slot, depth, text + guess[:depth])
            for slot, text, guess in zip(slots, texts, guesses, strict=True)
            for depth in range(len(guess) + 1)
        ]
        row_slots, depths, contexts = zip(*rows, strict=True)
        starts = np.cumsum([0, *(len(guess) + 1 for guess in guesses)], dtype=np.int32)
        lengths = torch.tensor([len(contexts[end - 1]) for end in starts[1:]], dtype=torch.int32)
        batch = SimpleNamespace(
            num_reqs=len(names),
            idx_mapping=torch.tensor(slots),
            expanded_idx_mapping=torch.tensor(row_slots),
            idx_mapping_np=slots,
            expanded_local_pos=torch.tensor(depths, dtype=torch.int32),
            cu_num_logits=torch.tensor(starts),
            cu_num_logits_np=starts,
            logits_indices=torch.arange(len(rows)),
            positions=torch.tensor([len(context) - 1 for context in contexts]),
            input_ids=torch.tensor([context[-1] for context in contexts], dtype=torch.int32),
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
        )
        logits = torch.stack([self.model(context) for context in contexts])
        output = (self.verifier if drafts else self.sampler)(logits, batch)
        counts = output.num_sampled.numpy()
        if output.sampling_mask_tensors:
            lists = output.sampling_mask_tensors.tolists(counts)
            masks = iter(np.split(lists.token_ids, lists.offsets[1:-1]))
        for row, name in enumerate(names):
            for depth, token in enumerate(output.sampled_token_ids[row, : counts[row]].tolist()):
                self.requests[name][2].append(token)
                self.state.all_token_ids.gpu[slots[row], len(texts[row]) + depth] = token
                self.state.total_len.gpu[slots[row]] += 1
                if found := output.logprobs_tensors:
                    self.logprobs[name].append(found.logprobs[starts[row] + depth, 0].item())
                if output.sampling_mask_tensors:
                    self.masks[name].append(next(masks).tolist())

    def assert_a_trainer_agrees(self, name):
        params, prompt, text = self.requests[name]
        chain = params.extra_args["logitsieve_chain"]
        assert_a_trainer_agrees(chain, prompt, text, self.logprobs[name], self.masks.get(name))

    def text(self, name):
        return self.requests[name][2]


@pytest.mark.parametrize(
    ("part", "options", "params", "words"),
    [
        ("parallel_config", {"enable_batch_sharded_sampling": True}, asking(CHAIN), "sharded"),
        ("model_config", {"logprobs_mode": "processed_logits"}, asking("", logprobs=0), "give 0"),
        ("model_config", {"is_diffusion": True}, asking(""), "diffusion"),
        ("model_config", {"skip_tokenizer_init": True}, asking("Ban(['a'])"), "no tokenizer"),
        ("model_config", {"return_sampling_mask": True}, asking(""), "return-sampling-mask"),
        ("scheduler_config", {"policy": "priority"}, asking(CHAIN, ignore_eos=True), "priority"),
        ("speculative_config", FLY, asking(""), "accepts drafts"),
        ("watermark_config", {}, asking(""), "watermarking=false"),
    ],
)
def test_a_mode_that_would_be_wrong_is_rejected(part, options, params, words):
    runner = Runner(**{part: SimpleNamespace(**options)})
    with pytest.raises(VLLMValidationError, match=words):
        runner.add("a", params, [1])
    runner.add("no chain", SamplingParams(logprobs=0), [1])


@pytest.fixture(scope="module")
def config(model_folder):
    options = {"logits_processors": [NAME], "logprobs_mode": "processed_logprobs"}
    return EngineArgs(model=model_folder, dtype="float32", **options).create_engine_config()


def test_the_real_front_end_rejects_what_its_model_cannot_serve(config, tokenizer):
    front = InputProcessor(config)

    def admit(params):
        prompt = {"type": "token", "prompt_token_ids": [1]}
        return front.process_inputs("a", prompt, params, ("generate",))

    assert admit(asking(f"Ban(['lamp', {len(tokenizer) - 1}]) | DRY(1, breakers=['.'])"))
    for params, words in [
        (asking(f"TopK(3) | Ban([{len(tokenizer)}])"), f"Ban holds the token id {len(tokenizer)}"),
        (asking("TopK(3)", logprobs=1), "processed_logprobs"),
        (asking("TopK(3) | Ban(['lamp'])", ignore_eos=True), "ignore_eos"),
        (asking("TopK(3)", logprob_token_ids=[1]), "processed_logprobs"),
        (asking(f"DRY(1, breakers=['{'x' * 41}'])"), "40 bytes"),
        (asking(f"DRY(1, breakers={list(map(str, range(33)))})"), "32 breakers"),
    ]:
        with pytest.raises(VLLMValidationError, match=words):
            admit(params)


def test_text_is_resolved_with_the_servers_tokenizer(config, tokenizer):
    chain = "Allow([1, 2, 3]) | DRY(9, allowed_length=0, breakers=['!'])"
    runner = Runner(model_config=config.model_config)
    runner.add("a", asking(chain, 7), [1])
    for _ in range(12):
        runner.step("a")
    assert runner.text("a") == by_hand(ls.resolve_text(chain, tokenizer), 7, [1], 12)
    assert runner.text("a") != by_hand(chain.replace("'!'", ""), 7, [1], 12)


def test_lanes_keep_groups_of_completions_apart():
    runner = Runner(slots=4)
    for lane, seed in enumerate((7, 8)):
        params = asking("Temperature(3)", lane=lane or None, n=2)
        params.seed = seed
        parent = ParentRequest(SimpleNamespace(request_id="", external_req_id="", params=params))
        for child in range(2):
            runner.add((lane, child), parent.get_child_info(child)[1], [1])
    for _ in range(5):
        runner.step(*runner.requests)
    for lane, child in runner.requests:
        assert runner.text((lane, child)) == by_hand(
            "Temperature(3)", 7 + lane + child, [1], 5, lane
        )
    assert runner.text((0, 1)) != runner.text((1, 0))


def test_every_field_of_a_request_is_accounted_for():
    refused = """presence_penalty frequency_penalty repetition_penalty trace_decode_token_ids
        watermarking logprobs logprob_token_ids"""  # The last three only in some engines.
    used = "n seed extra_args"
    ahead = "logit_bias allowed_token_ids bad_words min_tokens structured_outputs"
    after = "temperature top_p top_k min_p thinking_token_budget"  # If vLLM draws, only the last.
    not_sampling = """stop stop_token_ids ignore_eos max_tokens prompt_logprobs flat_logprobs
        prompt_logprob_token_ids prompt_logprob_start detokenize skip_special_tokens skip_clone
        spaces_between_special_tokens include_stop_str_in_output output_kind stream_interval
        output_text_buffer_length skip_reading_prefix_cache repetition_detection
        routed_experts_prompt_start"""
    fields = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert fields == set(" ".join([refused, used, ahead, after, not_sampling]).split())


def test_each_request_has_its_own_chain_and_others_are_left_alone(monkeypatch):
    runner, plain = Runner(), Runner(names=())
    for one in (runner, plain):
        one.add("plain", SamplingParams(temperature=0.9, seed=4, presence_penalty=1), [9])
    runner.add("a", asking(CHAIN, 2**64 - 1, temperature=0.2, top_k=2, top_p=0.3), [1, 2, 3])
    with_own_seed = asking("DRY(2) | TopP(0.9)", temperature=0)
    with_own_seed.seed = 5
    runner.add("b", with_own_seed, [4])
    calls = []
    monkeypatch.setattr(
        "logitsieve.adapters.vllm.processor.draw",
        lambda x, *a, **k: calls.append(len(x)) or ls.draw(x, *a, **k),
    )
    for order in [("a", "plain", "b"), ("b", "a", "plain"), ("plain", "b", "a")] * 3:
        runner.step(*order)
        plain.step("plain")
    assert runner.text("a") == by_hand(CHAIN, 2**64 - 1, [1, 2, 3], 9)
    assert runner.text("b") == by_hand("DRY(2) | TopP(0.9)", 5, [4], 9)
    assert runner.text("plain") == plain.text("plain")
    assert calls == [2] * 9


@pytest.mark.parametrize("slot", ["the same", "another", "one that was reused"])
def test_state_follows_a_request_through_preemption(slot, caplog):
    runner = Runner()
    runner.add("twin", asking(CHAIN, 8), [1, 2])
    runner.add("a", asking(CHAIN, 7), [1, 2])
    runner.step("a", "twin", in_prefill=["a"])
    for _ in range(5):
        runner.step("twin", "a")
    runner.text("a").pop()  # With asynchronous scheduling, the last token may be thrown away.
    runner.state.remove_request("a")
    if slot == "another":
        runner.state.remove_request("twin")
    elif slot == "one that was reused":
        runner.add("b", asking(CHAIN, 9), [5])
        runner.step("b")
    runner.add("a")
    runner.step("a", in_prefill=["a"])
    for _ in range(8):
        runner.step("a")
    assert runner.text("a") == by_hand(CHAIN, 7, [1, 2], 12)
    assert "logitsieve" not in caplog.text


def serve_others(runner, count):
    for other in range(count):
        runner.add(other, asking(CHAIN, other), [5])
        runner.step(other)
        runner.state.remove_request(other)


def test_state_outlasts_many_requests_and_preemptions():
    runner = Runner(slots=1)
    runner.add("a", asking(CHAIN, 7), [1, 2])
    for steps in (3, 0, 2):  # A request can be preempted again before it takes a step.
        for _ in range(steps):
            runner.step("a")
        runner.state.remove_request("a")
        serve_others(runner, 10)
        runner.add("a")
    for _ in range(7):
        runner.step("a")
    assert runner.text("a") == by_hand(CHAIN, 7, [1, 2], 12)


def test_a_request_does_not_take_the_state_of_one_with_other_logits():
    chain, runner = "Mirostat(9, eta=1) | Allow([3])", Runner(slots=1)
    (processor,) = runner.sampler.logits_processors[3:]
    states = {}
    for name, bias in [("a", 5), ("b", 50)]:
        runner.add(name, asking(chain, 7, logit_bias={3: bias}), [1])
        runner.step(name)
        states[name] = processor._states[0, 2].tolist()
        runner.state.remove_request(name)
    runner.add("a")
    assert processor._states[0, 2].tolist() == states["a"] != states["b"]


def test_a_request_whose_state_is_gone_is_ended(monkeypatch):
    monkeypatch.setattr("logitsieve.adapters.vllm.preemption.MOST_SAVED", 2)
    runner = Runner(slots=1)
    runner.add("a", asking(CHAIN, 7), [1, 2])
    runner.step("a")
    runner.state.remove_request("a")
    serve_others(runner, 3)
    runner.add("a")
    runner.step("a")
    assert runner.text("a") == [*by_hand(CHAIN, 7, [1, 2], 1), END]


def test_a_finished_request_leaves_nothing_in_its_slot():
    runner = Runner(slots=1)
    for name, params in [
        ("a", asking(CHAIN, 7)),
        ("b", asking(CHAIN, 7)),
        ("c", SamplingParams(temperature=0)),
    ]:
        runner.add(name, params, [1])
        for _ in range(5):
            runner.step(name)
        runner.state.remove_request(name)
    assert runner.text("a") == runner.text("b") == by_hand(CHAIN, 7, [1], 5)
    assert runner.text("c") == by_hand("Greedy()", 0, [1], 5)


def test_drafts_are_scored_as_the_steps_that_they_stand_for():
    runner, expected = Runner(), by_hand(CHAIN, 7, [1, 2], 3)
    runner.add("a", asking(CHAIN, 7), [1, 2])
    slot, text = np.array([runner.state.req_id_to_index["a"]], np.int32), [1, 2, *expected]
    logits = runner.sampler.apply_sampling_params(
        torch.stack([model(text[:end]) for end in (2, 3, 4)]),
        torch.tensor(slot.repeat(3)),
        torch.tensor(slot),
        slot,
        pos=torch.arange(1, 4),
        input_ids=torch.tensor(text[1:4], dtype=torch.int32),
        expanded_local_pos=torch.arange(3, dtype=torch.int32),
        seq_lens_upper_bound_np=np.array([4]),
    )
    assert logits.isfinite().nonzero()[:, 1].tolist() == expected


@pytest.mark.parametrize(
    ("params", "words"),
    [
        *[(SamplingParams(extra_args=keys(**given)), words) for given, words in BAD_KEYS],
        (asking("", trace_decode_token_ids=[1]), "trace_decode_token_ids"),
        (asking(" | ".join(["Mirostat(3)"] * 9)), "limited to 8"),
        (asking("", 7, n=2), "all n completions alike"),
        (asking("", repetition_penalty=1.05), "send repetition_penalty=1"),
    ],
)
def test_a_bad_request_is_rejected(params, words):
    with pytest.raises(VLLMValidationError, match=f"(?is){words}"):
        validate(params)


def test_a_chain_that_fails_later_ends_only_its_own_request():
    runner = Runner()
    runner.add("bad", asking("Allow([1]) | Ban([1])"), [1])
    runner.add("good", asking(CHAIN, 7), [1])
    runner.step("bad", "good")
    assert (runner.text("bad"), runner.text("good")) == ([END], by_hand(CHAIN, 7, [1], 1))


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": 5},
        {"allowed_token_ids": [1, 2]},
        {"ignore_eos": True, "stop_token_ids": [V + 5, 9]},
    ],
)
def test_vllm_stops_a_request_that_has_no_token(options):
    runner, params = Runner(), asking("Allow([1]) | Ban([1])", **options)
    runner.add("a", params, [1])
    runner.step("a")
    request = Request("a", [1], params, None)
    request.append_output_token_ids(runner.text("a"))
    assert check_stop(request, 64)


@pytest.mark.parametrize(
    ("chain", "options"),
    [
        ("Allow([1]) | Ban([1])", {}),
        ("Allow([1]) | LogitBias({1: -inf})", {}),
        ("Allow([1, 2]) | NoRepeatNGram(1)", {}),
        ("TopK(1) | Ban([1])", {}),
        ("Temperature(0) | Allow([1])", {}),
        ("Ban([1])", {"allowed_token_ids": [1]}),
        ("Allow([63])", {"min_tokens": 3}),
        (f"Ban({list(range(V))})", {}),
        ("Between(1, 2, inside=TopK(1) | Ban([1]))", {}),
        ("Between(1, 2, budget=1)", {"allowed_token_ids": [1, 3]}),
        ("Between(1, 2, budget=1)", {"bad_words": ["a"]}),
    ],
)
def test_a_chain_that_could_fail_is_rejected_where_nothing_would_end_it(chain, options):
    runner = Runner()
    with pytest.raises(VLLMValidationError, match=r"every token.*ignore_eos.*stop_token_ids"):
        runner.add("a", asking(chain, ignore_eos=True, **options), [1])


@pytest.mark.parametrize(
    "chain", [CHAIN, "Temperature(2) | Ban([0, (1, 2)]) | Allow([0, 2, 3]) | TopK(2)", BETWEEN]
)
def test_a_chain_that_cannot_fail_may_ignore_the_end_token(chain):
    runner = Runner()
    runner.add("a", asking(chain, 7, ignore_eos=True), [1])
    for _ in range(3):
        runner.step("a")
    assert runner.text("a") == by_hand(chain, 7, [1], 3)


def test_vllms_masks_hold():
    runner = Runner()
    runner.add("a", asking("TopK(1)", allowed_token_ids=[17]), [1])
    runner.step("a")
    assert runner.text("a") == [17]


def test_the_requests_in_the_docs():
    bodies = re.findall(r"localhost:8000.*?-d '(\{.*?\})'", PAGE, re.S)
    ours, for_training = map(json.loads, bodies)
    runner, extra = Runner(), ours["vllm_xargs"]
    runner.add("a", SamplingParams(extra_args=extra), [1])
    runner.step("a")
    assert runner.text("a") == by_hand(extra["logitsieve_chain"], extra["logitsieve_seed"], [1], 1)

    runner = Runner.for_training(masks=True)
    runner.add("a", SamplingParams(**for_training["sampling_params"]), [1])
    runner.step("a")
    runner.assert_a_trainer_agrees("a")


def run_sides(runner, steps):
    for seed, prompt in enumerate(SIDES):
        runner.add(seed, asking(BETWEEN, seed), prompt)
    for _ in range(steps):
        runner.step(*runner.requests)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_between_has_rows_on_different_sides(backend, monkeypatch):
    expected = [by_hand(BETWEEN, seed, prompt, 7) for seed, prompt in enumerate(SIDES)]
    use_backend(backend, monkeypatch)
    run_sides(runner := Runner(slots=len(SIDES)), 7)
    assert [runner.text(seed) for seed in runner.requests] == expected
    assert runner.text(1)[3:6] == [4, 7, 8]


@pytest.mark.parametrize("wrong", range(MOST_DRAFTS + 1))
def test_between_follows_drafts_across_its_markers(wrong):
    run_sides(runner := Runner(slots=len(SIDES)), 1)
    expected = [by_hand(BETWEEN, seed, prompt, 24) for seed, prompt in enumerate(SIDES)]
    for _ in range(5):
        rests = [text[len(runner.text(seed)) :] for seed, text in enumerate(expected)]
        runner.step(*runner.requests, drafts=[spoiled(rest[:3], wrong) for rest in rests])
    for seed, text in enumerate(expected):
        assert runner.text(seed) == text[: 1 + 5 * (wrong + 1)]


def test_betweens_markers_may_be_text(config, tokenizer):
    runner = Runner(model_config=config.model_config, vocabulary=len(tokenizer))

    def generate(prompt, count):
        runner.add("a", asking(TEXT_BETWEEN, ignore_eos=True), prompt)
        for _ in range(count):
            runner.step("a")
        return runner.text("a")

    assert_text_markers_work(tokenizer, generate)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("drafts", [False, True])
def test_vllm_draws_and_reports_what_a_trainer_scores(masks, drafts):
    chains = ENGINE_CHAINS + [NEEDS_MASKS] * masks
    runner = Runner.for_training(masks, slots=len(chains))
    for seed, chain in enumerate(chains):
        runner.add(chain, vllm_draws(chain, seed, top_k=V), [1, *START])
    runner.step(*chains)
    for _ in range(5 if drafts else 9):
        texts = [[1, *START, *runner.text(chain)] for chain in chains]
        guesses = [by_hand("Greedy()", 0, text, MOST_DRAFTS) for text in texts]
        runner.step(*chains, drafts=guesses if drafts else None)
    for chain in chains:
        runner.assert_a_trainer_agrees(chain)
    assert 6 < len(runner.text(CHAIN)) < 21  # So some drafts were accepted, and some were not.


@pytest.mark.parametrize("drafts", [None, [[1, 2]]])
def test_state_follows_vllms_draws_through_preemption(drafts, caplog):
    runner = Runner.for_training(masks=False, slots=1)
    runner.add("a", vllm_draws(CHAIN, 7), [1, 2])
    for throws_one_away in (False, True, False):
        runner.step("a")
        runner.step("a", drafts=drafts)
        if throws_one_away:
            del runner.text("a")[-1], runner.logprobs["a"][-1]
        runner.state.remove_request("a")
        serve_others(runner, 1)
        runner.add("a")
    runner.step("a")
    runner.assert_a_trainer_agrees("a")
    assert "logitsieve" not in caplog.text


def test_both_kinds_of_draw_share_a_batch_with_a_row_that_fails():
    runner = Runner.for_training(masks=False, slots=4)
    runner.add("ours", asking(CHAIN, 7), [1])
    runner.add("bad", vllm_draws("Mirostat(2) | Allow([1]) | Ban([1])", 7), [1])
    runner.add("vllm's", vllm_draws(CHAIN, 7), [1])
    runner.add("plain", SamplingParams(temperature=0.5, top_k=1, top_p=0.5), [1])
    for _ in range(3):
        runner.step(*runner.requests)
    assert runner.text("ours") == by_hand(CHAIN, 7, [1], 3)
    assert runner.text("bad") == [END] * 3
    assert runner.text("plain") == by_hand("Greedy()", 0, [1], 3)
    runner.assert_a_trainer_agrees("vllm's")


@pytest.mark.parametrize(
    ("masks", "options", "advice"),
    [
        (False, {"temperature": 0}, "temperature=1.0"),
        (False, {"top_p": 0.9, "min_p": 0.1}, "top_p=1.0, min_p=0.0"),
        (False, {"top_k": V - 1}, "top_k=0"),
        (True, {}, f"top_k={V}"),
    ],
)
def test_vllms_own_settings_must_be_off_when_it_draws(masks, options, advice):
    runner = Runner.for_training(masks)
    with pytest.raises(VLLMValidationError, match=f"send .*{advice}"):
        runner.add("a", vllm_draws("", 7, **options), [1])


class Other(loader.LogitsProcessor):
    def apply(self, logits, ctx):
        return logits


def test_vllm_starts_with_sampling_masks_and_no_processor_but_ours(model_folder, tokenizer):
    def configure(*processors):
        options = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        given = EngineArgs(model=model_folder, logits_processors=list(processors), **options)
        return given.create_engine_config()

    config = configure(NAME)
    assert config.model_config.logits_processors == [NAME]
    prompt = {"type": "token", "prompt_token_ids": [1]}
    params = vllm_draws(CHAIN, 7, top_k=len(tokenizer))
    assert InputProcessor(config).process_inputs("a", prompt, params, ("generate",))
    with pytest.raises(ValueError, match="does not support custom logits processors"):
        configure(Other, NAME)
