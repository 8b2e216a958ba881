"""The names in a request or a call that are not sampling settings."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MARKS = {
    "transformers": _names(
        """transformers_version _from_model_config bos_token_id eos_token_id pad_token_id
        decoder_start_token_id use_cache cache_implementation num_return_sequences
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
        renormalize_logits remove_invalid_values diversity_penalty max_time stop_strings"""
    ),
    "llama.cpp": _names(
        """n_predict n_probs n_keep n_indent n_discard n_cmpl cache_prompt id_slot slot_id
        t_max_predict_ms return_tokens timings_per_token post_sampling_probs response_fields
        image_data backend_sampling return_progress"""
    ),
    "ollama": _names(
        """keep_alive num_predict num_ctx num_keep num_batch num_gpu num_thread main_gpu use_mmap
        use_mlock low_vram numa think raw"""
    ),
    "sglang": _names("return_logprob logprob_start_len top_logprobs_num"),
    "koboldcpp": _names("max_context_length genkey trim_stop bypass_eos render_special"),
    "text-generation-webui": _names(
        "truncation_length auto_max_new_tokens max_tokens_second instruction_template"
    ),
}
"""Names that only one engine has."""

HINTS = {
    "koboldcpp": _names("sampler_order rep_pen rep_pen_range rep_pen_slope sampler_seed"),
    "text-generation-webui": _names(
        "sampler_priority repetition_penalty_range dynamic_temperature dynatemp_low dynatemp_high"
    ),
    "ollama": _names("template context images format"),
    "sglang": _names("text input_ids"),
}
"""Names that point to an engine if no mark does, though other programs have them too."""

OPENAI = _names("model messages prompt input extra_body")
REPLIES = _names("choices usage done_reason results")

CONSTRAINTS = _names(
    """grammar grammar_string json_schema response_format regex ebnf structured_outputs guided_json
    guided_regex guided_choice guided_grammar guided_decoding structural_tag
    reasoning_budget_tokens"""
)
"""These mask tokens, or force some, before the sampler runs."""

OPAQUE = _names("preset vllm_xargs extra_args custom_params generation_config")
"""These name a file or feed code, and so can stand for any setting."""

FREE_FORM = _names("messages tools tool_choice format metadata functions text")
"""What these hold is the user's own, and may have any names."""

NOT_SAMPLING = OPENAI.union(
    *MARKS.values(),
    HINTS["ollama"],
    HINTS["sglang"],
    FREE_FORM,
    _names(
        """stream stream_options stop n max_tokens max_completion_tokens max_new_tokens max_length
        max_output_tokens logprobs top_logprobs prompt_logprobs parallel_tool_calls user echo suffix
        best_of system chat_template chat_template_kwargs add_generation_prompt
        continue_final_message skip_special_tokens spaces_between_special_tokens store lora
        reasoning reasoning_effort reasoning_format instructions length_penalty early_stopping
        include_stop_str_in_output truncate_prompt_tokens output_kind detokenize watermarking
        flat_logprobs skip_clone timeout extra_headers priority request_id add_special_tokens
        memory stop_sequence stopping_strings quiet add_bos_token enable_thinking static_cache
        mode character prompt_lookup_num_tokens inputs attention_mask
        token_type_ids pixel_values past_key_values streamer stopping_criteria tokenizer
        assistant_model synced_gpus draft_model adapters verbose"""
    ),
)
