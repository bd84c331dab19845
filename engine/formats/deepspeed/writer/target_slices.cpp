// This decides which part and which copy of a tensor each model-parallel rank gets.

#include "engine/formats/deepspeed/autotp.h"
#include "engine/formats/deepspeed/writer/target_run.h"
#include "engine/layout/replicas.h"
#include "engine/support/printable.h"

namespace shardscope::deepspeed {
namespace {

std::ptrdiff_t placeAmong(const std::set<int>& stages, int stage) {
    return std::distance(stages.begin(), stages.find(stage));
}

bool holdsKeys(const std::string& name) {
    return name.find(".k_proj.") != std::string::npos || name.find(".qkv_proj.") != std::string::npos;
}

[[noreturn]] void refuseUnknownCut(const Layout& source) try {
    refuseMissingRules(source, source.rules);
} catch (const MultilineError& error) {
    if (source.model || !source.rules.empty() || source.topology.tp > 1)
        throw;
    std::vector<std::string> lines = error.lines();
    lines.emplace(lines.begin() + 1, "For AutoTP, the model's config.json is enough: give it with --model.");
    refuseInLines(std::move(lines));
}

} // namespace

void TargetRun::cutTensors() {
    m_splits.resize(source.tensors.size());
    const bool isSame = topology.tp == source.topology.tp;
    if (universal || !isSame)
        builder.requireFullTensors();
    const py::Value& client = source.state.other;
    const bool saysHowToCut =
        !source.rules.empty() || client.find(storedRulesKey) || client.find("universal_checkpoint_info");
    if (topology.tp > 1 && saved.exampleInfo.isMapping()) {
        const py::Value& config = client["ds_config"]["tensor_parallel"];
        m_autoTp = {saved.exampleInfo, config.isMapping() ? config : py::makeDict()};
        builder.requireFullTensors();
        if (const py::Value& widths = saved.exampleInfo["sub_param_shard_widths"];
            widths.isMapping() && !saved.exampleSplits.empty())
            m_partWidths = widths.items();
    } else if (topology.tp > 1 && source.topology.tp == 1 && !saysHowToCut && expertLayers.empty()) {
        m_autoTp = autoTpPlanOf(source, namedTensorsOf(source), 1);
    }
    const SplitRules rules(m_autoTp ? client.with("universal_checkpoint_info", m_autoTp->info) : client, source.rules,
                           namedTensorsOf(source));
    rules.checkUserRules();
    if (!isSame)
        rules.checkHeads(topology.tp);
    const std::optional<Index> heads =
        topology.tp > 1 && (!isSame || rules.isAutoTp()) ? keyValueHeadsOf(source) : std::nullopt;
    for (const Tensor& tensor : source.tensors) {
        if (tensor.kind == TensorKind::Nameless || (expertsSpanTensorRanks && expertNameOf(tensor.name)))
            continue;
        if (const auto known = saved.exampleSplits.find(tensor.name); known != saved.exampleSplits.end()) {
            m_splits[indexOf(tensor)] = known->second;
            continue;
        }
        Split split = tensor.split && !m_autoTp ? *tensor.split : rules.ruleFor(tensor).split;
        if (split.kind == SplitKind::Unknown && !tensor.split) {
            if (topology.tp > 1)
                refuseUnknownCut(source);
            continue;
        }
        const bool isCutAnew = !isSame || split.slices.empty();
        const bool isCut = split.kind == SplitKind::Axis && split.axis < std::ssize(tensor.shape);
        if (isCutAnew && isCut && rules.isAutoTp() && !split.vocabulary) {
            const Widths widths = topology.tp == 1 ? widthsOf(tensor.name, split, {tensor.shape[split.axis]})
                                                   : autoTpWidthsOf(source, tensor, split, heads, topology.tp);
            if (const std::string pattern = rules.ruleFor(tensor).partsPattern; !pattern.empty())
                m_partWidths.emplace_back(pattern, py::fromJson(toJson(widths)));
            split = cutTensor(tensor, split, widths);
        } else if (isCutAnew) {
            if (isCut && heads && *heads % topology.tp != 0 && holdsKeys(tensor.name))
                refuse("--tp {} does not divide the {} key-value heads in config.json, so {} would be cut inside one",
                       topology.tp, *heads, tensor.name);
            const bool isPadded = split.vocabulary && !tensor.shape.empty();
            // Without tensor parallelism, a vocabulary that the source does not pad stays as it is.
            const bool keepsRows = topology.tp == 1 && !tensor.split && !rules.vocabularySize();
            split = cutTensor(tensor, split, topology.tp,
                              !isPadded   ? 0
                              : keepsRows ? tensor.shape.front()
                                          : rules.paddedVocabulary(tensor.shape.front(), topology.tp));
        }
        if (split.vocabulary && split.kind == SplitKind::Axis && split.axis == 0) {
            m_paddedVocabulary = split.shapes.front().front() * topology.tp;
            if (m_paddedVocabulary > tensor.shape.front() && !universal)
                builder.warn(fmt::format("the vocabulary's padding, rows {} to {}, is written as zeros",
                                         tensor.shape.front(), *m_paddedVocabulary - 1));
        }
        m_splits[indexOf(tensor)] = std::make_shared<const Split>(std::move(split));
    }
}

std::optional<std::size_t> TargetRun::stageCopyOf(const Local& local, const Content& values) const {
    const std::optional<LayerName> name =
        pipeline && !universal && values.combine == Combine::First ? layerNameOf(local.tensor->name) : std::nullopt;
    if (!name || !saved.tiedLayers.contains(name->tie))
        return std::nullopt;
    const TiedLayer& before = saved.tiedLayers.at(name->tie);
    const TiedLayer& after = tiedLayers.at(name->tie);
    const auto staysWithItsCopy = [&](int layer) {
        return placeAmong(before.stages, saved.stageOfLayer.at(layer)) ==
               placeAmong(after.stages, stageOfLayer.at(layer));
    };
    const SplitKind kind = local.split ? local.split->kind : SplitKind::Axis;
    const bool keepsTensorRanks = topology.tp == source.topology.tp;
    if (before.stages.size() != after.stages.size() || !std::ranges::all_of(before.files, staysWithItsCopy) ||
        (!keepsTensorRanks && (kind == SplitKind::Average || kind == SplitKind::Sum)))
        return std::nullopt;
    const bool isCopied = keepsTensorRanks && kind != SplitKind::Axis && kind != SplitKind::Unknown;
    const Coordinates holder{0, isCopied ? local.tp : 0,
                             *std::next(before.stages.begin(), placeAmong(after.stages, local.pp))};
    for (std::size_t replica = 0; replica < values.replicas.size(); ++replica)
        if (holderOf(source, values.replicas[replica]) == holder)
            return replica;
    return std::nullopt;
}

} // namespace shardscope::deepspeed
