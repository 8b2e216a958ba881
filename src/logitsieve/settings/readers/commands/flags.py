"""llama.cpp's command-line flags."""

_SAME_NAME = """top_k top_p min_p dynatemp_range xtc_probability xtc_threshold repeat_penalty
    repeat_last_n frequency_penalty presence_penalty dry_multiplier dry_base dry_allowed_length
    dry_penalty_last_n mirostat adaptive_target adaptive_decay cfg_scale cfg_negative_prompt
    cfg_negative_prompt_file seed samplers logit_bias"""

SAMPLING = {
    "--temp": "temperature",
    "--temperature": "temperature",
    "--typical": "typical_p",
    "--typical-p": "typical_p",
    "--top-nsigma": "top_n_sigma",
    "--top-n-sigma": "top_n_sigma",
    "--dynatemp-exp": "dynatemp_exponent",
    "--mirostat-ent": "mirostat_tau",
    "--mirostat-lr": "mirostat_eta",
    "--tfs": "tfs_z",
    "--dry-sequence-breaker": "dry_sequence_breakers",
    **{f"--{name.replace('_', '-')}": name for name in _SAME_NAME.split()},
    "--sampling-seq": "samplers",
    "--sampler-seq": "samplers",
    "-l": "logit_bias",
    "-s": "seed",
}
"""Flags that take one value, and their settings. A setting is written with its first flag."""

SWITCHES = {
    "--ignore-eos": ("ignore_eos", True),
    "--penalize-nl": ("penalize_nl", True),
    "--no-penalize-nl": ("penalize_nl", False),
}

_GPT_OSS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.01}
BUNDLES = {"--gpt-oss-20b-default": _GPT_OSS, "--gpt-oss-120b-default": _GPT_OSS}

TELLING = {*SAMPLING, *SWITCHES, "-m", "--model"} - {"-l", "-s"}
"""Flags by which a command with no known program is taken for llama.cpp's."""

CONSTRAINTS = {"--grammar", "--grammar-file", "-j", "--json-schema", "-jf", "--json-schema-file"}
FILES = {"--models-preset"}

# llama.cpp refuses a flag that it lacks, so one that is not listed here belongs to a fork or a
# later build, and could be about sampling. A value is always the next argument.
OTHERS_WITH_A_VALUE = set(
    """--server-base -t --threads -tb --threads-batch -c --cpu-mask -cr --cpu-range --cpu-strict
    --prio --poll -cb --cpu-mask-batch -crb --cpu-range-batch --cpu-strict-batch --prio-batch
    --poll-batch -lcs --lookup-cache-static -lcd --lookup-cache-dynamic --ctx-size
    --kv-unified-per-slot -n --predict --n-predict -b --batch-size -ub --ubatch-size --keep -ctxcp
    --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -cram --cache-ram -p --prompt
    -sys --system-prompt -f --file -sysf --system-prompt-file --in-file -bf --binary-file -ptc
    --print-token-count --prompt-cache -r --reverse-prompt --in-prefix --in-suffix --pooling
    --attention -gan --grp-attn-n -gaw --grp-attn-w -ctk --cache-type-k -ctv --cache-type-v -np
    --parallel -ns --sequences -mm --mmproj -mmu --mmproj-url --image --audio --video
    --image-min-tokens --image-max-tokens --mtmd-batch-max-tokens --video-fps
    --video-timestamp-interval --video-ffmpeg-dir --rpc -lm --load-mode -lzm --lazy-mode --numa -dev
    --device -ot --override-tensor -ncmoe --n-cpu-moe --moe-cache-mib --moe-cache-cpu-share -ncffn
    --n-cpu-ffn -ngl --gpu-layers --n-gpu-layers -sm --split-mode -ts --tensor-split -mg --main-gpu
    -fit --fit -fitp --fit-print -fitt --fit-target -fitc --fit-ctx --override-kv --lora
    --lora-scaled --control-vector --control-vector-scaled -a --alias --tags -m --model --ple
    --shard -mu --model-url -dr --docker-repo -hf -hfr --hf-repo -hff --hf-file -hft --hf-token -o
    --output --embd-normalize --host --port --path --cors-origins --cors-methods --cors-headers
    --api-prefix --ui-config --webui-config --ui-config-file --webui-config-file --tools
    --tools-runtime --mcp-servers-config --mcp-servers-json --connect-code --api-key --api-key-file
    --ssl-key-file --ssl-cert-file --chat-template-kwargs -to --timeout --sse-ping-interval
    --threads-http --cache-reuse --slot-save-path --media-path --models-dir --models-max
    --models-memory-margin --reasoning-format -rea --reasoning --reasoning-effort --chat-template
    --chat-template-file -sps --slot-prompt-similarity --sleep-idle-seconds --log-file
    --log-prompts-dir -lv --verbosity --log-verbosity -hfd -hfrd --hf-repo-draft -td --threads-draft
    -tbd --threads-batch-draft -cd --cpu-mask-draft -crd --cpu-range-draft --cpu-strict-draft
    --prio-draft --poll-draft -cbd --cpu-mask-batch-draft -crbd --cpu-range-batch-draft
    --cpu-strict-batch-draft --prio-batch-draft --poll-batch-draft -ctkd --cache-type-k-draft -ctvd
    --cache-type-v-draft -otd --override-tensor-draft -ncmoed --n-cpu-moe-draft -devd --device-draft
    -ngld --gpu-layers-draft --n-gpu-layers-draft -md --model-draft -mmdev --mmproj-device
    --checkpoint-every-n-tokens -cpent --defrag-thold -dt --hf-file-v -hffv --hf-repo-v -hfv -hfrv
    --model-vocoder -mv --reasoning-budget-message --log-format --lora-base --logdir -ld --n-parts
    --gqa -gqa --eps -eps -spf --ngl --context-size --ctx-size-draft -mla --mla-use -amb
    --attention-max-batch -ser --reasoning-budget --control-vector-layer-range""".split()
)
OTHER_SWITCHES = set(
    """-h --help --usage --version -cl --cache-list --completion-bash --verbose-prompt
    --display-prompt --no-display-prompt --swa-full -kvu --kv-unified -no-kvu --no-kv-unified
    --cache-idle-slots --no-cache-idle-slots --context-shift --no-context-shift --perf --no-perf
    --show-timings --no-show-timings -e --escape --no-escape --prompt-cache-all --prompt-cache-ro
    -sp --special -cnv --conversation -no-cnv --no-conversation -st --single-turn -i --interactive
    -if --interactive-first -mli --multiline-input --in-prefix-bos --warmup --no-warmup --spm-infill
    -bs --backend-sampling -kvo --kv-offload -nkvo --no-kv-offload --repack -nr --no-repack
    --no-host -cb --cont-batching -nocb --no-cont-batching --mmproj-auto --no-mmproj
    --no-mmproj-auto --mmproj-offload --no-mmproj-offload --list-devices -cmoe --cpu-moe
    --check-tensors --op-offload --no-op-offload --mtp --dflash --eagle3 --reuse-port
    --cors-credentials --no-cors-credentials --ui-mcp-proxy --webui-mcp-proxy --no-ui-mcp-proxy
    --no-webui-mcp-proxy --ui-mcp-proxy-allow-private-urls --allow-unauthenticated-tools -ag --agent
    -no-ag --no-agent --ui --webui --no-ui --no-webui --connect --embedding --embeddings --rerank
    --reranking --cache-prompt --no-cache-prompt --metrics --props --slots --no-slots
    --media-allow-private-urls --models-autoload --no-models-autoload --jinja --no-jinja
    --reasoning-preserve --no-reasoning-preserve --skip-chat-parsing --no-skip-chat-parsing
    --prefill-assistant --no-prefill-assistant --lora-init-without-apply --simple-io --log-disable
    --log-jsonl --no-log-jsonl -v --verbose --log-verbose --offline --log-prefix --no-log-prefix
    --log-timestamps --no-log-timestamps --spec-draft-cpu-moe -cmoed --cpu-moe-draft
    --spec-draft-backend-sampling --no-spec-draft-backend-sampling --mlock --mmap --no-mmap -dio
    --direct-io -ndio --no-direct-io --license -ins --instruct -cml --chatml --memory-f32 --low-vram
    --mul-mat-q
    --no-mul-mat-q -nommq --log-enable --log-new --log-append --random-prompt
    --slots-endpoint-disable --dump-kv-cache -dkvc --embd-gemma-default --spec-default -fmoe -rtr
    --run-time-repack --nobrowser --server""".split()
)
MAY_HAVE_A_VALUE = {"-fa", "--flash-attn", "-co", "--color", "--log-colors", "--numa"}
"""These took no value in earlier builds."""
OTHER_FAMILIES = ("--rope-", "--yarn-", "--draft", "--spec-")
"""All that begin so take a value, except those listed as switches."""


def takes_a_value(flag: str) -> bool:
    if flag in OTHER_SWITCHES or flag in MAY_HAVE_A_VALUE:
        return False
    tables = (SAMPLING, CONSTRAINTS, FILES, OTHERS_WITH_A_VALUE)
    return any(flag in table for table in tables) or flag.startswith(OTHER_FAMILIES)


def is_known(flag: str) -> bool:
    tables = (SWITCHES, BUNDLES, OTHER_SWITCHES, MAY_HAVE_A_VALUE)
    return takes_a_value(flag) or any(flag in table for table in tables)
