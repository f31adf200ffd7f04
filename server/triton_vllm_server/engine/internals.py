"""Every name and signature of vLLM that we rely on, and a check that says which one has changed.

A key is a module under `vllm`, or the modules that releases have had it in, newest first. Under it:

    name                     exists
    name(first, keyword=)    can be called so, with `first` in that place; `self` is left out
    Class: one two           has these attributes or fields
    this or that             one of two entries holds, where releases differ

Code takes a name that has moved from `find`, and imports the others as usual.
"""

import contextlib
import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

Listing = Mapping[str, list[str]]

INTERNALS: Listing = {
    # Arguments
    "config": [
        "ModelConfig: dtype hf_config hf_text_config is_multimodal_model max_logprobs",
        "ModelConfig: max_model_len quantization runner_type get_vocab_size get_hidden_size",
        "ModelConfig: embedding_size get_total_num_hidden_layers",
        "ModelConfig: architectures convert_type get_head_size get_num_experts registry",
        "ModelConfig: architecture get_total_num_kv_heads renderer_num_workers skip_tokenizer_init",
        "ModelConfig: generation_config override_generation_config revision tokenizer_revision",
        "ModelConfig: get_diff_sampling_param get_pooling_task try_get_generation_config",
        "KVTransferConfig: kv_connector kv_connector_extra_config kv_load_failure_policy kv_role",
        "ModelConfig: is_hybrid use_mla",
        "SpeculativeConfig: method",
        "ParallelConfig: worker_extension_cls",
        "VllmConfig: structured_outputs_config",
        "CacheConfig: gpu_memory_utilization kv_cache_memory_bytes",
        "ParallelConfig: data_parallel_size distributed_executor_backend numa_bind worker_cls",
        "ParallelConfig: world_size",
        "SchedulerConfig: disable_chunked_mm_input enable_chunked_prefill",
        "SchedulerConfig: long_prefill_token_threshold",
        "SchedulerConfig: async_scheduling policy scheduler_cls stream_interval",
        "VllmConfig: lora_config model_config scheduler_config speculative_config",
    ],
    "engine.arg_utils": [
        "AsyncEngineArgs.from_cli_args(args)",
        "AsyncEngineArgs.create_engine_config(usage_context)",
        "AsyncEngineArgs.create_model_config()",
        "AsyncEngineArgs: allowed_local_media_path allowed_media_domains data_parallel_backend",
        "AsyncEngineArgs: data_parallel_size data_parallel_size_local device_ids nnodes",
        "AsyncEngineArgs: distributed_executor_backend enable_lora max_lora_rank max_loras",
        "AsyncEngineArgs: pipeline_parallel_size reasoning_parser_plugin",
        "AsyncEngineArgs: tensor_parallel_size gpu_memory_utilization",
        "AsyncEngineArgs: hf_overrides load_format model_impl worker_extension_cls",
    ],
    "entrypoints.common.cli_args | entrypoints.launchers.cli_args": [
        "BaseFrontendArgs: chat_template chat_template_content_format",
        "BaseFrontendArgs: default_chat_template_kwargs tool_parser_plugin",
        "make_arg_parser(parser)",
        "validate_parsed_serve_args(args)",
    ],
    "entrypoints.common.cli_args | entrypoints.launchers.launcher": [
        "validate_api_server_args(args)"
    ],
    "lora.model_manager": ["LoRAModelManager: _get_lora_layer_weights get_adapter"],
    "lora.peft_helper": ["PEFTHelper"],
    "transformers_utils.repo_utils": ["get_hf_file_to_dict(file_name, model, revision)"],
    "v1.engine.core": ["EngineCoreProc.run_engine_core"],  # patched
    "v1.structured_output.backend_xgrammar": [
        "XgrammarBackend: tokenizer vocab_size",
        "XgrammarBackend.compile_grammar(request_type, grammar_spec)",
    ],
    "v1.structured_output.request": ["get_structured_output_key(params)"],
    "platforms": [
        "current_platform.is_cpu()",
        "current_platform.is_cuda()",
        "current_platform.is_cuda_alike()",
        "current_platform.get_device_name(device_id)",
        "current_platform.get_device_total_memory()",
    ],
    "platforms.interface": ["in_wsl()"],
    "reasoning": [
        "ReasoningParserManager.get_reasoning_parser(name)",
        "ReasoningParserManager.import_reasoning_parser(plugin_path)",
    ],
    "tool_parsers": [
        "ToolParser.extract_tool_calls(model_output, request)",
        "ToolParser: extract_tool_calls_streaming supports_required_and_named",
        "ToolParserManager.get_tool_parser(name)",
        "ToolParserManager.import_tool_parser(plugin_path)",
        "ToolParserManager.register_lazy_module(name, module_path, class_name)",
    ],
    "entrypoints.generate.base.protocol": [
        "DeltaMessage: content",
        "ExtractedToolCallInformation: content tool_calls tools_called",
    ],
    "renderers.hf": ["resolve_chat_template(tokenizer, chat_template, tools, model_config=)"],
    "tokenizers": ["cached_tokenizer_from_config(model_config)"],
    "utils.mistral": ["is_mistral_tokenizer(obj)"],
    "usage.usage_lib": ["UsageContext.OPENAI_API_SERVER"],
    "utils.argparse_utils": ["FlexibleArgumentParser"],
    "model_executor.models.registry": [
        "ModelRegistry.get_supported_archs()",
        "ModelRegistry.inspect_model_cls(architectures, model_config)",
        "ModelRegistry.register_model(model_arch, model_cls)",
        "_ModelInfo: supports_transcription supports_transcription_only",
    ],
    # Checkpoints that vLLM cannot read or run itself
    "model_executor.model_loader.default_loader": [
        "DefaultModelLoader.get_all_weights(model_config, model)"
    ],
    "model_executor.layers.pooler": ["DispatchPooler.for_embedding(pooler_config)"],
    # The engine
    "v1.engine.utils": ["get_mp_context()"],  # patched, since on a CPU it would never fork
    "model_executor.models.llama": ["LlamaForCausalLM"],
    "v1.engine.async_llm": [
        "AsyncLLM.from_vllm_config(vllm_config, usage_context=)",
        "AsyncLLM.add_lora(lora_request)",
        "AsyncLLM.remove_lora(lora_id)",
        "AsyncLLM.shutdown(timeout=)",
        "AsyncLLM: engine_core errored get_supported_tasks input_processor is_sleeping",
        "AsyncLLM: observability_config output_handler output_processor renderer reset_mm_cache",
    ],
    "v1.engine.core_client": [
        "AsyncMPClient: abort_requests_async add_request_async get_output_async"
    ],
    "v1.engine": [
        "EngineCoreEventType: QUEUED SCHEDULED",
        "EngineCoreRequest: arrival_time external_req_id mm_features params prompt_token_ids",
        "EngineCoreRequest: reasoning_ended reasoning_parser_kwargs request_id sampling_params",
        "EngineCoreOutput: events finish_reason new_prompt_logprobs_tensors",
        "EngineCoreOutput: new_token_ids pooling_output prefill_stats request_id stop_reason",
        "EngineCoreOutput: new_logprobs or EngineCoreOutputs: packed_logprobs",
        "EngineCoreOutputs: engine_index outputs scheduler_stats timestamp",
    ],
    "v1.engine.input_processor": [
        "InputProcessor: generation_config_fields",
        "InputProcessor.process_inputs(request_id, prompt, params, supported_tasks=, priority=,"
        " lora_request=, trace_headers=)",
    ],
    "v1.engine.output_processor": [
        "OutputProcessor.do_tracing(engine_core_output, req_state, iteration_stats)"
    ],
    "v1.engine.exceptions": ["EngineDeadError"],
    "exceptions": ["VLLMClientError", "VLLMValidationError: parameter"],
    "envs": ["environment_variables"],
    "lora.request": ["LoRARequest(lora_name, lora_int_id, lora_path)"],
    "v1.metrics.stats": [
        "PrefillStats: num_cached_tokens",
        "PrefixCacheStats: hits queries",
        "SchedulerStats: kv_cache_usage num_running_reqs num_skipped_waiting_reqs",
        "SchedulerStats: num_waiting_reqs prefix_cache_stats spec_decoding_stats",
    ],
    # The scheduler, which we subclass
    "v1.core.sched.scheduler": [
        "Scheduler.get_grammar_bitmask(scheduler_output)",
        "Scheduler._preempt_request(request, timestamp)",
        "Scheduler: max_num_running_reqs max_num_scheduled_tokens requests running schedule",
        "Scheduler: need_mamba_block_aligned_split num_spec_tokens scheduler_config",
        "Scheduler: add_request kv_cache_config num_lookahead_tokens vllm_config waiting",
        "Scheduler.update_draft_token_ids(draft_token_ids)",
        "Scheduler.update_from_output(scheduler_output, model_runner_output)",
        "Scheduler: block_size get_request_counts make_spec_decoding_stats",
    ],
    "v1.core.kv_cache_manager": [  # patched
        "KVCacheManager: allocate_slots block_pool empty_kv_cache_blocks enable_caching",
        "KVCacheManager.free(request)",
        "KVCacheManager.get_computed_blocks(request)",
    ],
    "v1.core.block_pool": [
        "BlockPool.cache_full_blocks(request, blocks, num_cached_blocks, num_full_blocks,"
        " block_size, kv_cache_group_id)",
        "BlockPool.get_cached_block(block_hash, kv_cache_group_ids)",
        "BlockPool.touch(blocks)",
        "BlockPool: free_blocks get_new_blocks get_num_free_blocks null_block",
    ],
    "v1.structured_output": ["StructuredOutputManager: _grammar_bitmask tokenizer"],
    "v1.structured_output.backend_types": [
        "StructuredOutputGrammar: accept_tokens fill_bitmask is_terminated rollback",
    ],
    "v1.spec_decode.metrics": ["SpecDecodingStats: new num_accepted_tokens num_draft_tokens"],
    "v1.kv_cache_interface": ["KVCacheConfig"],
    "v1.core.sched.async_scheduler": ["AsyncScheduler"],
    "v1.core.sched.output": [
        "GrammarOutput(structured_output_request_ids, grammar_bitmask)",
        "GrammarOutput: grammar_bitmask structured_output_request_ids",
        "SchedulerOutput: scheduled_spec_decode_tokens",
        "SchedulerOutput: num_scheduled_tokens preempted_req_ids total_num_scheduled_tokens",
    ],
    "v1.request": [
        "Request: is_prefill_chunk num_computed_tokens num_prompt_tokens sampling_params",
        "Request: arrival_time is_finished num_tokens priority status __lt__",
        "Request: all_token_ids block_hashes cache_salt num_output_tokens spec_token_ids",
        "Request: max_tokens mm_features structured_output_request",
        "RequestStatus: PREEMPTED RUNNING WAITING",
    ],
    # Prompts
    "renderers": [
        "ChatParams: chat_template_kwargs with_defaults",
        "TokenizeParams: add_special_tokens max_total_tokens truncate_prompt_tokens",
        "TokenizeParams: max_output_tokens max_output_tokens_param truncation_side",
        "BaseRenderer._tokenize_prompt(prompt, params)",  # patched
        "BaseRenderer: _executor",  # patched
        "BaseRenderer.render_cmpl(prompts, tok_params)",
        "BaseRenderer.render_cmpl_async(prompts, tok_params)",
        "BaseRenderer: default_chat_tok_params default_cmpl_tok_params get_tokenizer tokenizer",
        "BaseRenderer.get_eos_token_id()",
    ],
    "renderers.online_renderer": [
        "OnlineRenderer: parser use_harmony",
        "OnlineRenderer: chat_template_content_format default_chat_template_kwargs"
        " or OnlineRenderer: chat_template_config effective_chat_template_kwargs",
        "OnlineRenderer.render_chat(request)",
        "OnlineRenderer.preprocess_chat(request, messages, default_template,"
        " default_template_content_format, default_template_kwargs, tool_dicts=, skip_mm_cache=)"
        " or OnlineRenderer.preprocess_chat(request, messages, tool_dicts=, skip_mm_cache=)",
    ],
    "entrypoints.openai.chat_completion.protocol": [
        "ChatCompletionRequest: build_chat_params build_tok_params extract_structured_outputs",
    ],
    "parser.abstract_parser": [
        "Parser: count_reasoning_tokens is_reasoning_end reasoning_parser_cls tool_parser_cls",
        "Parser.parse(model_output, request, enable_auto_tools=, model_output_token_ids=)",
        "Parser.parse_delta(delta_text, delta_token_ids, request, prompt_token_ids=, finished=)",
    ],
    "entrypoints.pooling.scoring.io_processor": [
        "CrossEncoderIOProcessor: get_request_factory_online render"
    ],
    "entrypoints.pooling.scoring.protocol": ["ScoreDataRequest: data_1 data_2 max_tokens_per_doc"],
    "renderers.types | renderers.chat_utils.chat_template | renderers.chat_utils"
    " | entrypoints.chat_utils": ["ChatTemplateConfig"],
    "renderers.chat_utils | entrypoints.chat_utils": ["load_chat_template(chat_template)"],
    "model_executor.models.idefics3": ["Idefics3ProcessingInfo.get_num_patches"],  # patched
    # Requests and answers
    "sampling_params": [
        "BeamSearchParams(beam_width=, max_tokens=, temperature=, ignore_eos=, length_penalty=,"
        " include_stop_str_in_output=)",
        "RepetitionDetectionParams",
        "SamplingParams: allowed_token_ids bad_words detokenize extra_args logit_bias",
        "SamplingParams: logprob_token_ids sampling_type",
        "SamplingParams: repetition_detection skip_clone structured_outputs",
        "SamplingParams: all_stop_token_ids bad_words_token_ids thinking_token_budget",
        "SamplingParams.update_from_generation_config(generation_config, eos_token_id)",
        "SamplingParams.update_from_tokenizer(tokenizer)",
        "SamplingParams: num_logprobs prompt_logprobs",
        "SamplingParams._validate_structured_outputs(model_config, structured_outputs_config,"
        " tokenizer)",  # patched
        "SamplingType.RANDOM_SEED",
        "StructuredOutputsParams",
    ],
    "pooling_params": ["PoolingParams(task=, dimensions=, use_activation=)"],
    "entrypoints.generate.beam_search.online": [
        "BeamSearchOnlineMixin.beam_search(prompt, request_id, params, lora_request)"
    ],
    "v1.engine.detokenizer": [
        "IncrementalDetokenizer.from_new_request(tokenizer, request)",
        "IncrementalDetokenizer.get_next_output_text(finished, delta=)",
        "IncrementalDetokenizer.update(new_token_ids, stop_terminated)",
    ],
    "tokenizers.detokenizer_utils": ["convert_ids_list_to_tokens(tokenizer, token_ids)"],
    "utils.async_utils": ["make_async(func, executor=)"],
    # Speech
    "config.speech_to_text": [
        "SpeechToTextConfig: allow_audio_chunking max_audio_clip_s sample_rate",
        "SpeechToTextParams: audio hotwords language model_config request_prompt stt_config",
        "SpeechToTextParams: task_type to_language",
    ],
    "model_executor.model_loader": [
        "get_model_cls(model_config)",
        "register_model_loader(load_format)",
    ],
    "model_executor.models.whisper": [
        "WhisperForConditionalGeneration: get_generation_prompt get_speech_to_text_config",
        "WhisperForConditionalGeneration: get_language_detection_prompt get_language_token_ids",
        "WhisperForConditionalGeneration: no_space_languages parse_language_detection_output",
        "WhisperForConditionalGeneration: post_process_output validate_language",
        "WhisperForConditionalGeneration: supports_explicit_language_detection",
    ],
    "renderers.inputs.preprocess": ["parse_model_prompt(model_config, prompt)"],
}

CPU_INTERNALS: Listing = {
    "config": [
        "CompilationConfig: backend mode",
        "ModelConfig: attn_type enable_prompt_embeds is_encoder_decoder is_mm_prefix_lm",
        "ModelConfig: logits_processors logprobs_mode",
        "ParallelConfig: world_size_across_dp",
        "VllmConfig: additional_config kv_transfer_config",
    ],
    "engine.arg_utils": [
        "AsyncEngineArgs: compilation_config enforce_eager kv_cache_memory_bytes max_num_seqs",
        "AsyncEngineArgs: worker_cls",
    ],
    "v1.worker.cpu_worker": [
        "CPUWorker.execute_model(scheduler_output)",
        "CPUWorker.initialize_from_config(kv_cache_config)",
        "CPUWorker.sample_tokens(grammar_output)",
        "CPUWorker: load_model model_runner",
    ],
    # The layers that a plan is read from
    "model_executor.model_loader": [
        "BaseModelLoader.load_weights(model, model_config)",
        "get_model_loader(load_config)",
    ],
    "model_executor.layers.activation": [
        "GELU",
        "GeluAndMul: approximate",
        "NewGELU",
        "SiluAndMul",
    ],
    "model_executor.layers.attention": [
        "Attention.forward(query, key, value)",
        "Attention: attn_type head_size head_size_v impl kv_sharing_target_layer_name layer_name",
        "Attention: num_kv_heads sliding_window",
        "MMEncoderAttention: head_size num_kv_heads scale",
    ],
    "model_executor.layers.layernorm": [
        "GemmaRMSNorm: variance_epsilon weight",
        "RMSNorm: variance_epsilon variance_size_override weight",
    ],
    "model_executor.layers.linear": [
        *("ColumnParallelLinear", "ReplicatedLinear", "RowParallelLinear"),
        "LinearBase: quant_method return_bias skip_bias_add tp_size",
        "UnquantizedLinearMethod: apply process_weights_after_loading",
    ],
    "model_executor.layers.logits_processor": [
        "LogitsProcessor.forward(lm_head, hidden_states)",
        "LogitsProcessor: logits_as_input org_vocab_size scale soft_cap",
    ],
    "model_executor.layers.rotary_embedding": ["RotaryEmbedding: head_size is_neox_style"],
    "model_executor.layers.rotary_embedding.phi3_long_rope_scaled_rope": [
        "Phi3LongRoPEScaledRotaryEmbedding: original_max_position_embeddings use_long_rope"
    ],
    "model_executor.layers.vocab_parallel_embedding": [
        *("UnquantizedEmbeddingMethod", "VocabParallelEmbedding")
    ],
    "model_executor.models.interfaces": ["SupportsMultiModal: embed_input_ids embed_multimodal"],
    "v1.attention.backends.cpu_attn": [
        "CPUAttentionBackendImpl: alibi_slopes logits_soft_cap scale sinks"
    ],
    # What our runner takes from the scheduler, and gives back
    "v1.core.sched.output": [
        "CachedRequestData: new_block_ids num_computed_tokens req_ids resumed_req_ids",
        "NewRequestData: block_ids lora_request mm_features num_computed_tokens pooling_params",
        "NewRequestData: prompt_token_ids req_id sampling_params",
        "SchedulerOutput: finished_req_ids free_encoder_mm_hashes scheduled_cached_reqs",
        "SchedulerOutput: scheduled_encoder_inputs scheduled_new_reqs",
    ],
    "v1.outputs": [
        "DraftTokenIds(req_ids, draft_token_ids)",
        "EMPTY_MODEL_RUNNER_OUTPUT",
        "LogprobsLists: slice_request",
        "LogprobsTensors(logprob_token_ids, logprobs, selected_token_ranks)",
        "ModelRunnerOutput(req_ids, req_id_to_index, sampled_token_ids, logprobs,"
        " prompt_logprobs_dict, pooler_output=)",
    ],
    "v1.pool.metadata": [
        "PoolingMetadata(prompt_lens, prompt_token_ids, prompt_token_ids_cpu, pooling_params,"
        " pooling_states)",
        "PoolingMetadata.build_pooling_cursor(num_scheduled_tokens_np, seq_lens_cpu, device=)",
        "PoolingStates()",
    ],
    "multimodal.utils": ["group_and_batch_mm_kwargs(mm_kwargs)"],
    "lora.layers": ["LoRAMapping(index_mapping, prompt_mapping, is_prefill=)"],
    "lora.worker_manager": ["WorkerLoRAManager: add_adapter list_adapters set_active_adapters"],
    # All that follows is patched, for the models that vLLM runs itself.
    "v1.sample.rejection_sampler": [
        "expand_batch_to_tokens(x, cu_num_tokens, num_tokens, replace_from=, replace_to=)"
    ],
    "v1.sample.ops.topk_topp_sampler": ["apply_top_k_top_p(logits, k, p)"],
    "lora.model_manager": ["LoRAModelManager.activate_adapter(lora_id)"],
    "lora.ops.torch_ops.lora_ops": [
        "bgmv_expand(inputs, lora_b_weights, output_tensor, lora_indices_tensor)",
        "bgmv_expand_slice(inputs, lora_b_weights, output_tensor, lora_indices_tensor,"
        " slice_offset, slice_size)",
    ],
    "lora.punica_wrapper.punica_cpu": [
        "bgmv_expand",
        "bgmv_expand_slice",
        "PunicaWrapperCPU.add_lora_logits(y, x, lora_a_stacked, lora_b_stacked, scale)",
        "PunicaWrapperCPU.add_lora_linear(y, x, lora_a_stacked, lora_b_stacked, scale,"
        " output_slices)",
        "PunicaWrapperCPU: sampler_indices token_lora_indices update_metadata",
    ],
    "v1.worker.gpu_model_runner": [
        "GPUModelRunner._get_prompt_logprobs_dict(hidden_states, num_scheduled_tokens)",
        "GPUModelRunner: discard_request_mask input_batch num_prompt_logprobs query_start_loc",
    ],
}

_REMOVED = ("v1.worker.gpu_model_runner",)  # the V1 runner, gone from 0.34 with its faults


def find(name: str) -> Any:
    """A listed class or function, wherever this release has it. None if its module is removed."""
    for modules, entries in (*INTERNALS.items(), *CPU_INTERNALS.items()):
        if any(_path(entry)[0] == name for entry in entries):
            module = _import(modules)
            return module and getattr(module, name)
    raise LookupError(f"{name} is not listed in {__name__}")


def differences() -> list[str]:
    """How the installed vLLM departs from the list. This imports much of it, which is slow."""
    return list(compare(INTERNALS))


def compare(listing: Listing) -> Iterator[str]:
    causes = set()  # one broken library fails most modules
    for modules, entries in listing.items():
        try:
            module = _import(modules)
        except Exception as error:
            if (cause := f"{type(error).__name__}: {error}") not in causes:
                causes.add(cause)
                yield f"vllm.{modules} cannot be imported: {cause}"
            continue
        for entry in entries if module else ():
            found = [list(_compare_entry(module, each)) for each in entry.split(" or ")]
            yield from (f"{module.__name__}.{each}" for each in min(found, key=len))


def _import(modules: str) -> Any:
    *newer, oldest = (f"vllm.{name}" for name in modules.split(" | "))
    for name in (*newer, oldest):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            is_absent = f"{name}.".startswith(f"{error.name}.")  # and not something that it needs
            if not is_absent or (name == oldest and modules not in _REMOVED):
                raise
    return None


def _path(entry: str) -> list[str]:
    return entry.partition("(")[0].partition(":")[0].split(".")


def _compare_entry(found: Any, entry: str) -> Iterator[str]:
    path = ".".join(_path(entry))
    for part in _path(entry):
        if not hasattr(found, part):
            yield f"{path} is missing"
            return
        found = getattr(found, part)
    if attributes := entry.partition(":")[2].split():
        known = _attributes(found)
        yield from (f"{path}.{name} is missing" for name in attributes if name not in known)
    elif "(" in entry and not _accepts(found, entry.partition("(")[2].rstrip(")")):
        yield f"{entry} is now {path}({', '.join(inspect.signature(found).parameters)})"


def _attributes(cls: type) -> set[str]:
    """With no instance to ask, these include every name that a constructor mentions."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names.update(inspect.get_annotations(base))
        for constructor in ("__init__", "__post_init__"):
            with contextlib.suppress(KeyError, AttributeError):
                names.update(inspect.unwrap(vars(base)[constructor]).__code__.co_names)
    return names


def _accepts(function: Any, call: str) -> bool:
    """A parameter that we pass by position may be renamed, but not moved."""
    signature = inspect.signature(function)
    words = [*{"self"}.intersection(signature.parameters), *call.replace(",", " ").split()]
    keywords = {word[:-1]: word[:-1] for word in words if word.endswith("=")}
    positional = [word for word in words if not word.endswith("=")]
    try:
        bound = signature.bind(*positional, **keywords).arguments
    except TypeError:
        return False
    return all(bound.get(word) == word for word in positional if word in signature.parameters)
