"""The processor under vLLM's real sampler, request state and plug-in loader, on the CPU.

A whole engine needs a GPU, so `Runner` plays the model runner's part. vLLM wants other versions of
some packages, and `make test-engines` gives it an environment of its own.
"""

import importlib
import json
import os
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from files import page_with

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
from vllm.v1.worker.gpu.states import RequestState

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From vLLM's own kernels.

PAGE = page_with("--logits-processors logitsieve")
NAME = re.search(r"--logits-processors (\S+)", PAGE)[1]
V, END = 64, 63
CHAIN = "RepetitionPenalty(1.5) | FrequencyPenalty(1) | Mirostat(2, eta=1)"
FLY = {"rejection_sample_method": "fly", "draft_temperature_scale": None}
validate = loader.build_custom_logits_processors_params_validator([NAME])


def model(tokens):
    return torch.tensor(np.random.default_rng(tokens).normal(size=V) * 2).float()


def by_hand(chain, seed, prompt, count, lane=0):
    sampler = ls.Sampler(chain, seed=seed, prompt=prompt, lane=lane)
    for _ in range(count):
        sampler(model(prompt + sampler.generated))
    return sampler.generated


def asking(chain, seed=None, lane=None, **options):
    extra = {"logitsieve_chain": chain, "logitsieve_seed": seed, "logitsieve_lane": lane}
    extra = {name: value for name, value in extra.items() if value is not None}
    params = SamplingParams(extra_args=extra, **options)
    params.update_from_generation_config({}, END)
    return params


class Runner:
    def __init__(self, names=(NAME,), slots=3, **parts):
        parts = {"reasoning_config": None, "speculative_config": None} | parts
        cpu, config = torch.device("cpu"), SimpleNamespace(**parts)
        self.state = RequestState(slots, 64, 64, 0, V, cpu)
        processors = loader.build_custom_logits_processors(config, self.state, False, names)
        self.sampler = Sampler(
            config, slots, V, cpu, self.state, custom_logits_processors=processors
        )
        self.requests = {}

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

    def step(self, *names, in_prefill=()):
        slots = np.array([self.state.req_id_to_index[name] for name in names], np.int32)
        texts = [[*self.requests[name][1], *self.requests[name][2]] for name in names]
        texts = [
            text[:-1] if n in in_prefill else text for n, text in zip(names, texts, strict=True)
        ]
        lengths, count = torch.tensor([len(text) for text in texts], dtype=torch.int32), len(names)
        batch = SimpleNamespace(
            num_reqs=count,
            idx_mapping=torch.tensor(slots),
            expanded_idx_mapping=torch.tensor(slots),
            idx_mapping_np=slots,
            expanded_local_pos=torch.zeros(count, dtype=torch.int32),
            cu_num_logits=torch.arange(count + 1, dtype=torch.int32),
            cu_num_logits_np=np.arange(count + 1),
            logits_indices=torch.arange(count),
            positions=lengths.long() - 1,
            input_ids=torch.tensor([text[-1] for text in texts], dtype=torch.int32),
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
        )
        output = self.sampler(torch.stack([model(text) for text in texts]), batch)
        for row, name in enumerate(names):
            if output.num_sampled[row]:
                self.requests[name][2].append(token := output.sampled_token_ids[row].item())
                self.state.all_token_ids.gpu[slots[row], lengths[row]] = token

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
    after = "temperature top_p top_k min_p thinking_token_budget"
    not_sampling = """stop stop_token_ids ignore_eos max_tokens prompt_logprobs flat_logprobs
        prompt_logprob_token_ids prompt_logprob_start detokenize skip_special_tokens skip_clone
        spaces_between_special_tokens include_stop_str_in_output output_kind stream_interval
        output_text_buffer_length skip_reading_prefix_cache repetition_detection
        routed_experts_prompt_start"""
    fields = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert fields == set(" ".join([refused, used, ahead, after, not_sampling]).split())


def test_each_request_has_its_own_chain_and_others_are_left_alone(monkeypatch):
    # vLLM's top-k kernels need a GPU or its build for CPUs, so its torch version stands in.
    monkeypatch.setattr(
        "vllm.v1.worker.gpu.sample.sampler.apply_top_k_top_p", apply_top_k_top_p_pytorch
    )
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
        (asking("TopQ(1)"), "did you mean"),
        (asking("TopK(1.5)"), "k must be"),
        (asking("", lane=-1), "logitsieve_lane must"),
        (asking("", lane=[1, 2]), "logitsieve_lane"),
        (asking("", trace_decode_token_ids=[1]), "trace_decode_token_ids"),
        (asking("Guidance(2)"), "Guidance"),
        (asking(" | ".join(["Mirostat(3)"] * 9)), "limited to 8"),
        (asking(7), "which is text"),
        (asking("", -1), "logitsieve_seed must"),
        (asking("", "7"), "logitsieve_seed must"),
        (asking("", []), "logitsieve_seed must"),
        (asking("", 7, n=2), "all n completions alike"),
        (asking("", repetition_penalty=1.05), "send repetition_penalty=1"),
        (SamplingParams(extra_args={"logitsieve_chian": ""}), "takes logitsieve_chain"),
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
    ],
)
def test_a_chain_that_could_fail_is_rejected_where_nothing_would_end_it(chain, options):
    runner = Runner()
    with pytest.raises(VLLMValidationError, match=r"every token.*ignore_eos.*stop_token_ids"):
        runner.add("a", asking(chain, ignore_eos=True, **options), [1])


@pytest.mark.parametrize(
    "chain", [CHAIN, "Temperature(2) | Ban([0, (1, 2)]) | Allow([0, 2, 3]) | TopK(2)"]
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


def test_the_request_in_the_docs():
    body = json.loads(re.search(r"-d '(\{.*?\})'", PAGE, re.S)[1])
    runner, extra = Runner(), body["vllm_xargs"]
    runner.add("a", SamplingParams(extra_args=extra), [1])
    runner.step("a")
    assert runner.text("a") == by_hand(extra["logitsieve_chain"], extra["logitsieve_seed"], [1], 1)
