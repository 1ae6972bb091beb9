"""Other trainers' config keys, and ours for each: musubi-tuner, diffusion-pipe, finetrainers, DiffSynth."""

_RENAMED = {
    "model": "ckpt_path pretrained_model_name_or_path model_paths model_id_with_origin_paths",
    "transformer": "dit dit_path transformer_path transformer_id",
    "data": "dataset dataset_config dataset_path dataset_base_path dataset_metadata_path dataset_file "
    "data_root directory video_directory image_directory video_jsonl_file image_jsonl_file",
    "output": "output_dir output_path output_name",
    "cache": "cache_directory precomputation_dir",
    "frames": "num_frames target_frames max_frames frame_buckets",
    "fps": "target_fps frame_rate framerate",
    "buckets": "enable_bucket enable_ar_bucket",
    "text_tokens": "max_sequence_length",
    "method": "training_type train_architecture network_module trainable_models",
    "lora_rank": "network_dim rank dim",
    "lora_alpha": "network_alpha alpha",
    "init_lora": "network_weights init_from_existing lora_checkpoint pretrained_lora_path",
    "steps": "max_train_steps train_steps max_steps",
    "epochs": "max_train_epochs num_train_epochs num_epochs train_epochs max_epochs",
    "batch_size": "train_batch_size micro_batch_size_per_gpu",
    "accumulation": "gradient_accumulation_steps accumulate_grad_batches",
    "learning_rate": "lr",
    "schedule": "lr_scheduler",
    "warmup_steps": "lr_warmup_steps",
    "max_grad_norm": "gradient_clipping",
    "caption_dropout": "caption_dropout_p caption_dropout_rate",
    "shift": "discrete_flow_shift flow_shift",
    "precision": "mixed_precision dtype transformer_dtype",
    "gradient_checkpointing": "activation_checkpointing use_gradient_checkpointing",
    "checkpoint_every": "checkpointing_steps save_every_n_steps save_steps",
    "keep_checkpoints": "checkpointing_limit checkpoints_total_limit save_last_n_steps save_last_n_epochs",
    "sample_prompts": "validation_prompts validation_dataset_file",
    "sample_every": "sample_every_n_steps validation_steps",
}
_OTHERWISE = {
    "set 'height' and 'width'": "resolution resolutions max_pixels size_buckets video_resolution_buckets",
    "set 'checkpoint_every', in steps": "save_every_n_epochs checkpoint_every_n_epochs "
    "checkpoint_every_n_minutes",
    "set 'sample_every', in steps": "sample_every_n_epochs",
    "remove it, and raise 'epochs'": "num_repeats dataset_repeat",
    "set 'expert' to 'high' or 'low'": "dit_high_noise min_timestep max_timestep min_t max_t "
    "min_timestep_boundary max_timestep_boundary timestep_boundary",
    "give an fp8 file as 'transformer'": "fp8_base fp8_scaled layerwise_upcasting_modules",
    "remove it, as the encoders are those of 'model'": "vae t5 clip llm_path vae_path text_encoder_path",
    "remove it, as the optimiser is always AdamW": "optimizer optimizer_type optimizer_args",
    "remove it, as the same command goes on from the last checkpoint": "resume resume_from_checkpoint",
    "remove it, and give the command --sp-degree or --replicas": "pipeline_stages cp_degree dp_degree",
}

REMEDIES = {key: f"did you mean {ours!r}?" for ours, keys in _RENAMED.items() for key in keys.split()}
"""By another trainer's key: the end of the sentence that refuses it."""
REMEDIES |= {key: f"{remedy}." for remedy, keys in _OTHERWISE.items() for key in keys.split()}
