// This reduces the optimizer files of ZeRO and BF16_Optimizer to where their flat vectors lie.

#include "engine/formats/deepspeed/reader/reading.h"
#include "engine/support/text.h"

#include <cmath>

namespace shardscope::deepspeed {
namespace {

const py::Value& baseStateOf(const py::Value& wrapper) {
    return wrapper[wrapper.find("base_optimizer_state") ? "base_optimizer_state" : "optimizer_state_dict"];
}

FlatVector flatVectorOf(const LayoutBuilder& builder, FileId file, std::string role, const py::Value& value) {
    const py::TensorView& view = value.tensor();
    if (view.shape.size() != 1 || !view.contiguous())
        refuse("its {} is not a flat vector", role);
    return {std::move(role), view.dtype, view.shape.front(), builder.addressOf(file, view)};
}

void addState(const LayoutBuilder& builder, FileId file, Partition& partition, const py::Value& state) {
    py::Items scalars;
    for (const auto& [key, value] : state.items()) {
        if (value.isTensor() && !value.tensor().shape.empty() && key.string() != "step")
            partition.vectors.push_back(flatVectorOf(builder, file, key.string(), value));
        else
            scalars.emplace_back(key, value);
    }
    partition.scalars = py::makeDict(std::move(scalars));
}

std::vector<double> settingsOf(const py::Value& wrapper) {
    std::vector<double> settings;
    const auto add = [&](const py::Value& value) {
        if (value.isNumber() && !std::isnan(value.number()))
            settings.push_back(value.number());
    };
    for (const py::Value& group : parameterGroupsOf(wrapper)) {
        add(group["lr"]);
        add(group["weight_decay"]);
    }
    add(wrapper["loss_scaler"]["cur_scale"]);
    return settings;
}

void summarise(const LayoutBuilder& builder, Shard& shard, const py::Value& root, bool withMappings) {
    const py::Value& wrapper = root.at("optimizer_state_dict");
    shard.isStage3 = wrapper.find("fp32_flat_groups") != nullptr;
    for (const py::Value& master :
         wrapper.at(shard.isStage3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups").elements())
        shard.partitions.push_back({{flatVectorOf(builder, shard.file, std::string(role::master), master)}});
    const auto partitionAt = [&](Index index) -> Partition& {
        if (index < 0 || index >= std::ssize(shard.partitions))
            refuse("it has state for group {}, and masters for {}", index,
                   counted(std::ssize(shard.partitions), "group"));
        return shard.partitions[index];
    };
    const py::Value& base = baseStateOf(wrapper);
    if (base.isSequence()) // the elastic form
        for (Index index = 0; index < std::ssize(base.elements()); ++index)
            addState(builder, shard.file, partitionAt(index), base.elements()[index]);
    else
        for (const auto& [index, state] : base.at("state").items())
            addState(builder, shard.file, partitionAt(index.integer()), state);
    const py::Value& counts = wrapper["partition_count"];
    for (const py::Value& count :
         counts.isSequence() ? counts.elements() : py::List(counts.isNone() ? 0 : shard.partitions.size(), counts))
        shard.partitionCounts.push_back(count.integer());
    for (const Partition& partition : shard.partitions)
        shard.step = std::max(shard.step, stepOf(partition.scalars["step"]));
    for (const py::Value& group : parameterGroupsOf(wrapper))
        shard.step = shard.step ? shard.step : stepOf(group["step"]);
    if (shard.isStage3)
        shard.settings = settingsOf(wrapper);
    if (const py::Value& mappings = wrapper["param_slice_mappings"]; withMappings && mappings.isSequence())
        for (Index index = 0; index < std::ssize(mappings.elements()); ++index)
            for (const auto& [name, fragment] : mappings.elements()[index].items())
                partitionAt(index).mapped.push_back(name.string());
}

void rejectOtherSaves(Reading& reading) {
    LayoutBuilder& builder = reading.builder;
    const int dp = reading.topology().dp;
    std::vector<const Shard*> shards;
    std::vector<std::optional<Index>> steps;
    for (const ModelRank& rank : reading.ranks) {
        for (const Shard& shard : rank.shards) {
            const Index count = shard.partitionCounts.empty() ? dp : std::ranges::max(shard.partitionCounts);
            if (shard.isStage3 != reading.stage3)
                builder.reject(shard.file, FileStatus::Stray, "stray_shard", "is from a save at another ZeRO stage");
            else if (count != dp && !reading.head["num_experts"].truth())
                builder.reject(shard.file, FileStatus::Stray, "stray_shard",
                               fmt::format("is from a save on {} data-parallel ranks, not {}", count, dp));
            if (builder.isIntact(shard.file)) {
                shards.push_back(&shard);
                steps.push_back(shard.step);
            }
        }
    }
    if (shards.empty())
        return;
    const Index updates = builder.layout.state.step.value_or(-1) - stepOf(reading.head["skipped_steps"]).value_or(0);
    const std::optional<Index> step = std::ranges::find(steps, updates) != steps.end() ? updates : mostCommon(steps);
    for (const Shard* shard : shards)
        if (shard->step != step)
            builder.reject(shard->file, FileStatus::Stray, "mixed_step",
                           fmt::format("is from optimizer step {}, and the checkpoint from step {}",
                                       shard->step.value_or(0), step.value_or(0)));
}

/// ZeRO-3 saves no weights that would show a shard of another run, so its settings must.
void rejectOtherSettings(Reading& reading, const ModelRank& rank) {
    std::vector<std::vector<double>> settings;
    for (const Shard& shard : rank.shards)
        if (reading.builder.isIntact(shard.file))
            settings.push_back(shard.settings);
    if (std::ranges::adjacent_find(settings, std::not_equal_to()) == settings.end())
        return;
    const std::vector<double> usual = mostCommon(settings);
    for (const Shard& shard : rank.shards)
        if (shard.settings != usual)
            reading.builder.reject(shard.file, FileStatus::Stray, "foreign_shard",
                                   "is from another run: its learning rates, weight decays or loss scale are not "
                                   "those of the other ranks");
}

} // namespace

void loadShards(Reading& reading, bool bf16, const EarlyFile& first) {
    LayoutBuilder& builder = reading.builder;
    const Topology& topology = reading.topology();
    builder.checkPlausible(topology.ranks());
    const bool withMappings = reading.head["param_shapes"].isNone();
    std::vector<FileId> unread;
    std::vector<Shard*> shards;
    for (ModelRank& rank : reading.ranks) {
        rank.shards.resize(topology.dp);
        for (int dp = 0; dp < topology.dp; ++dp) {
            Shard& shard = rank.shards[dp];
            shard.file =
                builder.expect(shardFileName(bf16, dp, reading.numberInNames(rank, dp)), reading.globalRank(rank, dp));
            if (first.becomes(builder.layout.files[shard.file])) {
                reading.blaming(shard.file, [&] { summarise(builder, shard, first.content.root, withMappings); });
            } else {
                unread.push_back(shard.file);
                shards.push_back(&shard);
            }
        }
    }
    builder.loadTorch(unread, [&](std::size_t index, const py::Value& root) {
        summarise(builder, *shards[index], root, withMappings);
    });
    rejectOtherSaves(reading);
    for (const ModelRank& rank : reading.ranks)
        rejectOtherSettings(reading, rank);
    // A root from above may be another rank's twin, whose masks lie in another file, so it is not reused.
    for (ModelRank& rank : reading.ranks)
        for (auto shard = rank.shards.begin(); shard != rank.shards.end() && rank.optimizer.isNone(); ++shard)
            rank.optimizer = builder.isIntact(shard->file) && builder.layout.files[shard->file].name == first.name
                                 ? first.content.root
                                 : builder.loadTorch(shard->file);
}

const py::Value& wrapperStateOf(const Reading& reading, const ModelRank& rank) {
    return reading.universal   ? *reading.universal
           : reading.hasShards ? rank.optimizer["optimizer_state_dict"]
                               : rank.root["optimizer"];
}

py::List parameterGroupsOf(const py::Value& wrapperState) {
    const py::Value& groups =
        wrapperState.find("param_groups") ? wrapperState["param_groups"] : baseStateOf(wrapperState)["param_groups"];
    return groups.isSequence() ? groups.elements() : py::List();
}

} // namespace shardscope::deepspeed
