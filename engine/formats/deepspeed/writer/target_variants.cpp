// This decides which of MiCS, ZeRO++, Ulysses, AutoTP and AutoEP the target run has, and says so in its config.

#include "engine/formats/common/state_dict.h"
#include "engine/formats/deepspeed/autotp.h"
#include "engine/formats/deepspeed/writer/target_run.h"
#include "engine/support/text.h"

namespace shardscope::deepspeed {

void TargetRun::chooseMics() {
    const ReshapeRequest& request = builder.reshape;
    dataRanks = topology.dp;
    if (request.micsShardSize) {
        const int size = *request.micsShardSize;
        if (universal)
            refuse("a universal checkpoint is for any number of ranks, so it takes no --mics-shard-size");
        if (size < 1 || dataRanks % size != 0)
            refuse("--mics-shard-size {} does not divide {}; give another, or another --dp", size,
                   counted(dataRanks, "data-parallel rank"));
        if (request.zeroStage.value_or(3) != 3 || request.plain)
            refuse("MiCS is a form of ZeRO stage 3, so --mics-shard-size takes no {}",
                   request.plain ? "--plain" : fmt::format("--zero-stage {}", *request.zeroStage));
        topology.zeroStage = 3;
        micsShardSize = size;
    } else if (saved.micsShardSize && !request.plain && !request.zeroStage && !universal) {
        if (dataRanks % *saved.micsShardSize == 0)
            micsShardSize = saved.micsShardSize;
        else
            builder.warn(fmt::format("MiCS's shard size {} does not divide {}, so the output is for plain ZeRO-3; "
                                     "--mics-shard-size gives another",
                                     *saved.micsShardSize, counted(dataRanks, "rank")));
    }
    if (!micsShardSize)
        return;
    if (topology.tp * topology.pp * topology.ep > 1 || saved.autoEp)
        refuse("MiCS does not run with tensor, pipeline or expert parallelism; give --plain, and no --mics-shard-size");
    topology.dp = *micsShardSize;
    builder.warn(fmt::format("DeepSpeed {} fails to load any checkpoint under MiCS, its own too; --plain writes one "
                             "for ZeRO-3 on the same ranks",
                             writtenVersion));
}

std::optional<Index> TargetRun::hpzSize() const {
    const std::optional<Index> size = stepOf(source.state.other["ds_config"]["zero_optimization"][hpzSizeKey]);
    return size > 1 && isStage3() && !builder.reshape.plain && !autoEp ? size : std::nullopt;
}

py::Value TargetRun::withVariants(py::Value config) const {
    py::Value zero = config["zero_optimization"];
    zero = micsShardSize ? zero.with("mics_shard_size", *micsShardSize)
                         : zero.without({"mics_shard_size", "mics_hierarchical_params_gather"});
    if (!hpzSize() || dataRanks % *hpzSize() != 0)
        zero = zero.without({hpzSizeKey});
    if (builder.reshape.plain || topology.zeroStage != 3)
        zero = zero.without({"zero_quantized_weights", "zero_quantized_nontrainable_weights",
                             "zero_quantized_gradients", "zeropp_loco_param"});
    config = config.with("zero_optimization", zero);
    config = autoEp ? config.with("expert_parallel", autoEpConfig()) : config.without({"expert_parallel"});
    if (m_autoTp)
        config = config.with("tensor_parallel", m_autoTp->config.with("autotp_size", topology.tp));
    if (saved.sequenceRanks == 1)
        return config;
    const int across = saved.sequenceRanksAreCopies ? 1 : saved.sequenceRanks;
    if (dataRanks % across != 0)
        return config.without({"sequence_parallel_size", "data_parallel_size"});
    return config.find("data_parallel_size") ? config.with("data_parallel_size", dataRanks / across) : config;
}

void TargetRun::stateVariantRequirements() const {
    if (saved.sequenceRanks > 1 && !universal)
        builder.require(
            saved.sequenceRanksAreCopies
                ? fmt::format("Ulysses: data_parallel_size {}, with any sequence_parallel_size", dataRanks)
                : fmt::format("Ulysses: the {} include the sequence-parallel ones, at any sequence-parallel "
                              "size that divides them",
                              counted(dataRanks, "data-parallel rank")));
    if (micsShardSize || saved.micsShardSize)
        builder.require(fmt::format("zero_optimization.mics_shard_size: {}", micsShardSize.value_or(-1)));
    if (hpzSize())
        builder.require(fmt::format("zero_optimization.{}: any size that divides {}", hpzSizeKey, dataRanks));
    if (topology.tp > 1 && (m_autoTp || isAutoTp(source.state.other))) {
        const py::Value& own = m_autoTp ? m_autoTp->config : source.state.other["ds_config"]["tensor_parallel"];
        builder.require(
            "tensor_parallel: " +
            toText(py::describe((own.isMapping() ? own : py::makeDict()).with("autotp_size", topology.tp))));
    }
    if (saved.autoEp && !autoEp)
        builder.require("expert_parallel.enabled: false");
    if (!autoEp)
        return;
    builder.require(universal ? "expert_parallel.enabled: true, at any autoep_size"
                              : "expert_parallel: " + toText(py::describe(autoEpConfig())));
    if (universal || groups.empty())
        return;
    builder.require(fmt::format("use_data_before_expert_parallelism: {}", topology.dataBeforeExperts));
    builder.require(autoEp->sharesGroups
                        ? "experts in the optimizer groups of the dense parameters, as in the source"
                        : fmt::format("experts in optimizer groups of their own with max_group_size {}, as an "
                                      "optimizer from DeepSpeed's config has them",
                                      m_maxGroupSize));
}

} // namespace shardscope::deepspeed
