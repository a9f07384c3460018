"""Which tests each form of `scripts/test` runs. Plain `pytest` runs them all. Paths here are relative to tests/."""

# `scripts/test --quick` runs these files and folders, less the tests that are named below or that need real files.
QUICK = [
    "engine",
    "text/watch",
    "text/replies",
    "text/chat/test_template.py",
    "text/chat/test_sandbox.py",
    "checkpoint/test_files.py",
    "checkpoint/test_gguf_names.py",
    "evaluation/test_html_report.py",
    "evaluation/test_question_file.py",
    "evaluation/test_publishing.py",
    "evaluation/test_scores.py",
    "test_source.py",
    "test_tiers.py",
]
REAL_FILE_FIXTURES = {"shared", "smollm"}
NOT_QUICK = {
    "text/replies/test_call_grammar.py": ["test_the_very_ids_that_a_template_writes", "test_a_random_model"],
    "text/watch/test_against_reference.py": ["test_rewinds_across_reasoning"],
}

# Without `--all`, a test skips when it imports one of these.
PEER_MODULES = {
    "agents": "openai-agents",
    "llama_cpp": "llama-cpp-python",
    "playwright": "a browser",
    "pydantic_ai": "pydantic-ai",
    "trl": "TRL",
}
# Other libraries probe for Ray, so its tests are named instead.
NEED_RAY = {"evaluation/test_ray_workers.py": ["test_an_address_where_nothing_listens", "test_two_workers"]}

# Long tests that only `--all` runs, by the start of their names.
ONLY_WITH_ALL = {
    "text/chat/test_training.py": ["test_the_rule_holds_for_every_real_vocabulary", "test_the_rule_holds_under"],
    "audit/test_dataset.py": ["test_rows_that_tokenseam_wrote"],
    "audit/test_fine_tunes.py": ["test_what_peft_saves"],
    "audit/test_modelfile.py": ["test_ollama", "test_the_tables_of_real"],
    "audit/test_ollama.py": ["test_a_real_ollama"],
    "test_real_models.py": ["test_a_draft_model_changes_nothing", "test_prompt_lookup", "test_a_result_survives"],
    "evaluation/test_parity.py": ["test_scores_on_real", "test_a_few_shot_chat_on_real", "test_rolling_scores_and"],
    "runtimes/native/test_block_kernels.py": ["test_every_processor"],
    "runtimes/native/test_same_bits.py": ["test_every_processor", "test_the_server_answers_16_clients"],
    "runtimes/test_adapters.py": ["test_native_keeps_no_second_copy"],
    "runtimes/test_int8.py": ["test_native_stays_close_to_a_real_model"],
    "runtimes/test_kernel_memory.py": ["test_kernels_for_old_sizes"],
    "runtimes/test_torch.py": ["test_a_real_model_in_16_bits"],
    "server/test_serve_command.py": ["test_stock_lm_eval"],
}

# Without `--all`, these parameters take only the values listed. A key is a file, or file::start_of_a_test_name.
FEWER_VARIANTS = {
    "test_real_models.py": {"backend": ["native"]},
    "cli/test_evaluate_datasets.py": {"backend": ["native"]},
    "evaluation/test_parity.py": {"mode": ["0-shot", "few-shot chat"]},
    "runtimes/native/test_block_kernels.py": {"bench": ["host"]},
    "runtimes/native/test_kernels.py": {"bench": ["host"]},
    "runtimes/native/test_layer_kernels.py": {"bench": ["host"]},
    "runtimes/native/test_same_bits.py": {"threads": [2], "seed": [0]},
    "runtimes/native/test_same_bits.py::test_outputs_under_batching": {"dtype": ["float32"]},
    "runtimes/native/test_same_bits.py::test_a_draft_model": {"dtype": ["float32"]},
    "runtimes/test_adapters.py::test_logits_equal_pefts": {"backend": ["native"]},
}
