pkg_check_modules(IsaL REQUIRED IMPORTED_TARGET GLOBAL libisal)
pkg_check_modules(Re2 REQUIRED IMPORTED_TARGET GLOBAL re2)
find_package(ZLIB REQUIRED GLOBAL)

shardscope_library(shardscope_checkpoint LAYER engine
  SOURCES
    checksum_audit.cpp
    containers/crc32.cpp
    containers/pickle_parser.cpp
    containers/pickle_writer.cpp
    containers/python_makers.cpp
    containers/python_value.cpp
    containers/safetensors_file.cpp
    containers/torch_file.cpp
    containers/zip.cpp
    destination.cpp
    dtype.cpp
    execute.cpp
    formats/companions.cpp
    formats/coverage.cpp
    formats/dcp/entries.cpp
    formats/dcp/megatron_reader.cpp
    formats/dcp/reader.cpp
    formats/dcp/writer.cpp
    formats/deepspeed/assembly.cpp
    formats/deepspeed/autotp.cpp
    formats/deepspeed/excluded_parameters.cpp
    formats/deepspeed/foreign_files.cpp
    formats/deepspeed/intact_weights.cpp
    formats/deepspeed/job.cpp
    formats/deepspeed/job_groups.cpp
    formats/deepspeed/job_slices.cpp
    formats/deepspeed/job_stages.cpp
    formats/deepspeed/loss_scaler.cpp
    formats/deepspeed/master_sample.cpp
    formats/deepspeed/model_reader.cpp
    formats/deepspeed/model_writer.cpp
    formats/deepspeed/names.cpp
    formats/deepspeed/optimizer_writer.cpp
    formats/deepspeed/partition_reader.cpp
    formats/deepspeed/pipeline_reader.cpp
    formats/deepspeed/reader.cpp
    formats/deepspeed/shard_reader.cpp
    formats/deepspeed/tied_layers.cpp
    formats/format.cpp
    formats/layout_builder.cpp
    formats/ledger.cpp
    formats/members.cpp
    formats/model_files.cpp
    formats/note.cpp
    formats/optimizer_defaults.cpp
    formats/optimizer_state.cpp
    formats/ort/reader.cpp
    formats/ort/writer.cpp
    formats/parameter_order.cpp
    formats/quantization.cpp
    formats/registry.cpp
    formats/rule_template.cpp
    formats/split_rules.cpp
    formats/state_dict.cpp
    formats/stored_tensors.cpp
    formats/target_builder.cpp
    formats/tensor_slices.cpp
    formats/trainer_folder.cpp
    formats/universal/reader.cpp
    formats/universal/writer.cpp
    formats/whole/own_names.cpp
    formats/whole/pretrained_names.cpp
    formats/whole/reader.cpp
    formats/whole/ungathered.cpp
    formats/whole/writer.cpp
    layout.cpp
    layout_index.cpp
    locate.cpp
    open.cpp
    output_writer.cpp
    overlap.cpp
    placement.cpp
    plan.cpp
    read_ahead.cpp
    region.cpp
    replacement.cpp
    replicas.cpp
    shares.cpp
    source_files.cpp
    staging.cpp
    target.cpp
    tensor_reader.cpp
  PUBLIC shardscope_support
  PRIVATE shardscope_convert PkgConfig::IsaL PkgConfig::Re2 ZLIB::ZLIB)

# The first family whose "detect" pattern matches a tensor applies.
shardscope_embed(shardscope_checkpoint familyRuleFiles
  rules/bloom.json rules/megatron-deepspeed.json rules/gpt-neox.json rules/megatron-core.json)
