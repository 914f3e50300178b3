"""The settings that DeepSpeed 0.20 and Accelerate 1.x read. A live test keeps the lists true."""

from __future__ import annotations

from shardwright.commands.doctor.reading.flags import name_set

_STAGE3 = name_set(
    """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance gather_16bit_weights_on_model_save module_granularity_threshold use_all_reduce_for_fetch_params
    allgather_sequential"""
)
_GATHER = "gather_16bit_weights_on_model_save"
#: Keys of `zero_optimization`, each with the usual spellings of the same setting.
SPELLINGS = {name: [f"stage3_{name}"] for name in _STAGE3} | {
    "stage3_gather_fp16_weights_on_model_save": [f"stage3_{_GATHER}", _GATHER],
    "cpu_offload": ["offload_optimizer"],
    "cpu_offload_param": ["offload_param"],
}
_BF16 = name_set(
    "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
)
_FP16 = name_set(
    """enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
    min_loss_scale fp16_master_weights_and_grads"""
)

#: Sections in which DeepSpeed refuses a key that it does not know.
STRICT = {
    "zero_optimization": _STAGE3
    | {f"stage3_{name}" for name in _STAGE3}
    | name_set(
        """stage contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
        allgather_partitions allgather_bucket_size overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step
        load_from_fp32_weights elastic_checkpoint offload_param offload_optimizer zenflow reflow sub_group_size
        cpu_offload_param cpu_offload_use_pin_memory cpu_offload stage3_gather_fp16_weights_on_model_save
        ignore_unused_parameters legacy_stage1 round_robin_gradients parameter_alignment zero_hpz_partition_size
        zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients memory_efficient_linear
        pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks
        save_muon_momentum_buffer_in_memory leaf_module"""
    ),
    "zero_optimization.offload_param": name_set("device nvme_path buffer_count buffer_size max_in_cpu pin_memory"),
    "zero_optimization.offload_optimizer": name_set(
        """device nvme_path buffer_count pin_memory pipeline_read pipeline_write fast_init ratio super_offload
        cpuadam_cores_perc"""
    ),
    "fp16": _FP16,
    "bf16": _BF16,
    "bfloat16": _BF16,
}

#: Sections in which it ignores one. The empty name is the top level.
LENIENT = {
    "": name_set(
        """activation_checkpointing aio autotuning bf16 bfloat16 checkpoint comet comms_logger communication_data_type
        compile csv_monitor data_efficiency data_parallel_size data_types dataloader_drop_last datastates_ckpt
        deterministic_mode disable_allgather disable_python_gc dump_state expert_parallel flops_profiler fp16
        gradient_accumulation_steps gradient_allreduce_op gradient_clipping gradient_predivide_factor hybrid_engine
        log_level managed_gradient_accumulation memory_breakdown optimizer pipeline prescale_gradients quantization
        scheduler seq_parallel_communication_data_type sequence_parallel_size steps_per_print tensor_parallel
        tensorboard timers torch_autocast train_batch_size train_micro_batch_size_per_gpu
        use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown wandb weight_quantization
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer zero_optimization"""
    ),
    "checkpoint": name_set(
        "tag_validation load_universal use_node_local_storage parallel_write checkpoint_serialization writer"
    ),
    "data_types": name_set("grad_accum_dtype param_dtype buffer_dtype keep_in_fp32_modules"),
    "optimizer": name_set("type params legacy_fusion"),
    "scheduler": name_set("type params"),
}

#: Keys that earlier releases took and 0.20 refuses.
REMOVED = {
    "": name_set(
        """nebula compression_training amp quantize_training sparse_gradients eigenvalue sparse_attention elasticity
        graph_harvesting curriculum_learning progressive_layer_drop"""
    ),
    "zero_optimization": name_set("mics_shard_size mics_hierarchical_params_gather zeropp_loco_param"),
    "bf16": _FP16 - _BF16,
    "bfloat16": _FP16 - _BF16,
}

#: Accelerate refuses any other key at the top of its config. The last line has those of earlier releases.
ACCELERATE = name_set(
    """compute_environment distributed_type mixed_precision use_cpu debug num_processes machine_rank num_machines
    gpu_ids main_process_ip main_process_port rdzv_backend same_network main_training_function enable_cpu_affinity
    fp8_config deepspeed_config fsdp_config parallelism_config megatron_lm_config mpirun_config downcast_bf16 tpu_name
    tpu_zone tpu_use_cluster tpu_use_sudo command_file commands tpu_vm tpu_env dynamo_config
    fp16 dynamo_backend ipex_config"""
)

#: Accelerate refuses these in a config that also has deepspeed_config_file.
BESIDE_A_FILE = name_set(
    """gradient_accumulation_steps gradient_clipping zero_stage offload_optimizer_device offload_param_device
    offload_param_nvme_path offload_optimizer_nvme_path zero3_save_16bit_model mixed_precision"""
)
