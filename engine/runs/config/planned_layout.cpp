#include "engine/conversion/planning.h"
#include "engine/runs/config/config_reader.h"
#include "engine/runs/config/prediction.h"

#include <map>

namespace shardscope {
namespace {

/// Data, batch sizes and schedules have no bearing on the partitions.
RunConfig shapingConfigOf(const PlannedRun& run) {
    CheckedConfig checked = checkConfig(run.config, run.ranks);
    std::erase_if(checked.findings, [](const Finding& finding) {
        return finding.code == "freeze_in_warmup" ||
               std::ranges::none_of(
                   std::initializer_list<const char*>{"model", "moe", "zero_", "optimizer", "bf16", "fp16"},
                   [&](const char* key) { return finding.key.starts_with(key); });
    });
    refuseErrors(checked.findings);
    return std::move(checked.config);
}

} // namespace

ReshapeRequest saveRequestOf(const RunConfig& config) {
    ReshapeRequest request{.format = "deepspeed"};
    if (config.zero.stage == 3)
        request.subGroupSize = config.zero.subGroupSize;
    if (config.moe.experts > 0)
        request.maxGroupSize = config.moe.maxGroupSize;
    return request;
}

Layout plannedLayout(const PlannedRun& run, const std::string& title) {
    const RunConfig config = shapingConfigOf(run);
    const DType weights = std::array{DType::F32, DType::BF16, DType::F16}[static_cast<std::size_t>(config.precision)];
    Layout state{.topology = {.dp = config.ranks, .ep = config.moe.epSize, .zeroStage = config.zero.stage}};
    state.state.step = 0;
    std::map<std::size_t, std::vector<std::size_t>> groups;
    for (const ModelSpec spec = modelSpecOf(config); const ParameterSpec& parameter : spec.parameters) {
        groups[config.optimizer.groupOf(parameter.name)].push_back(state.tensors.size());
        Tensor& tensor = state.tensors.emplace_back(
            Tensor{parameter.name, TensorKind::Trainable, parameter.shape, parameter.aliases});
        for (const std::string_view kind : {role::weight, role::master, role::expAvg, role::expAvgSq})
            if (kind != role::master || config.zero.stage > 0 || weights != DType::F32)
                tensor.content(kind, kind == role::weight ? weights : DType::F32).replicas = {
                    {{fullSlice(tensor.shape), Placement::listed({})}}};
    }
    for (auto& [configured, members] : groups) {
        for (const std::size_t member : members)
            state.tensors[member].group = static_cast<int>(state.state.groups.size());
        state.state.groups.push_back({py::makeDict({{"lr", config.optimizer.learningRate}}), std::move(members), 0});
    }
    Layout layout = proposeReshape(state, saveRequestOf(config)).layout;
    layout.folder = title;
    layout.findings = {{Severity::Note, "planned", "Nothing is saved here: this is how the config divides the model."}};
    return layout;
}

} // namespace shardscope
