"""llama.cpp's command-line flags."""

_SAME_NAME = """top_k top_p min_p dynatemp_range xtc_probability xtc_threshold repeat_penalty
    repeat_last_n frequency_penalty presence_penalty dry_multiplier dry_base dry_allowed_length
    dry_penalty_last_n mirostat adaptive_target adaptive_decay cfg_scale seed samplers logit_bias"""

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

CONSTRAINTS = {"--grammar", "--grammar-file", "-j", "--json-schema", "-jf", "--json-schema-file"}

# A value is always the next argument, and a prompt can look like a flag, so these must be known.
OTHERS_WITH_A_VALUE = CONSTRAINTS | set(
    """-m --model -mu --model-url -hf -hfr --hf-repo -hff --hf-file -hft --hf-token -md
    --model-draft -mm --mmproj -a --alias -p --prompt -f --file -sys --system-prompt -sysf
    --system-prompt-file -r --reverse-prompt --in-prefix --in-suffix --prompt-cache --image
    --chat-template --chat-template-file --chat-template-kwargs -n --predict --n-predict -c
    --ctx-size -b --batch-size -ub --ubatch-size --keep -t --threads -tb --threads-batch -np
    --parallel -ngl --gpu-layers --n-gpu-layers -ngld -sm --split-mode -ts --tensor-split -mg
    --main-gpu -dev --device -ot --override-tensor -ncmoe --n-cpu-moe -ctk --cache-type-k -ctv
    --cache-type-v -fit --fit --numa -lm --load-mode --override-kv --lora --host --port --api-key
    -to --timeout --log-file -lv -rea --reasoning --reasoning-format --reasoning-budget --prio
    --cfg-negative-prompt --cfg-negative-prompt-file""".split()
)

# Words that are not flags are passed over, so a harmless value needs no more than this.
OTHERS = set(
    """-fa --flash-attn -co --color -i -if -ins -cml -cnv -no-cnv -st -e -sp -v -cb -nkvo -cmoe
    --interactive --interactive-first --instruct --multiline-input --jinja --mlock --no-mmap
    --no-display-prompt --log-disable --control-vector-layer-range --escape --verbose""".split()
)
OTHER_FAMILIES = ("--rope-", "--yarn-", "--draft", "--spec-")
