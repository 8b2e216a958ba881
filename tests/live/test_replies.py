"""Our server beside llama-server on one GGUF file, and under lm-evaluation-harness."""

import json
import os
import re
import subprocess
import sys

import actors
import live_servers as servers
import pytest
import tiny_gguf
import tiny_models
import torch
from actors import CALLS, THOUGHTS, WEATHER, thought
from served import CHAT, HI, serving

import logitsieve as ls

CASES = [(family, False) for family in THOUGHTS if family != "olmo3_think"]
CASES += [(family, True) for family in CALLS]


def gist(reply):
    (choice,) = reply["choices"]
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return (
        (message.get("reasoning_content") or "").strip(),
        (message["content"] or "").strip(),
        [(call["name"], json.loads(call["arguments"])) for call in calls],
        choice["finish_reason"],
        reply["usage"]["prompt_tokens"],
    )


@pytest.mark.parametrize(("family", "has_tools"), CASES)
def test_a_reply_is_split_as_llama_server_splits_it(tmp_path, family, has_tools):
    tokens, tools = actors.FAMILIES[family], [WEATHER] if has_tools else None
    words = tiny_models.tokenizer(template=actors.template(family), **tokens)
    options = {"enable_thinking": True} if family == "gemma4_v5" else {}
    prompt = words.apply_chat_template(
        HI, tools, add_generation_prompt=True, tokenize=False, **options
    )
    script = words.encode(thought(family, "Let me see.", CALLS[family] if has_tools else "Hello!"))
    file = tmp_path / "model.gguf"
    # llama.cpp's converter makes Gemma's markers plain added tokens.
    control = [
        one for one in tokens["special"] if not re.search(r'<\|channel>|<channel|tool_|"', one)
    ]
    tiny_gguf.reciting(file, words, len(words.encode(prompt)), script, control)
    body = {"messages": HI, "temperature": 0, "chat_template_kwargs": options, "max_tokens": 300}
    body |= {"tools": tools} if tools else {}
    with servers.llama_server(tmp_path, ["-c", "4096"]) as server:
        theirs = server.post(CHAT, body).json()
    with serving(ls.load_model(file)) as served:
        ours = served.http.post(CHAT, json=body).json()
    assert gist(ours) == gist(theirs), theirs["choices"]
    assert gist(ours)[:2] == ("Let me see.", "" if has_tools else "Hello!")


TASK = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: questions.jsonl}}}}
test_split: test
doc_to_text: "{{{{question}}}}"
doc_to_target: "{{{{answer}}}}"
output_type: {name}
metric_list: [{{metric: {metric}}}]
"""


def test_lm_evaluation_harness_scores_a_chain(tmp_path, tiny, model_folder):
    (tmp_path / "questions.jsonl").write_text('{"question": "The lamp", "answer": "ff"}\n')
    more = "generation_kwargs: {max_gen_toks: 2, until: [x]}"
    (tmp_path / "a.yaml").write_text(
        TASK.format(name="generate_until", metric="exact_match") + more
    )
    (tmp_path / "b.yaml").write_text(TASK.format(name="loglikelihood", metric="perplexity"))

    def scores(port, chain):
        address = f"base_url=http://127.0.0.1:{port}/v1/completions"
        command = [sys.executable, "-m", "lm_eval", "run", "--model", "local-completions"]
        command += ["--model_args", f"model={model_folder},{address}", "--include_path", "."]
        command += ["--tasks", "generate_until,loglikelihood", "--output_path", "out.json"]
        command += ["--gen_kwargs", json.dumps({"chain": chain})]
        home = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | home, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-3000:]
        results = json.loads(max(tmp_path.glob("out*.json")).read_text())["results"]
        return results["generate_until"]["exact_match,none"], results["loglikelihood"][
            "perplexity,none"
        ]

    with serving(tiny) as served:
        found = [
            scores(served.port, chain) for chain in ("Allow([70])", "Allow([71, 72]) | TopK(1)")
        ]
    ids = tiny.encode("The lampff")
    count = len(ids) - len(tiny.encode("The lamp"))
    rows = torch.as_tensor(tiny.new_cache().logits(ids[:-1], count)).log_softmax(-1)
    perplexity = float((-rows[range(count), ids[-count:]].sum()).exp())
    assert found == [
        (1, pytest.approx(perplexity, rel=1e-3)),
        (0, pytest.approx(perplexity, rel=1e-3)),
    ]
